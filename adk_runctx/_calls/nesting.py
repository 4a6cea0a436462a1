"""Counts calls and tokens exactly once when a metered model calls other metered models.

A model that wraps another makes one logical call, though our code sees an outer call and an inner
call. Nested calls form a tree of `CallNode`s.

Calls. The first inner call *shares* the outer call's admission, and so does each fallback after an
inner call has failed. Any further inner call, as in an ensemble, is admitted on its own.

Tokens. For one budget, a call's usage is the sum of its attempts' own reports and of the inner
calls that the budget did not admit on their own. A wrapper often passes on an inner call's report,
or the sum of several, as its own. Such a repeated report is left out, and so is the estimate for a
wrapper that reports nothing.

A budget is identified here by a key: a root's key, or the `Run` itself for its ledger.
"""

from __future__ import annotations

from collections.abc import Hashable

from msgspec import structs

from .._core.outcome import Outcome
from .._runtime.run import Run
from .attempt import Attempt

Budgets = frozenset[Hashable]


class CallNode:
    """One call in a tree of nested calls."""

    def __init__(self, budgets: Budgets, outer: CallNode | None, *, may_share: bool) -> None:
        """`budgets` are those that count this call. `outer` is the call that it is made in."""
        self.is_running = False
        """Whether the model's code is running, and not suspended until its consumer reads on."""
        self.was_refused = False
        self.may_share = may_share
        """Whether this call may use the admission of the call that it is made in."""
        self.has_inner_calls = False
        self._budgets = budgets
        self._attempts: dict[Attempt, list[CallNode]] = {}  # each with its inner calls
        self._last_attempt: Attempt
        self._latest_inner: CallNode | None = None

        covered: Budgets = frozenset() if outer is None else outer._add_inner_call(self)
        self.needs_admission_from: Budgets = budgets - covered
        """The budgets that must admit this call, since no outer call's admission covers it."""
        self._admitted_by: Budgets = budgets | covered

    def add_attempt(self, attempt: Attempt) -> None:
        self._attempts[attempt] = []
        self._last_attempt = attempt
        self._latest_inner = None

    def outcome_for(self, budget: Hashable | None) -> Outcome:
        """Return the last attempt's outcome, with the usage that `budget` is to be charged.

        With `None`, the usage includes that of every inner call.
        """
        last = self._last_attempt.outcome
        if len(self._attempts) == 1 and not self.has_inner_calls:
            return last
        outcome = last.with_usage_of(self._outcomes_to_charge(budget))
        # A model that only forwards a request leaves the cap to its inner call.
        if last.added_cap is None and (latest := self._latest_inner) and latest._attempts:
            return structs.replace(outcome, added_cap=latest._last_attempt.outcome.added_cap)
        return outcome

    def _outcomes_to_charge(self, budget: Hashable | None) -> list[Outcome]:
        """List the attempts and inner calls whose usage `budget` is charged through this call."""
        outcomes: list[Outcome] = []
        for attempt, calls in self._attempts.items():
            inner = [call for call in calls if call._attempts and call._is_counted_by(budget)]
            sharing = [call for call in inner if budget not in call.needs_admission_from]
            outcomes += [call.outcome_for(budget) for call in sharing]
            own, wrapped = attempt.outcome, [call for call in inner if call.may_share]
            if not _repeats_inner_usage(own, wrapped):
                outcomes.append(structs.replace(own, estimated_tokens=0) if wrapped else own)
        return outcomes

    def has_inner_call_running(self) -> bool:
        """Whether an inner call that shares this call's admission may still report tokens."""
        return any(
            call.needs_admission_from != call._budgets
            and (call.is_running or call.has_inner_call_running())
            for calls in self._attempts.values()
            for call in calls
        )

    def _add_inner_call(self, inner: CallNode) -> Budgets:
        """Register an inner call. Return the budgets whose admission it shares with this call."""
        self._attempts[self._last_attempt].append(inner)
        self.has_inner_calls = True
        is_under_other_roots = inner._budgets and inner._budgets.isdisjoint(self._admitted_by)
        if is_under_other_roots or not inner.may_share:
            return frozenset()
        previous, self._latest_inner = self._latest_inner, inner
        is_first_or_fallback = previous is None or previous._passes_on_admission()
        return self._admitted_by if is_first_or_fallback else frozenset()

    def _passes_on_admission(self) -> bool:
        """Whether the next inner call is a fallback for this one, and so inherits its admission."""
        if self.was_refused:  # A call that was refused its own admission has none to pass on.
            return not self.needs_admission_from
        return bool(self._attempts) and self._last_attempt.has_failed

    def _is_counted_by(self, budget: Hashable | None) -> bool:
        """Whether `budget` counts this call. A root skips one made under a different root."""
        return budget is None or isinstance(budget, Run) or budget in self._budgets


def _repeats_inner_usage(own: Outcome, inner: list[CallNode]) -> bool:
    """Whether a model's own usage report only passes on what its inner calls reported.

    This is a guess from equal counts. After inner calls of 10 and 20 tokens, a report of 10, 20 or
    30 is a repeat, and so is a count that one of them streamed on the way.
    """
    if not inner:
        return False
    spent = [call.outcome_for(None).charged_tokens for call in inner]
    last_attempts = [call._last_attempt for call in inner]
    reported = [attempt.outcome.usage.tokens for attempt in last_attempts]
    earlier = [tokens for attempt in last_attempts for tokens in attempt.earlier_reports]
    tokens = own.usage.tokens
    return tokens > 0 and tokens in (*spent, sum(spent), *reported, sum(reported), *earlier)
