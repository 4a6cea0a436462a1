"""Runs the benchmarks, prints a table and writes JSON. Exits with 1 on a regression."""

import argparse
import dataclasses
import importlib
import json
import os
import platform
import sys
import warnings
from pathlib import Path

# `runs` comes first, because it reads the process's peak memory.
GROUPS = (
    "runs",
    "cycle",
    "contention",
    "scale",
    "roots",
    "jobs",
    "targets",
    "verdicts",
    "false_evidence",
    "gates",
    "tested",
    "scores",
    "limits",
    "candidates",
    "pacing",
    "stopping",
    "answers",
    "feedback",
    "case_files",
    "leaks",
    "start",
    "one_call",
)


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def row(figure):
    spread = "" if figure.low == figure.high else f"{number(figure.low)} to {number(figure.high)}"
    bounds = {"at most": figure.at_most, "at least": figure.at_least}
    threshold = ", ".join(f"{word} {bound}" for word, bound in bounds.items() if bound is not None)
    verdict = "" if figure.met else "  REGRESSED"
    value = f"{number(figure.value):>8} {figure.unit:<6}"
    return f"{figure.name:<52}{value}{spread:<22}{threshold}{verdict}".rstrip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--json", type=Path, default=Path("build/benchmarks.json"))
    parser.add_argument("--plot", type=Path, help="draw the contention figures to this file")
    arguments = parser.parse_args()
    if arguments.plot and "contention" not in arguments.only:
        parser.error("--plot needs the contention group")
    warnings.filterwarnings("ignore", message=r".*\[EXPERIMENTAL\]")

    machine = f"Python {sys.version}, {platform.machine()}, {os.cpu_count()} cores"
    print(machine)
    figures = []
    for group in arguments.only:
        print(f"\n{group}")
        for figure in importlib.import_module(f"benchmarks.{group}").measure():
            print(row(figure), flush=True)
            figures.append({"group": group, **dataclasses.asdict(figure), "met": figure.met})
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps({"machine": machine, "figures": figures}, indent=2))
    if arguments.plot:
        importlib.import_module("benchmarks.plot").draw(figures, arguments.plot)
    return 0 if all(figure["met"] for figure in figures) else 1


sys.exit(main())
