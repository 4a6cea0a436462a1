"""Times each case, to end one that passes `case_timeout` and to report a slow one.

Time is counted in ticks, and not read from a clock. A tick does not count while the job itself
keeps the case waiting. And when one case's tool blocks the event loop, the other cases in flight
are charged one tick, however long the block lasts.
"""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio
from anyio import sleep

from ..._adk.evaluation.case_scope import CaseScope
from ..._runtime.batch import CallListener
from ..._runtime.sampler_calls import listening

_MAX_TICK_SECONDS = 1.0
_MIN_TICKS_PER_TIMEOUT = 20
# A case is slow after this multiple of the mean time, but never before the minimum.
_SLOW_MULTIPLE = 5
_MIN_SLOW_SECONDS = 5
_SLOW_SECONDS_WITHOUT_A_MEAN = 60


class _Stopwatch(CallListener):
    """Counts the seconds of one case, and pauses while the job keeps any of its calls waiting."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._waits: list[None] = []  # A list is a counter that any thread can update safely.

    def wait_began(self) -> None:
        self._waits.append(None)

    def wait_ended(self) -> None:
        self._waits.pop()

    def tick(self, seconds: float) -> None:
        self.seconds += 0 if self._waits else seconds


class CaseTimer:
    """Times all the cases of a run. `on_slow` gets a slow case's id and seconds, once."""

    def __init__(
        self, timeout: float | None, on_slow: Callable[[str, float], object] | None
    ) -> None:
        self._timeout = math.inf if timeout is None else timeout
        self._tick = min(self._timeout / _MIN_TICKS_PER_TIMEOUT, _MAX_TICK_SECONDS)
        self._on_slow = on_slow
        self._finished_cases = 0
        self._finished_seconds = 0.0

    @asynccontextmanager
    async def timing(self, case: CaseScope) -> AsyncIterator[None]:
        """Time the block. At the timeout, record the case's error and leave the block quietly."""
        if self._timeout == math.inf and self._on_slow is None:
            yield
            return
        async with anyio.create_task_group() as tasks:
            with listening(_Stopwatch()) as stopwatch:
                tasks.start_soon(self._tick_until_timeout, case, stopwatch, tasks.cancel_scope)
                yield
            self._finished_cases += 1
            self._finished_seconds += stopwatch.seconds
            tasks.cancel_scope.cancel()

    async def _tick_until_timeout(
        self, case: CaseScope, stopwatch: _Stopwatch, block: anyio.CancelScope
    ) -> None:
        on_slow = self._on_slow
        while stopwatch.seconds <= self._timeout:
            await sleep(self._tick)
            stopwatch.tick(self._tick)
            if on_slow and stopwatch.seconds >= self._slow_threshold():
                on_slow(case.case_id, stopwatch.seconds)
                on_slow = None
        case.record_timeout(self._timeout)
        block.cancel()

    def _slow_threshold(self) -> float:
        if not self._finished_cases:
            return _SLOW_SECONDS_WITHOUT_A_MEAN
        mean = self._finished_seconds / self._finished_cases
        return max(mean * _SLOW_MULTIPLE, _MIN_SLOW_SECONDS)
