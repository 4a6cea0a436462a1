"""The state machine of one run: admission, settlement, and which ending wins."""

from __future__ import annotations

import math
import threading
import uuid
from collections.abc import Callable, Iterable
from time import monotonic, sleep, time

import anyio
import anyio.lowlevel

from .._core import arguments, endings, normalize
from .._core.endings import COMPLETED, Ending
from .._core.errors import ContextAlreadyAttachedError, RunContextMisuseError
from .._core.handles import Fault, ModelCallHandle, event_of, outcome_of
from .._core.normalize import IDENTIFIERS, MODEL_NAMES, STAGES, remember
from .._core.records import (
    CallSettled,
    CallStarted,
    Observer,
    RunEnded,
    RunStarted,
    checked_observers,
    notify,
)
from .._core.values import (
    CallStatus,
    ModelCallEvent,
    OptimizationBudgets,
    OptimizationRunSnapshot,
    TokenBudgetStatus,
    UsageCoverage,
    coverage_of,
)

# Looking a member up on its enum is slow enough to show in the cost of a call.
_CALL_COMPLETED = CallStatus.COMPLETED
_VERIFIED = UsageCoverage.VERIFIED
_SLOTS_AT_ONCE = 256
_SMALL = 10**9  # the interpreter compares ints this small much faster


def _wait_for(lock: threading.RLock) -> None:
    """Take a busy lock.

    A blocked thread is handed the lock while it lacks the GIL, so the next one blocks too, and
    from then on every call pays for a thread switch. Backing off and retrying ends that queue.
    """
    for attempt in range(10):
        sleep(0.00005 * 2**attempt)
        if lock.acquire(False):
            return
    lock.acquire()


