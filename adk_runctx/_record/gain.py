"""How large a gain is, and whether chance could explain it.

Both prompts ran the same cases, so we take each case's difference, and a case's own difficulty
cancels out. The cases are a sample of those that users will bring. So the uncertainty is that of a
mean over cases, which holds the luck of each run as well as the luck of which cases were picked.
Running a case again only sharpens its one difference.

A normal interval of that mean is too narrow for few cases, large gains and skewed scores. Gaffke's
bound assumes only the scores' range. For the lower end, it adds one case that loses the whole
range, weighs all the cases by a draw from the flat Dirichlet distribution, and takes the 2.5%
quantile of the weighted mean. The upper end mirrors it. We compute that quantile and do not
simulate it, so it has no noise of its own, however small the tail.

A search reports the best of several candidates, and any one of them could have been the lucky one.
So the 2.5% chance of claiming too much is split among them (Bonferroni's correction), which holds
however their scores are related. Picking the best never hides a gain, so the upper end stays.
"""

import cmath
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Literal

from msgspec import Struct

_EACH_TAIL = 0.025
_GRID_STEPS = 64

_Counts = tuple[tuple[float, float], ...]
"""Values from -1 to 1, each with the number of cases that have it."""


class Gain(Struct, frozen=True, kw_only=True):
    """How much higher one agent scored than another, on the same cases."""

    difference: float
    """The mean over those cases."""
    low: float
    """With `high`, a 95% interval for the difference over all possible cases."""
    high: float
    cases: int
    """How many it rests on. Copies and near-copies of a case count as one."""
    verdict: Literal["better", "worse", "unclear"]
    """It is `unclear` if the interval holds 0, or if something else may explain the gain."""


def gain_of(
    pairs: Sequence[tuple[float, float]], *, picked_from: int = 1, scores_seen: Iterable[float] = ()
) -> Gain | None:
    """Return the gain over `pairs` of scores before and after, for the best of `picked_from`.

    If the pairs are averages, `scores_seen` has the single scores, which show their true range.
    """
    if not pairs:
        return None
    span = span_of([*scores_seen, *(score for pair in pairs for score in pair)])
    differences = [(after - before) / span for before, after in pairs]
    counts = _counts_of(differences)
    low = _lower_bound(counts, _EACH_TAIL / picked_from)
    high = -_lower_bound(tuple((-value, count) for value, count in counts), _EACH_TAIL)
    return Gain(
        difference=fmean(differences) * span,
        low=float(low * span),
        high=float(high * span),
        cases=len(pairs),
        verdict="better" if low > 0 else "worse" if high < 0 else "unclear",
    )


def is_usually_clear(pairs: Sequence[tuple[float, float]]) -> bool:
    """Whether 4 in 5 comparisons of this size, with this true gain, would say better or worse."""
    if (gain := gain_of(pairs)) is None:
        return False
    # The interval reaches 1.96 standard errors, and 4 results in 5 fall short by at most 0.84.
    reach = abs(gain.difference - (gain.low if gain.difference > 0 else gain.high))
    return abs(gain.difference) > reach * (1.96 + 0.84) / 1.96


def interval_of(scores: Sequence[float]) -> tuple[float, float]:
    """Return a 95% interval for the mean of one side's scores, which lie from 0 to 1.

    On scores that pass or fail, it is Clopper and Pearson's.
    """
    low, flipped = (
        _lower_bound(_counts_of([sign * (2 * each - 1) for each in scores]), _EACH_TAIL)
        for sign in (1, -1)
    )
    return (1 + low) / 2, (1 - flipped) / 2


def span_of(scores: Sequence[float]) -> float:
    """Return the size of the scores' range, which is 0 to 1, widened to the scores seen."""
    return max([1, *scores]) - min([0, *scores])


def _counts_of(values: list[float]) -> _Counts:
    """Count equal values. If many differ, share each between the two nearest points of a grid.

    That keeps the mean and adds a little spread, so it can only widen the interval.
    """
    if len(counts := Counter(map(float, values))) <= _GRID_STEPS:
        return tuple(sorted(counts.items()))
    lowest = min(counts)
    step = (max(counts) - lowest) / _GRID_STEPS
    shares: defaultdict[float, float] = defaultdict(float)
    for value, count in sorted(counts.items()):
        below, part = divmod((value - lowest) / step, 1)
        shares[lowest + below * step] += count * (1 - part)
        shares[lowest + (below + 1) * step] += count * part
    return tuple(shares.items())


@functools.lru_cache(maxsize=256)  # A result shows the same gain in several places.
def _lower_bound(counts: _Counts, tail: float) -> float:
    counts = (*counts, (-1, 1))
    size = sum(count for _, count in counts)
    middle = sum(value * count for value, count in counts) / size
    variance = sum((value - middle) ** 2 * count for value, count in counts) / size
    if (spread := math.sqrt(variance / (size + 1))) < 1e-9:
        return -1

    def excess(bound: float) -> float:
        """The chance's logarithm is nearly a straight line, so its root is found in a few steps."""
        chance = _chance_of_a_negative_sum([(value - bound, count) for value, count in counts])
        return math.log(max(chance / tail, 1e-3))

    # The distribution is log-concave, so its tail falls at least as fast as an exponential one.
    lowest = max(middle - spread * (1 - math.log(tail)), -1)
    return lowest if excess(lowest) >= 0 else _root_of(excess, lowest, middle)


def _chance_of_a_negative_sum(terms: list[tuple[float, float]]) -> float:
    """Each term is a factor, and the shape of the gamma variable that it multiplies.

    Dirichlet weights are such variables divided by their sum, which changes no sign. This inverts
    the sum's characteristic function by Davies's method (1973). A trace of normal noise ends the
    series early, and can only widen the interval.
    """
    deviation = math.sqrt(sum(shape * factor**2 for factor, shape in terms))
    step = 2 * math.pi / (abs(sum(shape * factor for factor, shape in terms)) + 25 * deviation)
    chance = 0.5
    for index in itertools.count(0.5):
        point = index * step
        exponent = sum(shape * cmath.log(complex(1, -point * factor)) for factor, shape in terms)
        term = cmath.exp(-exponent - (point * deviation / 100) ** 2 / 2) / (math.pi * index)
        chance -= term.imag
        if abs(term) < 1e-10:
            break
    return chance


def _root_of(rising: Callable[[float], float], left: float, right: float) -> float:
    """Find where a function crosses 0, by the Illinois method."""
    at_left, at_right = rising(left), rising(right)
    for _ in range(60):
        if abs(at_right) < 1e-6:
            break
        guess = (left * at_right - right * at_left) / (at_right - at_left)
        if (at_guess := rising(guess)) * at_right < 0:
            left, at_left = right, at_right
        else:
            at_left /= 2
        right, at_right = guess, at_guess
    return right
