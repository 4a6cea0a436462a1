"""Works out how much of a job's limits its test needs, from the cases that the search has run."""

import math
from collections import defaultdict

from .._adk.evaluation.case_scope import CaseResult
from .._adk.prompts import prompts_of
from .._core.observer_events import CallStarted
from .._core.values import RootUsage
from .cases.case_runner import Case
from .receipt import Cost, RootLimits
from .record import JobRecord

MAX_SHARE_OF_A_LIMIT = 0.4
_MARGIN = 1.1  # Test cases differ from the cases seen so far, and some need a second attempt.
_SLACK = 1.05  # The search's last calls can take it a little past its share.


class TestBudget:
    """Sizes a test of at most `cases` cases, each of which runs for the seed and the winner."""

    def __init__(self, limits: RootLimits, cases: int) -> None:
        self._limits = limits.max_total_calls, limits.max_total_tokens
        self._cases = cases
        # By candidate: its cases so far, and their calls and tokens.
        self._totals: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0, 0])
        self._candidates: dict[str, str] = {}  # by `Case.batch_key`
        self._latest = ""
        self._largest_reservation = 0

    def record_case(self, case: Case, result: CaseResult) -> None:
        """Learn what a case costs. Reused verdicts count, since the test's cases are new."""
        if result.error is not None:
            return
        if case.batch_key not in self._candidates:
            self._candidates[case.batch_key] = prompts_of(case.candidate).candidate
        self._latest = self._candidates[case.batch_key]
        totals = self._totals[self._latest]
        totals[0] += 1
        totals[1] += result.calls + result.reused_calls
        totals[2] += result.tokens + result.reused_tokens

    def observe(self, event: object) -> None:
        """Under a hard limit, the test's last request needs room for its whole reservation."""
        if isinstance(event, CallStarted) and not event.in_ledger:
            self._largest_reservation = max(self._largest_reservation, event.reserved_tokens)

    def reserve(self, record: JobRecord) -> Cost:
        """Return what the search must leave. The candidate that it is scoring may still win."""
        of_best = self._pair_cost(record, record.best_prompts.candidate)
        of_latest = self._pair_cost(record, self._latest)
        needs = (max(pair) * self._cases * _SLACK for pair in zip(of_best, of_latest, strict=True))
        allowed = (
            need if limit is None else min(need, limit * MAX_SHARE_OF_A_LIMIT)
            for need, limit in zip(needs, self._limits, strict=True)
        )
        return Cost(*map(math.ceil, allowed))

    def affordable_cases(self, record: JobRecord, usage: RootUsage) -> int:
        """Return on how many cases the best candidate can be tested with what is left."""
        tokens_used = usage.charged_tokens + usage.reserved_tokens + self._largest_reservation
        used = usage.started_calls, tokens_used
        pair = self._pair_cost(record, record.best_prompts.candidate)
        cases = self._cases
        for limit, spent, cost in zip(self._limits, used, pair, strict=True):
            if limit is not None and cost:
                room = min(limit * MAX_SHARE_OF_A_LIMIT, limit - spent)
                cases = min(cases, int(room / cost))
        return max(cases, 0)

    def _pair_cost(self, record: JobRecord, winner: str) -> tuple[float, float]:
        """Return the calls and the tokens of one test case, for the seed and this candidate."""
        known = [self._totals.get(each) for each in (record.seed_prompts.candidate, winner)]
        # A side that has no finished case is taken to cost what the latest candidate does.
        sides = [each or self._totals.get(self._latest) or [1, 0, 0] for each in known]
        calls = sum(calls / cases for cases, calls, _ in sides)
        tokens = sum(tokens / cases for cases, _, tokens in sides)
        return calls * _MARGIN, tokens * _MARGIN
