"""A private asyncio loop, on which a trio program can run ADK's asyncio-only code.

The loop runs in a thread of its own. `run` starts a task there, inside a cancel scope, and waits
for its result. A cancel on the trio side cancels that scope and waits for the task to unwind. On
asyncio none of this is needed, and `run` simply awaits the operation.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar
from weakref import WeakSet

import anyio

from .loops import clear_sniffio_backend, context_for_asyncio, drain, on_asyncio

T = TypeVar("T")


class _ConnectionTrackingLoop(asyncio.SelectorEventLoop):
    """An event loop that tracks its connections, so that they can be closed when it ends.

    Model clients cache connections for each loop, and would keep them open after the loop is gone.
    """

    def __init__(self) -> None:
        super().__init__()
        self.connections: WeakSet[asyncio.Transport] = WeakSet()

    async def create_connection(self, *args: Any, **kwargs: Any) -> Any:
        transport, protocol = await super().create_connection(*args, **kwargs)
        self.connections.add(transport)
        return transport, protocol


class AsyncioHost:
    """Runs asyncio-only code for a trio program, on a loop in a background thread.

    The thread starts at the first `run` under trio. Under asyncio no thread is ever started.
    """

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closed: Future[None] = Future()

    async def run(self, operation: Callable[[], Awaitable[T]]) -> T:
        """Await `operation` on asyncio. If cancelled, cancel it too and wait for it to unwind."""
        if on_asyncio():
            return await operation()
        loop = self._loop or self._start()
        outcome: Future[T] = Future()
        scopes: list[anyio.CancelScope] = []
        tasks: list[asyncio.Task[None]] = []  # the loop keeps only a weak reference
        interrupted = threading.Event()

        async def run_operation() -> None:
            clear_sniffio_backend()
            with anyio.CancelScope() as scope:
                scopes.append(scope)
                try:
                    if interrupted.is_set():
                        raise asyncio.CancelledError
                    outcome.set_result(await operation())
                except BaseException as error:
                    outcome.set_exception(error)

        def interrupt() -> None:
            interrupted.set()  # in case the task has not entered its cancel scope yet
            for scope in scopes:
                loop.call_soon_threadsafe(scope.cancel)

        loop.call_soon_threadsafe(
            lambda: tasks.append(loop.create_task(run_operation())), context=context_for_asyncio()
        )
        if interruption := await drain(outcome, interrupt):
            raise interruption
        return outcome.result()

    async def aclose(self) -> None:
        """Cancel any tasks left on the private loop, and wait for its thread to end."""
        if self._loop is None:
            return
        self._loop.call_soon_threadsafe(self._loop.stop)
        interruption = await drain(self._closed)
        self._thread.join()
        if interruption:
            raise interruption

    def _start(self) -> asyncio.AbstractEventLoop:
        loop = _ConnectionTrackingLoop()

        def serve() -> None:
            try:
                with asyncio.Runner(loop_factory=lambda: loop):
                    loop.run_forever()
                    for connection in list(loop.connections):
                        connection.abort()
            finally:
                self._closed.set_result(None)

        self._thread = threading.Thread(target=serve, name="adk-runctx-asyncio", daemon=True)
        self._thread.start()
        self._loop = loop
        return loop
