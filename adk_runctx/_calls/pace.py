"""Learns from a provider's 429s how fast it accepts requests. Nothing here waits or does I/O.

Until the first 429, no request is held back. A 429 does not say which limit was hit, and a provider
that is short of capacity sends some at random, whatever we do. A real limit shows as a *streak*:
requests that were sent one after another all get a 429.

The job's `Window` handles a limit on concurrent requests, which its models may share. A 429 narrows
the window to the requests still in flight, since the provider accepted those. Answers widen it. If
429s still come at its narrowest, narrowing does not help. From then on only a streak narrows it.

Each model's `Pace` handles a limit on requests or tokens per minute. To slow down, it makes one
*pause*, so that the provider's allowance builds up, and lengthens the *gap* between requests. Each
answer shortens the gap again. The effect of a 429 depends on what came before it:

- A pause: the allowance is spent until the end of its minute. The next pause is twice as long.
- A long streak, which is unlikely by chance: there is a real limit, so we slow down.
- A long run of accepted requests: the shrinking gap has reached the limit again. We slow down, but
  only a little, in case this 429 was random.
- Anything else: the 429 may be random. The next request goes at once, to see if a streak follows.
"""

import math
from collections import deque

# These values trade 429s under a real rate limit against time lost to random 429s.
# `benchmarks/pacing.py` measures both.
_MIN_WINDOW = 4  # `Pace` handles lower limits.
_ROUNDS_BEFORE_WIDENING = 3  # A round is as many answers as the window is wide.
_STREAK_THAT_NARROWS = 4
_STREAK_THAT_SLOWS = 5
_RATE_LIMITS_KEPT = 256
_LONG_ACCEPTED_RUN = 8
_GAP_GROWTH_AFTER_STREAK = 2
_GAP_GROWTH_AFTER_RUN = 1.75
_GAP_DECAY = 0.97
_FIRST_PAUSE_IN_GAPS = 4
_LONGEST_PAUSE_IN_GAPS = 24


class Window:
    """An adaptive limit on how many of a job's requests may be in flight."""

    def __init__(self) -> None:
        self.in_flight = 0
        self._size: float = math.inf
        self._answers = 0
        self._answers_to_widen = 0
        self._narrowing_helps = True

    @property
    def is_narrowest(self) -> bool:
        return self._size == _MIN_WINDOW

    @property
    def is_full(self) -> bool:
        return self.in_flight >= self._size

    def record_answer(self) -> None:
        """Widen after enough answers: slowly at first, when a 429 is likely, then faster."""
        self._answers += 1
        if self._answers >= self._answers_to_widen:
            self._size += 1
            self._answers, self._answers_to_widen = 0, self._answers_to_widen // 2

    def record_rate_limit(self, *, was_narrowest: bool, in_a_streak: bool) -> None:
        """Note a 429, for a request that was sent when the window `was_narrowest`, or was not."""
        if was_narrowest:
            self._narrowing_helps = False
        if not (self._narrowing_helps or in_a_streak):
            return
        # The request that got the 429 is no longer in flight.
        self._size = max(min(self._size, self.in_flight), _MIN_WINDOW)
        self._answers, self._answers_to_widen = 0, int(self._size) * _ROUNDS_BEFORE_WIDENING


class Pace:
    """Decides when one model's next request may start. Times are in seconds."""

    def __init__(self, first_gap: float, longest_pause: float) -> None:
        self.next_start = -math.inf
        self._first_gap, self._longest_pause = first_gap, longest_pause
        self._gap = 0.0
        self._pause = 0.0
        self._sent = 0
        self._sent_before_pause = 0
        self._last_rate_limited = 0
        self._streak = 0
        self._rate_limited: deque[int] = deque(maxlen=_RATE_LIMITS_KEPT)

    def is_in_a_streak(self, number: int) -> bool:
        """Whether request `number` and its neighbours got 429s, in whatever order those came."""
        limited, length = set(self._rate_limited), _STREAK_THAT_NARROWS
        starts = range(number - length + 1, number + 1)
        return any(limited.issuperset(range(start, start + length)) for start in starts)

    def start(self, now: float) -> int:
        """Note that a request is sent, and return its number."""
        self.next_start = now + self._gap
        self._sent += 1
        return self._sent

    def record_answer(self) -> None:
        self._gap *= _GAP_DECAY

    def record_rate_limit(self, number: int, earlier_attempts: int, now: float) -> None:
        """Note that request `number` got a 429, after `earlier_attempts` of its call had failed."""
        self._rate_limited.append(number)
        accepted_in_a_row, self._last_rate_limited = number - self._last_rate_limited - 1, number
        self._streak = 1 if accepted_in_a_row else self._streak + 1
        if number <= self._sent_before_pause:
            return  # It was sent before the pause, so it says nothing about the slower pace.
        if self._pause and number == self._sent_before_pause + 1:
            self._pause_for(self._pause * 2, now)
            self._gap = max(self._gap, self._pause / _LONGEST_PAUSE_IN_GAPS)
        # Under a token limit, small requests get through and break the streak. A large request
        # that is rejected again and again shows the limit just as well, so its attempts count.
        elif self._streak + earlier_attempts >= _STREAK_THAT_SLOWS:
            self._slow_down(max(self._gap * _GAP_GROWTH_AFTER_STREAK, self._first_gap), now)
        elif accepted_in_a_row >= _LONG_ACCEPTED_RUN:
            self._slow_down(self._gap * _GAP_GROWTH_AFTER_RUN, now)
        else:
            self.next_start = now

    def reset(self) -> None:
        """Stop holding requests back."""
        self._gap, self._pause, self.next_start = 0.0, 0.0, -math.inf

    def _slow_down(self, gap: float, now: float) -> None:
        self._gap = min(gap, self._longest_pause)
        self._pause_for(gap * _FIRST_PAUSE_IN_GAPS, now)

    def _pause_for(self, seconds: float, now: float) -> None:
        self._pause = min(seconds, self._longest_pause)
        self.next_start = now + self._pause
        self._sent_before_pause = self._sent
