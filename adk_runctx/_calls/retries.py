"""When a call is tried again, and how long it waits first.

A job puts its `RetryPolicy` where its tasks inherit it. Outside a job, a call has one attempt,
unless a hard budget takes over the retries that its client would have made.
"""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Collection, Iterable
from email.utils import parsedate_to_datetime
from time import monotonic, time

import anyio
from msgspec import Struct

from .._budgets.root import bound_keys
from .._core.evidence import errors_behind, status_named
from .._core.faults import Fault, fault_of
from .._core.normalize import attribute
from .._core.outcome import Outcome
from .._runtime.batch import BatchAbandoned
from .._runtime.inherited import inherited
from .._runtime.run import Run
from .._runtime.sampler_calls import discard_batches, internal_wait, is_batch_discarded
from .._runtime.waiting import run_that_ends_waits, sleep_unless_stopped
from .throttle import Throttle, Throttles

FIRST_WAIT_SECONDS = 1.0
LONGEST_WAIT_SECONDS = 60.0
LONGEST_SILENCE_SECONDS = 600.0
_MOST_FREE_RETRIES = 30
# So that an outage takes about one call's retries to show, and not those of every case.
_RETRIES_WHILE_A_MODEL_IS_DOWN = 2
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
    """How one job's calls are made. It is shared by all of them, in any thread.

    Under a hard budget, `output_cap` is the cap for a request that has none of its own.
    """

    def __init__(
        self,
        limit: int,
        run: Run,
        on_wait: Callable[[Wait], object],
        *,
        output_cap: int | None = None,
    ) -> None:
        self.limit = limit
        self.run = run
        self.on_wait = on_wait
        self.output_cap = output_cap
        self.waits: set[Wait] = set()
        self._throttles = Throttles(FIRST_WAIT_SECONDS / 2, FIRST_WAIT_SECONDS * 25)
        self._sent: list[None] = []  # A list, as threads append to it safely.

    @property
    def retries_sent(self) -> int:
        return len(self._sent)

    def count_a_retry(self) -> None:
        self._sent.append(None)

    def throttle_for(self, model: str | None) -> Throttle:
        """Providers limit each model on its own."""
        return self._throttles.of(model)


def current_policy() -> RetryPolicy | None:
    """Return the policy of the job that this task works for, if there is one."""
    policy = inherited().retry_policy
    return policy if isinstance(policy, RetryPolicy) else None


class RetryStrategy:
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

    def inside_another_call(self) -> RetryStrategy:
        """The outer call makes a job's retries, and has the turn that this one would wait for."""
        return ONE_ATTEMPT


ONE_ATTEMPT = RetryStrategy()


