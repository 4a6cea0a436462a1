"""Makes a job's requests wait for their turn, as the job's `Window` and a model's `Pace` say."""

from __future__ import annotations

import math
import threading
from time import monotonic

import anyio

from .._budgets.waiting_room import WaitingRoom
from .._runtime.run import Run
from .._runtime.sampler_calls import internal_wait
from .pace import Pace, Window

# A call's later 429s are ignored. Its request may be too large for the rate limit ever to accept
# it, and must not slow down the other calls.
_ATTEMPTS_THAT_SET_THE_PACE = 5


class Throttles:
    """A job's throttles, one for each model, and the window that they share.

    Any thread and any event loop may use them.
    """

    def __init__(self, first_gap: float, longest_pause: float) -> None:
        self.lock = threading.Lock()
        self.window = Window()
        self._first_gap, self._longest_pause = first_gap, longest_pause
        self._by_model: dict[str | None, Throttle] = {}

    def for_model(self, model: str | None) -> Throttle:
        with self.lock:
            if model not in self._by_model:
                self._by_model[model] = Throttle(self, Pace(self._first_gap, self._longest_pause))
            return self._by_model[model]

    def wake_all_queues(self) -> None:
        """Wake the first call in each model's queue, since any may take room in the window."""
        for throttle in list(self._by_model.values()):
            throttle.queue.wake_first()


class Throttle:
    """The queue of requests for one model, and what all the job's calls have seen of that model.

    A *turn* is the permission to send one request. Its value is the request's number, from 1.
    """

    def __init__(self, shared: Throttles, pace: Pace) -> None:
        self.queue = WaitingRoom()
        self.answers = 0
        self.is_down = False
        self.rate_limits = 0
        """How many 429s the model has sent since its last answer."""
        self.rate_limited_since = 0.0
        """When the first of those 429s came, on the monotonic clock."""
        self._pace = pace
        self._shared = shared
        self._in_flight: dict[int, bool] = {}
        """For each turn in use, whether it began with the window at its narrowest."""

    @property
    def is_only_queueing(self) -> bool:
        """Whether calls are waiting for a turn, while no request to this model is in flight."""
        return self.queue.has_waiters and not self._in_flight

    async def acquire(self, run: Run) -> int | None:
        """Wait for a turn, first come, first served. Return `None` if the run stops first."""
        if not self.queue.has_waiters and (turn := self._try_acquire()):
            return turn
        with internal_wait(), self.queue.joined() as place, run.on_stop(place.set):
            while True:
                place.clear()
                seconds = None
                if run.is_stopping:
                    return None
                if self.queue.is_first(place):
                    if turn := self._try_acquire():
                        return turn
                    seconds = self._seconds_until_a_turn()
                with anyio.move_on_after(seconds):
                    await place.wait()

    def release(
        self, turn: int, retries: int, *, was_answered: bool, was_rate_limited: bool
    ) -> None:
        """End a turn, and adapt the pace to its result. Its call has made `retries` so far."""
        with self._shared.lock:
            window = self._shared.window
            window.in_flight -= 1
            was_narrowest = self._in_flight.pop(turn)
            if was_answered:
                self.answers, self.rate_limits, self.is_down = self.answers + 1, 0, False
                window.record_answer()
                self._pace.record_answer()
            elif was_rate_limited:
                if not self.rate_limits:
                    self.rate_limited_since = monotonic()
                self.rate_limits += 1
            if was_rate_limited and retries < _ATTEMPTS_THAT_SET_THE_PACE:
                self._pace.record_rate_limit(turn, retries, monotonic())
                window.record_rate_limit(
                    was_narrowest=was_narrowest, in_a_streak=self._pace.is_in_a_streak(turn)
                )
        self._shared.wake_all_queues()

    def mark_as_down(self) -> None:
        """Let the queued calls go without gaps or pauses, until a 429 sets a pace again."""
        with self._shared.lock:
            self.is_down = True
            self._pace.reset()
        self.queue.wake_first()

    def _seconds_until_a_turn(self) -> float:
        if self._shared.window.is_full:
            return math.inf
        return max(self._pace.next_start - monotonic(), 0)

    def _try_acquire(self) -> int | None:
        with self._shared.lock:
            if self._seconds_until_a_turn():
                return None
            window, turn = self._shared.window, self._pace.start(monotonic())
            window.in_flight += 1
            self._in_flight[turn] = window.is_narrowest
            return turn
