"""Carries operations to one Redis server, many in each round trip.

Theory of operation. Callers put their operations in a queue and wait. One task sends all that has
gathered, waits for the reply, and sends what has gathered since. So any number of callers needs
one connection, and only a round trip is ever timed, never the wait in our own queue.

An operation that must land, such as a charge, becomes a *debt* if its round trip fails. Debts go
first in every later round trip, and the task goes on trying until none is left. It then ends.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from .._runtime.loops import in_a_task_of_its_own
from .messages import Answer, Operation

_MOST_IN_A_ROUND_TRIP = 256  # Redis serves nobody else while it runs a batch.
_SECONDS_BETWEEN_TRIES = 0.25
_TICKS = 20


class Parcel:
    """One operation on its way, with the counters that it is for."""

    def __init__(self, operation: Operation, counters: Sequence[Any], *, must_land: bool) -> None:
        self.operation = operation
        self.counters = counters
        self.must_land = must_land
        self.answer: Answer | None = None
        self.failure: Exception | None = None
        self.ended = asyncio.Event()

    async def wait(self) -> None:
        """A cancel is put off until it is known what came of the operation."""
        try:
            await self.ended.wait()
        except asyncio.CancelledError:
            await in_a_task_of_its_own(self.ended.wait(), interruptible=False)
            raise


class Lane:
    """`round_trip` gives each parcel its answer, or raises. `on_idle` hears of the task's end."""

    def __init__(
        self,
        round_trip: Callable[[list[Parcel]], Awaitable[None]],
        on_idle: Callable[[], object],
    ) -> None:
        self._round_trip = round_trip
        self._on_idle = on_idle
        self._queue: deque[Parcel] = deque()
        self._debts: deque[Parcel] = deque()
        self._has_news = asyncio.Event()
        self.task: asyncio.Task[None] | None = None

    def post(self, parcel: Parcel) -> None:
        self._queue.append(parcel)
        self._has_news.set()
        if self.task is None:
            self._start()

    def _start(self) -> None:
        self.task = asyncio.create_task(self._carry(), context=contextvars.Context())
        self.task.add_done_callback(self._after_the_task)

    async def _carry(self) -> None:
        while self._debts or self._queue:
            batch: list[Parcel] = []
            while (waiting := self._debts or self._queue) and len(batch) < _MOST_IN_A_ROUND_TRIP:
                batch.append(waiting.popleft())
            try:
                await self._round_trip(batch)
            except BaseException as error:
                self._fail(batch, error)
                if not isinstance(error, Exception):
                    raise
                await self._pause()
            else:
                for parcel in batch:
                    parcel.ended.set()

    def _fail(self, batch: list[Parcel], error: BaseException) -> None:
        """Those still in the queue fail too, or each would wait for a timeout of its own."""
        failure = error if isinstance(error, Exception) else ConnectionError("it was interrupted")
        failed, self._queue = [*batch, *self._queue], deque()
        for parcel in failed:
            parcel.failure = failure
            parcel.ended.set()
        self._debts.extend(parcel for parcel in failed if parcel.must_land)

    async def _pause(self) -> None:
        self._has_news.clear()
        if self._debts:
            with suppress(TimeoutError):
                async with asyncio.timeout(_SECONDS_BETWEEN_TRIES):
                    await self._has_news.wait()

    def _after_the_task(self, task: asyncio.Task[None]) -> None:
        self.task = None
        if task.cancelled():  # as a closing loop does. The debts wait for the next operation.
            self._fail([], asyncio.CancelledError())
        elif self._queue:
            self._start()
        else:
            self._on_idle()


class SilenceTimeout:
    """Times a wait for Redis. Time in which our own event loop was stalled hardly counts.

    A plain timeout would fire after a stall, though the reply had long been in the socket.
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