class JobRetryStrategy(RetryStrategy):
    """Paces one call of a job, and retries it.

    A call that gets a 429 has all its retries again if the model has answered another since its
    last attempt: it is only waiting for its share. But a request can be too large for the limit
    ever to let it through. So in the end its retries count, whatever the others do.
    """

    def __init__(self, policy: RetryPolicy, stage: str, model: str | None, retries: int) -> None:
        self._policy = policy
        self._throttle = policy.throttle_for(model)
        self._stage = stage
        self._allowed = retries
        self._made = 0
        self._used_up = 0
        self._failed_attempts = 0
        """The retries since the model last answered anybody."""
        self._answers_seen = self._throttle.answers
        self._turn: int | None = None

    async def wait_for_first_turn(self) -> None:
        self._turn = await self._throttle.enter(self._policy.run)
        if self._turn is None:
            abandoned = BatchAbandoned("the run stopped while this call waited for its turn")
            discard_batches(abandoned, bound_keys())
            raise abandoned

    def end_turn(self, outcome: Outcome | None = None) -> None:
        turn, self._turn = self._turn, None
        if turn is None:
            return
        fault = outcome and fault_of(outcome)
        if self._throttle.answers > self._answers_seen:
            self._answers_seen, self._failed_attempts = self._throttle.answers, 0
            if fault is Fault.RATE_LIMITED and self._made <= _MOST_FREE_RETRIES:
                self._used_up = 0
        self._throttle.leave(
            turn,
            was_answered=outcome is not None and fault is None and outcome.cause is None,
            was_refused=fault is Fault.RATE_LIMITED,
            retries=self._made,
        )

    def may_retry(self, failed: Outcome) -> bool:
        fault, throttle, allowed = fault_of(failed), self._throttle, self._allowed
        if not (fault and fault.is_transient and allowed) or self._is_over():
            return False
        # In a long line each call seldom gets a turn, so all their refusals count as one call's.
        patience = sum(map(_back_off, range(1, min(allowed, 1000) + 1)))
        if self._failed_attempts >= allowed or throttle.has_refused_its_line(allowed + 1, patience):
            throttle.is_down = True
            return False
        if throttle.is_down and self._failed_attempts >= _RETRIES_WHILE_A_MODEL_IS_DOWN:
            return False
        return self._used_up < allowed

    async def wait_for_retry(self, failed: Outcome) -> bool:
        policy = self._policy
        self._made += 1
        self._failed_attempts += 1
        self._used_up += 1
        seconds = seconds_before_retry(self._made, failed.cause)
        reason = failed.failure_code or failed.error_code or failed.error_type or "error"
        wait = Wait(self._stage, reason, self._used_up, monotonic() + seconds)
        policy.waits.add(wait)
        try:
            policy.on_wait(wait)
            with internal_wait():
                await sleep_unless_stopped(seconds, policy.run)
        finally:
            policy.waits.remove(wait)
        if not self._is_over():
            self._turn = await self._throttle.enter(policy.run)
        if self._is_over():
            self.end_turn()
            return False
        policy.count_a_retry()
        return True

    def _is_over(self) -> bool:
        """Whether nobody would use the answer any more."""
        return self._policy.run.is_stopping or is_batch_discarded()


class RequestedRetryStrategy(RetryStrategy):
    """Makes the retries that a request asked its client for, with these waits in seconds."""

    def __init__(self, waits: Iterable[float], status_codes: Collection[int] | None) -> None:
        self._waits = list(waits)
        self._status_codes = set(map(str, status_codes or ()))

    def inside_another_call(self) -> RetryStrategy:
        """An outer call that makes them itself has turned them off in the request."""
        return self

    def may_retry(self, failed: Outcome) -> bool:
        fault, code = fault_of(failed), failed.error_code or ""
        if not self._waits or (fault and fault.is_fatal and failed.in_job):
            return False
        if self._status_codes and code.isdigit():
            return code in self._status_codes
        if failed.in_job:
            return bool(fault and fault.is_transient)
        # Outside a job we only stand in for the client, which goes by the status alone.
        if fault and (status := status_named(code)):
            return status in (408, 429) or status >= 500
        return bool(failed.cause and fault and fault.is_transient)

    async def wait_for_retry(self, failed: Outcome) -> bool:
        seconds, run = self._waits.pop(0) * _jitter.uniform(1, 1.25), run_that_ends_waits()
        with internal_wait():
            await (sleep_unless_stopped(seconds, run) if run else anyio.sleep(seconds))
        return not ((run and run.is_stopping) or is_batch_discarded())


def seconds_before_retry(number: int, error: BaseException | None) -> float:
    """Double each time, or wait longer if the provider advises it. The first retry is number 1."""
    advice = (error and _advised_seconds(error)) or 0
    # Jitter may only lengthen the advice, or the retry would come too soon.
    waits = _back_off(number) * _jitter.uniform(0.75, 1.25), advice * _jitter.uniform(1, 1.25)
    return min(max(waits), LONGEST_WAIT_SECONDS)


def _back_off(number: int) -> float:
    return min(FIRST_WAIT_SECONDS * 2.0 ** min(number - 1, 30), LONGEST_WAIT_SECONDS)


def _advised_seconds(failure: BaseException) -> float | None:
    for error in errors_behind(failure):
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
