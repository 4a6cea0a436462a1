"""How a job retries its model calls: when a call gives up, and how long it waits before a retry.

The rule is `JobRetryStrategy.may_retry`. A call retries a transient error until it has used up its
retries, or until its model is down.

- A 429 gives a call all its retries back if the model has answered another call since the last
  attempt, because the call is only waiting for its share of the rate limit.
- A model is *down* once it has answered nothing for the length of one call's retries. So that the
  outage shows quickly, its calls are then not paced, and get only two retries, or none if the
  provider asks for a wait. The model's next answer ends that.
"""

from __future__ import annotations

import random
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from time import monotonic, time

from msgspec import Struct

from .._budgets.root import bound_keys
from .._core.error_details import error_chain
from .._core.faults import Fault, fault_of
from .._core.normalize import attribute, model_name
from .._core.outcome import Outcome
from .._runtime.batch import BatchAbandoned
from .._runtime.run import Run
from .._runtime.sampler_calls import discard_batches, internal_wait, is_batch_discarded
from .._runtime.waiting import sleep_unless_stopped
from .policy import CallPolicy, RetryStrategy
from .throttle import Throttles

FIRST_WAIT_SECONDS = 1.0
LONGEST_WAIT_SECONDS = 60.0
IDLE_TIMEOUT_SECONDS = 600.0
# A request can be too large for a rate limit ever to accept it, so refunds of retries must end.
_MAX_REFUNDED_RETRIES = 30
_RETRIES_WHILE_DOWN = 2
_GOOGLE_RETRY_DELAY = re.compile(r"""retryDelay\W{1,8}(\d+(?:\.\d+)?)s""")
_jitter = random.Random()  # The optimizer draws its batches from the global generator.


class Wait(Struct, frozen=True, eq=False):
    """One call's pause before its next attempt, as the progress display shows it."""

    stage: str
    reason: str
    retry: int
    until: float
    """When the pause ends, on the monotonic clock."""


@dataclass(eq=False)
class RetryPolicy(CallPolicy):
    """The call policy of one job. All of the job's calls share it, in any thread.

    Args:
        limit: How many retries each call has.
        run: The job's run. Its stop ends every wait.
        on_wait: Is called as each pause before a retry begins.
        output_cap: Under a hard budget, the cap on output tokens for a request that has none.
    """

    limit: int
    run: Run
    on_wait: Callable[[Wait], object]
    output_cap: int | None = None

    replaces_default_retries = True
    checks_answers = True
    cap_setting = "output_cap"

    def __post_init__(self) -> None:
        self.idle_timeout = IDLE_TIMEOUT_SECONDS
        self.waits: set[Wait] = set()
        """The pauses that are under way."""
        self.retries_sent = 0
        self.throttles = Throttles(FIRST_WAIT_SECONDS * 0.12, FIRST_WAIT_SECONDS * 25)
        self.lock = threading.Lock()
        """Guards changes to `retries_sent`."""

    def strategy_for(self, stage: str, model: object, *, with_retries: bool) -> RetryStrategy:
        return JobRetryStrategy(self, stage, model_name(model), self.limit if with_retries else 0)

    def reservation_advice(self, stage: str, *, has_own_cap: bool) -> str:
        # A job can be resumed with another `output_cap`, but not with other settings of a model.
        if has_own_cap:
            return f"The {stage} has a cap of its own, which output_cap does not lower"
        return "A lower output_cap makes the reservation smaller"


