"""The path that every model call takes.

A metered or governed model hands each `generate_content_async` to `ModelCall.stream`, which takes
these steps:

1. Find the budgets that count the call: the bound root, its ancestors and, for an optimizer's own
   call, the run's ledger. Inside a wrapper model, the outer call may cover some (`nesting`).
2. Get a reservation from each remaining budget, or from none (`gates`). Tell the observers.
3. Make an attempt: invoke the model, and normalize its responses (`attempt`). The call's retry
   strategy decides if a failed attempt is followed by another (`policy`). Under a hard root, each
   attempt first holds the most tokens that it can cost (`root_gate`). Under a job's ordinary token
   limit, it holds the most that it is expected to cost (`look_ahead_gate`).
4. Settle every reservation with the outcome, however the call ended. Tell the observers.
5. Yield the final response. This comes last because a consumer rarely asks for the end of a stream
   in time: ADK runs tools and sub-agents while the model's generator is suspended, or closes it.
"""

from __future__ import annotations

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import anyio.lowlevel
from msgspec import structs

from .._budgets.root import bound_chain, bound_keys
from .._core.errors import OptimizationStopped, is_raised_by_this_library
from .._core.faults import output_cap_advice
from .._core.normalize import model_name
from .._core.outcome import Outcome
from .._core.values import CallStatus
from .._runtime.log import logger
from .._runtime.loops import on_asyncio
from .._runtime.run import Run
from .._runtime.sampler_calls import (
    refuse_if_batch_discarded,
    report_call_ended,
    report_call_started,
)
from .attempt import Attempt
from .call_size import CallSize
from .cost_bound import CostBound
from .gates import (
    AdmissionRequest,
    Gate,
    LastRound,
    LedgerGate,
    Reservation,
    no_last_round,
    reserve_all,
    settle_all,
)
from .look_ahead_gate import LookAheadGate
from .nesting import CallNode
from .policy import ONE_ATTEMPT, RetryStrategy, current_policy
from .root_gate import RootReservation, root_gates

R = TypeVar("R")
Send = Callable[[], AsyncGenerator[R, None]]

# The call whose model's code is running now. A call that starts meanwhile is an inner call of it.
# This is set and reset around each step of a generator. It is not a field of `Inherited`, because
# each reset would then also undo a root that the model had bound across a `yield`.
_running_call: ContextVar[ModelCall | None] = ContextVar("adk_runctx.call", default=None)
# The streams that hold tokens, from which this task has read a chunk. An open one cannot end until
# the task reads on, so the task's next call must not wait for the tokens that the stream holds.
_read_streams: ContextVar[tuple[ModelCall, ...]] = ContextVar("adk_runctx.streams", default=())
_call_ids = itertools.count(1)


