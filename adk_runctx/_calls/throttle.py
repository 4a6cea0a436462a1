"""Finds out how many requests a provider takes at once, and sends no more than that.

Theory of operation. At first there is no limit. A 429 narrows the *window* to the requests that
are still in flight, since those are the ones that the provider took. Successes widen it again, by
one at a time. The first step comes slowly, because it most likely leads to another 429. Each
further step takes half as many successes, so a window that narrowed by chance soon recovers.
"""

from __future__ import annotations

import math
import threading
from collections import deque

from .._runtime.waiting import Wakeup

# After a 429, the whole window must succeed this many times before it is widened.
_ROUNDS_BEFORE_WIDENING = 4


class Throttle:
    """Any thread and any event loop may use it."""

    def __init__(self) -> None:
        self.window: float = math.inf
        self._lock = threading.Lock()
        self._in_flight = 0
        self._waiting: deque[Wakeup] = deque()
        self._successes = 0
        self._successes_needed = 0

    async def enter(self) -> None:
        """Wait for a place in the window. First come, first served."""
        with self._lock:
            if self._in_flight < self.window and not self._waiting:
                self._in_flight += 1
                return
            self._waiting.append(turn := Wakeup())
        try:
            await turn.wait()
        except BaseException:
            with self._lock:
                was_let_in = turn not in self._waiting
                if not was_let_in:
                    self._waiting.remove(turn)
            if was_let_in:
                self.leave()
            raise

    def leave(self, *, succeeded: bool = False, rate_limited: bool = False) -> None:
        with self._lock:
            self._in_flight -= 1
            if rate_limited:
                self.window = max(min(self.window, self._in_flight), 1)
                self._successes = 0
                self._successes_needed = int(self.window) * _ROUNDS_BEFORE_WIDENING
            elif succeeded:
                self._successes += 1
                if self._successes >= self._successes_needed:
                    self.window += 1
                    self._successes, self._successes_needed = 0, self._successes_needed // 2
            while self._waiting and self._in_flight < self.window:
                self._in_flight += 1
                self._waiting.popleft().set()
