"""Finds out how fast a model takes requests, from which ones it refuses. It does no I/O.

Theory of operation. Until the first 429 nothing is held back. A 429 does not say which limit was
met, so three things answer it, each for one kind of limit.

- The *gap* between two requests is for a limit that refills as time passes. A provider that
  refuses requests has taken all that it would. So its interval is about the time that we have
  lately held requests back, divided by the number that it took. A 429 sets the gap a little below
  that, and each answer shortens it, so that the limit is soon met again and none of it goes unused.
- The *pause* is for a limit that stays shut until its minute is over. After a 429 nothing is sent
  for two intervals. If the next request is refused too, the next pause is longer.
- The *window* is for a limit on requests in flight. A 429 narrows it to those that still are,
  since the provider took them. Answers widen it again, slowly at first and then faster.

Requests that were under way together are refused together, and bring about one pause.

The constants settle at about one refusal for four answers. Fewer would not be better: a provider
that refuses more than that share at random, whatever our pace, slows us down to no purpose.
"""

from __future__ import annotations

import math
from typing import NamedTuple

_GAP_IN_INTERVALS = 0.7
_FIRST_PAUSE_IN_INTERVALS = 2
_PAUSE_GROWTH = 1.6
_GAP_KEPT_AFTER_AN_ANSWER = 0.97
_WIDENING = 0.03
_REQUESTS_REMEMBERED = 18


class Turn(NamedTuple):
    number: int
    started_at: float


class Pace:
    """Times are in seconds. No pause is shorter than `shortest` or longer than `longest`."""

    def __init__(self, shortest: float, longest: float) -> None:
        self.window: float = math.inf
        self.gap = 0.0
        self._shortest, self._longest = shortest, longest
        self.in_flight = 0
        self._answers_since_narrowing = 0
        self._pause = 0.0
        self._seconds_to_refuse = 0.0
        self._next_start = -math.inf
        self._sent = 0
        self._sent_before_the_pause = 0
        self._held_back = 0.0
        self._taken = 0.0

    def seconds_until_a_turn(self, now: float) -> float:
        """It is infinite while the window is full."""
        return max(self._next_start - now, 0) if self.in_flight + 1 <= self.window else math.inf

    def start(self, now: float) -> Turn:
        """A request goes out."""
        self.in_flight += 1
        self._sent += 1
        self._taken += 1  # until we hear otherwise, which is much sooner than an answer comes
        self._held_back += self.gap
        # A whole line could be sent before the first of it is refused. So after a pause one
        # request goes alone, and the others gather speed behind it.
        caution = self._seconds_to_refuse / math.sqrt(self._sent - self._sent_before_the_pause)
        self._next_start = now + max(self.gap, caution)
        return Turn(self._sent, now)

    def end(self) -> None:
        """A request is over, however it went."""
        self.in_flight -= 1

    def speed_up(self) -> None:
        """A request was answered."""
        self.gap *= _GAP_KEPT_AFTER_AN_ANSWER
        self._answers_since_narrowing += 1
        self.window += min(_WIDENING * self._answers_since_narrowing, 1)

    def slow_down(self, turn: Turn, now: float) -> None:
        """A request has ended with a 429."""
        # With a margin, but no more than a limiter can be expected to take.
        self._seconds_to_refuse = min(1.5 * (now - turn.started_at), 16 * self._shortest)
        self._taken = max(self._taken - 1, 0)
        self._held_back = max(self._held_back - self.gap, 0)
        if self._pause and turn.number == self._sent_before_the_pause + 1:
            self._pause_for(self._pause * _PAUSE_GROWTH, now)
            return
        # A request that was alone, or found the window far from full, met some other limit.
        is_one_of_many = turn.number <= self._sent_before_the_pause or self.window == math.inf
        if self.in_flight and (is_one_of_many or self.in_flight + 2 > self.window):
            self.window, self._answers_since_narrowing = min(self.window, self.in_flight), 0
        if turn.number > self._sent_before_the_pause:
            self._forget_older_requests()
            self._pause_for(_FIRST_PAUSE_IN_INTERVALS * self._interval(), now)

    def _pause_for(self, seconds: float, now: float) -> None:
        self._pause = min(max(seconds, self._shortest), self._longest)
        self._held_back += self._pause
        self.gap = min(_GAP_IN_INTERVALS * self._interval(), self._longest)
        self._next_start = now + self._pause
        self._sent_before_the_pause = self._sent

    def _interval(self) -> float:
        return self._held_back / max(self._taken, 1)

    def _forget_older_requests(self) -> None:
        """Limits change. But all since the last pause are kept: they may be a minute's quota."""
        kept = max(self._sent - self._sent_before_the_pause, _REQUESTS_REMEMBERED)
        if self._taken > kept:
            self._held_back, self._taken = self._interval() * kept, kept
