"""Holds a run to its timeout and grace, and ends it on every way out."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic

import anyio
import anyio.lowlevel

from .._core.errors import RunContextMisuseError
from .asyncio_host import AsyncioHost
from .context import OptimizationRunContext
from .loops import defer_ctrl_c, drain, is_cancellation, loop_caller, on_asyncio

current_run_id: ContextVar[str | None] = ContextVar("adk_runctx.run_id", default=None)


class Supervisor:
    """The event loop's side of one run.

    The body runs in a shielded child task, while the caller's task only waits. So a native
    cancel always reaches us first, and neither a sampler that swallows it nor our own grace
    scope can make it disappear.
    """

    def __init__(self, context: OptimizationRunContext) -> None:
        self.context = context
        self.asyncio_host = AsyncioHost()
        self._caller = anyio.get_current_task()
        self._scopes: set[anyio.CancelScope] = set()
        self._body_scope: anyio.CancelScope | None = None
        self._body_task: asyncio.Task[object] | None = None
        self._body_ended: Future[BaseException | None] = Future()
        # Whether an operation that still returns may have been cut off, and hidden it.
        self._cut_off = False
        self._draining = False
        defer_ctrl_c(Supervisor.run, Supervisor._run_body, Supervisor._keep_time)

    async def run(self, body: Callable[[], Awaitable[object]]) -> None:
        """Attach, await `body`, and seal the run. Raises the stop error or the cancellation."""
        context = self.context
        call_soon = loop_caller()
        try:
            context.attach()
        except KeyboardInterrupt:  # in an observer of the start
            context.finalize_cancelled("native")
            raise
        context._on_grace = lambda: call_soon(self._apply_grace)
        try:
            await self._supervise(body)
        except GeneratorExit:  # abandoned, so there may be no loop left
            context.finalize_cancelled("native")
            raise
        except BaseException as error:
            self.record(error)
            if not isinstance(error, Exception):
                context._seal(None)
                raise
        context.finalize_success()

    def record(self, error: BaseException) -> None:
        """Let an exception that ends the run decide how."""
        if is_cancellation(error):
            self.context.request_cancel("native")
        else:
            self.context._record_error(error)

    async def before_operation(self) -> None:
        """Observe every kind of stop."""
        await anyio.lowlevel.checkpoint()
        if self.context._sealed:
            self.context.raise_if_stopped()
            raise RunContextMisuseError("the run has completed, so it makes no more calls")
        # The caller may have been cancelled, and not have had its turn to say so yet.
        if self._caller.has_pending_cancellation():
            self.context.request_cancel("native")
        self.context.raise_if_stopped()

    async def raise_if_cut_off(self) -> None:
        """Reject the result of an operation that swallowed its cancellation."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self._cut_off:
            self.context.raise_if_stopped()

    @contextmanager
    def draining(self) -> Iterator[None]:
        """Within this, the body lets its operations finish after a native cancel."""
        self._draining = True
        try:
            yield
        finally:
            self._draining = False

    @contextmanager
    def grace_scope(self) -> Iterator[anyio.CancelScope]:
        """A shielded cancel scope that is cancelled when a cancel's grace runs out."""
        with anyio.CancelScope(shield=True) as scope:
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

    async def _supervise(self, body: Callable[[], Awaitable[object]]) -> None:
        timer = anyio.CancelScope()
        try:
            async with anyio.create_task_group() as tasks:
                if self.context._timeout is not None:
                    tasks.start_soon(self._keep_time, timer)
                tasks.start_soon(self._run_body, body)
                failure = await drain(self._body_ended, self._interrupt)
                # A fresh cancellation from the group's exit must not replace the one we hold.
                tasks.cancel_scope.shield = True
                timer.cancel()
        finally:
            await self.asyncio_host.aclose()
        # Raised outside the group, which would wrap it.
        if failure := failure or self._body_ended.result():
            raise failure
        await anyio.lowlevel.checkpoint_if_cancelled()

    async def _keep_time(self, timer: anyio.CancelScope) -> None:
        with timer:
            await anyio.sleep(max(self.context._deadline - monotonic(), 0))
            self.context.request_cancel("deadline")

    async def _run_body(self, body: Callable[[], Awaitable[object]]) -> None:
        if not self._body_ended.set_running_or_notify_cancel():
            return
        current_run_id.set(self.context._run_id)
        self._body_task = asyncio.current_task() if on_asyncio() else None
        failure = None
        try:
            with self.grace_scope() as self._body_scope:
                await self.before_operation()
                await body()
        except GeneratorExit:
            raise
        except BaseException as error:
            self.record(error)
            failure = error
        self._body_ended.set_result(failure)

    def _interrupt(self) -> None:
        """Pass a native cancel on to the body, in the form in which it came."""
        self.context.request_cancel("native")
        # A closing loop cancels every task, and one that has not started would never answer.
        if self._body_ended.cancel() or self._body_scope is None or self._draining:
            return
        self._cut_off = True
        if self._body_task is None or anyio.current_effective_deadline() == -math.inf:
            self._body_scope.cancel()
        else:
            self._body_task.cancel()  # unlike a scope, this lets the body's cleanup await
