"""Runs a blocking engine in a thread, and that engine's async operations on the event loop.

Theory of operation. The engine gets a daemon thread. When it needs a model or the sampler, it
calls `Bridge.call`, which starts a task on the event loop and blocks on a future. If that task
fails or is cancelled, the run is stopped and the engine is unwound with `Abort`. Meanwhile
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
from .loops import clear_sniffio_backend, defer_ctrl_c, drain, on_asyncio, threadsafe_scheduler
from .supervisor import Supervisor

T = TypeVar("T")

_SHUTDOWN_WAIT_SECONDS = 2


class Abort(BaseException):
    """Unwinds the engine once the run has stopped. GEPA would swallow a plain `Exception`."""


class Bridge:
    """Connects one engine thread to the event loop. The engine makes one call at a time."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._call_soon = threadsafe_scheduler()
        self._tasks: TaskGroup
        self._engine_result: Future[Any] = Future()
        self._current_call: Future[Any] = Future()
        self._base_exception: BaseException | None = None
        defer_ctrl_c(Bridge._run_operation)

    async def run(self, engine: Callable[[], T]) -> T:
        """Run `engine` in a new thread and return its result.

        After a cancel this still waits, until the engine's next `call` or stop check ends the
        thread.
        """
        engine_result: Future[T] = self._engine_result
        # A daemon, so that a caller who abandons the wait can still exit.
        thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._run_engine, engine),
            name="adk-runctx-gepa",
            daemon=True,
        )
        shutdown_watch = anyio.CancelScope(shield=True)
        async with anyio.create_task_group() as self._tasks:
            if on_asyncio():
                self._tasks.start_soon(self._abandon_engine_at_shutdown, shutdown_watch)
            try:
                thread.start()
            except RuntimeError as error:  # out of threads
                engine_result.set_exception(error)
            with self._supervisor.draining():
                failure = await drain(engine_result, self._interrupt)
            # A fresh cancellation from the group's exit must not replace the one we hold.
            self._tasks.cancel_scope.shield = True
            shutdown_watch.cancel()
            if thread.is_alive() and not engine_result.cancelled():
                thread.join()
        if failure := failure or self._base_exception:
            raise failure
        if engine_result.cancelled() or isinstance(engine_result.exception(), Abort):
            self._supervisor.run.raise_if_stopped()
        return engine_result.result()

    def call(self, operation: Callable[[], Awaitable[T]]) -> T:
        """From the engine's thread: await `operation` on the loop, or raise `Abort`."""
        call_result: Future[T] = Future()
        self._current_call = call_result

        def spawn() -> None:
            if self._engine_result.cancelled():
                call_result.cancel()
            else:
                self._tasks.start_soon(self._run_operation, operation, call_result)

        if not self._call_soon(spawn):
            self._supervisor.run.request_cancel(endings.NATIVE_CANCEL)
            raise Abort
        try:
            return call_result.result()
        except Exception:  # The call was cancelled before its task started.
            raise Abort from None

    def _run_engine(self, engine: Callable[[], object]) -> None:
        with suppress(InvalidStateError):  # The result was cancelled at the loop's shutdown.
            try:
                result = engine()
            except BaseException as error:
                self._engine_result.set_exception(error)
            else:
                self._engine_result.set_result(result)

    async def _run_operation(
        self, operation: Callable[[], Awaitable[T]], call_result: Future[T]
    ) -> None:
        """On the loop: await `operation`, and hand its result or `Abort` to the engine's thread."""
        if not call_result.set_running_or_notify_cancel():
            return
        clear_sniffio_backend()
        try:
            with self._supervisor.grace_scope():
                call_result.set_result(await operation())
        except GeneratorExit:
            raise
        except BaseException as error:
            self._supervisor.record(error)
            if not isinstance(error, Exception):
                self._base_exception = error
        finally:
            if not call_result.done():
                call_result.set_exception(Abort())

    async def _abandon_engine_at_shutdown(self, shutdown_watch: anyio.CancelScope) -> None:
        """If the event loop shuts down, wait briefly for the engine and then stop waiting.

        `asyncio.run` cancels every task as it ends, and would wait for ever for a stuck engine.
        This task is shielded, so a cancel that reaches it is either that shutdown or `run`
        finishing.
        """
        with shutdown_watch:
            try:
                await anyio.sleep_forever()
            except anyio.get_cancelled_exc_class():
                if shutdown_watch.cancel_called:
                    raise
            self._interrupt()
            await anyio.sleep(_SHUTDOWN_WAIT_SECONDS)
            self._engine_result.cancel()

    def _interrupt(self) -> None:
        """Record a native cancel, and withdraw the engine's call if it has not started."""
        self._supervisor.run.request_cancel(endings.NATIVE_CANCEL)
        # A closing loop cancels every task, and one that has not started would never answer.
        self._current_call.cancel()
