"""Works out how much of a job's limits its test needs, from the cases that the search has run.

A test's cases are chosen before any is run, so too low an estimate leaves the test unfinished, and
too high a one leaves part of the limit unused. The estimate is the mean cost of a case plus a
margin. The margin grows with how much the seed's cases differ in cost, and with how few they are.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass

from .._adk.evaluation.case_scope import CaseResult
from .._adk.prompts import prompts_of
from .._core.observer_events import CallStarted
from .._core.values import RootUsage
from .._record.receipt import Cost, RootLimits
from .._record.record import JobRecord
from .batches.case_runner import Case

MAX_SHARE_OF_A_LIMIT = 0.4
_LEAST_MARGIN = 0.1  # Some cases need a second attempt, even where all cost the same.
_STANDARD_ERRORS = 1.75
_SLACK = 1.05  # The search's last calls can take it a little past its share.
_CASES_TO_JUDGE_A_PROPOSAL = 5  # One large case must not stop the search early.
# What is kept for a costly proposal goes unused if that does not win. If it wins with the search's
# last calls, its test has up to a quarter fewer cases.
_SHARE_KEPT_FOR_A_PROPOSAL = 0.75


@dataclass
class _Sums:
    """Running sums over one candidate's cases, of their calls or of their tokens."""

    cases: int = 0
    total: int = 0
    squares: int = 0

    def add(self, cost: int) -> None:
        self.cases += 1
        self.total += cost
        self.squares += cost * cost

    def relative_error(self, new_cases: int) -> float:
        """Return the standard error with which their mean predicts that of other cases."""
        if self.cases < 2 or not self.total:
            return 0
        variance = (self.cases * self.squares / self.total**2 - 1) * self.cases / (self.cases - 1)
        return math.sqrt(variance * (1 / self.cases + 1 / new_cases))


class _Forecast:
    """Predicts a test's cost in one unit: calls or tokens."""

    def __init__(self, seed: str) -> None:
        self.sums: defaultdict[str, _Sums] = defaultdict(_Sums)  # by candidate
        self._seed = self.sums[seed]

    def cost(self, winner: str, cases: int) -> float:
        """Return what the seed and `winner` are unlikely to exceed on this many cases."""
        # A side that has no finished case is taken to cost what the other one does.
        means = [each.total / each.cases for each in (self._seed, self.sums[winner]) if each.cases]
        margin = max(_LEAST_MARGIN, _STANDARD_ERRORS * self._seed.relative_error(cases))
        return cases * (means[0] + means[-1]) * (1 + margin) if means else 0

    def cases_within(self, room: float, winner: str, most: int) -> int:
        return bisect_right(range(1, most + 1), max(room, 0), key=lambda n: self.cost(winner, n))


class TestBudget:
    """Sizes a test of at most `cases` cases, each of which runs for the seed and the winner."""

    def __init__(self, cases: int, seed: str) -> None:
        self._calls = _Forecast(seed)
        self._tokens = _Forecast(seed)
        self._cases = cases
        self._candidates: dict[str, str] = {}  # by `Case.batch_key`
        self._seed = self._latest = seed
        self._largest_reservation = 0

    def record_case(self, case: Case, result: CaseResult) -> None:
        """Learn what a case costs. Reused verdicts count, since the test's cases are new."""
        if result.error is not None:
            return
        if case.batch_key not in self._candidates:
            self._candidates[case.batch_key] = prompts_of(case.candidate).candidate
        candidate, calls = self._candidates[case.batch_key], self._calls.sums
        calls[candidate].add(result.calls + result.reused_calls)
        self._tokens.sums[candidate].add(result.tokens + result.reused_tokens)
        if calls[candidate].cases >= min(_CASES_TO_JUDGE_A_PROPOSAL, calls[self._seed].cases // 2):
            self._latest = candidate

    def observe(self, event: object) -> None:
        """Under a hard limit, the test's last request needs room for its whole reservation."""
        if isinstance(event, CallStarted) and not event.in_ledger:
            self._largest_reservation = max(self._largest_reservation, event.reserved_tokens)

    def reserve(self, record: JobRecord, limits: RootLimits) -> Cost:
        """Return what the search must leave. The candidate that it is scoring may still win."""

        def needed(forecast: _Forecast, limit: float) -> int:
            of_best, of_latest = (
                min(forecast.cost(each, self._cases) * _SLACK, limit * MAX_SHARE_OF_A_LIMIT)
                for each in (record.best_prompts.candidate, self._latest)
            )
            return math.ceil(max(of_best, of_latest * _SHARE_KEPT_FOR_A_PROPOSAL))

        return Cost(*(needed(forecast, limit) for forecast, limit in self._under(limits)))

    def affordable_cases(self, record: JobRecord, usage: RootUsage, limits: RootLimits) -> int:
        """Return on how many cases to test the best candidate, or 0 to wait for a higher limit.

        A test keeps its size for good. So it waits if what is left would more than halve it, as
        when a test is added to a job that has spent its limit.
        """
        winner, allowed, affordable = record.best_prompts.candidate, self._cases, self._cases
        tokens = usage.charged_tokens + usage.reserved_tokens + self._largest_reservation
        spent = usage.started_calls, tokens
        for (forecast, limit), used in zip(self._under(limits), spent, strict=True):
            allowed = forecast.cases_within(limit * MAX_SHARE_OF_A_LIMIT, winner, allowed)
            affordable = forecast.cases_within(limit - used, winner, affordable)
        return min(allowed, affordable) if affordable >= allowed / 2 else 0

    def _under(self, limits: RootLimits) -> list[tuple[_Forecast, float]]:
        pairs = (self._calls, limits.max_total_calls), (self._tokens, limits.max_total_tokens)
        return [(each, math.inf if limit is None else max(limit, 0)) for each, limit in pairs]
