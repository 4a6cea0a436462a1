"""The one path of a model call.

Theory of operation. A metered or governed model hands each `generate_content_async` to
`ModelCall.stream`, which takes these steps:

1. Find the budgets that count the call: the bound root, its ancestors and, for an optimizer's
   own call, the run's ledger. Inside a wrapper, an outer call may cover some of them (`nesting`).
2. Reserve a place in each of the others, or in none (`gates`). Then tell the observers.
3. Make an attempt: invoke the model, and normalize what each response says (`attempt`). In a
   job, a passing fault leads to a wait and a further attempt (`retries`). Under a hard root,
   each attempt first holds the most that it can cost (`root_gate`).
4. Settle every reservation with the outcome, on every way out, and tell the observers again.
5. Hand over the final response. It waits for step 4, because a consumer rarely comes back for
   the end of a stream in time: ADK runs tools and sub-agents while the model's generator is
   suspended, or just closes it.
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
from .ceiling import CostCeiling
from .gates import (
    CallToAdmit,
    LastRound,
    LedgerGate,
    Reservation,
    no_last_round,
    reserve_all,
    settle_all,
)
from .nesting import CallNode
from .policy import DEFAULT_POLICY, ONE_ATTEMPT, CallPolicy, RetryStrategy
from .root_gate import RootReservation, root_gates

R = TypeVar("R")
Send = Callable[[], AsyncGenerator[R, None]]

# Set only while a model's own code runs, so a call that sees it is an inner one. It is set and
# reset around each step of a generator. As a field of `Inherited`, each reset would also undo a
# root that the model had bound across a `yield`.
_running_call: ContextVar[ModelCall | None] = ContextVar("adk_runctx.call", default=None)
# The streams under a hard root that this task has had a chunk of. One that is not over waits for
# this task, so a call that the task makes must not wait for that stream's tokens.
_streams_in_hand: ContextVar[tuple[ModelCall, ...]] = ContextVar("adk_runctx.streams", default=())
_call_ids = itertools.count(1)


class ModelCall:
    """One logical call.

    Args:
        run: For an optimizer's own call, the run whose ledger records it.
        stands_alone: It never shares a wrapper's admission, and has an `outcome` with no budget.
        last_round: Is asked, after a refusal, whether the call may pass the token limit once.
        pacer: Decides when attempts start, and whether to retry.
        ceiling: Under a hard root, the most that one attempt can cost.
        longest_silence: The seconds without a response after which an attempt has timed out.
        accepts_unfinished, expects_a_finish_reason: See `Attempt`.
    """

    def __init__(
        self,
        stage: str,
        model: object,
        *,
        run: Run | None = None,
        stands_alone: bool = False,
        last_round: LastRound = no_last_round,
        policy: CallPolicy = DEFAULT_POLICY,
        retry_strategy: RetryStrategy = ONE_ATTEMPT,
        ceiling: CostCeiling | None = None,
        longest_silence: float | None = None,
        accepts_unfinished: bool = False,
        expects_a_finish_reason: bool = False,
    ) -> None:
        self._to_admit = CallToAdmit(
            next(_call_ids), stage, model_name(model), run is not None, last_round, ceiling
        )
        self._policy = policy
        self._retry_strategy = retry_strategy
        self._longest_silence = longest_silence
        self._accepts_unfinished = accepts_unfinished
        self._expects_a_finish_reason = expects_a_finish_reason
        self._run = run
        self._stands_alone = stands_alone
        self._outer: ModelCall | None = None
        self._node: CallNode
        self._reservations: list[Reservation] = []
        self._withheld: deque[Any] = deque()
        self._has_ended = False

    @property
    def outcome(self) -> Outcome:
        """How the call ended, with all of its usage."""
        return self._node.outcome_for(None)

    @property
    def late_answer(self) -> list[Any]:
        """The responses of a call that completed, but whose settlement raised a stop error."""
        return (
            list(self._withheld)
            if self._withheld and self.outcome.status is CallStatus.COMPLETED
            else []
        )

    async def stream(
        self, send: Send[R], may_be_final: Callable[[R], bool]
    ) -> AsyncGenerator[R, None]:
        """Make the call and yield its responses.

        A response that `may_be_final` is withheld, until one comes that cannot be final or until
        the call is settled.
        """
        if not self._find_budgets():
            async with aclosing(send()) as responses:
                async for response in responses:
                    yield response
            return

        await self._admit()
        withheld: deque[R] = self._withheld
        attempt, has_handed_over = self._new_attempt(), False
        try:
            for reservation in self._reservations:
                reservation.announce()
            while True:
                status_on_error = CallStatus.ABORTED  # until the model has the request
                try:
                    if self._to_admit.ceiling:
                        await self._hold_tokens_for(attempt)
                    async with aclosing(send()) as responses:
                        status_on_error = CallStatus.PROVIDER_ERROR
                        while await self._read_ahead(responses, attempt, may_be_final):
                            if self._to_admit.ceiling and not has_handed_over:
                                _streams_in_hand.set((*self._open_streams_in_hand(), self))
                            has_handed_over = True
                            # The consumer may never come back.
                            self._retry_strategy.end_turn(attempt.outcome)
                            while withheld:
                                yield withheld.popleft()
                    attempt.reach_end()
                except Exception as error:
                    self._break_off(attempt, status_on_error, error)
                self._retry_strategy.end_turn(attempt.outcome)
                # A consumer that has part of one answer cannot be given another.
                if has_handed_over or not await self._wait_for_retry(attempt.outcome):
                    break
                withheld.clear()
                attempt = self._new_attempt()
        except BaseException as error:
            attempt.break_off(CallStatus.CANCELLED, error)
            await self._end()
            raise
        await self._end()
        while withheld:
            yield withheld.popleft()
        if attempt.outcome.cause is not None:
            raise attempt.outcome.cause

    async def collect(self, send: Send[R]) -> list[R]:
        """Make the call, read it to its end, and return its responses."""
        return [response async for response in self.stream(send, may_be_final=lambda _: True)]

    def _find_budgets(self) -> bool:
        """Work out who counts this call, and say whether anyone needs it followed."""
        if self._run is None:
            report_call_started()
            refuse_if_batch_discarded()
        budgets = bound_keys() if self._run is None else bound_keys() | {self._run}
        outer = _running_call.get()
        if outer is not None and not outer._has_ended:
            self._retry_strategy = self._retry_strategy.for_inner_call()
            self._longest_silence = None  # The outer call keeps the time.
            self._outer = outer
        if self._could_wait_for_itself():
            self._to_admit = structs.replace(self._to_admit, may_wait=False)
        outer_node = None if self._outer is None else self._outer._node
        self._node = CallNode(budgets, outer_node, may_share=not self._stands_alone)
        return bool(budgets or self._outer or self._stands_alone)

    async def _admit(self) -> None:
        needs_admission_from = self._node.needs_admission_from
        gates = root_gates([root for root in bound_chain() if root.key in needs_admission_from])
        if self._run is not None and self._run in needs_admission_from:
            gates.append(LedgerGate(self._run, self._policy))
        try:
            if self._run is None:  # A governed call has just passed its supervisor's checkpoint.
                await anyio.lowlevel.checkpoint_if_cancelled()
            await self._retry_strategy.wait_for_first_turn()
            self._reservations = await reserve_all(gates, self._to_admit)
        except BaseException as error:
            self._retry_strategy.end_turn()
            self._node.was_refused = True
            self._stop_the_run_for(error)
            raise

    def _new_attempt(self) -> Attempt:
        ceiling = self._to_admit.ceiling
        attempt = Attempt(
            accepts_unfinished=self._accepts_unfinished,
            our_cap=None if ceiling is None else ceiling.our_cap,
            expects_a_finish_reason=self._expects_a_finish_reason,
        )
        self._node.add(attempt)
        return attempt

    def _could_wait_for_itself(self) -> bool:
        """Whether a call that holds tokens cannot end before this one does."""
        outer = self._outer
        is_inside_a_hold = outer and (outer._to_admit.ceiling or not outer._to_admit.may_wait)
        return bool(is_inside_a_hold or (self._to_admit.ceiling and self._open_streams_in_hand()))

    def _open_streams_in_hand(self) -> list[ModelCall]:
        return [call for call in _streams_in_hand.get() if not call._has_ended]

    async def _hold_tokens_for(self, attempt: Attempt) -> None:
        """Hold them in this call's reservations, and in those of outer calls that it shares."""
        holders = _at_roots(self._reservations)
        outer, shared = self._outer, bound_keys() - self._node.needs_admission_from
        if outer is not None and not outer._lend_its_hold_to(self._to_admit.ceiling):
            while outer is not None and shared:
                for reservation in _at_roots(outer._reservations):
                    if keys := shared & {root.key for root in reservation.gate.roots}:
                        holders.append(reservation)
                        shared -= keys
                outer = outer._outer
        for reservation in holders:
            await reservation.hold_for(attempt, self._to_admit)

    def _lend_its_hold_to(self, inner: CostCeiling | None) -> bool:
        """One request that passes two meters needs one hold."""
        own = self._to_admit.ceiling
        if own is None or inner is None or not own.covers(inner):
            return False
        own.last_request = None  # A second inner call would be a second request.
        return True

    async def _wait_for_retry(self, failed: Outcome) -> bool:
        if not self._retry_strategy.may_retry(failed):
            return False
        for reservation in _at_roots(self._reservations):
            await reservation.pause()
        return await self._retry_strategy.wait_for_retry(failed)

    def _break_off(self, attempt: Attempt, status: CallStatus, error: Exception) -> None:
        # A budget's refusal of a retry or of an inner call is not the provider's failure.
        if self._run is not None and is_raised_by_this_library(error):
            self._run.record_error(error)
            status = CallStatus.ABORTED
        attempt.break_off(status, error)

    async def _read_ahead(
        self,
        responses: AsyncGenerator[R, None],
        attempt: Attempt,
        may_be_final: Callable[[R], bool],
    ) -> bool:
        """Take in responses until one cannot be final. Return False at the end of the stream."""
        async with _fail_when_idle(self._longest_silence) as restart_the_clock:
            while await self._read(responses, attempt):
                if not may_be_final(self._withheld[-1]):
                    return True
                restart_the_clock()
        return False

    async def _read(self, responses: AsyncGenerator[R, None], attempt: Attempt) -> bool:
        """Take in one more response. Return False at the end of the stream."""
        token = _running_call.set(self)
        self._node.is_reading = True
        try:
            response = await anext(responses)
        except StopAsyncIteration:
            return False
        finally:
            self._node.is_reading = False
            _running_call.reset(token)
        attempt.record_response(response)
        self._withheld.append(response)
        return True

    async def _end(self) -> None:
        self._has_ended = True
        self._retry_strategy.end_turn()
        if self._to_admit.ceiling and self._outer is None:
            self._warn_about_added_cap()
        if self._run is None and self._outer is None:
            report_call_ended(self._to_admit.stage, self._to_admit.model, self.outcome)
        try:
            await self._settle_what_is_due()
        except Exception as error:
            self._stop_the_run_for(error)
            raise

    async def _settle_what_is_due(self) -> None:
        """Settle the reservations of a call that has ended.

        A wrapper that races two models can end while the loser still runs on its admission. The
        roots' reservations then stay open, and that inner call comes here again as it ends.
        """
        due, self._reservations = self._reservations, []
        if self._node.has_inner_calls and self._node.has_inner_call_running():
            self._reservations = [each for each in due if each.waits_for_inner_calls]
            due = [each for each in due if not each.waits_for_inner_calls]
        try:
            await settle_all(due, self._node.outcome_for)
        finally:
            if self._outer is not None and self._outer._has_ended:
                await self._outer._settle_what_is_due()

    def _stop_the_run_for(self, error: BaseException) -> None:
        """Turn a root's refusal or failure into the run's stop error, which nobody can swallow."""
        is_a_roots = isinstance(error, Exception) and not isinstance(error, OptimizationStopped)
        if self._run is not None and is_a_roots:
            self._run.record_error(error)
            self._run.raise_if_stopped()

    def _warn_about_added_cap(self) -> None:
        """Log a warning if the cap that a hard budget added cut off or may have failed the call."""
        stage, outcome = self._to_admit.stage, self.outcome
        if outcome.was_cut_off_by_us:
            logger.warning(
                f"an answer of the {stage} was cut off at the cap that a hard budget sets: "
                + self._policy.cut_off_advice
            )
        elif advice := output_cap_advice(outcome, self._policy.cap_setting):
            logger.warning(f"a request of the {stage} was rejected: {advice}")


@asynccontextmanager
async def _fail_when_idle(seconds: float | None) -> AsyncIterator[Callable[[], None]]:
    """Raise a `TimeoutError` after `seconds`. Calling what it yields starts them again."""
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


def _at_roots(reservations: list[Reservation]) -> list[RootReservation]:
    return [each for each in reservations if isinstance(each, RootReservation)]
