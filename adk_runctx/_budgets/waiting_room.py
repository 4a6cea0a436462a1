"""A line in which calls wait for room under a hard limit, or for their turn at a model.

Only the first in line looks whether it can go. Under a hard limit it asks the store again when a
call of this process gives tokens back, and otherwise now and then, since other processes' calls
end and old reservations go stale.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from .._runtime.waiting import Wakeup


class Place:
    """One call's place in the line."""

    def __init__(self) -> None:
        self._wakeup = Wakeup()

    def listen(self) -> Wakeup:
        """Call this before looking at the store, so that no change after the look is missed."""
        self._wakeup = Wakeup()
        return self._wakeup

    def wake(self) -> None:
        self._wakeup.set()


class WaitingRoom:
    """Any thread and any event loop may use it."""

    def __init__(self, seconds_between_looks: float = math.inf) -> None:
        self._seconds_between_looks = seconds_between_looks
        self._lock = threading.Lock()
        self._line: dict[Place, None] = {}

    @property
    def has_a_line(self) -> bool:
        return bool(self._line)

    @contextmanager
    def joined(self) -> Iterator[Place]:
        place = Place()
        with self._lock:
            self._line[place] = None
        try:
            yield place
        finally:
            with self._lock:
                del self._line[place]
            self.wake_the_first()

    def is_first(self, place: Place) -> bool:
        return self._first() is place

    def seconds_until_next_check(self, place: Place) -> float:
        """How long it may sleep if nobody wakes it."""
        return self._seconds_between_looks if self.is_first(place) else math.inf

    def wake_the_first(self) -> None:
        if first := self._first():
            first.wake()

    def _first(self) -> Place | None:
        with self._lock:
            return next(iter(self._line), None)
