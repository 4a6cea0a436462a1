"""Watches what a search's cases cost, to leave enough for the test and to advise on limits."""

import math

from .._adk.evaluation.case_scope import CaseResult
from .._record.spend import Cost, cost_of
from .._runtime.log import logger
from .batches.case_runner import Case
from .budget_for_test import MAX_SHARE_OF_A_LIMIT, TestBudget
from .estimator import CostEstimator
from .search_work import SearchWork
from .session import Session


class SearchCosts:
    """Is told of each case of the search, whether that was run or replayed."""

    def __init__(self, session: Session, work: SearchWork) -> None:
        self._session = session
        self._record = record = work.record
        self._limits = session.settings.limits
        self._has_warned = False
        self._estimator = CostEstimator(work.size, record, work.examples.block)
        self.test = TestBudget(len(record.test_ids), record.seed_prompts.candidate)
        session.observers += (self.test.observe,)

    def add(self, case: Case, result: CaseResult) -> None:
        if self._record.test_ids:
            self.test.record_case(case, result)
            self._session.budget.hold_back(self._of_the_test())
        if self._estimator.add(result) and len(self._record.candidates) == 1:
            self._warn_if_a_limit_is_too_low()

    def next_candidate(self) -> Cost | None:
        """Return by how much to raise the limits for one more validated candidate, and its test.

        A test that was cut to its share of a limit grows with that limit.
        """
        if (search := self._estimator.next_candidate(self._record)) is None:
            return None
        history, test, share = (
            self._session.storage.history,
            self._of_the_test(),
            MAX_SHARE_OF_A_LIMIT,
        )
        before_the_test = cost_of(history.spend.rows()) + Cost(0, history.estimated_tokens) + search

        def raised(cost: int, limit: int | None, rest: int) -> int:
            was_cut = limit is not None and cost >= limit * share
            return max(cost, math.ceil(rest * share / (1 - share))) if cost and was_cut else cost

        return search + Cost(
            raised(test.calls, self._limits.max_total_calls, before_the_test.calls),
            raised(test.tokens, self._limits.max_total_tokens, before_the_test.tokens),
        )

    def _of_the_test(self) -> Cost:
        limits = self._session.budget.limits_in_sight
        return self.test.reserve(self._record, limits) if self._record.test_ids else Cost()

    def _warn_if_a_limit_is_too_low(self) -> None:
        """Warn, once, if a limit cannot pay for the seed, one validated candidate and the test."""
        estimate = self._estimator.estimate()
        if estimate is None or self._has_warned:
            return
        needed = estimate.seed + estimate.candidate + self._of_the_test()
        and_test = " and testing it" if self._record.test_ids else ""
        for unit, need, limit in (
            ("calls", needed.calls, self._limits.max_total_calls),
            ("tokens", needed.tokens, self._limits.max_total_tokens),
        ):
            if limit is not None and limit < need:
                self._has_warned = True
                logger.warning(
                    f"max_total_{unit} is {limit:,}, but scoring the seed and validating one "
                    f"candidate{and_test} takes about {need:,} {unit}, if no verdict is reused"
                )
