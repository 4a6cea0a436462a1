"""The state of one run: a `Ledger`, plus a lock, a clock and observers.

Each method takes the lock, turns an expired timeout into a cancel request, makes one change to the
ledger, and releases the lock. Only then does it call observers and raise the stop error. The lock
is re-entrant, because a signal handler that cancels the run can start while its own thread holds
the lock.

A run's *ending* says how it ended: completed, failed, cancelled or over budget. The *stop error* is
the `OptimizationStopped` for any ending but the first. To *seal* a run is to make its ending and
its snapshot final.

`OptimizationRunContext` is the public wrapper of this class. It validates and normalizes what users
pass, so arguments are trusted here.
"""

import math
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic, sleep, time

import anyio.lowlevel
from msgspec import structs

from .._core import endings
from .._core.endings import COMPLETED, Ending
from .._core.errors import ContextAlreadyAttachedError, OptimizationStopped, RunContextMisuseError
from .._core.handles import ModelCallHandle, open_event, settled_event
from .._core.ledger import Ledger
from .._core.observer_events import CallSettled, CallStarted, Observer, Record, RunEnded, RunStarted
from .._core.outcome import Outcome
from .._core.values import CallStatus, OptimizationBudgets, OptimizationRunSnapshot
from .observers import notify

_FIELDS_ON_CALLS = (
    *("events", "started_calls", "settled_calls"),
    *("verified_total_tokens", "usage_coverage", "token_budget_status"),
)


