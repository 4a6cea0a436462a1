"""The CPU time of short commands, each in a new process.

If `RELEASE` names a checkout of another version, each is also given over that version's dry run.
"""

import itertools
import os
import resource
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from .harness import figure, interleaved, ratio

ROUNDS = 5
AGENT = "examples/support_agent"
SEARCH = ["optimize", AGENT, "--cases", f"{AGENT}/cases.csv", "--metric", "exact_match"]
DRY_RUN = [*SEARCH, "--dry-run"]
QUICK = {  # the arguments, and the exit status
    "a mistyped path": (["optimize", AGENT, "--cases", "nowhere.csv"], 2),
    "a mistyped flag": ([*SEARCH, "--dry-rnu"], 2),
    "--help": (["--help"], 0),
    "report": (["report", "run0"], 0),
    "show": (["show", "run0"], 0),
}


def copy_of(checkout, folder):
    """Each version runs in a copy, where it can cache its bytecode and write its runs."""
    for name in ("adk_runctx", AGENT):
        shutil.copytree(Path(checkout, name), folder / name)
    return folder


def cpu_seconds(folder, arguments, status=0):
    environment = os.environ | {"PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-m", "adk_runctx", *arguments]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert done.returncode == status, done.stderr
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def real_run(folder, numbers):
    return cpu_seconds(folder, [*SEARCH, "--rounds", "1", "--output-dir", f"run{next(numbers)}"])


def measure():
    with TemporaryDirectory() as name:
        ours = copy_of(Path(__file__).parents[1], Path(name, "ours"))
        trials = {
            "a run of one round": partial(real_run, ours, itertools.count()),
            "a dry run": partial(cpu_seconds, ours, DRY_RUN),
            **{label: partial(cpu_seconds, ours, *each) for label, each in QUICK.items()},
        }
        labels = list(trials)
        if release := os.environ.get("RELEASE"):
            theirs = copy_of(release, Path(name, "theirs"))
            trials["the release's run of one round"] = partial(real_run, theirs, itertools.count())
            trials["the release's dry run"] = partial(cpu_seconds, theirs, DRY_RUN)
        interleaved(1, trials)  # fills the caches, and makes the folder that `report` reads
        seconds = interleaved(ROUNDS, trials)
    for label, samples in seconds.items():
        yield figure(f"CPU time of {label}", "s", samples)
    if release:
        run, *others = labels
        yield ratio(
            f"{run} / the release's", seconds[run], seconds["the release's run of one round"]
        )
        for label in others:
            yield ratio(
                f"{label} / the release's dry run",
                seconds[label],
                seconds["the release's dry run"],
                at_most=0.166 if label in QUICK else 0.5,
            )
