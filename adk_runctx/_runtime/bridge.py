"""Runs a blocking engine in a thread, and that engine's async operations on the event loop.

Theory of operation. The engine gets a daemon thread. When it needs a model or the sampler, it
calls `Bridge.call`, which starts a task on the event loop and blocks on a future. If that task
fails or is cut off, the run gets its ending and the engine is unwound with `Abort`. Meanwhile
`Bridge.run` waits for the thread, however often it is cancelled, so no thread outlives the run.

`anyio.to_thread` under a shield will not do. `Task.cancel()` goes through the shield and
orphans the worker, and workers that wait for the loop exhaust the shared thread limiter.
"""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from .._core import endings
from .loops import defer_ctrl_c, drain, forget_backend_name, loop_caller, on_asyncio
from .supervisor import Supervisor

T = TypeVar("T")

_SHUTDOWN_WAIT_SECONDS = 2


class Abort(BaseException):
    """Unwinds the engine once the run has an ending. An `Exception` would be swallowed."""


class Bridge:
    """Serves one engine, which makes one call at a time."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._call_soon = loop_caller()
        self._tasks: TaskGroup
        self._outcome: Future[Any] = Future()
        self._posted: Future[Any] = Future()
        self._escaped: BaseException | None = None
        defer_ctrl_c(Bridge._serve)

    async def run(self, engine: Callable[[], T]) -> T:
        """Run `engine` to its end, or to its next boundary if the run is cancelled."""
        outcome: Future[T] = self._outcome
        # A daemon, so that a caller who abandons the wait can still exit.
        thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._work, engine),
            name="adk-runctx-gepa",
            daemon=True,
        )
        shutdown_watch = anyio.CancelScope(shield=True)
        async with anyio.create_task_group() as self._tasks:
            if on_asyncio():
                self._tasks.start_soon(self._give_up_at_shutdown, shutdown_watch)
            try:
                thread.start()
            except RuntimeError as error:  # out of threads
                outcome.set_exception(error)
            with self._supervisor.draining():
                failure = await drain(outcome, self._interrupt)
            # A fresh cancellation from the group's exit must not replace the one we hold.
            self._tasks.cancel_scope.shield = True
            shutdown_watch.cancel()
            if thread.is_alive() and not outcome.cancelled():
                thread.join()
        if failure := failure or self._escaped:
            raise failure
        if outcome.cancelled() or isinstance(outcome.exception(), Abort):
            self._supervisor.run.raise_if_stopped()
        return outcome.result()

    def call(self, operation: Callable[[], Awaitable[T]]) -> T:
        """From the engine's thread: await `operation` on the loop, or raise `Abort`."""
        posted: Future[T] = Future()
        self._posted = posted

        def spawn() -> None:
            if self._outcome.cancelled():
                posted.cancel()
            else:
                self._tasks.start_soon(self._serve, operation, posted)

        if not self._call_soon(spawn):
            self._supervisor.run.request_cancel(endings.NATIVE_CANCEL)
            raise Abort
        try:
            return posted.result()
        except Exception:  # withdrawn
            raise Abort from None

    def _work(self, engine: Callable[[], object]) -> None:
        with suppress(InvalidStateError):  # given up on
            try:
                result = engine()
            except BaseException as error:
                self._outcome.set_exception(error)
            else:
                self._outcome.set_result(result)

    async def _serve(self, operation: Callable[[], Awaitable[T]], posted: Future[T]) -> None:
        if not posted.set_running_or_notify_cancel():
            return
        forget_backend_name()
        try:
            with self._supervisor.grace_scope():
                posted.set_result(await operation())
        except GeneratorExit:
            raise
        except BaseException as error:
            self._supervisor.record(error)
            if not isinstance(error, Exception):
                self._escaped = error
        finally:
            if not posted.done():
                posted.set_exception(Abort())

    async def _give_up_at_shutdown(self, shutdown_watch: anyio.CancelScope) -> None:
        """`asyncio.run` cancels every task as it ends, and would wait for a stuck engine."""
        with shutdown_watch:
            try:
                await anyio.sleep_forever()
            except anyio.get_cancelled_exc_class():
                if shutdown_watch.cancel_called:
                    raise
            self._interrupt()
            await anyio.sleep(_SHUTDOWN_WAIT_SECONDS)
            self._outcome.cancel()

    def _interrupt(self) -> None:
        self._supervisor.run.request_cancel(endings.NATIVE_CANCEL)
        # A closing loop cancels every task, and one that has not started would never answer.
        self._posted.cancel()