class OptimizationRunContext:
    """The ledger, limits and cancellation of one optimization run.

    Every method is synchronous and thread-safe. `timeout` requests a cancel that many seconds
    after attachment. `cancel_grace` is how long an operation in flight may go on after any
    cancel; by default it may finish.
    """

    def __init__(
        self,
        budgets: OptimizationBudgets | None = None,
        *,
        timeout: float | None = None,
        cancel_grace: float | None = None,
        observers: Iterable[Observer] = (),
    ) -> None:
        if budgets is None:
            budgets = OptimizationBudgets()
        elif not isinstance(budgets, OptimizationBudgets):
            raise TypeError(f"budgets must be OptimizationBudgets; got {type(budgets).__name__}")
        self._budgets = budgets
        limit = budgets.max_provider_reported_tokens
        self._token_limit = math.inf if limit is None else limit
        self._timeout = arguments.seconds("timeout", timeout)
        self._cancel_grace = arguments.seconds("cancel_grace", cancel_grace)
        self._observers = checked_observers(observers)
        self._run_id = uuid.uuid4().hex

        # Re-entrant, because a signal handler can run while its own thread holds the lock.
        self._lock = threading.RLock()
        self._attached = False
        self._slots: anyio.CapacityLimiter  # built at attachment, in the event loop
        # True while nothing but the call limit could refuse a call or stop the run.
        self._clear = False

        # An open call's place holds its handle until a snapshot needs its event.
        self._events: list[ModelCallEvent | ModelCallHandle] = []
        self._open: dict[ModelCallHandle, None] = {}
        self._tokens = 0
        self._unverified = {UsageCoverage.PARTIAL: 0, UsageCoverage.UNREPORTED: 0}
        self._cut_short = False

        self._deadline = math.inf
        self._cancel_reason: str | None = None
        self._grace_deadline = math.inf
        self._on_grace: Callable[[], object] | None = None

        self._due: Ending | None = None
        self._ending: Ending | None = None
        self._sealed = False
        self._closed_by_seal: frozenset[ModelCallHandle] = frozenset()

    # For callers

    def snapshot(self) -> OptimizationRunSnapshot:
        """Return the ledger as it stands."""
        with self._lock:
            self._check_deadline()
            events = self._events
            for handle in self._open:
                if events[handle._sequence - 1] is handle:
                    events[handle._sequence - 1] = event_of(handle)
            settled = len(events) - len(self._open)
            ending = self._ending or COMPLETED  # whose details are all None
            reason = self._standing_cancel()
            return OptimizationRunSnapshot(
                run_id=self._run_id,
                run_status=None if self._ending is None else ending.status,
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
                cancel_requested=reason is not None,
                cancel_reason=reason,
            )

    def request_cancel(self, reason: str = "requested", *, grace: float | None = None) -> None:
        """Ask the run to stop. Safe from any thread and from a signal handler.

        The first reason is kept. Of all graces given, here or as `cancel_grace`, the one that
        runs out first holds. Once the run is over this does nothing.
        """
        graces = (arguments.seconds("grace", grace), self._cancel_grace, math.inf)
        grace_deadline = monotonic() + min(each for each in graces if each is not None)
        reason = normalize.cancel_reason(reason)
        with self._lock:
            if self._sealed:
                return
            self._clear = False
            self._cancel_reason = self._cancel_reason or reason
            if grace_deadline < self._grace_deadline:
                self._grace_deadline = grace_deadline
                if self._on_grace is not None:
                    self._on_grace()

    @property
    def cancel_requested(self) -> bool:
        """Whether a cancel was requested before the run was over."""
        with self._lock:
            self._check_deadline()
            return self._standing_cancel() is not None

    # For optimizer authors

    def attach(self, owner: object = None) -> None:
        """Claim this context for one run, and start its timeout. Call it in the event loop."""
        with self._lock:
            if self._attached:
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
            self._slots = anyio.CapacityLimiter(self._next_slots())
            self._attached = True
            if self._timeout is not None:
                self._deadline = monotonic() + self._timeout
            elif self._budgets.max_provider_reported_tokens != 0:
                # In this order, a signal handler's cancel between any two steps still holds.
                self._clear = True
                if self._cancel_reason is not None:
                    self._clear = False
        notify(self._observers, RunStarted(run_id=self._run_id, budgets=self._budgets))

    def raise_if_stopped(self) -> None:
        """Raise the stop error if the run has ended badly or a cancel is pending."""
        with self._lock:
            self._require_attached()
            self._raise(self._decide())

    def begin_model_call(self, stage: str, requested_model: str | None = None) -> ModelCallHandle:
        """Admit one model call, or raise the stop error."""
        try:
            stage, model = STAGES[stage], MODEL_NAMES[requested_model]
        except Exception:
            stage = remember(STAGES, normalize.stage_name, stage)
            model = remember(MODEL_NAMES, normalize.model_name, requested_model)
        lock = self._lock
        try:
            if not lock.acquire(False):
                _wait_for(lock)
            if not self._clear:
                self._raise_if_refused()
            sequence = len(self._events) + 1
            try:
                # Never released: a slot stands for a call that started, not one in flight.
                self._slots.acquire_on_behalf_of_nowait(sequence)
            except Exception:  # WouldBlock, but trio's own on some versions of anyio
                self._raise_if_refused()
                self._slots = type(self._slots)(self._next_slots())
                self._slots.acquire_on_behalf_of_nowait(sequence)
            handle = ModelCallHandle(sequence, stage, model, time())
            self._events += (handle,)  # not append(): a signal handler can run after any call
            self._open[handle] = None
        finally:
            try:  # noqa: SIM105 - suppress() would cost as much as the rest of the call
                lock.release()
            except RuntimeError:  # Ctrl-C came before the lock was ours
                pass
        if self._observers:
            notify(self._observers, CallStarted(call=event_of(handle), run_id=self._run_id))
        return handle

    def end_model_call(
        self,
        handle: ModelCallHandle,
        *,
        usage_metadata: object = None,
        returned_model_version: object = None,
        finish_reason: object = None,
        error_code: object = None,
        error_type: object = None,
        cancelled: bool = False,
    ) -> None:
        """Settle a call with what the provider sent, then raise the stop error if there is one.

        An `error_code` or `error_type` makes it a provider error. With `cancelled=True` no stop
        error is raised, so that the caller's own cancellation can go on.
        """
        try:
            version, finish = MODEL_NAMES[returned_model_version], IDENTIFIERS[finish_reason]
        except Exception:
            version = remember(MODEL_NAMES, normalize.model_name, returned_model_version)
            finish = remember(IDENTIFIERS, normalize.identifier, finish_reason)
        if type(handle) is not ModelCallHandle:
            raise RunContextMisuseError(f"expected a ModelCallHandle; got {type(handle).__name__}")

        # A routine call has no error and a report that `token_counts` would leave as it is.
        # Spotting one here, with no loop, call or pydantic attribute, is much cheaper.
        try:
            report = usage_metadata.__dict__
            prompt, output = report["prompt_token_count"], report["candidates_token_count"]
            cached, reasoning = report["cached_content_token_count"], report["thoughts_token_count"]
            tool_use, total = report["tool_use_prompt_token_count"], report["total_token_count"]
            routine = (
                error_code is None and error_type is None and not cancelled
                and type(total) is int and total > 0 and total < _SMALL
                and type(prompt) is int and prompt >= 0 and prompt < _SMALL
                and type(output) is int and output >= 0 and output < _SMALL
                and (reasoning is None or (type(reasoning) is int and 0 <= reasoning < _SMALL))
                and (cached is None or (type(cached) is int and 0 <= cached < _SMALL))
                and (tool_use is None or (type(tool_use) is int and 0 <= tool_use < _SMALL))
            )  # fmt: skip
        except Exception:
            routine = False
        status, coverage = _CALL_COMPLETED, _VERIFIED
        code = kind = cause = None
        if not routine:
            status, code, kind, cause = outcome_of(error_code, error_type, cancelled)
            counts = normalize.token_counts(usage_metadata)
            prompt, output, reasoning, cached, tool_use, total = counts
            coverage = coverage_of(counts)

        sequence = handle._sequence
        # Built before the lock is taken: threads queue up badly behind a long hold.
        event = ModelCallEvent(
            sequence, handle._stage, handle._model, handle._start_time, time(), status,
            version, finish, code, kind, coverage,
            prompt, output, reasoning, cached, tool_use, total,
        )  # fmt: skip
        ending, lock = None, self._lock
        try:
            if not lock.acquire(False):
                _wait_for(lock)
            try:
                del self._open[handle]
            except KeyError:
                self._refuse_settlement(handle, status)
                return
            self._events[sequence - 1] = event
            if total:
                self._tokens += total
            else:
                self._unverified[coverage] += 1
            if not (routine and self._clear) or self._tokens > self._token_limit:
                ending = self._weigh(event, cause)
        finally:
            try:  # noqa: SIM105 - suppress() would cost as much as the rest of the call
                lock.release()
            except RuntimeError:  # Ctrl-C came before the lock was ours
                pass
        if self._observers:
            notify(self._observers, CallSettled(call=event, run_id=self._run_id))
        if ending is not None:
            self._raise(ending)

    def abort_model_call(self, handle: ModelCallHandle, *, error_type: object = None) -> None:
        """Settle a call that failed on our side, fail the run, and raise the stop error."""
        fault = Fault(CallStatus.ABORTED, normalize.identifier(error_type))
        self.end_model_call(handle, error_type=fault)

    def finalize_success(self) -> None:
        """End the run as completed, or raise the ending that it has instead."""
        self._raise(self._seal(None))

    def finalize_cancelled(self, reason: str) -> None:
        """End the run as cancelled, unless it has an ending already. Raises no stop error."""
        self._require_attached()
        self.request_cancel(reason)
        self._seal(None)

    def finalize_failed(self, *, error_type: object = None) -> None:
        """End the run as failed, unless it has an ending or a cancel. Raises no stop error."""
        self._seal(endings.failed(normalize.identifier(error_type)))

    # For the layers above

    def _raise_if_refused(self) -> None:
        """Raise what `begin_model_call` would, without taking a slot."""
        with self._lock:
            self._require_attached()
            if self._ending is COMPLETED:
                raise RunContextMisuseError("the run has completed, so it admits no more calls")
            refusal = None
            if not self._next_slots():
                refusal = endings.out_of_calls(len(self._events))
            elif self._budgets.max_provider_reported_tokens == 0:
                refusal = endings.no_tokens()
            self._raise(self._decide(self._due or refusal))

    def _record_error(self, error: BaseException) -> None:
        """Let `error` end the run, without sealing it or raising."""
        ending = endings.raised(error)
        with self._lock:
            self._decide(ending)

    def _seal(self, proposed: Ending | None) -> Ending:
        """Fix the ending, close the calls still open, and freeze the snapshot."""
        with self._lock:
            self._require_attached()
            if self._sealed and self._ending is not None:
                return self._ending
            if proposed is None and self._open:
                proposed = endings.left_open(len(self._open))
            ending = self._ending = self._decide(proposed) or COMPLETED
            self._sealed, self._clear, self._on_grace = True, False, None
            status = CallStatus.CANCELLED if self._cancel_reason else CallStatus.ABORTED
            outcome = (time(), status, None, None, None, None, UsageCoverage.UNREPORTED)
            closed = [event_of(handle, *outcome) for handle in self._open]
            for event in closed:
                self._events[event.sequence - 1] = event
            self._unverified[UsageCoverage.UNREPORTED] += len(closed)
            self._closed_by_seal, self._open = frozenset(self._open), {}
        if self._observers:
            for event in closed:
                notify(self._observers, CallSettled(call=event, run_id=self._run_id))
            notify(self._observers, RunEnded(snapshot=self.snapshot()))
        return ending

    def _require_attached(self) -> None:
        if not self._attached:
            raise RunContextMisuseError("the run context is not attached: call attach() first")

    def _raise(self, ending: Ending | None) -> None:
        if ending is not None and ending is not COMPLETED:
            raise ending.error(self.snapshot())

    # The rest runs under the lock.

    def _decide(self, proposed: Ending | None = None) -> Ending | None:
        """Record and return the ending. This is the only place that knows their precedence."""
        if self._ending is None:
            self._check_deadline()
            reason = self._cancel_reason
            self._ending = endings.cancelled(reason) if reason else proposed or self._due
        if self._ending is not None:
            self._clear = False
        return self._ending

    def _weigh(self, call: ModelCallEvent, cause: BaseException | None) -> Ending | None:
        """Return the ending that the caller of a settled call must get, if any."""
        limit = self._budgets.max_provider_reported_tokens
        if limit is not None and self._tokens > limit and self._due is None:
            self._due = endings.out_of_tokens(limit, self._tokens, call.sequence)
            self._clear = False
        if call.status is CallStatus.COMPLETED:
            lacking = self._budgets.require_verified_usage and call.total_tokens is None
            return self._decide(endings.unverified(call.sequence) if lacking else None)
        if call.status is not CallStatus.PROVIDER_ERROR:
            self._cut_short = True
        if call.status is not CallStatus.CANCELLED:
            return self._decide(endings.call_failed(call, cause))
        # A native cancel reaches the call before it reaches the run, and must still outrank
        # an overshoot. So with no cancel pending, the overshoot waits for the next decision.
        if self._cancel_reason is not None:
            self._decide()
        return None

    def _refuse_settlement(self, handle: ModelCallHandle, status: CallStatus) -> None:
        self._require_attached()
        if handle not in self._closed_by_seal:
            raise RunContextMisuseError(
                f"the handle of call {handle._sequence} was settled before, "
                "or belongs to another run context"
            ) from None
        if status is not CallStatus.CANCELLED:
            self._raise(self._ending)

    def _next_slots(self) -> int:
        """A limiter remembers its borrowers, so each one gets only a share of the call limit."""
        limit = self._budgets.max_model_calls
        return _SLOTS_AT_ONCE if limit is None else min(limit - len(self._events), _SLOTS_AT_ONCE)

    def _check_deadline(self) -> None:
        if self._cancel_reason is None and monotonic() >= self._deadline:
            self.request_cancel("deadline")

    def _standing_cancel(self) -> str | None:
        # A signal handler can slip a request in between the decision to complete and the seal.
        return None if self._ending is COMPLETED else self._cancel_reason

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
        if self._open or self._cut_short or any(self._unverified.values()):
            return TokenBudgetStatus.INDETERMINATE
        return TokenBudgetStatus.WITHIN_LIMIT
