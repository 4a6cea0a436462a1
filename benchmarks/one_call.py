"""The CPU time of `eval`, `compare` and `optimize`, as commands and as functions."""

import csv
import itertools
import resource
import shutil
import string
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from .harness import figure

EXAMPLE = Path(__file__).parents[1] / "examples" / "support_agent"
SIZES = (30, 1000, 5000)
FUNCTIONS = {"eval": "evaluate", "compare": "compare", "optimize": "optimize"}
PROGRAM = """
import asyncio, adk_runctx
asyncio.run(adk_runctx.{}("support_agent", cases="cases.csv", output_dir="out"))
"""


def write_cases(folder, size):
    """Each row gets a short word of its own, so that none is a near-copy."""
    header, *rows = csv.reader((EXAMPLE / "cases.csv").read_text().splitlines())
    words = map("".join, itertools.product(string.ascii_lowercase, repeat=3))
    cases = ((f"{next(words)} {text}", team) for text, team in itertools.cycle(rows))
    with (folder / "cases.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, *itertools.islice(cases, size)])


def cpu_and_calls(folder, arguments):
    shutil.rmtree(folder / "out", ignore_errors=True)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    receipt = msgspec.json.decode((folder / "out/receipt.json").read_bytes())
    return sum(after[:2]) - sum(before[:2]), receipt["root"]["started_calls"]


def measure():
    with TemporaryDirectory() as scratch:
        shutil.copytree(EXAMPLE, (folder := Path(scratch)) / "support_agent")
        for command, function in FUNCTIONS.items():
            flags = "support_agent", "--cases", "cases.csv", "--output-dir", "out"
            for way, arguments in (
                ("command", ["-m", "adk_runctx", command, *flags]),
                ("function", ["-c", PROGRAM.format(function)]),
            ):
                runs = []
                for size in SIZES:
                    write_cases(folder, size)
                    runs.append(cpu_and_calls(folder, arguments))
                    name = f"{command} {way}: {size:,} cases, {runs[-1][1]:,} calls"
                    yield figure(name, "s", [runs[-1][0]])
                # What a run adds to the smallest, for each of its cases. A search caps its cases.
                (start, _), *larger = runs
                middle, large = (
                    (cpu - start) / n for (cpu, _), n in zip(larger, SIZES[1:], strict=True)
                )
                yield figure(
                    f"{command} {way}: each case, large over middle",
                    "x",
                    [large / middle],
                    at_most=1.5,
                )
