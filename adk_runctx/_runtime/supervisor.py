"""Enforces a run's timeout and cancel grace, and seals the run however it exits.

A *native cancel* is the event loop's own: `Task.cancel()`, a cancel scope or Ctrl-C. A *cancel
request* is `Run.request_cancel`. The *grace* is how long work in flight may continue after either.

The optimizer's body runs in a shielded child task, while the caller's task only waits. So a native
cancel always reaches us first, and neither a sampler that swallows it nor our own grace scope can
make it disappear. We record it as a cancel request, pass it on to the body, wait for the body to
end, seal the run, and raise the cancellation again.

A cancel request alone interrupts nothing. The body sees it at its next `before_operation`. Each
operation in flight sits in a `grace_scope`, whose deadline is the end of the cancel's grace.
"""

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
from .loops import defer_ctrl_c, drain, is_cancellation, on_asyncio, threadsafe_scheduler
from .run import Run

T = TypeVar("T")


class Supervisor:
    """Runs an optimizer's body as one run, and turns cancels and errors into the run's ending."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._asyncio_host = AsyncioHost()
        self._caller_task = anyio.get_current_task()
        self._grace_scopes: set[anyio.CancelScope] = set()
        self._body_scope: anyio.CancelScope | None = None
        self._body_task: asyncio.Task[object] | None = None
        self._body_ended: Future[BaseException | None] = Future()
        # Once this is set, an operation that returns normally may have swallowed a cancellation.
        self._body_was_interrupted = False
        self._draining = False
        defer_ctrl_c(Supervisor.supervise, Supervisor._run_body, Supervisor._cancel_at)

    async def supervise(self, body: Callable[[], Awaitable[object]]) -> None:
        """Attach, await `body`, and seal the run. Raises the stop error or the cancellation."""
        run = self.run
        call_soon = threadsafe_scheduler()
        try:
            run.attach()
        except KeyboardInterrupt:  # raised while an observer handled `RunStarted`
            run.seal_as_cancelled(endings.NATIVE_CANCEL)
            raise
        try:
            with run.on_stop(lambda: call_soon(self._update_grace_deadlines)):
                await self._start_body_and_wait(body)
        except GeneratorExit:  # The coroutine was abandoned, so the loop may be gone.
            run.seal_as_cancelled(endings.NATIVE_CANCEL)
            raise
        except BaseException as error:
            self.record(error)
            if not isinstance(error, Exception):
                run.seal()
                raise
        run.seal_or_raise()

    def record(self, error: BaseException) -> None:
        """Stop the run because of `error`: as cancelled for a cancellation, or else as failed."""
        if is_cancellation(error):
            self.run.request_cancel(endings.NATIVE_CANCEL)
        else:
            self.run.record_error(error)

    async def before_operation(self) -> None:
        """Raise if the run has stopped or was cancelled. Call it before a model or sampler call."""
        await anyio.lowlevel.checkpoint()
        if self.run.is_sealed:
            self.run.raise_if_stopped()
            raise RunContextMisuseError("the run has completed, so it makes no more calls")
        # The caller's task may have been cancelled, and not yet have run to record that.
        if self._caller_task.has_pending_cancellation():
            self.run.request_cancel(endings.NATIVE_CANCEL)
        self.run.raise_if_stopped()

    async def perform(self, operation: Callable[[], Awaitable[T]], needs_asyncio: bool) -> T:
        """Await a model or sampler call, on a private asyncio loop if trio cannot run it."""
        return await (self._asyncio_host.run(operation) if needs_asyncio else operation())

    async def raise_if_interrupted(self) -> None:
        """Call this after an operation, to reject its result if it swallowed a cancellation."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self._body_was_interrupted:
            self.run.raise_if_stopped()

    @contextmanager
    def draining(self) -> Iterator[None]:
        """Within this block, a native cancel is recorded but does not interrupt the body.

        The bridge uses this to let its operation in flight finish within the grace.
        """
        self._draining = True
        try:
            yield
        finally:
            self._draining = False

    @contextmanager
    def grace_scope(self) -> Iterator[anyio.CancelScope]:
        """A shielded cancel scope that is cancelled when a cancel's grace runs out."""
        with anyio.CancelScope(shield=True) as scope:
            self._grace_scopes.add(scope)
            try:
                self._update_grace_deadlines()
                yield scope
            finally:
                self._grace_scopes.remove(scope)

    def _update_grace_deadlines(self) -> None:
        remaining = self.run.grace_deadline - monotonic()
        for scope in self._grace_scopes:
            scope.deadline = min(scope.deadline, anyio.current_time() + remaining)

    async def _start_body_and_wait(self, body: Callable[[], Awaitable[object]]) -> None:
        """Start the body and the timeout as child tasks, and wait for the body to end."""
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
        """In the child task: await the body, and put its exception, if any, in `_body_ended`."""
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
        """Pass a native cancel on to the body, as a scope's cancel or as `Task.cancel()`.

        The body gets the same form that the caller's task got.
        """
        self.run.request_cancel(endings.NATIVE_CANCEL)
        # A closing loop cancels every task, and one that has not started would never answer.
        if self._body_ended.cancel() or self._body_scope is None or self._draining:
            return
        self._body_was_interrupted = True
        if self._body_task is None or anyio.current_effective_deadline() == -math.inf:
            self._body_scope.cancel()
        else:
            self._body_task.cancel()  # unlike a scope, this lets the body's cleanup await
