"""How often the command's gates are wrong under its defaults, and what their caution costs."""

import contextlib
import io
import logging
import signal
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from adk_runctx._cli import run

from .noisy_desk import SEED, start_trial, world
from .verdicts import share

TRIALS, JOBS = 100, 60
NOT_WORSE, MAX_LOSS = "--require=not-worse", "--max-loss=10"
SPELLINGS = ("{} order {}", "{}, order {}!", " {} ORDER {}", "{}  Order {}?")


def passes(command, *flags, gate="--require=better", copies=1):
    """Run the command on the trial's cases, and return whether its gate passed."""
    forms = enumerate(SPELLINGS[:copies], 1000)
    rows = [f'"{form.format(key, number)}",yes\n' for number, form in forms for key in world.ease]
    Path("cases.csv").write_text("".join(["input,expected\n", *rows]))
    words = [command, "desk", "--cases", "cases.csv", "--metric", "exact_match", "--resume"]
    words += ["--output-dir", command, "--concurrency", "1", gate, *map(str, flags)]
    with (
        mock.patch.object(sys, "argv", ["adk-runctx", *words]),
        mock.patch.object(signal, "signal"),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(output),
    ):
        status = run()
    expected = ("worked before fail now", "no test cases", "Not shortened")
    assert status in (0, 5) or any(map(output.getvalue().count, expected)), output.getvalue()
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
    passes("optimize", "--split", "40/0/60")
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
    return not compared("", "BREAKS", gate=NOT_WORSE)


def false_gains():
    for name, trial, cases, trials in (
        ("a tool raises for one side", lambda: compared("LOOK OUTAGE RAISES", "LOOK"), 30, TRIALS),
        ("a tool gives errors to one side", lambda: compared("LOOK OUTAGE", "LOOK"), 30, TRIALS),
        ("no gain, 30 cases", lambda: passes("optimize"), 30, JOBS),
        ("near-copies, memorized", lambda: passes("optimize", copies=4), 30, JOBS),
        ("compared on its own 30 cases", compared_on_its_own_cases, 30, TRIALS),
        ("compared on its own 60 cases", compared_on_its_own_cases, 60, JOBS),
        ("repeats raised up to 5", repeats_raised, 30, TRIALS),
    ):
        yield rate(f"{name}: falsely better", trial, cases, trials, at_most=5)


def true_gains():
    gain = {"rewrite": "GAIN"}
    job = partial(passes, "optimize")
    for cases, least in ((30, 25), (60, 60), (120, 85)):
        name = f"30 points on {cases} cases"
        yield rate(f"{name}: optimize says better", job, cases, JOBS, gain, at_least=least)
        yield rate(f"{name}: compare says better", lambda: compared("", "GAIN"), cases, JOBS)
    name, easy = "a tool called rightly: better", {"ease": lambda _: 0.9}
    yield rate(name, lambda: compared("LOOK SLOPPY", "LOOK"), 30, JOBS, easy, at_least=80)


def not_worse():
    """In both kinds of noise, a tenth of the cases flip each way between two runs."""

    def fails_unchanged():
        return not compared("", "", gate=NOT_WORSE)

    for name, ease in (
        ("all cases a little noisy", lambda _: 0.887),
        ("some cases a coin's toss", lambda chance: 0.5 if chance.random() < 0.4 else 1),
    ):
        noise = {"ease": ease}
        yield rate(f"{name}: a break fails", fails_a_break, 30, 2 * TRIALS, noise, at_least=85)
        yield rate(f"{name}: no change fails", fails_unchanged, 30, 2 * TRIALS, noise, at_most=5)


def shortening():
    """The agent passes nine cases in ten. A noisy one draws its luck again for each run."""

    def shortened():
        Path("seed.txt").write_text(f"{SEED} {'Be kind and thorough. ' * 20}")
        flags = "--prompts", "seed.txt", "--max-prompt-chars", 112
        return passes("optimize", *flags, gate=MAX_LOSS)

    def settled(chance):
        return chance.random() < 0.9

    for name, ease, least in (("steady", settled, 95), ("noisy", lambda _: 0.9, None)):
        truth = {"ease": ease, "rewrite": "Briefly."}
        yield rate(
            f"a quarter of the seed, {name}: passes", shortened, 150, 20, truth, at_least=least
        )
    for name, ease in (("at 100%", lambda _: 1), ("at 90%", lambda _: 0.9)):
        name = f"a loss of 10 points {name}: passes"
        trial = partial(compared, "", "LOSS", gate=MAX_LOSS)
        yield rate(name, trial, 90, TRIALS, {"ease": ease}, at_most=5)


def measure():
    logging.disable(logging.ERROR)
    for part in (false_gains, true_gains, not_worse, shortening):
        yield from part()
    logging.disable(logging.NOTSET)
