"""Finds out how fast a provider takes requests, from which ones it refuses. It does no I/O.

Theory of operation. Until the first 429 nothing is held back. A 429 does not say which limit was
met, and a provider that is short of capacity sends some at random, whatever we do.

The job's `Window` is for a limit on requests in flight, which its models may share. A 429 narrows
it to the requests that still are, since the provider took those. Answers widen it again.

Each model's `Pace` is for a limit on requests or tokens in a minute. To slow down, it makes a
*pause*, for the provider's allowance to build up, and lengthens the *gap* between requests. Each
answer shortens the gap again. What a 429 does depends on what came before it:

- The first request after a pause: the limit is shut until its minute is over. The pause grows.
- A streak of 429s, which chance seldom brings: there is a limit. We slow down.
- A good run of accepted requests: the shrinking gap has met the limit again. We slow down, but by
  too little to outweigh the answers, in case it was chance.
- Anything else may well be chance. The next request goes at once, to see if a streak follows.
"""

from __future__ import annotations

import math

# These trade refusals under a real limit against time lost to random ones. `benchmarks/pacing.py`
# measures both.
_NARROWEST_WINDOW = 4  # Random 429s would wear it down to one. A lower limit is left to the pace.
_ROUNDS_BEFORE_WIDENING = 3
_STREAK = 6
_GOOD_RUN = 8
_GAP_GROWTH = 1.75
_GAP_KEPT_AFTER_AN_ANSWER = 0.97
_FIRST_PAUSE_IN_GAPS = 8
_LONGEST_PAUSE_IN_GAPS = 32


class Window:
    """How many requests may be in flight."""

    def __init__(self) -> None:
        self.in_flight = 0
        self._size: float = math.inf
        self._answers = 0
        self._answers_needed = 0

    @property
    def is_full(self) -> bool:
        return self.in_flight >= self._size

    def record_answer(self) -> None:
        """The first widening comes slowly, as it most likely meets a 429. The next come faster."""
        self._answers += 1
        if self._answers >= self._answers_needed:
            self._size += 1
            self._answers, self._answers_needed = 0, self._answers_needed // 2

    def record_rate_limit(self) -> None:
        """The refused request has already left `in_flight`."""
        self._size = max(min(self._size, self.in_flight), _NARROWEST_WINDOW)
        self._answers, self._answers_needed = 0, int(self._size) * _ROUNDS_BEFORE_WIDENING


class Pace:
    """When a model may have its next request. Times are in seconds."""

    def __init__(self, first_gap: float, longest_pause: float) -> None:
        self.next_start = -math.inf
        self._first_gap, self._longest_pause = first_gap, longest_pause
        self._gap = 0.0
        self._pause = 0.0
        self._sent = 0
        self._sent_before_the_pause = 0
        self._last_refused = 0
        self._streak = 0

    def start(self, now: float) -> int:
        """A request goes out. Return its number."""
        self.next_start = now + self._gap
        self._sent += 1
        return self._sent

    def record_answer(self) -> None:
        self._gap *= _GAP_KEPT_AFTER_AN_ANSWER

    def record_rate_limit(self, number: int, earlier_attempts: int, now: float) -> None:
        """Request `number` got a 429, after its call had failed `earlier_attempts` times."""
        if number <= self._sent_before_the_pause:
            return  # It was under way with the one that brought the pause about.
        accepted_in_a_row, self._last_refused = number - self._last_refused - 1, number
        self._streak = 1 if accepted_in_a_row else self._streak + 1
        if self._pause and number == self._sent_before_the_pause + 1:
            self._pause_for(self._pause * 2, now)
            self._gap = max(self._gap, self._pause / _LONGEST_PAUSE_IN_GAPS)
        # Under a limit on tokens, small requests slip through and break the streak. A large one
        # that is refused again and again shows the limit just as well.
        elif self._streak + earlier_attempts >= _STREAK:
            self._slow_down(max(self._gap * _GAP_GROWTH, self._first_gap), now)
        elif accepted_in_a_row >= _GOOD_RUN:
            self._slow_down(self._gap * _GAP_GROWTH, now)
        else:
            self.next_start = now

    def _slow_down(self, gap: float, now: float) -> None:
        self._gap = min(gap, self._longest_pause)
        self._pause_for(gap * _FIRST_PAUSE_IN_GAPS, now)

    def _pause_for(self, seconds: float, now: float) -> None:
        self._pause = min(seconds, self._longest_pause)
        self.next_start = now + self._pause
        self._sent_before_the_pause = self._sent
