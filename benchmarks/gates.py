"""How often the command's gates are wrong under its defaults, and what their caution costs."""

import contextlib
import io
import logging
import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from adk_runctx._cli import run

from .noisy_desk import SEED, start_trial, world
from .verdicts import share

TRIALS, JOBS = 100, 60
SPELLINGS = ("{} order {}", "{}, order {}!", " {} ORDER {}", "{}  Order {}?")


def passes(command, *flags, gate="better", copies=1):
    """Run the command on the trial's cases, and return whether its gate passed."""
    forms = enumerate(SPELLINGS[:copies], 1000)
    rows = [f'"{form.format(key, number)}",yes\n' for number, form in forms for key in world.ease]
    Path("cases.csv").write_text("".join(["input,expected\n", *rows]))
    words = [command, "desk", "--cases", "cases.csv", "--metric", "exact_match", "--resume"]
    words += ["--output-dir", command, "--concurrency", "1", "--require", gate, *map(str, flags)]
    with (
        mock.patch.object(sys, "argv", ["adk-runctx", *words]),
        mock.patch.object(signal, "signal"),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(output),
    ):
        status = run()
    is_an_outage = status == 1 and "worked before fail now" in output.getvalue()
    assert status in (0, 5) or is_an_outage or "no test cases" in output.getvalue(), (
        status,
        output.getvalue(),
    )
    return status == 0


def compared(baseline, candidate, *flags, **options):
    Path("old.txt").write_text(f"{SEED} {baseline}")
    Path("new.txt").write_text(f"{SEED} {candidate}")
    sides = "--baseline-prompts", "old.txt", "--prompts", "new.txt"
    return passes("compare", *sides, *flags, **options)


def rate(name, trial, cases, trials=TRIALS, truth=(), **threshold):
    outcomes = []
    for number in range(trials):
        with TemporaryDirectory() as folder, contextlib.chdir(folder):
            Path("desk").mkdir()
            Path("desk/agent.py").write_text("from benchmarks.noisy_desk import root_agent\n")
            start_trial(f"{name} {number}", cases, **dict(truth))
            outcomes.append(trial())
    return share(name, outcomes, **threshold)


def compared_on_its_own_cases():
    passes("optimize", "--split", "60/0/40")
    return compared("", Path("optimize/best_prompt.txt").read_text())


def repeats_raised():
    return any(compared("", "Please.", "--repeats", repeats) for repeats in range(1, 6))


def fails_a_break():
    """Cases break until a fifth of the points are gone."""
    left = 0.2 * len(world.ease)
    for key, ease in world.ease.items():
        if ease / 2 < left:
            world.broken.add(key)
            left -= ease
    return not compared("", "BREAKS", gate="not-worse")


def false_gains():
    for name, trial, cases, trials in (
        ("a tool raises for one side", lambda: compared("LOOK OUTAGE RAISES", "LOOK"), 30, TRIALS),
        ("a tool gives errors to one side", lambda: compared("LOOK OUTAGE", "LOOK"), 30, TRIALS),
        ("near-copies, memorized", lambda: passes("optimize", copies=4), 30, JOBS),
        ("compared on its own 30 cases", compared_on_its_own_cases, 30, TRIALS),
        ("compared on its own 60 cases", compared_on_its_own_cases, 60, JOBS),
        ("repeats raised up to 5", repeats_raised, 30, TRIALS),
    ):
        yield rate(f"{name}: falsely better", trial, cases, trials, at_most=5)


def true_gains():
    gain = {"rewrite": "GAIN"}
    for cases in (30, 60, 120):
        name = f"30 points on {cases} cases"
        yield rate(f"{name}: optimize says better", lambda: passes("optimize"), cases, JOBS, gain)
        yield rate(f"{name}: compare says better", lambda: compared("", "GAIN"), cases, JOBS)
    name, easy = "a tool called rightly: better", {"ease": lambda _: 0.9}
    yield rate(name, lambda: compared("LOOK SLOPPY", "LOOK"), 30, JOBS, easy, at_least=80)


def not_worse():
    """In both kinds of noise, a tenth of the cases flip each way between two runs."""

    def fails_unchanged():
        return not compared("", "", gate="not-worse")

    for name, ease in (
        ("all cases a little noisy", lambda _: 0.887),
        ("some cases a coin's toss", lambda chance: 0.5 if chance.random() < 0.4 else 1),
    ):
        noise = {"ease": ease}
        yield rate(f"{name}: a break fails", fails_a_break, 30, 2 * TRIALS, noise, at_least=85)
        yield rate(f"{name}: no change fails", fails_unchanged, 30, 2 * TRIALS, noise, at_most=5)


def measure():
    logging.disable(logging.ERROR)
    for part in (false_gains, true_gains, not_worse):
        yield from part()
    logging.disable(logging.NOTSET)