@dataclass(eq=False)
class Run:
    """The thread-safe state of one run, which the library uses in place of the public context."""

    budgets: OptimizationBudgets
    timeout: float | None
    cancel_grace: float | None
    observers: tuple[Observer, ...]

    def __post_init__(self) -> None:
        self.id = uuid.uuid4().hex
        # Both are on the monotonic clock.
        self.deadline: float | None = None
        self.grace_deadline = math.inf
        self._stop_listeners: list[Callable[[], object]] = []
        self._lock = threading.RLock()
        self._ledger = Ledger(self.id, self.budgets)
        self._outer: Run | None = None
        self._phase_with_the_ledger: Run | None = None

    def adopt_phase(self, phase: "Run", *, keeps_the_ledger: bool) -> None:
        """Make an unused run one phase of this run, which the phase's own ending does not end.

        The phase shares this run's id, deadline, cancel and observers. If it `keeps_the_ledger`,
        its model calls appear in this run's snapshot.
        """
        phase.id, phase._lock, phase._outer = self.id, self._lock, self
        phase._ledger = Ledger(self.id, phase.budgets)
        phase.observers = (self._forward_from_phase,)
        self._stop_listeners.append(phase._follow_outer_stop)
        if keeps_the_ledger:
            self._phase_with_the_ledger = phase

    def _forward_from_phase(self, event: Record) -> None:
        if not isinstance(event, RunStarted | RunEnded):
            notify(self.observers, event)

    def _follow_outer_stop(self) -> None:
        """In a phase, take on the outer run's cancel or ending."""
        if (outer := self._outer) is None or self.is_sealed:
            return
        if reason := outer._ledger.cancel_reason:
            self.grace_deadline = min(self.grace_deadline, outer.grace_deadline)
            self.request_cancel(reason)
        elif outer.ending is not None and self.is_attached:
            self.propose_ending(outer.ending)

    @property
    def is_attached(self) -> bool:
        return self._ledger.is_attached

    @property
    def ending(self) -> Ending | None:
        return self._ledger.ending

    @property
    def is_stopping(self) -> bool:
        """Whether the run has an ending or a pending cancel. This does not set an ending."""
        return self.ending is not None or self.cancel_requested

    @property
    def is_sealed(self) -> bool:
        return self._ledger.is_sealed

    @property
    def cancel_requested(self) -> bool:
        with self._lock:
            self._cancel_if_overdue()
            return self._ledger.cancel_reason is not None

    def snapshot(self) -> OptimizationRunSnapshot:
        with self._lock:
            self._cancel_if_overdue()
            own, phase = self._ledger.snapshot(), self._phase_with_the_ledger
            if phase is None:
                return own
            calls = phase._ledger.snapshot()
        return structs.replace(own, **{name: getattr(calls, name) for name in _FIELDS_ON_CALLS})

    @contextmanager
    def on_stop(self, listener: Callable[[], object]) -> Iterator[None]:
        """Within this block, call `listener` at each cancel request and when the run ends.

        The listener may be called in any thread, with the lock held, so it must only wake a waiter.
        """
        self._stop_listeners.append(listener)
        try:
            yield
        finally:
            self._stop_listeners.remove(listener)

    @contextmanager
    def tolerating_provider_errors(self) -> Iterator[None]:
        """Within this block, a provider error ends the run only if no other call could succeed."""
        self._ledger.survives_provider_errors = True
        try:
            yield
        finally:
            self._ledger.survives_provider_errors = False

    def require_unused(self, owner: object = None) -> None:
        """Raise `ContextAlreadyAttachedError` if the run has already started."""
        if self._ledger.is_attached:
            claimant = "another run" if owner is None else type(owner).__name__
            raise ContextAlreadyAttachedError(
                f"this run context is already attached, so {claimant} cannot use it: "
                "make a new OptimizationRunContext for each run"
            )

    def attach(self, owner: object = None) -> None:
        """Start the run and its timeout. A run starts once, inside an event loop."""
        with self._lock:
            self.require_unused(owner)
            try:
                anyio.lowlevel.current_token()
            except Exception:  # its class depends on the version of anyio
                # The ledger's `CapacityLimiter` must be built in a loop. Otherwise anyio returns
                # a lazy adapter, which fails when a plain thread first uses it.
                raise RunContextMisuseError("attach() must be called in an event loop") from None
            self._ledger.attach()
            if self._outer is not None:
                self.deadline = self._outer.deadline
                self._follow_outer_stop()
            elif self.timeout is not None:
                self.deadline = monotonic() + self.timeout
        notify(self.observers, RunStarted(run_id=self.id, budgets=self.budgets))

    def request_cancel(self, reason: str, grace: float | None = None) -> None:
        """Ask the run to stop. The first reason is kept, and so is the earliest end of a grace."""
        graces = (grace, self.cancel_grace, math.inf)
        grace_deadline = monotonic() + min(each for each in graces if each is not None)
        with self._lock:
            self._ledger.request_cancel(reason)
            self.grace_deadline = min(self.grace_deadline, grace_deadline)
            self._notify_stop_listeners()

    def begin_call(self, stage: str, model: str | None) -> ModelCallHandle:
        """Admit one model call, or raise the stop error."""
        lock = self._lock
        try:
            if not lock.acquire(False):
                _back_off_until_acquired(lock)
            if self.deadline is not None:
                self._cancel_if_overdue()
            admission = self._ledger.admit(stage, model, time())
        finally:
            try:  # noqa: SIM105 - suppress() would cost as much as the rest of the call
                lock.release()
            except RuntimeError:  # Ctrl-C came before the lock was acquired.
                pass
        if type(admission) is Ending:
            raise self._stop_error(admission)
        if self.observers:
            notify(self.observers, CallStarted(call=open_event(admission), run_id=self.id))
        return admission

    def end_call(self, handle: ModelCallHandle, outcome: Outcome) -> None:
        """Record a call's outcome. Unless the call was cancelled, raise any stop error."""
        # Built before the lock is taken: threads queue up badly behind a long hold.
        event, lock, ledger = settled_event(handle, time(), outcome), self._lock, self._ledger
        try:
            if not lock.acquire(False):
                _back_off_until_acquired(lock)
            if self.deadline is not None:
                self._cancel_if_overdue()
            if ledger.is_sealed and handle in ledger.closed_by_seal:
                if outcome.status is not CallStatus.CANCELLED:
                    self.raise_if_stopped()
                return
            ending = ledger.settle(handle, event, outcome)
        finally:
            try:  # noqa: SIM105 - as in `begin_call`
                lock.release()
            except RuntimeError:
                pass
        if self.observers:
            record = CallSettled(
                call=event,
                run_id=self.id,
                charged_tokens=outcome.charged_tokens,
                usage_is_lower_bound=outcome.usage_is_lower_bound,
            )
            notify(self.observers, record)
        if ending is not None:
            raise self._stop_error(ending)

    def raise_if_stopped(self) -> None:
        """Raise the stop error if the run has stopped or a cancel is pending."""
        self._raise_unless_completed(self.propose_ending(None))

    def raise_if_refused(self) -> None:
        """Raise what `begin_call` would raise, without counting a call."""
        with self._lock:
            self._cancel_if_overdue()
            self._raise_unless_completed(self._ledger.refusal())

    def propose_ending(self, proposed: Ending | None) -> Ending | None:
        """End the run as `proposed`, unless another ending has precedence. Return the result."""
        with self._lock:
            self._cancel_if_overdue()
            if ending := self._ledger.decide(proposed):
                self._notify_stop_listeners()
            return ending

    def forbid_success(self, instead: Ending) -> None:
        """Let the run continue, but end it as `instead` if it would otherwise complete."""
        with self._lock:
            self._ledger.forbid_success(instead)

    def record_error(self, error: BaseException) -> None:
        """Let `error` end the run, without sealing it or raising."""
        self.propose_ending(endings.raised(error))

    def seal(self, proposed: Ending | None = None) -> Ending:
        """Make the ending final, close the calls still open, and freeze the snapshot."""
        with self._lock:
            self._cancel_if_overdue()
            was_sealed = self._ledger.is_sealed
            ending, closed = self._ledger.seal(proposed, time())
            self._notify_stop_listeners()
        if self.observers and not was_sealed:
            for event in closed:
                notify(self.observers, CallSettled(call=event, run_id=self.id))
            notify(self.observers, RunEnded(snapshot=self.snapshot()))
        return ending

    def seal_or_raise(self) -> None:
        """End the run as completed, or raise the ending that it has instead."""
        self._raise_unless_completed(self.seal())

    def seal_as_cancelled(self, reason: str) -> None:
        """Seal the run as cancelled, unless it already has an ending."""
        with self._lock:
            self._ledger.require_attached()
            self.request_cancel(reason)
        self.seal()

    def _raise_unless_completed(self, ending: Ending | None) -> None:
        if ending is not None and ending is not COMPLETED:
            raise self._stop_error(ending)

    def _stop_error(self, ending: Ending) -> OptimizationStopped:
        with self._lock:
            self._notify_stop_listeners()
            return ending.error(self.snapshot())

    def _notify_stop_listeners(self) -> None:
        for listener in tuple(self._stop_listeners):
            listener()

    def _cancel_if_overdue(self) -> None:
        is_overdue = self.deadline is not None and monotonic() >= self.deadline
        if is_overdue and self._ledger.cancel_reason is None:
            self.request_cancel(endings.DEADLINE)


def _back_off_until_acquired(lock: threading.RLock) -> None:
    """Acquire a contended lock by sleeping and retrying, and block only as a last resort.

    A blocked thread is handed the lock while it lacks the GIL, so the next thread blocks too, and
    from then on every model call pays for a thread switch. Backing off breaks up that convoy.
    """
    for attempt in range(10):
        sleep(0.00005 * 2**attempt)
        if lock.acquire(False):
            return
    lock.acquire()