class JobRetryStrategy(RetryStrategy):
    """Paces one call of a job, and retries it up to `limit` times by the rule of this module."""

    def __init__(self, policy: RetryPolicy, stage: str, model: str | None, limit: int) -> None:
        self._policy = policy
        self._throttle = policy.throttles.for_model(model)
        self._stage = stage
        self._limit = limit
        self._retries = 0
        self._retries_used = 0
        """The retries that count against the limit: those since the last refund."""
        self._retries_since_answer = 0
        """The retries since the model last answered any call."""
        self._answers_seen = self._throttle.answers
        self._turn: int | None = None

    def may_retry(self, outcome: Outcome) -> bool:
        fault = fault_of(outcome)
        if not (fault and fault.is_transient and self._limit) or self._is_abandoned():
            return False
        is_exhausted = self._retries_since_answer >= self._limit or self._is_queue_stalled()
        if is_exhausted or self._throttle.is_down:
            self._throttle.mark_as_down()
            must_wait = outcome.cause is not None and _advised_seconds(outcome.cause)
            if is_exhausted or must_wait or self._retries_since_answer >= _RETRIES_WHILE_DOWN:
                return False
        return self._retries_used < self._limit

    def _is_queue_stalled(self) -> bool:
        """Whether the model's queue as a whole has had as many 429s as one call may, for as long.

        In a long queue each call seldom gets a turn, so no single call would use up its retries.
        """
        one_calls_waits = sum(map(_backoff, range(1, min(self._limit, 1000) + 1)))
        return (
            self._throttle.is_only_queueing
            and self._throttle.rate_limits > self._limit
            and monotonic() - self._throttle.rate_limited_since >= one_calls_waits
        )

    def _is_abandoned(self) -> bool:
        """Whether nobody would use the call's answer any more."""
        return self._policy.run.is_stopping or is_batch_discarded()

    async def wait_for_first_turn(self) -> None:
        self._turn = await self._throttle.acquire(self._policy.run)
        if self._turn is None:
            abandoned = BatchAbandoned("the run stopped while this call waited for its turn")
            discard_batches(abandoned, bound_keys())
            raise abandoned

    def end_turn(self, outcome: Outcome | None = None) -> None:
        turn, self._turn = self._turn, None
        if turn is None:
            return
        fault = outcome and fault_of(outcome)
        answered = outcome is not None and fault is None and outcome.cause is None
        limited = fault is Fault.RATE_LIMITED
        if self._throttle.answers > self._answers_seen:  # The model has answered another call.
            self._answers_seen, self._retries_since_answer = self._throttle.answers, 0
            if limited and self._retries <= _MAX_REFUNDED_RETRIES:
                self._retries_used = 0
        self._throttle.release(turn, self._retries, was_answered=answered, was_rate_limited=limited)

    async def wait_for_retry(self, failed: Outcome) -> bool:
        self._retries += 1
        self._retries_since_answer += 1
        self._retries_used += 1
        await self._back_off(failed)
        if not self._is_abandoned():
            self._turn = await self._throttle.acquire(self._policy.run)
        if self._is_abandoned():
            self.end_turn()
            return False
        with self._policy.lock:
            self._policy.retries_sent += 1
        return True

    async def _back_off(self, failed: Outcome) -> None:
        """Sleep before a retry, and list the pause in the policy's `waits` meanwhile."""
        policy, seconds = self._policy, seconds_before_retry(self._retries, failed.cause)
        reason = failed.body_error_code or failed.error_code or failed.error_type or "error"
        wait = Wait(self._stage, reason, self._retries_used, monotonic() + seconds)
        policy.waits.add(wait)
        try:
            policy.on_wait(wait)
            with internal_wait():
                await sleep_unless_stopped(seconds, policy.run)
        finally:
            policy.waits.remove(wait)


def seconds_before_retry(number: int, error: BaseException | None) -> float:
    """Return the wait before retry `number`: our backoff, or the provider's advice if longer."""
    advice = (error and _advised_seconds(error)) or 0
    # Jitter may only lengthen the advice, or the retry would come too soon.
    waits = _backoff(number) * _jitter.uniform(0.75, 1.25), advice * _jitter.uniform(1, 1.25)
    return min(max(waits), LONGEST_WAIT_SECONDS)


def _backoff(number: int) -> float:
    """Return the exponential backoff for retry `number`, without jitter."""
    return min(FIRST_WAIT_SECONDS * 2.0 ** min(number - 1, 30), LONGEST_WAIT_SECONDS)


def _advised_seconds(failure: BaseException) -> float | None:
    """Return the wait that the provider asks for, in a header or in Google's `retryDelay`."""
    for error in error_chain(failure):
        response = attribute(error, "response")
        for headers in (
            attribute(error, "litellm_response_headers"),
            attribute(response, "headers"),
        ):
            if (seconds := _retry_after(headers)) is not None:
                return seconds
        if match := _GOOGLE_RETRY_DELAY.search(str(error)):
            return float(match[1])
    return None


def _retry_after(headers: object) -> float | None:
    """Return the seconds in a `Retry-After` header, which may hold a number or a date."""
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
