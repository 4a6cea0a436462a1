"""When a call is tried again, and how long it waits first.

A job puts its `RetryPolicy` where its tasks inherit it. Outside a job, a call has one attempt,
unless a hard budget takes over the retries that its client would have made.
"""

from __future__ import annotations

import copy
import random
import re
from collections.abc import Callable, Collection, Iterable
from email.utils import parsedate_to_datetime
from time import monotonic, time

import anyio
from msgspec import Struct

from .._core.errors import causes
from .._core.faults import Fault, fault_of
from .._core.normalize import attribute
from .._core.outcome import Outcome
from .._core.values import CallStatus
from .._runtime.inherited import inherited
from .._runtime.run import Run
from .._runtime.sampler_calls import is_batch_discarded
from .._runtime.waiting import run_that_ends_waits, sleep_unless_stopped
from .throttle import Throttle

FIRST_WAIT_SECONDS = 1.0
LONGEST_WAIT_SECONDS = 60.0
_GOOGLES_ADVICE = re.compile(r"""retryDelay\W{1,8}(\d+(?:\.\d+)?)s""")
_jitter = random.Random()  # The global generator is the optimizer's, which draws batches from it.


class Wait(Struct, frozen=True, eq=False):
    """One call's pause before its next attempt."""

    stage: str
    reason: str
    retry: int
    until: float
    """On the monotonic clock."""


class RetryPolicy:
    """One job's retries. It is shared by all of the job's calls, in any thread."""

    def __init__(self, limit: int, run: Run, on_wait: Callable[[Wait], object]) -> None:
        self.limit = limit
        self.run = run
        self.on_wait = on_wait
        self.throttle = Throttle()
        self.waits: set[Wait] = set()
        self._sent: list[None] = []  # A list, as copies share it and threads append to it safely.

    @property
    def retries_sent(self) -> int:
        return len(self._sent)

    def count_a_retry(self) -> None:
        self._sent.append(None)

    def with_at_most(self, retries: int) -> RetryPolicy:
        """Return a less patient policy, which shares this one's throttle, waits and count."""
        policy = copy.copy(self)
        policy.limit = min(self.limit, retries)
        return policy


def current_policy() -> RetryPolicy | None:
    """Return the policy of the job that this task works for, if there is one."""
    policy = inherited().retry_policy
    return policy if isinstance(policy, RetryPolicy) else None


class Pacer:
    """Says when one call's attempts may start. This one starts the first at once, and no other."""

    async def wait_for_first_turn(self) -> None:
        pass

    def end_turn(self, outcome: Outcome | None = None) -> None:
        """The attempt no longer occupies the provider. It is safe to say so twice."""

    def may_retry(self, failed: Outcome) -> bool:
        return False

    async def wait_for_retry(self, failed: Outcome) -> bool:
        """Wait until the call may be tried again. Return False if a stop came first."""
        return False

    def inside_another_call(self) -> Pacer:
        """The outer call makes a job's retries, and has the turn that this one would wait for."""
        return ONE_ATTEMPT


ONE_ATTEMPT = Pacer()


class RetryingPacer(Pacer):
    def __init__(self, policy: RetryPolicy, stage: str, retries: int) -> None:
        self._policy = policy
        self._stage = stage
        self._allowed = retries
        self._made = 0
        self._has_turn = False

    async def wait_for_first_turn(self) -> None:
        await self._wait_for_turn()

    def end_turn(self, outcome: Outcome | None = None) -> None:
        if self._has_turn:
            self._has_turn = False
            self._policy.throttle.leave(
                succeeded=outcome is not None and outcome.status is CallStatus.COMPLETED,
                rate_limited=outcome is not None and fault_of(outcome) is Fault.RATE_LIMITED,
            )

    def may_retry(self, failed: Outcome) -> bool:
        fault = fault_of(failed)
        return bool(fault and fault.may_pass and self._made < self._allowed and not self._is_over())

    async def wait_for_retry(self, failed: Outcome) -> bool:
        policy = self._policy
        self._made += 1
        seconds = seconds_before_retry(self._made, failed.cause)
        reason = failed.error_code or failed.error_type or "error"
        wait = Wait(self._stage, reason, self._made, monotonic() + seconds)
        policy.waits.add(wait)
        try:
            policy.on_wait(wait)
            await sleep_unless_stopped(seconds, policy.run)
        finally:
            policy.waits.remove(wait)
        if not self._is_over():
            await self._wait_for_turn()
        if self._is_over():
            self.end_turn()
            return False
        policy.count_a_retry()
        return True

    async def _wait_for_turn(self) -> None:
        await self._policy.throttle.enter()
        self._has_turn = True

    def _is_over(self) -> bool:
        """Whether nobody would use the answer any more."""
        return self._policy.run.is_stopping or is_batch_discarded()


class ScheduledPacer(Pacer):
    """Makes the retries that a request asked its client for, with these waits in seconds."""

    def __init__(self, waits: Iterable[float], status_codes: Collection[int] | None) -> None:
        self._waits = list(waits)
        self._status_codes = set(map(str, status_codes or ()))

    def inside_another_call(self) -> Pacer:
        """An outer call that makes them itself has turned them off in the request."""
        return self

    def may_retry(self, failed: Outcome) -> bool:
        fault, code = fault_of(failed), failed.error_code or ""
        if self._status_codes and code.isdigit():
            return bool(self._waits) and code in self._status_codes
        return bool(self._waits and fault and fault.may_pass)

    async def wait_for_retry(self, failed: Outcome) -> bool:
        seconds, run = self._waits.pop(0) * _jitter.uniform(1, 1.25), run_that_ends_waits()
        await (sleep_unless_stopped(seconds, run) if run else anyio.sleep(seconds))
        return not ((run and run.is_stopping) or is_batch_discarded())


def seconds_before_retry(number: int, error: BaseException | None) -> float:
    """Follow the provider's advice, or else double each time. The first retry is number 1."""
    advice = None if error is None else _advised_seconds(error)
    if advice is not None:  # Jitter may only lengthen it, or the retry would come too soon.
        return min(advice * _jitter.uniform(1, 1.25), LONGEST_WAIT_SECONDS)
    doubled: float = min(FIRST_WAIT_SECONDS * 2 ** min(number - 1, 30), LONGEST_WAIT_SECONDS)
    return min(doubled * _jitter.uniform(0.75, 1.25), LONGEST_WAIT_SECONDS)


def _advised_seconds(failure: BaseException) -> float | None:
    for error in causes(failure):
        response = attribute(error, "response")
        for headers in (
            attribute(error, "litellm_response_headers"),
            attribute(response, "headers"),
        ):
            if (seconds := _retry_after(headers)) is not None:
                return seconds
        if match := _GOOGLES_ADVICE.search(str(error)):
            return float(match[1])
    return None


def _retry_after(headers: object) -> float | None:
    try:
        found = {name.lower(): value for name, value in attribute(headers, "items")()}
        if "retry-after-ms" in found:
            seconds = float(found["retry-after-ms"]) / 1000
        elif found["retry-after"].strip()[0].isalpha():
            seconds = max(parsedate_to_datetime(found["retry-after"]).timestamp() - time(), 0)
        else:
            seconds = float(found["retry-after"])
    except Exception:  # There are no headers, or no advice in them that can be read.
        return None
    return seconds if seconds >= 0 else None
