"""The arithmetic of stopping a vote early.

ADK's judges count yes against no. A tie is a no, and a sample that cannot be read does not vote.
"""

from __future__ import annotations

from collections.abc import Iterable


def samples_surely_needed(scores: Iterable[float | None], left: int) -> int:
    """Return the fewest further samples that could settle one question, out of `left`.

    0 means that no answers of the remaining samples could change the verdict.
    """
    votes = list(scores)
    lead = votes.count(1.0) - votes.count(0.0)
    for_a_yes = (left - lead) // 2 + 1  # so that yes wins even if all the rest say no
    for_a_no = (left + lead + 1) // 2  # so that no at least ties even if all the rest say yes
    return max(min(for_a_yes, for_a_no, left), 0)
