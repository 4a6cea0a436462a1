"""Who pays for what, when a metered model calls other metered models.

Theory of operation. A model that wraps another makes one logical call, though our code sees two:
an outer one and an inner one. They form a tree of `CallNode`s.

Calls. The first inner call *shares* the outer one's admission, and so does each fallback after
an inner call has failed. Any further inner call, as in an ensemble, is one more request, and
is admitted on its own.

Tokens. Each budget must get every reported token exactly once. So a call's usage, as one budget
sees it, is the sum of its attempts' own reports and of the inner calls that this budget did not
admit on their own. A wrapper often passes an inner report on, or the sum of several. Such a
repeat is left out.

A budget is named here by a key: a root's key, or the `Run` itself for its ledger.
"""

from __future__ import annotations

from collections.abc import Hashable

from msgspec import structs

from .._core.outcome import Outcome
from .._runtime.run import Run
from .attempt import Attempt

Budgets = frozenset[Hashable]


class CallNode:
    def __init__(self, budgets: Budgets, outer: CallNode | None, *, may_share: bool) -> None:
        """`budgets` are those that count this call, and `outer` is the call that it is made in."""
        self.is_reading = False
        """Whether the model's own code is running, as opposed to waiting for its consumer."""
        self.was_refused = False
        self.may_share = may_share
        self.has_inner_calls = False
        self._budgets = budgets
        self._attempts: dict[Attempt, list[CallNode]] = {}  # each with its inner calls
        self._last_attempt: Attempt
        self._latest_inner: CallNode | None = None

        covered: Budgets = frozenset() if outer is None else outer._adopt(self)
        self.needs_admission_from: Budgets = budgets - covered
        """The budgets that must admit this call, since no outer call's admission covers it."""
        self._covered: Budgets = budgets | covered

    def add(self, attempt: Attempt) -> None:
        self._attempts[attempt] = []
        self._last_attempt = attempt
        self._latest_inner = None

    def outcome_for(self, budget: Hashable | None) -> Outcome:
        """The last attempt's outcome, with the usage that `budget` is owed. `None` asks for all."""
        last = self._last_attempt.outcome
        if len(self._attempts) == 1 and not self.has_inner_calls:
            return last
        parts: list[Outcome] = []
        for attempt, calls in self._attempts.items():
            inner = [call for call in calls if call._attempts and call._is_seen_by(budget)]
            parts += [
                call.outcome_for(budget)
                for call in inner
                if budget not in call.needs_admission_from
            ]
            if not _repeats(attempt.outcome, [call for call in inner if call.may_share]):
                parts.append(attempt.outcome)
        outcome = last.with_usage_of(parts)
        # A model that only hands a request on leaves it to its inner call to cap it.
        if last.our_cap is None and (latest := self._latest_inner) and latest._attempts:
            return structs.replace(outcome, our_cap=latest._last_attempt.outcome.our_cap)
        return outcome

    def has_inner_call_running(self) -> bool:
        """Whether an inner call that a root did not admit on its own may still report tokens."""
        return any(
            call.needs_admission_from != call._budgets
            and (call.is_reading or call.has_inner_call_running())
            for calls in self._attempts.values()
            for call in calls
        )

    def reported_tokens(self) -> int:
        """The report that this call's consumer was given."""
        return self._last_attempt.outcome.usage.tokens

    def earlier_reports(self) -> tuple[int, ...]:
        return self._last_attempt.earlier_reports

    def _adopt(self, inner: CallNode) -> Budgets:
        """Take on an inner call. Return the budgets whose admission it shares."""
        self._attempts[self._last_attempt].append(inner)
        self.has_inner_calls = True
        is_under_other_roots = inner._budgets and inner._budgets.isdisjoint(self._covered)
        if is_under_other_roots or not inner.may_share:
            return frozenset()
        before, self._latest_inner = self._latest_inner, inner
        return self._covered if before is None or before._has_failed() else frozenset()

    def _has_failed(self) -> bool:
        if self.was_refused:  # It failed, but has no admission of its own to pass on.
            return not self.needs_admission_from
        return bool(self._attempts) and self._last_attempt.has_failed

    def _is_seen_by(self, budget: Hashable | None) -> bool:
        """A root does not see a call for which the model bound another root. A ledger does."""
        return budget is None or isinstance(budget, Run) or budget in self._budgets


def _repeats(own: Outcome, inner: list[CallNode]) -> bool:
    """Whether a model's own report only passes on what its inner calls reported."""
    if not inner:
        return False
    spent = [call.outcome_for(None).charged_tokens for call in inner]
    reported = [call.reported_tokens() for call in inner]
    on_the_way = [tokens for call in inner for tokens in call.earlier_reports()]
    tokens = own.usage.tokens
    return tokens > 0 and tokens in (*spent, sum(spent), *reported, sum(reported), *on_the_way)
