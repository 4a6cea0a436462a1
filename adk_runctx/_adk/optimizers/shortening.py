"""Makes GEPA work towards a candidate that fits a length limit, which it knows nothing of.

A candidate's *handicap* is a trace of a score for each of its texts that is still too long.
"""

import dataclasses
import random
from collections.abc import Callable
from typing import Any

from ..seams.gepa import Candidate

Handicap = Callable[[Candidate], float]


def apply_handicaps(adapter: Any, handicap: Handicap, is_validating: Callable[[], bool]) -> None:
    """Patch the adapter to lower a minibatch's scores by the candidate's handicap.

    GEPA skips a parent that is perfect, and drops a child that only equals its parent. With a
    handicap it does neither. The reflection is still shown the true scores.
    """
    evaluate, make_dataset = adapter.evaluate, adapter.make_reflective_dataset

    def lowered(evaluation: Any, by: float) -> Any:
        scores = [round(each - by, 12) for each in evaluation.scores]
        return dataclasses.replace(evaluation, scores=scores)

    def with_handicap(batch: list[str], candidate: Candidate, *args: Any, **named: Any) -> Any:
        evaluation = evaluate(batch, candidate, *args, **named)
        return evaluation if is_validating() else lowered(evaluation, handicap(candidate))

    adapter.evaluate = with_handicap
    adapter.make_reflective_dataset = lambda candidate, evaluation, components: make_dataset(
        candidate, lowered(evaluation, -handicap(candidate)), components
    )


class NearestToFitting:
    """GEPA's `CandidateSelector`. Until one fits, the parent is the best of those nearest to it.

    GEPA's own choice would go back to the seed for as long as that scores highest, and so never
    shorten a second text.
    """

    def __init__(self, handicap: Handicap) -> None:
        from gepa.strategies.candidate_selector import ParetoCandidateSelector

        self._handicap = handicap
        self._gepas_own = ParetoCandidateSelector(rng=random.Random(0))

    def select_candidate_idx(self, state: Any) -> int:
        scores = state.program_full_scores_val_set
        left, _, index = min(
            (self._handicap(each), -scores[index], index)
            for index, each in enumerate(state.program_candidates)
        )
        return index if left else self._gepas_own.select_candidate_idx(state)
