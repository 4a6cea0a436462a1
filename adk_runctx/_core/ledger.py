"""The state machine of one run: its calls, its limits, and which ending wins.

Theory of operation. A run only ever moves forward:

    new --attach--> running --decide--> ended --seal--> sealed

While it is running, `admit` opens calls. `settle` closes them, also after the run has ended,
since a call that was paid for must still be recorded. `seal` closes whatever is still open, and
after it nothing changes.

Several things can want to end a run at once. `decide` alone chooses among them, in this order:
an ending already recorded, a pending cancel, a failure, a budget.

The ledger takes no lock, reads no clock and calls no observer. It returns an ending instead of
raising it. `Run`, one layer above, adds the lock, the clock, the observers and the raising.
"""

import anyio

from . import endings
from .endings import COMPLETED, Ending
from .errors import RunContextMisuseError
from .faults import fault_of
from .handles import ModelCallHandle, open_event, settled_event
from .outcome import Outcome
from .values import (
    CallStatus,
    ModelCallEvent,
    OptimizationBudgets,
    OptimizationRunSnapshot,
    TokenBudgetStatus,
    UsageCoverage,
)

# A `CapacityLimiter` remembers each borrower, so one that held the whole call limit would grow
# with the run. Each limiter holds this many slots, and is replaced when they are used up.
_SLOTS_PER_LIMITER = 256

_CALL_COMPLETED = CallStatus.COMPLETED  # An enum lookup would show in the overhead of a call.


