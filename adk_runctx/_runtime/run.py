"""One run, as the rest of the library sees it: a ledger with a lock, a clock and observers.

Theory of operation. Each method takes the lock, lets the deadline become a cancel if it has
passed, makes one move in the ledger, and lets go. Only then does it call observers and raise the
stop error. The lock is re-entrant, because a signal handler that cancels the run can start while
its own thread holds the lock.

`OptimizationRunContext` is the public face of this class. It checks and normalizes what users
pass, so everything here can be trusted.
"""

from __future__ import annotations

import math
import threading
import uuid
from collections.abc import Callable
from time import monotonic, sleep, time

import anyio.lowlevel

from .._core import endings
from .._core.endings import COMPLETED, Ending
from .._core.errors import ContextAlreadyAttachedError, RunContextMisuseError
from .._core.handles import ModelCallHandle, open_event, settled_event
from .._core.ledger import Ledger
from .._core.outcome import Outcome
from .._core.records import CallSettled, CallStarted, Observer, RunEnded, RunStarted
from .._core.values import CallStatus, OptimizationBudgets, OptimizationRunSnapshot
from .observers import notify


class Run:
    def __init__(
        self,
        budgets: OptimizationBudgets,
        timeout: float | None,
        cancel_grace: float | None,
        observers: tuple[Observer, ...],
    ) -> None:
        self.id = uuid.uuid4().hex
        self.budgets = budgets
        self.timeout = timeout
        self.cancel_grace = cancel_grace
        self.observers = observers
        # Both are on the monotonic clock.
        self.deadline: float | None = None
        self.grace_deadline = math.inf
        self._on_cancel: Callable[[], object] | None = None
        self._lock = threading.RLock()
        self._ledger = Ledger(self.id, budgets)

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
            return self._ledger.snapshot()

    def attach(self, owner: object = None, on_cancel: Callable[[], object] | None = None) -> None:
        """Start the run. `on_cancel` is called at each cancel request, in any thread."""
        with self._lock:
            if self._ledger.is_attached:
                claimant = "another run" if owner is None else type(owner).__name__
                raise ContextAlreadyAttachedError(
                    f"this run context is already attached, so {claimant} cannot use it: "
                    "make a new OptimizationRunContext for each run"
                )
            try:
                anyio.lowlevel.current_token()
            except Exception:  # its class depends on the version of anyio
                # A limiter built out here would be a lazy adapter that fails in a plain thread.
                raise RunContextMisuseError("attach() must be called in an event loop") from None
            self._ledger.attach()
            self._on_cancel = on_cancel
            if self.timeout is not None:
                self.deadline = monotonic() + self.timeout
        notify(self.observers, RunStarted(run_id=self.id, budgets=self.budgets))

    def request_cancel(self, reason: str, grace: float | None = None) -> None:
        graces = (grace, self.cancel_grace, math.inf)
        grace_deadline = monotonic() + min(each for each in graces if each is not None)
        with self._lock:
            self._ledger.request_cancel(reason)
            self.grace_deadline = min(self.grace_deadline, grace_deadline)
            if self._on_cancel is not None:
                self._on_cancel()

    def begin_call(self, stage: str, model: str | None) -> ModelCallHandle:
        """Admit one model call, or raise the stop error."""
        lock = self._lock
        try:
            if not lock.acquire(False):
                _back_off_until_acquired(lock)
            if self.deadline is not None:
                self._cancel_if_overdue()
            answer = self._ledger.admit(stage, model, time())
        finally:
            try:  # noqa: SIM105 - suppress() would cost as much as the rest of the call
                lock.release()
            except RuntimeError:  # Ctrl-C came before the lock was ours
                pass
        if type(answer) is Ending:
            raise answer.error(self.snapshot())
        if self.observers:
            notify(self.observers, CallStarted(call=open_event(answer), run_id=self.id))
        return answer

    def end_call(self, handle: ModelCallHandle, outcome: Outcome) -> None:
        """Settle a call. Then raise the stop error, if there is one and it was not cancelled."""
        # Built before the lock is taken: threads queue up badly behind a long hold.
        event, lock, ledger = settled_event(handle, time(), outcome), self._lock, self._ledger
        try:
            if not lock.acquire(False):
                _back_off_until_acquired(lock)
            if self.deadline is not None:
                self._cancel_if_overdue()
            if ledger.is_sealed and ledger.was_closed_by_seal(handle):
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
            raise ending.error(self.snapshot())

    def raise_if_stopped(self) -> None:
        self._raise(self.propose_ending(None))

    def raise_if_refused(self) -> None:
        """Raise what `begin_call` would, without taking a slot."""
        with self._lock:
            self._cancel_if_overdue()
            self._raise(self._ledger.refusal())

    def propose_ending(self, proposed: Ending | None) -> Ending | None:
        """End the run in this way, unless another way outranks it. Return the one that holds."""
        with self._lock:
            self._cancel_if_overdue()
            return self._ledger.decide(proposed)

    def record_error(self, error: BaseException) -> None:
        """Let `error` end the run, without sealing it or raising."""
        self.propose_ending(endings.raised(error))

    def seal(self, proposed: Ending | None = None) -> Ending:
        """Fix the ending, close the calls still open, and freeze the snapshot."""
        with self._lock:
            self._cancel_if_overdue()
            was_sealed = self._ledger.is_sealed
            ending, closed = self._ledger.seal(proposed, time())
            self._on_cancel = None
        if self.observers and not was_sealed:
            for event in closed:
                notify(self.observers, CallSettled(call=event, run_id=self.id))
            notify(self.observers, RunEnded(snapshot=self.snapshot()))
        return ending

    def seal_or_raise(self) -> None:
        """End the run as completed, or raise the ending that it has instead."""
        self._raise(self.seal())

    def seal_as_cancelled(self, reason: str) -> None:
        with self._lock:
            self._ledger.require_attached()
            self.request_cancel(reason)
        self.seal()

    def _raise(self, ending: Ending | None) -> None:
        if ending is not None and ending is not COMPLETED:
            raise ending.error(self.snapshot())

    def _cancel_if_overdue(self) -> None:
        is_overdue = self.deadline is not None and monotonic() >= self.deadline
        if is_overdue and self._ledger.cancel_reason is None:
            self.request_cancel("deadline")


def _back_off_until_acquired(lock: threading.RLock) -> None:
    """Take a busy lock, on the paths that every call goes through.

    A blocked thread is handed the lock while it lacks the GIL, so the next one blocks too, and
    from then on every call pays for a thread switch. Backing off and retrying ends that queue.
    """
    for attempt in range(10):
        sleep(0.00005 * 2**attempt)
        if lock.acquire(False):
            return
    lock.acquire()
