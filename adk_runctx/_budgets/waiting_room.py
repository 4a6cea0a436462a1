"""A first-in, first-out queue of calls that wait for a token limit or for a model's rate limit.

Only the first waiter checks whether it can proceed. Under a hard limit it asks the store again
whenever a call in this process gives tokens back. It also polls, because other processes' calls end
and old reservations go stale without any notice.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from .._runtime.waiting import Wakeup


class WaitingRoom:
    """A queue of waiting calls, safe to use from any thread and any event loop."""

    def __init__(self, poll_seconds: float = math.inf) -> None:
        self._poll_seconds = poll_seconds
        self._lock = threading.Lock()
        self._waiters: dict[Wakeup, None] = {}

    @property
    def has_waiters(self) -> bool:
        return bool(self._waiters)

    @contextmanager
    def joined(self) -> Iterator[Wakeup]:
        """Join the end of the queue. On leaving, wake whoever is then first."""
        waiter = Wakeup()
        with self._lock:
            self._waiters[waiter] = None
        try:
            yield waiter
        finally:
            with self._lock:
                del self._waiters[waiter]
            self.wake_first()

    def is_first(self, waiter: Wakeup) -> bool:
        return self._first() is waiter

    def seconds_until_next_check(self, waiter: Wakeup) -> float:
        """Return how long `waiter` may sleep if nothing wakes it."""
        return self._poll_seconds if self.is_first(waiter) else math.inf

    def wake_first(self) -> None:
        if first := self._first():
            first.set()

    def _first(self) -> Wakeup | None:
        with self._lock:
            return next(iter(self._waiters), None)
