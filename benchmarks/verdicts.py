"""How often a verdict is wrong, and how often it finds a true gain, through real jobs."""

import asyncio
import itertools
import logging
import math
import random
from functools import partial
from statistics import mean

from adk_runctx._record.gain import gain_of

from .harness import figure, seconds_each, worst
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
COMPARISONS = [(8, 50), (30, 25), (100, 10), (300, 5)]
KINDS = list(itertools.product([False, True], repeat=2))  # graded or not, fixed luck or not
TRUE_GAIN = 0.3
TRIALS = 1000


def share(name, outcomes, **threshold):
    return figure(f"{name} (of {len(outcomes)})", "%", [100 * mean(outcomes)], **threshold)


def says_better(receipt):
    return receipt.gain is not None and receipt.gain.verdict == "better"


async def searches():
    falsely = []
    for cases, candidates, trials in SEARCHES:
        for kind, trial in itertools.product(KINDS, range(trials)):
            falsely.append(says_better(await Noise(*kind).search(cases, candidates, trial)))
    return [share("real searches: falsely better", falsely, at_most=5)]


async def comparisons():
    held = []
    for (cases, trials), kind, true in itertools.product(COMPARISONS, KINDS, (0, TRUE_GAIN)):
        for trial in range(trials):
            gain = (await Noise(*kind, true).comparison(cases, 1 + trial % 3, trial)).gain
            held.append(gain.low <= true <= gain.high)
    return [share("real comparisons: interval holds the truth", held, at_least=93)]


def by_size(cases, candidates):
    """Real jobs are too slow to tell 3% from 5% at each size. Of two kinds, the worse counts."""

    def rates(true, test):
        for noise in Noise(is_graded=False, gain=true), Noise(is_graded=True, gain=true):
            gains = (noise.gain_without_a_job(cases, candidates, n) for n in range(TRIALS))
            yield 100 * mean(map(test, gains))

    def is_better(gain):
        return gain.verdict == "better"

    name = f"{cases} cases, {candidates} candidates"
    yield figure(f"{name}: falsely better", "%", [max(rates(0, is_better))], at_most=5)
    yield figure(f"{name}: gain found", "%", [min(rates(TRUE_GAIN, is_better))])


def cases_needed(gain, lost):
    """The fewest cases at which 4 comparisons in 5 say "better". `lost` of them go from 1 to 0."""
    chance, outcomes = random.Random(0), [(0, 1), (1, 0), (1, 1)]

    def says_better(cases):
        pairs = chance.choices(outcomes, [lost + gain, lost, 1 - 2 * lost - gain], k=cases)
        return gain_of(pairs).verdict == "better"

    sizes = (int(float(f"{10 * 1.1**step:.2g}")) for step in itertools.count())
    return next(cases for cases in sizes if mean(says_better(cases) for _ in range(400)) >= 0.8)


def least_exact_coverage(cases):
    """A share of up to 95% of all cases go from 0 to 1, and no other case changes."""
    gains = [gain_of([(0, 1)] * won + [(0, 0)] * (cases - won)) for won in range(cases + 1)]

    def coverage(true):
        return sum(
            math.comb(cases, won) * true**won * (1 - true) ** (cases - won)
            for won, gain in enumerate(gains)
            if gain.low <= true <= gain.high
        )

    return min(coverage(percent / 100) for percent in range(1, 96))


# Each draws one case's scores, and has the true mean of their difference.
SCORES = {
    "pass or fail": (lambda c: (float(c.random() < 0.5), float(c.random() < 0.8)), 0.3),
    "a gain of 95 points": (lambda c: (float(c.random() < 0.02), float(c.random() < 0.97)), 0.95),
    "skewed": (lambda c: (c.random() ** 4, c.random() ** 9), -0.1),
    "rare zeros": (lambda c: (0.9, float(c.random() < 0.9)), 0),
}


def simulated_coverage(cases, kind):
    (draw, true), chance = SCORES[kind], random.Random(f"{cases} {kind}")
    gains = (gain_of([draw(chance) for _ in range(cases)]) for _ in range(TRIALS))
    return mean(gain.low <= true <= gain.high for gain in gains)


def intervals():
    for cases in (3, 5, 12, 30, 100, 300):
        exact = 100 * least_exact_coverage(cases)
        yield figure(f"{cases} cases: least exact coverage", "%", [exact], at_least=95)
        for kind in SCORES:  # The threshold allows for two standard errors of the simulation.
            held = 100 * simulated_coverage(cases, kind)
            yield figure(f"{cases} cases, {kind}: coverage", "%", [held], at_least=93.6)
    chance, seconds = random.Random(0), []
    for draw, _ in SCORES.values():
        pairs = [draw(chance) for _ in range(50_000)]
        seconds.append(seconds_each(partial(gain_of, pairs), 1))
    yield worst("the interval on 50,000 cases", "s", seconds, at_most=1)


def measure():
    logging.disable(logging.WARNING)
    yield from asyncio.run(searches())
    yield from asyncio.run(comparisons())
    logging.disable(logging.NOTSET)
    for cases, candidates in itertools.product((8, 30, 100, 300), (1, 20)):
        yield from by_size(cases, candidates)
    yield from intervals()
    for gain, lost in itertools.product((0.05, 0.1, 0.2, 0.3), (0.05, 0.15)):
        name = f"cases to see {gain:.0%}, where {lost:.0%} get worse"
        yield figure(name, "cases", [cases_needed(gain, lost)])
