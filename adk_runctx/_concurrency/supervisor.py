"""Holds a run to its timeout and grace, and ends it on every way out."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic

import anyio
import anyio.lowlevel

from .._accounting.context import OptimizationRunContext
from .asyncio_host import AsyncioHost
from .loops import is_cancellation, loop_caller, on_asyncio

current_run_id: ContextVar[str | None] = ContextVar("adk_runctx.run_id", default=None)


class Supervisor:
    """The event loop's side of one run."""

    def __init__(self, context: OptimizationRunContext) -> None:
        self.context = context
        self.asyncio_host = AsyncioHost()
        # Set while a task waits for shielded work, which its cancellation does not reach.
        self.waiting_task: anyio.TaskInfo | None = None
        self._scopes: set[anyio.CancelScope] = set()

    async def run(self, body: Callable[[], Awaitable[object]]) -> None:
        """Attach, await `body`, and seal the run. Raises the stop error or the cancellation."""
        context = self.context
        call_soon = loop_caller()
        context.attach()
        context._on_grace = lambda: call_soon(self._apply_grace)
        token = current_run_id.set(context._run_id)
        try:
            context.raise_if_stopped()
            await self._run_with_timer(body)
        except GeneratorExit:  # abandoned, so there may be no loop, and this is not our context
            context.finalize_cancelled("native")
            raise
        except BaseException as error:
            current_run_id.reset(token)
            self.record(error)
            if not isinstance(error, Exception):
                context._seal(None)
                raise
        else:
            current_run_id.reset(token)
        context.finalize_success()

    def record(self, error: BaseException) -> None:
        """Let an exception that ends the run decide how."""
        if is_cancellation(error):
            self.context.request_cancel("native")
        else:
            self.context._record_error(error)

    async def boundary(self) -> None:
        """Observe every kind of stop, before an operation starts."""
        await anyio.lowlevel.checkpoint()
        # The waiting task may have been cancelled, and not have had its turn to say so yet.
        if self.waiting_task is not None and self.waiting_task.has_pending_cancellation():
            self.context.request_cancel("native")
        self.context.raise_if_stopped()

    @contextmanager
    def grace_scope(self, *, shield: bool = False) -> Iterator[anyio.CancelScope]:
        """A cancel scope that is cancelled when a cancel's grace runs out."""
        with anyio.CancelScope(shield=shield) as scope:
            self._scopes.add(scope)
            try:
                self._apply_grace()
                yield scope
            finally:
                self._scopes.remove(scope)

    def _apply_grace(self) -> None:
        remaining = self.context._grace_deadline - monotonic()
        for scope in self._scopes:
            scope.deadline = min(scope.deadline, anyio.current_time() + remaining)

    async def _run_with_timer(self, body: Callable[[], Awaitable[object]]) -> None:
        failure: BaseException | None = None
        timer = anyio.CancelScope()
        try:
            async with anyio.create_task_group() as tasks:
                if self.context._timeout is not None:
                    tasks.start_soon(self._keep_time, self.context._timeout, timer)
                try:
                    await self._run_in_grace(body)
                except GeneratorExit:
                    raise
                except BaseException as error:
                    # Raised outside the group, which would wrap it.
                    failure = error
                    self.record(error)
                tasks.cancel_scope.shield = True
                timer.cancel()
        finally:
            await self.asyncio_host.aclose()
        if failure is not None:
            raise failure

    async def _keep_time(self, timeout: float, timer: anyio.CancelScope) -> None:
        with timer:
            await anyio.sleep(timeout)
            self.context.request_cancel("deadline")

    async def _run_in_grace(self, body: Callable[[], Awaitable[object]]) -> None:
        task = asyncio.current_task() if on_asyncio() else None
        cancels = task.cancelling() if task else 0
        with self.grace_scope() as scope:
            await body()
        await anyio.lowlevel.checkpoint()
        # asyncio delivers two cancels in one turn as a single exception. If the scope took
        # that one for its own, the caller's would be lost.
        if scope.cancelled_caught and task and task.cancelling() > cancels:
            raise asyncio.CancelledError
