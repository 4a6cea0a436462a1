"""The one path of a model call: admit, stream, normalize, settle.

The run's ledger, the root's counter and the observers of both all hang on it. Responses are
read by attribute name, so that this layer needs no ADK.
"""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from contextvars import ContextVar
from time import time
from typing import Any, TypeVar

import anyio.lowlevel
from msgspec import structs

from .._budgets.counter import charge_for
from .._budgets.root import RootBudget, current_root
from .._core import normalize
from .._core.errors import RootBudgetExceeded, refusal_in
from .._core.handles import Fault, ModelCallHandle
from .._core.normalize import NO_COUNTS, Counts, attribute
from .._core.records import CallSettled, CallStarted, logger, notify
from .._core.values import CallStatus, ModelCallEvent, coverage_of
from .._runtime import batch
from .._runtime.context import OptimizationRunContext
from .._runtime.supervisor import current_run_id

R = TypeVar("R")

# Set only while a model's own code runs, so a metered call that sees it is a wrapped one.
_enclosing: ContextVar[ModelCall | None] = ContextVar("adk_runctx.call", default=None)


class ModelCall:
    """One logical call, and what its responses have said so far.

    `run` is given for an optimizer's own call. `distinct` marks a call that is never just the
    inner layer of a wrapped model. `last_round` is asked whether to waive a root's refusal.
    """

    def __init__(
        self,
        stage: str,
        model: object,
        *,
        run: OptimizationRunContext | None = None,
        distinct: bool = False,
        last_round: Callable[[RootBudget, RootBudgetExceeded], bool] | None = None,
    ) -> None:
        self._stage = stage
        self._model = normalize.model_name(model)
        self._run: OptimizationRunContext | None = run
        self._last_round = last_round
        self._distinct = distinct
        self._bound: RootBudget | None = None
        self._root: RootBudget | None = None  # the bound root, unless an outer layer pays
        self._in_flight = False
        self._failed = False
        self._rider: ModelCall | None = None
        self._has_other_calls = False
        self._handle: ModelCallHandle | None = None
        self._ticket: Any = None
        self._opened: CallStarted | None = None

        self.counts = NO_COUNTS
        self.model_version: str | None = None
        self.finish_reason: str | None = None
        self.error_code: str | None = None

    async def stream(
        self, send: Callable[[], AsyncGenerator[R, None]], hold: Callable[[R], bool]
    ) -> AsyncGenerator[R, None]:
        """Make the call and yield its responses.

        Those for which `hold` is true wait until the next one that flows, or until the call
        is settled. Consumers rarely come back for the end of a stream in time: ADK runs tools
        and sub-agents while the model's generator is suspended, or just closes it.
        """
        if not self._find_budgets():
            async with aclosing(send()) as responses:
                async for response in responses:
                    yield response
            return

        await self._admit()
        held: deque[R] = deque()
        failure_status = CallStatus.ABORTED
        try:
            self._announce()
            async with aclosing(send()) as responses:
                failure_status = CallStatus.PROVIDER_ERROR
                while await self._read(responses, held):
                    if not hold(held[-1]):
                        while held:
                            yield held.popleft()
        except Exception as error:
            if self._run is not None and refusal_in(error):  # of an inner call; not a provider's
                self._run._record_error(error)
                failure_status = CallStatus.ABORTED
            await self._settle(failure_status, error)
            while held:
                yield held.popleft()
            raise
        except BaseException as error:
            await self._settle(CallStatus.CANCELLED, error)
            raise
        await self._settle(CallStatus.PROVIDER_ERROR if self.error_code else CallStatus.COMPLETED)
        while held:
            yield held.popleft()

    async def collect(self, send: Callable[[], AsyncGenerator[R, None]]) -> list[R]:
        """Make the call, read it to its end, and return its responses."""
        return [response async for response in self.stream(send, hold=lambda _: True)]

    def _find_budgets(self) -> bool:
        """Work out which budgets count this call, and say whether anyone needs it followed.

        A model that wraps a metered one makes one logical call, so the inner call rides on
        the outer one's admission, and so does a fallback after it fails. Any further inner
        call, as in an ensemble, is a request more and is counted on its own.
        """
        self._root = self._bound = current_root()
        outer = None if self._distinct else _enclosing.get()
        if outer is not None and outer._in_flight and outer._bound is self._bound:
            if outer._rider is None or outer._rider._failed:
                outer._rider, self._root = self, None
                if outer._run is self._run:
                    self._run = None
                return True
            outer._has_other_calls = True
        if self._run is None:
            batch.raise_if_pointless()
        return self._distinct or self._run is not None or self._root is not None

    def _uncharged_counts(self) -> Counts:
        """If inner calls were charged on their own, our responses may repeat their usage."""
        layer: ModelCall | None = self
        owing = self
        while layer is not None:
            if layer._has_other_calls and layer._rider is not None:
                owing = layer._rider
            layer = layer._rider
        return owing.counts

    async def _admit(self) -> None:
        # A refusal by either budget must leave no trace in the other. An event cannot be taken
        # back and a root's admission can, so the run is asked first but commits last.
        await anyio.lowlevel.checkpoint_if_cancelled()
        run, root = self._run, self._root
        if root is not None:
            if run is not None:
                run._raise_if_refused()
            try:
                self._ticket = await self._admit_to(root)
            except Exception as error:
                self._report_fault(error)
                raise
        try:
            if run is not None:
                self._handle = run.begin_model_call(self._stage, self._model)
            else:
                batch.raise_if_pointless()  # again, since a store may have kept us waiting
        except BaseException:
            if root is not None:
                await root._counter.release(self._ticket)
            raise
        self._in_flight = True

    async def _admit_to(self, root: RootBudget) -> Any:
        try:
            return await root._counter.admit(self._stage)
        except RootBudgetExceeded as refusal:
            if self._last_round is None or not self._last_round(root, refusal):
                raise
        return await root._counter.admit(self._stage, overdraft=True)

    def _announce(self) -> None:
        root = self._root
        if root is not None and root._observers:
            self._opened = CallStarted(
                call=ModelCallEvent(next(root._sequence), self._stage, self._model, time()),
                run_id=current_run_id.get(),
                root_id=root._id,
                in_ledger=self._run is not None,
            )
            notify(root._observers, self._opened)

    async def _read(self, responses: AsyncGenerator[R, None], into: deque[R]) -> bool:
        """Take in one more response, unless the stream has ended."""
        token = _enclosing.set(self)
        try:
            response = await anext(responses)
        except StopAsyncIteration:
            return False
        finally:
            _enclosing.reset(token)
        self.hear(response)
        into.append(response)
        return True

    def hear(self, response: object) -> None:
        """Note what a response says about the call."""
        # Usage is cumulative, so the last report counts. A chunk without one erases nothing.
        counts = normalize.token_counts(attribute(response, "usage_metadata"))
        if counts is not NO_COUNTS:
            self.counts = counts
        version = normalize.model_name(attribute(response, "model_version"))
        self.model_version = version or self.model_version
        finish_reason = normalize.identifier(attribute(response, "finish_reason"))
        self.finish_reason = finish_reason or self.finish_reason
        self.error_code = self.error_code or normalize.identifier(attribute(response, "error_code"))

    async def _settle(self, status: CallStatus, error: BaseException | None = None) -> None:
        self._in_flight = False
        self._failed = status is CallStatus.PROVIDER_ERROR
        code, kind = self.error_code, None
        if isinstance(error, Exception):
            code, kind = code or normalize.error_code_of(error), normalize.error_type_of(error)
        details = (self.model_version, self.finish_reason, code, kind)
        try:
            if self._run is not None and self._handle is not None:
                self._run.end_model_call(
                    self._handle,
                    usage_metadata=normalize.as_report(self.counts),
                    returned_model_version=self.model_version,
                    finish_reason=self.finish_reason,
                    error_code=code,
                    error_type=None
                    if status is CallStatus.COMPLETED
                    else Fault(status, kind, error),
                )
        finally:
            if self._root is not None:
                await self._charge(self._root, status, details, error)

    async def _charge(
        self,
        root: RootBudget,
        status: CallStatus,
        details: tuple[str | None, str | None, str | None, str | None],
        pending: BaseException | None,
    ) -> None:
        counts, ended = self._uncharged_counts(), time()
        prompt, output, *_, total = counts
        try:
            await root._counter.charge(
                self._ticket, charge_for(prompt, output, total), verified=bool(total)
            )
        except Exception as error:
            if pending is None:
                self._report_fault(error)
                raise
            # The error that ended the call goes on, above all a cancellation.
            batch.note(error, root)
            logger.warning("a model call could not be charged yet: %s", error)
        finally:
            if self._opened is not None:
                opening = structs.astuple(self._opened.call)[:4]
                call = ModelCallEvent(
                    *opening, ended, status, *details, coverage_of(counts), *counts
                )  # type: ignore[call-arg]
                record = CallSettled(**{**structs.asdict(self._opened), "call": call})
                notify(root._observers, record)

    def _report_fault(self, error: Exception) -> None:
        """Make sure that a root's refusal or failure is heard, whoever swallows the exception."""
        batch.note(error, self._root)
        if self._run is not None:
            self._run._record_error(error)
            self._run.raise_if_stopped()
