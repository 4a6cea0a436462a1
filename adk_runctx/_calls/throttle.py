"""Where a job's requests to one model wait for their turn, at the pace that `Pace` has found."""

from __future__ import annotations

import threading
from time import monotonic

import anyio

from .._budgets.waiting_room import WaitingRoom
from .._runtime.run import Run
from .._runtime.sampler_calls import waiting_on_our_side
from .pace import Pace, Turn


class Throttle:
    """Any thread and any event loop may use it."""

    def __init__(self, pace: Pace) -> None:
        self.answers = 0
        """How many requests the model has answered."""
        self.is_down = False
        """Whether a call has used up its retries on it, and it has answered nothing since."""
        self._refusals_in_a_row = 0
        self._refusing_since = 0.0
        self._pace = pace
        self._lock = threading.Lock()
        self._line = WaitingRoom()

    async def enter(self, run: Run) -> Turn | None:
        """Wait for a turn, first come, first served. Return `None` after a stop."""
        if not self._line.has_a_line and (turn := self._take_a_turn()):
            return turn
        with (
            waiting_on_our_side(),
            self._line.joined() as place,
            run.listening_for_a_stop(place.wake),
        ):
            while True:
                wakeup, seconds = place.listen(), None
                if run.is_stopping:
                    return None
                if self._line.is_first(place):
                    if turn := self._take_a_turn():
                        return turn
                    seconds = self._pace.seconds_until_a_turn(monotonic())
                with anyio.move_on_after(seconds):
                    await wakeup.wait()

    def leave(
        self,
        turn: Turn,
        *,
        was_answered: bool = False,
        was_refused: bool = False,
        sets_the_pace: bool = True,
    ) -> None:
        """End a turn. A refusal, which is a 429, slows the others if it `sets_the_pace`."""
        with self._lock:
            now = monotonic()
            self._pace.end()
            if was_answered:
                self.answers, self._refusals_in_a_row, self.is_down = self.answers + 1, 0, False
                self._pace.speed_up()
            elif was_refused:
                self._refusing_since = self._refusing_since if self._refusals_in_a_row else now
                self._refusals_in_a_row += 1
                if sets_the_pace:
                    self._pace.slow_down(turn, now)
        self._line.wake_the_first()

    def has_refused_its_line(self, times: int, seconds: float) -> bool:
        """Whether calls are in line, and it has refused every request so often and for so long."""
        is_stuck = self._line.has_a_line and not self._pace.in_flight
        has_lasted = monotonic() - self._refusing_since >= seconds
        return is_stuck and has_lasted and self._refusals_in_a_row >= times

    def _take_a_turn(self) -> Turn | None:
        with self._lock:
            now = monotonic()
            return None if self._pace.seconds_until_a_turn(now) else self._pace.start(now)
