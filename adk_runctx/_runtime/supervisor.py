"""Holds a run to its timeout and grace, and ends it on every way out.

Theory of operation. The optimizer's body runs in a shielded child task, while the caller's task
only waits. So a native cancel always reaches us first, and neither a sampler that swallows it nor
our own grace scope can make it disappear. We record it as a cancel request, pass it on to the
body, wait for the body to end, seal the run, and raise the cancellation again.

A cancel request alone interrupts nothing. The body sees it at its next `before_operation`. Each
operation in flight sits in a `grace_scope`, whose deadline is the end of the cancel's grace.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from time import monotonic
from typing import TypeVar

import anyio
import anyio.lowlevel

from .._core import endings
from .._core.errors import RunContextMisuseError
from .asyncio_host import AsyncioHost
from .inherited import inherit_from_now_on
from .loops import defer_ctrl_c, drain, is_cancellation, loop_caller, on_asyncio
from .run import Run

T = TypeVar("T")


class Supervisor:
    """The event loop's side of one run."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._asyncio_host = AsyncioHost()
        self._caller = anyio.get_current_task()
        self._scopes: set[anyio.CancelScope] = set()
        self._body_scope: anyio.CancelScope | None = None
        self._body_task: asyncio.Task[object] | None = None
        self._body_ended: Future[BaseException | None] = Future()
        # Whether an operation that still returns may have been cut off, and hidden it.
        self._cut_off = False
        self._draining = False
        defer_ctrl_c(Supervisor.supervise, Supervisor._run_body, Supervisor._cancel_at)

    async def supervise(self, body: Callable[[], Awaitable[object]]) -> None:
        """Attach, await `body`, and seal the run. Raises the stop error or the cancellation."""
        run = self.run
        call_soon = loop_caller()
        try:
            run.attach()
        except KeyboardInterrupt:  # in an observer of the start
            run.seal_as_cancelled(endings.NATIVE_CANCEL)
            raise
        try:
            with run.listening_for_a_stop(lambda: call_soon(self._apply_grace)):
                await self._wait_for(body)
        except GeneratorExit:  # abandoned, so there may be no loop left
            run.seal_as_cancelled(endings.NATIVE_CANCEL)
            raise
        except BaseException as error:
            self.record(error)
            if not isinstance(error, Exception):
                run.seal()
                raise
        run.seal_or_raise()

    def record(self, error: BaseException) -> None:
        """Let an exception that ends the run decide how."""
        if is_cancellation(error):
            self.run.request_cancel(endings.NATIVE_CANCEL)
        else:
            self.run.record_error(error)

    async def before_operation(self) -> None:
        """Observe every kind of stop."""
        await anyio.lowlevel.checkpoint()
        if self.run.is_sealed:
            self.run.raise_if_stopped()
            raise RunContextMisuseError("the run has completed, so it makes no more calls")
        # The caller may have been cancelled, and not have had its turn to say so yet.
        if self._caller.has_pending_cancellation():
            self.run.request_cancel(endings.NATIVE_CANCEL)
        self.run.raise_if_stopped()

    async def perform(self, operation: Callable[[], Awaitable[T]], needs_asyncio: bool) -> T:
        """Await a model or sampler call, on a private asyncio loop if trio cannot run it."""
        return await (self._asyncio_host.run(operation) if needs_asyncio else operation())

    async def raise_if_cut_off(self) -> None:
        """Reject the result of an operation that swallowed its cancellation."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self._cut_off:
            self.run.raise_if_stopped()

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
        remaining = self.run.grace_deadline - monotonic()
        for scope in self._scopes:
            scope.deadline = min(scope.deadline, anyio.current_time() + remaining)

    async def _wait_for(self, body: Callable[[], Awaitable[object]]) -> None:
        timer = anyio.CancelScope()
        try:
            async with anyio.create_task_group() as tasks:
                if self.run.deadline is not None:
                    tasks.start_soon(self._cancel_at, self.run.deadline, timer)
                tasks.start_soon(self._run_body, body)
                failure = await drain(self._body_ended, self._interrupt)
                # A fresh cancellation from the group's exit must not replace the one we hold.
                tasks.cancel_scope.shield = True
                timer.cancel()
        finally:
            await self._asyncio_host.aclose()
        # Raised outside the group, which would wrap it.
        if failure := failure or self._body_ended.result():
            raise failure
        await anyio.lowlevel.checkpoint_if_cancelled()

    async def _cancel_at(self, deadline: float, timer: anyio.CancelScope) -> None:
        with timer:
            await anyio.sleep(max(deadline - monotonic(), 0))
            self.run.request_cancel(endings.DEADLINE)

    async def _run_body(self, body: Callable[[], Awaitable[object]]) -> None:
        if not self._body_ended.set_running_or_notify_cancel():
            return
        inherit_from_now_on(run=self.run, outlives_run=False)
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
        self.run.request_cancel(endings.NATIVE_CANCEL)
        # A closing loop cancels every task, and one that has not started would never answer.
        if self._body_ended.cancel() or self._body_scope is None or self._draining:
            return
        self._cut_off = True
        if self._body_task is None or anyio.current_effective_deadline() == -math.inf:
            self._body_scope.cancel()
        else:
            self._body_task.cancel()  # unlike a scope, this lets the body's cleanup await
