"""How often a verdict is wrong, and how often it finds a true gain, through real jobs."""

import asyncio
import itertools
import logging
import random
from statistics import mean

from adk_runctx._jobs.gain import gain_of

from .harness import figure
from .noisy_task import Noise

# Cases, candidates, and how many searches are run for each of the four kinds of noise.
SEARCHES = [
    (8, 1, 50),
    (8, 20, 15),
    (30, 1, 50),
    (30, 10, 15),
    (100, 5, 10),
    (300, 1, 10),
    (300, 20, 3),
]
COMPARISONS = [(8, 100), (30, 50), (100, 25), (300, 12)]
KINDS = list(itertools.product([False, True], repeat=2))  # graded or not, fixed luck or not
TRUE_GAIN = 0.3


def share(name, outcomes, **threshold):
    return figure(f"{name} (of {len(outcomes)})", "%", [100 * mean(outcomes)], **threshold)


def says_better(receipt):
    return receipt.gain is not None and receipt.gain.verdict == "better"


async def searches():
    figures = []
    for cases, candidates, trials in SEARCHES:
        for gain, label in ((0, "falsely better"), (TRUE_GAIN, "gain found")):
            outcomes = [
                says_better(await Noise(*kind, gain).search(cases, candidates, trial))
                for kind in KINDS
                for trial in range(trials if gain == 0 else max(trials // 3, 1))
            ]
            name = f"{cases} cases, {candidates} candidates: {label}"
            figures.append(share(name, outcomes, **{} if gain else {"at_most": 5}))
    return figures


async def comparisons():
    figures = []
    for cases, trials in COMPARISONS:
        gains = [
            (true, (await Noise(*kind, true).comparison(cases, 1 + trial % 3, trial)).gain)
            for kind in KINDS
            for true in (0, TRUE_GAIN)
            for trial in range(trials)
        ]
        held = [gain.low <= true <= gain.high for true, gain in gains]
        figures.append(share(f"{cases} cases: interval holds the truth", held, at_least=93))
        found = [gain.verdict == "better" for true, gain in gains if true]
        figures.append(share(f"{cases} cases: comparison finds the gain", found))
    return figures


def cases_needed(gain, lost):
    """The fewest cases at which 4 comparisons in 5 say "better". `lost` of them go from 1 to 0."""
    chance, outcomes = random.Random(0), [(0, 1), (1, 0), (1, 1)]

    def says_better(cases):
        pairs = chance.choices(outcomes, [lost + gain, lost, 1 - 2 * lost - gain], k=cases)
        return gain_of(pairs).verdict == "better"

    sizes = (int(float(f"{10 * 1.1**step:.2g}")) for step in itertools.count())
    return next(cases for cases in sizes if mean(says_better(cases) for _ in range(400)) >= 0.8)


def measure():
    logging.disable(logging.WARNING)
    yield from asyncio.run(searches())
    yield from asyncio.run(comparisons())
    logging.disable(logging.NOTSET)
    for gain, lost in itertools.product((0.05, 0.1, 0.2, 0.3), (0.05, 0.15)):
        name = f"cases to see {gain:.0%}, where {lost:.0%} get worse"
        yield figure(name, "cases", [cases_needed(gain, lost)])
