"""How large a gain is, and whether chance could explain it.

Why this method is right. Both prompts ran the same cases, so we take each case's difference, and a
case's own difficulty cancels out. The cases are a sample of those that users will bring. So the
uncertainty is that of a mean over cases, which holds the luck of each run as well as the luck of
which cases were picked. Running a case again only sharpens its one difference.

The plain normal interval of that mean is far too narrow for a few cases: three wins in three have
no spread at all. So we first add made-up cases, two in all: half a case that gains the whole range
of the scores, half a case that loses it, and one tie. For pass-or-fail scores that is Agresti and
Min's interval for paired proportions. It fades as the real cases grow in number.

A search reports the best of several candidates, and any one of them could have been the lucky one.
So the 2.5% chance of claiming too much is split among them (Bonferroni's correction), which holds
however their scores are related. Picking the best never hides a gain, so the upper end stays.

What no formula can allow for is that a search builds on its earlier winners, and so adapts to its
validation cases. Only a comparison on other cases is free of that.
"""

# Annotations are not postponed here: msgspec would look them up in the public module.
import math
from collections.abc import Sequence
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
    verdict: Literal["better", "worse", "unclear"]
    """It is `unclear` if the interval holds 0."""


def gain_of(pairs: Sequence[tuple[float, float]], *, picked_from: int = 1) -> Gain | None:
    """Each pair is one case's score before and after. With none there is no gain to speak of."""
    if not pairs:
        return None
    scores = [score for pair in pairs for score in pair]
    is_from_0_to_1 = min(scores) >= 0 and max(scores) <= 1
    span = max(max(scores) - min(scores), 1)
    # In units of the span, so that no square can overflow.
    differences = [(after - before) / span for before, after in pairs]
    values, weights = [*differences, 1, -1, 0], [1] * len(pairs) + [0.5, 0.5, 1]
    middle = fmean(values, weights)
    error = math.sqrt(fmean([(each - middle) ** 2 for each in values], weights) / sum(weights))
    low = middle + NormalDist().inv_cdf(_EACH_TAIL / picked_from) * error
    high = middle - NormalDist().inv_cdf(_EACH_TAIL) * error
    if is_from_0_to_1:
        low, high = max(low, -1), min(high, 1)
    return Gain(
        difference=fmean(differences) * span,
        low=float(low * span),
        high=float(high * span),
        cases=len(pairs),
        verdict="better" if low > 0 else "worse" if high < 0 else "unclear",
    )
