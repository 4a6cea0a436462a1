"""Keeps a job's calls in flight from taking it far past an ordinary token limit.

Each request in flight holds the most that it is expected to cost. A request starts only while the
spent and held tokens are below the limit, so only the last one to start can pass it. The holds are
far above the usual cost, so they never refuse a call: they make it wait until others have ended.
"""

import threading
from collections.abc import Hashable
from time import monotonic

from .memory import MemoryCounter
from .store import STALE_HOLD_SECONDS
from .waiting_room import WaitingRoom

FIRST_ANSWER_TOKENS = 16_384
"""What an answer with no cap may cost, with its thinking, until its model has given one."""


class LookAhead:
    """The holds on one counter, and what its calls have shown of their cost. Thread-safe."""

    def __init__(self, counter: MemoryCounter) -> None:
        self.counter = counter
        self.waiting_room = WaitingRoom(poll_seconds=1)
        self._lock = threading.Lock()
        self._holds: dict[Hashable, tuple[int, float]] = {}  # the tokens, and since when
        self._held = 0
        self._longest_answer = 0
        self._have_answered: set[Hashable] = set()

    def expected_answer(self, model: Hashable, output_cap: int | None) -> int:
        """Return the tokens to hold for an answer of `model`."""
        if model in self._have_answered:
            return self._longest_answer
        return max(output_cap or FIRST_ANSWER_TOKENS, self._longest_answer)

    def record_answer(self, model: Hashable, tokens: int) -> None:
        with self._lock:
            self._longest_answer = max(self._longest_answer, tokens)
            self._have_answered.add(model)

    def try_hold(self, call: Hashable, tokens: int, *, may_wait: bool) -> bool:
        """Hold `tokens` for a call, or return False if it must wait for the calls in flight.

        There is nothing to wait for once the limit is spent, and the counter then refuses the call.
        """
        with self._lock:
            if may_wait and self._may_reach_the_limit() and not self.counter.is_out_of_tokens():
                return False
            self._holds[call] = tokens, monotonic()
            self._held += tokens
            return True

    def release(self, call: Hashable) -> None:
        """Give back the call's hold, if it has one. Count what it spent first."""
        with self._lock:
            self._held -= self._holds.pop(call, (0, 0))[0]
        self.waiting_room.wake_first()

    def _may_reach_the_limit(self) -> bool:
        if not self.counter.is_out_of_tokens(self._held):
            return False
        stale_before = monotonic() - STALE_HOLD_SECONDS
        held = sum(tokens for tokens, since in self._holds.values() if since > stale_before)
        return self.counter.is_out_of_tokens(held)
