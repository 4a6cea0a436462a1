"""Runs a blocking engine in a thread, and that engine's async operations on the event loop.

`anyio.to_thread` under a shield will not do. `Task.cancel()` goes through the shield and
orphans the worker, and workers that wait for the loop exhaust the shared thread limiter.
"""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from .loops import defer_ctrl_c, drain, loop_caller
from .supervisor import Supervisor

T = TypeVar("T")


class Abort(BaseException):
    """Unwinds the engine once the run has an ending. An `Exception` would be swallowed."""


class Bridge:
    """Serves one engine, which makes one call at a time."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._call_soon = loop_caller()
        self._tasks: TaskGroup
        self._posted: Future[Any] = Future()
        self._escaped: BaseException | None = None
        defer_ctrl_c(Bridge.run, Bridge._serve)

    async def run(self, engine: Callable[[], T]) -> T:
        """Run `engine` to its end, or to its next boundary if this task is cancelled."""
        outcome: Future[T] = Future()

        def work() -> None:
            try:
                outcome.set_result(engine())
            except BaseException as error:
                outcome.set_exception(error)

        # A daemon, so that a caller who abandons the wait can still exit.
        thread = threading.Thread(
            target=contextvars.copy_context().run, args=(work,), name="adk-runctx-gepa", daemon=True
        )
        async with anyio.create_task_group() as self._tasks:
            self._supervisor.waiting_task = anyio.get_current_task()
            try:
                thread.start()
            except RuntimeError as error:  # out of threads
                outcome.set_exception(error)
            failure = await drain(outcome, self._interrupt)
            self._supervisor.waiting_task = None
            # A fresh cancellation from the group's exit must not replace the one we hold.
            self._tasks.cancel_scope.shield = True
            if thread.is_alive():
                thread.join()
        if failure := failure or self._escaped:
            raise failure
        if isinstance(outcome.exception(), Abort):
            self._supervisor.context.raise_if_stopped()
        return outcome.result()

    def call(self, operation: Callable[[], Awaitable[T]]) -> T:
        """From the engine's thread: await `operation` on the loop, or raise `Abort`."""
        posted: Future[T] = Future()
        self._posted = posted
        if not self._call_soon(lambda: self._tasks.start_soon(self._serve, operation, posted)):
            self._supervisor.context.request_cancel("native")
            raise Abort
        try:
            return posted.result()
        except Exception:  # withdrawn by _interrupt
            raise Abort from None

    async def _serve(self, operation: Callable[[], Awaitable[T]], posted: Future[T]) -> None:
        if not posted.set_running_or_notify_cancel():
            return
        try:
            with self._supervisor.grace_scope(shield=True):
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

    def _interrupt(self) -> None:
        self._supervisor.context.request_cancel("native")
        # A closing loop cancels every task, and one that has not started would never answer.
        self._posted.cancel()