class ModelCall:
    """One logical call to a model, with all of its attempts.

    Args:
        stage: The name that the call is counted under.
        model: The name of the requested model.
        run: For an optimizer's own call, the run whose ledger records it.
        is_standalone: Admit the call on its own even inside a wrapper model, and work out its
            `outcome` even if no budget counts it.
        last_round: Decides, after a refusal, whether the call may go over the token limit once.
        retry_strategy: Decides when attempts start, and whether to retry.
        cost_bound: Under a hard root, the most that one attempt can cost.
        size: Measures the request and its responses, to estimate their tokens.
        idle_timeout: The seconds without a response after which an attempt times out.
        accepts_unfinished, expects_finish_reason: See `Attempt`.
    """

    def __init__(
        self,
        stage: str,
        model: object,
        *,
        run: Run | None = None,
        is_standalone: bool = False,
        last_round: LastRound = no_last_round,
        retry_strategy: RetryStrategy = ONE_ATTEMPT,
        cost_bound: CostBound | None = None,
        size: CallSize | None = None,
        idle_timeout: float | None = None,
        accepts_unfinished: bool = False,
        expects_finish_reason: bool = False,
    ) -> None:
        self._admission = AdmissionRequest(
            next(_call_ids), stage, model_name(model), run is not None, last_round, cost_bound, size
        )
        self._retry_strategy = retry_strategy
        self._idle_timeout = idle_timeout
        self._accepts_unfinished = accepts_unfinished
        self._expects_finish_reason = expects_finish_reason
        self._run = run
        self._is_standalone = is_standalone
        self._outer: ModelCall | None = None
        self._node: CallNode
        self._reservations: list[Reservation] = []
        self._look_aheads: list[LookAheadGate] = []
        self._buffered: deque[Any] = deque()
        self._has_ended = False

    @property
    def outcome(self) -> Outcome:
        """How the call ended, with the usage of all its attempts and inner calls."""
        return self._node.outcome_for(None)

    @property
    def late_answer(self) -> list[Any]:
        """The responses of a call that completed, but whose settlement raised a stop error."""
        has_answer = self._buffered and self.outcome.status is CallStatus.COMPLETED
        return list(self._buffered) if has_answer else []

    async def stream(
        self, send: Send[R], may_be_final: Callable[[R], bool]
    ) -> AsyncGenerator[R, None]:
        """Make the call and yield its responses. `send` starts one attempt.

        A response that `may_be_final` is buffered, until a response arrives that cannot be final or
        until the call is settled.
        """
        if not self._find_budgets():
            async with aclosing(send()) as responses:
                async for response in responses:
                    yield response
            return

        await self._admit()
        buffered: deque[R] = self._buffered
        attempt, has_yielded, is_retry = self._new_attempt(), False, False
        try:
            for reservation in self._reservations:
                reservation.announce()
            while True:
                status_on_error = CallStatus.ABORTED  # until the model has the request
                try:
                    for look_ahead in self._look_aheads if is_retry else ():
                        await look_ahead.resume(self._admission)
                    if self._admission.cost_bound:
                        await self._hold_tokens_for(attempt)
                    async with aclosing(send()) as responses:
                        status_on_error = CallStatus.PROVIDER_ERROR
                        attempt.sent = self._admission.size
                        while await self._read_ahead(responses, attempt, may_be_final):
                            if not has_yielded:
                                has_yielded = True
                                self._before_first_yield(attempt)
                            while buffered:
                                yield buffered.popleft()
                    attempt.record_end()
                except Exception as error:
                    self._record_error(attempt, status_on_error, error)
                self._retry_strategy.end_turn(attempt.outcome)
                # No retry after a yield: the consumer would get parts of two answers.
                if has_yielded or not await self._wait_for_retry(attempt.outcome):
                    break
                buffered.clear()
                attempt, is_retry = self._new_attempt(), True
        except BaseException as error:
            attempt.record_interruption(CallStatus.CANCELLED, error)
            await self._end()
            raise
        await self._end()
        while buffered:
            yield buffered.popleft()
        if attempt.outcome.cause is not None:
            raise attempt.outcome.cause

    async def collect(self, send: Send[R]) -> list[R]:
        """Make the call, read it to its end, and return its responses."""
        return [response async for response in self.stream(send, may_be_final=lambda _: True)]

    def _before_first_yield(self, attempt: Attempt) -> None:
        """Prepare for a consumer that may make calls of its own, or never ask for more."""
        if self._admission.cost_bound or self._look_aheads:
            _read_streams.set((*_open_read_streams(), self))
        self._retry_strategy.end_turn(attempt.outcome)

    def _find_budgets(self) -> bool:
        """Find the budgets and the outer call. Return False if nothing needs this call tracked."""
        if self._run is None:
            report_call_started()
            refuse_if_batch_discarded()
        budgets = bound_keys() if self._run is None else bound_keys() | {self._run}
        outer = _running_call.get()
        if outer is not None and not outer._has_ended:
            self._retry_strategy = self._retry_strategy.for_inner_call()
            self._idle_timeout = None  # The outer call's timeout covers this one.
            self._outer = outer
        if self._could_deadlock():
            self._admission = structs.replace(self._admission, may_wait=False)
        outer_node = None if self._outer is None else self._outer._node
        self._node = CallNode(budgets, outer_node, may_share=not self._is_standalone)
        return bool(budgets or self._outer or self._is_standalone)

    async def _admit(self) -> None:
        """Wait for the first turn, and then get a reservation from every budget, or raise."""
        needs_admission_from = self._node.needs_admission_from
        roots = [root for root in bound_chain() if root.key in needs_admission_from]
        for root in roots:
            if root.look_ahead and (size := self._admission.size):
                may_wait = self._outer is None and not _open_read_streams()
                self._look_aheads.append(LookAheadGate(root.look_ahead, size, may_wait=may_wait))
        gates: list[Gate] = [*self._look_aheads, *root_gates(roots)]
        ledger = self._run if self._run in needs_admission_from else None
        if ledger is not None:
            gates.append(LedgerGate(ledger))
        try:
            if self._run is None:  # A governed call has just passed its supervisor's checkpoint.
                await anyio.lowlevel.checkpoint_if_cancelled()
            await self._retry_strategy.wait_for_first_turn()
            if ledger is not None:  # No root should hold a slot for a call that is sure to fail.
                ledger.raise_if_refused()
            self._reservations = await reserve_all(gates, self._admission)
        except BaseException as error:
            self._retry_strategy.end_turn()
            self._node.was_refused = True
            self._raise_as_stop_error(error)
            raise

    def _new_attempt(self) -> Attempt:
        cost_bound = self._admission.cost_bound
        attempt = Attempt(
            accepts_unfinished=self._accepts_unfinished,
            added_cap=None if cost_bound is None else cost_bound.added_cap,
            expects_finish_reason=self._expects_finish_reason,
        )
        self._node.add_attempt(attempt)
        return attempt

    def _could_deadlock(self) -> bool:
        """Whether waiting for tokens could mean waiting for a call that waits for this one."""
        outer = self._outer
        if outer is not None and (outer._admission.cost_bound or not outer._admission.may_wait):
            return True  # An outer call holds tokens until this call ends.
        streams = _open_read_streams() if self._admission.cost_bound else ()
        return any(stream._admission.cost_bound for stream in streams)

    async def _hold_tokens_for(self, attempt: Attempt) -> None:
        """Hold the attempt's cost bound at every hard root that counts this call."""
        reservations = _root_reservations(self._reservations)
        if self._outer is not None and not self._outer._share_hold_with(self._admission.cost_bound):
            reservations += self._reservations_shared_with_outer_calls()
        for reservation in reservations:
            await reservation.hold_for(attempt, self._admission)

    def _reservations_shared_with_outer_calls(self) -> list[RootReservation]:
        """For each root that did not admit this call itself, find the nearest outer reservation."""
        found = []
        outer, missing = self._outer, bound_keys() - self._node.needs_admission_from
        while outer is not None and missing:
            for reservation in _root_reservations(outer._reservations):
                if keys := missing & {root.key for root in reservation.gate.roots}:
                    found.append(reservation)
                    missing -= keys
            outer = outer._outer
        return found

    def _share_hold_with(self, inner: CostBound | None) -> bool:
        """Let an inner call use this call's hold, if both send the same request. Say if it may."""
        own = self._admission.cost_bound
        if own is None or inner is None or not own.covers(inner):
            return False
        own.last_request = None  # A second inner call would be a second request.
        return True

    async def _wait_for_retry(self, failed: Outcome) -> bool:
        """If the call is to be retried, free its unused tokens, wait, and return True."""
        if not self._retry_strategy.may_retry(failed):
            return False
        for reservation in _root_reservations(self._reservations):
            await reservation.pause()
        for look_ahead in self._look_aheads:
            look_ahead.pause(self._node.outcome_for)
        return await self._retry_strategy.wait_for_retry(failed)

    def _record_error(self, attempt: Attempt, status: CallStatus, error: Exception) -> None:
        """End the attempt with `error`. A budget's refusal is not recorded as a provider error."""
        if self._run is not None and is_raised_by_this_library(error):
            self._run.record_error(error)
            status = CallStatus.ABORTED
        attempt.record_interruption(status, error)

    async def _read_ahead(
        self,
        responses: AsyncGenerator[R, None],
        attempt: Attempt,
        may_be_final: Callable[[R], bool],
    ) -> bool:
        """Buffer responses until one cannot be final. Return False at the end of the stream."""
        async with _fail_when_idle(self._idle_timeout) as restart_timeout:
            while await self._read_one(responses, attempt):
                if not may_be_final(self._buffered[-1]):
                    return True
                restart_timeout()
        return False

    async def _read_one(self, responses: AsyncGenerator[R, None], attempt: Attempt) -> bool:
        """Buffer one more response. Return False at the end of the stream."""
        token = _running_call.set(self)
        self._node.is_running = True
        try:
            response = await anext(responses)
        except StopAsyncIteration:
            return False
        finally:
            self._node.is_running = False
            _running_call.reset(token)
        attempt.record_response(response)
        self._buffered.append(response)
        return True

    async def _end(self) -> None:
        """Report the call's outcome to the enclosing sampler call, and settle with the budgets."""
        self._has_ended = True
        self._retry_strategy.end_turn()
        if self._admission.cost_bound and self._outer is None:
            self._warn_about_added_cap()
        if self._run is None and self._outer is None:
            report_call_ended(self._admission.stage, self._admission.model, self.outcome)
        try:
            await self._settle()
        except Exception as error:
            self._raise_as_stop_error(error)
            raise

    async def _settle(self) -> None:
        """Settle the reservations of a call that has ended.

        A wrapper that races two models can end while the loser still runs on the wrapper's
        admission. The roots' reservations then stay open until the loser ends and calls this again.
        """
        due, self._reservations = self._reservations, []
        if self._node.has_inner_calls and self._node.has_inner_call_running():
            self._reservations = [each for each in due if each.waits_for_inner_calls]
            due = [each for each in due if not each.waits_for_inner_calls]
        try:
            await settle_all(due, self._node.outcome_for)
        finally:
            if self._outer is not None and self._outer._has_ended:
                await self._outer._settle()

    def _raise_as_stop_error(self, error: BaseException) -> None:
        """In a governed call, raise the run's stop error for a root's refusal or failure.

        The run records the ending, so it stops even if the optimizer swallows the exception.
        """
        is_root_error = isinstance(error, Exception) and not isinstance(error, OptimizationStopped)
        if self._run is not None and is_root_error:
            self._run.record_error(error)
            self._run.raise_if_stopped()

    def _warn_about_added_cap(self) -> None:
        """Log a warning if the cap that a hard budget added cut off or may have failed the call."""
        stage, outcome, setting = self._admission.stage, self.outcome, current_policy().cap_setting
        if outcome.hit_added_cap:
            logger.warning(
                f"an answer of the {stage} was cut off at the cap that a hard budget sets: "
                f"set a higher {setting}"
            )
        elif advice := output_cap_advice(outcome, setting):
            logger.warning(f"a request of the {stage} was rejected: {advice}")


@asynccontextmanager
async def _fail_when_idle(seconds: float | None) -> AsyncIterator[Callable[[], None]]:
    """Raise a `TimeoutError` after `seconds`. Yields a function that restarts the timeout."""
    if seconds is None:
        yield lambda: None
    elif on_asyncio():
        # Cancel scopes must close in the reverse order of opening, and a model may keep one open
        # across a `yield`, past the end of this block. asyncio's timeout has no such rule.
        async with asyncio.timeout(seconds) as timeout:

            def restart() -> None:
                if not timeout.expired():
                    timeout.reschedule(anyio.current_time() + seconds)

            yield restart
    else:  # trio has only cancel scopes, and itself forbids a `yield` inside one.
        with anyio.fail_after(seconds) as scope:
            yield lambda: setattr(scope, "deadline", anyio.current_time() + seconds)


def _open_read_streams() -> list[ModelCall]:
    return [call for call in _read_streams.get() if not call._has_ended]


def _root_reservations(reservations: list[Reservation]) -> list[RootReservation]:
    return [each for each in reservations if isinstance(each, RootReservation)]