class Ledger:
    """The calls, limits and ending of one run."""

    def __init__(self, run_id: str, budgets: OptimizationBudgets) -> None:
        self._run_id = run_id
        self._budgets = budgets
        self._slots: anyio.CapacityLimiter  # built at attachment
        self._slots_end = 0  # how many calls will have started when that limiter is used up

        # An open call is stored as its handle until a snapshot needs its event.
        self._events: list[ModelCallEvent | ModelCallHandle] = []
        self._open: dict[ModelCallHandle, int] = {}  # each with its index among the events
        self.closed_by_seal: frozenset[ModelCallHandle] = frozenset()
        """The calls that were still open when the run was sealed."""
        self._tokens = 0
        self._unverified = {UsageCoverage.PARTIAL: 0, UsageCoverage.UNREPORTED: 0}
        self._may_have_spent_more = False

        self._cancel_reason: str | None = None
        self._over_token_limit: Ending | None = None  # an ending that `decide` has yet to record
        self.ending: Ending | None = None
        self._instead_of_success: Ending | None = None
        self.survives_provider_errors = False
        """While true, a provider error ends the run only if its fault is fatal."""
        self.is_attached = False
        self.is_sealed = False

    @property
    def cancel_reason(self) -> str | None:
        # A signal handler can slip a request in between the decision to complete and the seal.
        return None if self.ending is COMPLETED else self._cancel_reason

    def attach(self) -> None:
        """Start the run. Call this in an event loop, so that anyio can pick the backend."""
        self._renew_slots(anyio.CapacityLimiter)
        self.is_attached = True

    def request_cancel(self, reason: str) -> None:
        """Note a request to cancel. The first reason is kept, and `decide` acts on it."""
        if not self.is_sealed:
            self._cancel_reason = self._cancel_reason or reason

    def forbid_success(self, instead: Ending) -> None:
        """Make a run that would otherwise complete end with `instead`."""
        self._instead_of_success = instead

    def decide(self, proposed: Ending | None = None) -> Ending | None:
        """Return the run's ending, if it has one now, and record it. `proposed` is a candidate."""
        self.require_attached()
        if self.ending is None:
            reason = self._cancel_reason
            self.ending = (
                endings.cancelled(reason) if reason else proposed or self._over_token_limit
            )
        return self.ending

    def refusal(self) -> Ending | None:
        """Return the ending that a call would be refused with now, without taking a slot."""
        if self.ending is COMPLETED:
            raise RunContextMisuseError("the run has completed, so it admits no more calls")
        limit = None
        if self._budgets.max_model_calls == len(self._events):
            limit = endings.out_of_calls(len(self._events))
        elif self._budgets.max_provider_reported_tokens == 0:
            limit = endings.no_tokens()
        return self.decide(self._over_token_limit or limit)

    def admit(self, stage: str, model: str | None, now: float) -> ModelCallHandle | Ending:
        """Open a call, or return the ending that refuses it."""
        index = len(self._events)
        is_stopping = self.ending or self._cancel_reason or self._over_token_limit
        if is_stopping or index == self._slots_end:
            if refusal := self.refusal():
                return refusal
            # Reuse the backend's class: anyio cannot pick one in a thread with no event loop.
            self._renew_slots(type(self._slots))
        # Never released: a slot stands for a call that started, not for one in flight.
        self._slots.acquire_on_behalf_of_nowait(index)
        handle = ModelCallHandle(index + 1, stage, model, now)
        self._events += (handle,)  # Unlike append(), this gives a signal handler no turn.
        self._open[handle] = index
        return handle

    def settle(
        self, handle: ModelCallHandle, call: ModelCallEvent, outcome: Outcome
    ) -> Ending | None:
        """Close an open call with its event. Return the ending that its caller must get."""
        try:
            del self._open[handle]
        except KeyError:
            self.require_attached()
            raise RunContextMisuseError(
                f"the handle of call {call.sequence} was settled before, "
                "or belongs to another run context"
            ) from None
        self._events[call.sequence - 1] = call
        if call.total_tokens:
            self._tokens += call.total_tokens
            limit = self._budgets.max_provider_reported_tokens
            if limit is not None and self._tokens > limit and self._over_token_limit is None:
                self._over_token_limit = endings.out_of_tokens(limit, self._tokens, call.sequence)
        else:
            self._unverified[call.usage_coverage or UsageCoverage.UNREPORTED] += 1
        if outcome.usage_is_lower_bound:
            self._may_have_spent_more = True

        if call.status is _CALL_COMPLETED:
            if self._budgets.require_verified_usage and not outcome.is_verified:
                return self.decide(endings.unverified(call.sequence))
            is_stopping = self.ending or self._cancel_reason or self._over_token_limit
            return self.decide() if is_stopping else None
        return self._decide_after_failure(call, outcome)

    def _decide_after_failure(self, call: ModelCallEvent, outcome: Outcome) -> Ending | None:
        """Return the ending, if any, after a call that failed, was aborted or was cancelled."""
        if call.status is not CallStatus.PROVIDER_ERROR:
            self._may_have_spent_more = True
        elif self.survives_provider_errors and not _is_fatal(outcome):
            return self.decide()
        if call.status is not CallStatus.CANCELLED:
            return self.decide(endings.call_failed(call, outcome))
        # A native cancel reaches the call before it reaches the run, and must take precedence
        # over the token limit. So unless a cancel is already pending, nothing is decided yet.
        if self._cancel_reason is not None:
            self.decide()
        return None

    def seal(self, proposed: Ending | None, now: float) -> tuple[Ending, list[ModelCallEvent]]:
        """Fix the ending and close the calls still open. Return the ending and their events."""
        if proposed is None and self._open:
            proposed = endings.left_open(len(self._open))
        ending = self.ending = self.decide(proposed) or self._instead_of_success or COMPLETED
        if self.is_sealed:
            return ending, []
        self.is_sealed = True
        outcome = Outcome(CallStatus.CANCELLED if self._cancel_reason else CallStatus.ABORTED)
        closed = [settled_event(handle, now, outcome) for handle in self._open]
        for event in closed:
            self._events[event.sequence - 1] = event
        self._unverified[UsageCoverage.UNREPORTED] += len(closed)
        self.closed_by_seal, self._open = frozenset(self._open), {}
        return ending, closed

    def snapshot(self) -> OptimizationRunSnapshot:
        events = self._events
        for handle, index in self._open.items():
            if events[index] is handle:
                events[index] = open_event(handle)
        settled = len(events) - len(self._open)
        ending = self.ending or COMPLETED  # All the details of COMPLETED are None.
        return OptimizationRunSnapshot(
            run_id=self._run_id,
            run_status=None if self.ending is None else ending.status,
            budgets=self._budgets,
            events=tuple(events),  # type: ignore[arg-type]
            started_calls=len(events),
            settled_calls=settled,
            verified_total_tokens=self._tokens,
            usage_coverage=self._coverage(settled),
            token_budget_status=self._token_budget_status(),
            exceeded_limit=ending.exceeded_limit,
            terminal_sequence=ending.sequence,
            terminal_error_code=ending.error_code,
            terminal_error_type=ending.error_type,
            cancel_requested=self.cancel_reason is not None,
            cancel_reason=self.cancel_reason,
        )

    def require_attached(self) -> None:
        if not self.is_attached:
            raise RunContextMisuseError("the run context is not attached: call attach() first")

    def _renew_slots(self, limiter_class: type[anyio.CapacityLimiter]) -> None:
        """Replace the limiter with one that holds the next share of the call limit."""
        started, limit = len(self._events), self._budgets.max_model_calls
        share = _SLOTS_PER_LIMITER if limit is None else min(limit - started, _SLOTS_PER_LIMITER)
        if self._budgets.max_provider_reported_tokens == 0:
            share = 0
        self._slots, self._slots_end = limiter_class(share), started + share

    def _coverage(self, settled: int) -> UsageCoverage | None:
        if not settled:
            return None
        if not any(self._unverified.values()):
            return UsageCoverage.VERIFIED
        if self._unverified[UsageCoverage.UNREPORTED] == settled:
            return UsageCoverage.UNREPORTED
        return UsageCoverage.PARTIAL

    def _token_budget_status(self) -> TokenBudgetStatus | None:
        limit = self._budgets.max_provider_reported_tokens
        if limit is None:
            return None
        if self._tokens > limit:
            return TokenBudgetStatus.EXCEEDED
        if self._open or self._may_have_spent_more or any(self._unverified.values()):
            return TokenBudgetStatus.INDETERMINATE
        return TokenBudgetStatus.WITHIN_LIMIT


def _is_fatal(outcome: Outcome) -> bool:
    fault = fault_of(outcome)
    return fault is not None and fault.is_fatal
