"""Sends operations to one Redis server in batches, many in each round trip.

Callers put their operations in a queue and wait. One task sends everything in the queue, waits for
the reply, and then sends whatever has been queued since. So any number of callers needs one
connection, and the timeout covers only a round trip, never the wait in our own queue.

A `close`, which charges or releases a call, must be delivered. If its round trip fails, it goes
first in every later one. The task retries until none is left, and then ends.
"""

import asyncio
import contextvars
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct, field

from ..._runtime.loops import run_in_new_task
from .messages import Answer, Operation

_MAX_BATCH_SIZE = 256  # Redis serves nobody else while it runs a batch.
_RETRY_SECONDS = 0.25
_TICKS = 20


class PendingOperation(Struct, eq=False):
    """An operation that is queued or sent, with its counters and, later, its result."""

    operation: Operation
    counters: Sequence[Any]
    answer: Answer | None = None
    failure: Exception | None = None
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    async def wait(self) -> None:
        """Wait for the answer or the failure. A cancel is deferred until one of them is known."""
        try:
            await self.ended.wait()
        except asyncio.CancelledError:
            await run_in_new_task(self.ended.wait(), interruptible=False)
            raise


class Batcher:
    """The queue of operations for one Redis server, and the task that sends them.

    `round_trip` must set each operation's `answer`, or raise. `on_idle` is called once nothing is
    left to send.
    """

    def __init__(
        self,
        round_trip: Callable[[list[PendingOperation]], Awaitable[None]],
        on_idle: Callable[[], object],
    ) -> None:
        self._round_trip = round_trip
        self._on_idle = on_idle
        self._queue: deque[PendingOperation] = deque()
        self._undelivered: deque[PendingOperation] = deque()
        self._has_new_operation = asyncio.Event()
        self.task: asyncio.Task[None] | None = None

    def post(self, pending: PendingOperation) -> None:
        self._queue.append(pending)
        self._has_new_operation.set()
        if self.task is None:
            self._start()

    def _start(self) -> None:
        self.task = asyncio.create_task(self._send_batches(), context=contextvars.Context())
        self.task.add_done_callback(self._on_task_done)

    async def _send_batches(self) -> None:
        while self._undelivered or self._queue:
            batch: list[PendingOperation] = []
            while (source := self._undelivered or self._queue) and len(batch) < _MAX_BATCH_SIZE:
                batch.append(source.popleft())
            try:
                await self._round_trip(batch)
            except BaseException as error:
                self._fail(batch, error)
                if not isinstance(error, Exception):
                    raise
                await self._wait_before_retry()
            else:
                for pending in batch:
                    pending.ended.set()

    def _fail(self, batch: list[PendingOperation], error: BaseException) -> None:
        """Fail this batch and everything queued, and keep for a retry what must be delivered.

        The queued operations fail too, or each later batch would wait for a timeout of its own.
        """
        failure = error if isinstance(error, Exception) else ConnectionError("it was interrupted")
        failed, self._queue = [*batch, *self._queue], deque()
        for pending in failed:
            pending.failure = failure
            pending.ended.set()
        self._undelivered.extend(each for each in failed if each.operation.kind == "close")

    async def _wait_before_retry(self) -> None:
        self._has_new_operation.clear()
        if self._undelivered:
            with suppress(TimeoutError):
                async with asyncio.timeout(_RETRY_SECONDS):
                    await self._has_new_operation.wait()

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self.task = None
        if task.cancelled():  # The loop is closing. A later `post` retries what is undelivered.
            self._fail([], asyncio.CancelledError())
        elif self._queue:
            self._start()
        else:
            self._on_idle()


class SilenceTimeout:
    """A timeout on a wait for Redis that mostly ignores stalls of our own event loop.

    A plain timeout would fire after a stall, though the reply had long been in the socket. This one
    counts short timer ticks, so a stall of any length uses up only one tick.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._timeout = asyncio.timeout(None)
        self._ticks = 0

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()
        self._tick()

    async def __aexit__(self, *error: Any) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(*error)

    def _tick(self) -> None:
        self._ticks += 1
        if self._ticks > _TICKS:
            self._timeout.reschedule(0)
        else:
            self._timer = asyncio.get_running_loop().call_later(self._seconds / _TICKS, self._tick)
