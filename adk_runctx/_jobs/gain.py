"""How large a gain is, and whether chance could explain it.

Why this method is right. Both prompts ran the same cases, so we take each case's difference, and a
case's own difficulty cancels out. The cases are a sample of those that users will bring. So the
uncertainty is that of a mean over cases, which holds the luck of each run as well as the luck of
which cases were picked. Running a case again only sharpens its one difference.

The plain normal interval of that mean is far too narrow for a few cases: three wins in three have
no spread at all. And a prompt that gains a little on most cases may lose everything on a rare one,
which this sample happens to lack. So we first add made-up cases, as Agresti and Coull do for a
proportion: a tie, some that gain the whole range of the scores, and as many that lose it. The surer
we must be, the rarer the loss to allow for, so there are z * z / 3 of each. That is the least round
figure that keeps false gains under 1 in 20 on such scores. They fade as the real cases grow.

A search reports the best of several candidates, and any one of them could have been the lucky one.
So the 2.5% chance of claiming too much is split among them (Bonferroni's correction), which holds
however their scores are related. Picking the best never hides a gain, so the upper end stays.

What no formula can allow for is that a search builds on its earlier winners, and so adapts to its
validation cases. Only a comparison on other cases is free of that.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean
from typing import Literal

from msgspec import Struct

_EACH_TAIL = 0.025


class Gain(Struct, frozen=True, kw_only=True):
    """How much higher one agent scored than another, on the same cases."""

    difference: float
    """The mean over those cases."""
    low: float
    """With `high`, a 95% interval for the difference over all possible cases."""
    high: float
    cases: int
    """How many it rests on. Cases with the same input count as one."""
    verdict: Literal["better", "worse", "unclear"]
    """It is `unclear` if the interval holds 0, or if the candidate's search saw every case."""


def gain_of(
    pairs: Sequence[tuple[float, float]], *, picked_from: int = 1, scores_seen: Iterable[float] = ()
) -> Gain | None:
    """Return the gain over `pairs` of scores before and after, for the best of `picked_from`.

    If the pairs are averages, `scores_seen` has the single scores, which show their true range.
    """
    if not pairs:
        return None
    # The range includes 0, since a case can fail outright even if none of these did.
    scores = [0, *scores_seen, *(score for pair in pairs for score in pair)]
    is_from_0_to_1 = min(scores) >= 0 and max(scores) <= 1
    span = max(max(scores) - min(scores), 1)
    # In units of the span, so that no square can overflow.
    differences = [(after - before) / span for before, after in pairs]
    low = _interval_bound(differences, _EACH_TAIL / picked_from)
    high = _interval_bound(differences, 1 - _EACH_TAIL)
    if is_from_0_to_1:
        low, high = max(low, -1), min(high, 1)
    return Gain(
        difference=fmean(differences) * span,
        low=float(low * span),
        high=float(high * span),
        cases=len(pairs),
        verdict="better" if low > 0 else "worse" if high < 0 else "unclear",
    )


def _interval_bound(differences: list[float], quantile: float) -> float:
    z = NormalDist().inv_cdf(quantile)
    values, weights = [*differences, 0, 1, -1], [1] * len(differences) + [1, z * z / 3, z * z / 3]
    middle = fmean(values, weights)
    variance = fmean([(each - middle) ** 2 for each in values], weights)
    return middle + z * math.sqrt(variance / sum(weights))
