"""Where a job's requests wait for their turn, as its `Window` and each model's `Pace` say."""

from __future__ import annotations

import math
import threading
from time import monotonic

import anyio

from .._budgets.waiting_room import WaitingRoom
from .._runtime.run import Run
from .._runtime.sampler_calls import internal_wait
from .pace import Pace, Window

# A request can be too large for a limit ever to let it through. It must not slow the others.
_ATTEMPTS_THAT_SET_THE_PACE = 5


class Throttles:
    """One job's throttles, and what they share. Any thread and any event loop may use them."""

    def __init__(self, first_gap: float, longest_pause: float) -> None:
        self.lock = threading.Lock()
        self.window = Window()
        self._first_gap, self._longest_pause = first_gap, longest_pause
        self._by_model: dict[str | None, Throttle] = {}

    def of(self, model: str | None) -> Throttle:
        with self.lock:
            if model not in self._by_model:
                self._by_model[model] = Throttle(self, Pace(self._first_gap, self._longest_pause))
            return self._by_model[model]

    def wake_each_line(self) -> None:
        """A place in the window may go to any model."""
        for throttle in list(self._by_model.values()):
            throttle.line.wake_the_first()


class Throttle:
    """The line for one model. A *turn* is the number that its pace gave to a request."""

    def __init__(self, shared: Throttles, pace: Pace) -> None:
        self.line = WaitingRoom()
        self.answers = 0
        """How many requests the model has answered."""
        self.is_down = False
        """Whether a call has used up its retries on it, and it has answered nothing since."""
        self._refusals_in_a_row = 0
        self._refusing_since = 0.0
        self._pace = pace
        self._shared = shared
        self._in_flight = 0

    async def enter(self, run: Run) -> int | None:
        """Wait for a turn, first come, first served. Return `None` after a stop."""
        if not self.line.has_a_line and (turn := self._take_a_turn()):
            return turn
        with (
            internal_wait(),
            self.line.joined() as place,
            run.listening_for_a_stop(place.wake),
        ):
            while True:
                wakeup, seconds = place.listen(), None
                if run.is_stopping:
                    return None
                if self.line.is_first(place):
                    if turn := self._take_a_turn():
                        return turn
                    seconds = self._seconds_until_a_turn()
                with anyio.move_on_after(seconds):
                    await wakeup.wait()

    def leave(self, turn: int, *, was_answered: bool, was_refused: bool, retries: int) -> None:
        """End a turn. A refusal is a 429, and `retries` are those that its call has made."""
        with self._shared.lock:
            now, window = monotonic(), self._shared.window
            self._in_flight -= 1
            window.in_flight -= 1
            if was_answered:
                self.answers, self._refusals_in_a_row, self.is_down = self.answers + 1, 0, False
                window.record_answer()
                self._pace.record_answer()
            elif was_refused:
                self._refusing_since = self._refusing_since if self._refusals_in_a_row else now
                self._refusals_in_a_row += 1
                if retries < _ATTEMPTS_THAT_SET_THE_PACE:
                    window.record_refusal()
                    self._pace.record_refusal(turn, retries, now)
        self._shared.wake_each_line()

    def has_refused_its_line(self, times: int, seconds: float) -> bool:
        """Whether calls are in line, and it has refused every request so often and for so long."""
        is_stuck = self.line.has_a_line and not self._in_flight
        has_lasted = monotonic() - self._refusing_since >= seconds
        return is_stuck and has_lasted and self._refusals_in_a_row >= times

    def _seconds_until_a_turn(self) -> float:
        if self._shared.window.is_full:
            return math.inf
        return max(self._pace.next_start - monotonic(), 0)

    def _take_a_turn(self) -> int | None:
        with self._shared.lock:
            if self._seconds_until_a_turn():
                return None
            self._in_flight += 1
            self._shared.window.in_flight += 1
            return self._pace.start(monotonic())
