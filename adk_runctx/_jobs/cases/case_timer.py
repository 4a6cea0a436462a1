"""Keeps the time of each case, to end one that passes `case_timeout` and to name a slow one.

Time is counted in ticks, and not read from a clock. A tick does not count while the job itself
keeps the case waiting. And when one case's tool blocks the event loop, that costs the cases beside
it one tick, however long it lasts.
"""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio
from anyio import sleep

from ..._adk.evaluation.case_scope import CaseScope

_LONGEST_TICK_SECONDS = 1.0
_FEWEST_TICKS_IN_A_TIMEOUT = 20
_TIMES_THE_MEAN_THAT_IS_SLOW = 5
_SECONDS_THAT_ARE_NEVER_SLOW = 5
_SECONDS_THAT_ARE_SLOW_WITH_NO_MEAN = 60


class CaseTimer:
    def __init__(
        self, timeout: float | None, on_slow: Callable[[str, float], object] | None
    ) -> None:
        self._timeout = math.inf if timeout is None else timeout
        self._tick = min(self._timeout / _FEWEST_TICKS_IN_A_TIMEOUT, _LONGEST_TICK_SECONDS)
        self._on_slow = on_slow
        self._cases_ended = 0
        self._their_seconds = 0.0

    @asynccontextmanager
    async def timing(self, case: CaseScope) -> AsyncIterator[None]:
        """At the timeout, mark the case and leave the block as if it had ended."""
        if self._timeout == math.inf and self._on_slow is None:
            yield
            return
        seconds = 0.0

        async def count() -> None:
            nonlocal seconds
            on_slow = self._on_slow
            while seconds <= self._timeout:
                await sleep(self._tick)
                seconds += 0 if case.is_kept_waiting else self._tick
                if on_slow and self._is_slow(seconds):
                    on_slow(case.case_id, seconds)
                    on_slow = None
            case.has_timed_out = True
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(count)
            yield
            self._cases_ended += 1
            self._their_seconds += seconds
            tasks.cancel_scope.cancel()

    def _is_slow(self, seconds: float) -> bool:
        if not self._cases_ended:
            return seconds >= _SECONDS_THAT_ARE_SLOW_WITH_NO_MEAN
        mean = self._their_seconds / self._cases_ended
        return seconds >= max(mean * _TIMES_THE_MEAN_THAT_IS_SLOW, _SECONDS_THAT_ARE_NEVER_SLOW)
