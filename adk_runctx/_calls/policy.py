"""The settings under which model calls are made, and their defaults outside a job.

Every call has a `CallPolicy`, which it inherits from the code that started it. The policy gives the
call a `RetryStrategy`, which decides when each attempt starts and when the call gives up. A job
passes in its own subclasses of both (`retries`), so the call path never asks if it is in a job.
"""

from __future__ import annotations

import random
from collections.abc import Collection, Iterable

import anyio

from .._core.faults import fault_of
from .._core.outcome import Outcome
from .._runtime.inherited import inherited
from .._runtime.sampler_calls import internal_wait, is_batch_discarded
from .._runtime.waiting import interrupting_run, sleep_unless_stopped

_jitter = random.Random()  # The optimizer draws its batches from the global generator.


class RetryStrategy:
    """Decides when the attempts of one call start. This base class makes one attempt, at once."""

    async def wait_for_first_turn(self) -> None:
        """Wait until the first attempt may be sent."""

    def end_turn(self, outcome: Outcome | None = None) -> None:
        """Note that the attempt no longer occupies the provider. Calling this twice is safe."""

    def may_retry(self, outcome: Outcome) -> bool:
        """Whether an attempt that ended with `outcome` should be followed by another."""
        return False

    async def wait_for_retry(self, failed: Outcome) -> bool:
        """Wait until the next attempt may be sent. Return False if the run stopped first."""
        return False

    def for_inner_call(self) -> RetryStrategy:
        """Return the strategy to use if the call turns out to be inside another metered call.

        The outer call makes the retries, and holds the turn that the inner one would wait for.
        """
        return ONE_ATTEMPT


ONE_ATTEMPT = RetryStrategy()


class CallPolicy:
    """How model calls are made. This base class leaves retries and timeouts to the client."""

    replaces_default_retries = False
    """Whether the policy retries a request for which the user chose no retry options."""
    checks_answers = False
    """Whether a 200 that is empty, or whose finish reason reports a failure, fails the attempt."""
    idle_timeout: float | None = None
    """The seconds without a response after which a request with no timeout of its own fails."""
    output_cap: int | None = None
    """Under a hard budget, the cap on output tokens for a request that has none."""
    cap_setting = "max_output_tokens"
    """The name of the setting with which the user changes the cap that a hard budget adds."""

    def strategy_for(self, stage: str, model: object, *, with_retries: bool) -> RetryStrategy:
        """Return the strategy for one call. Without retries, a strategy only paces the call."""
        return ONE_ATTEMPT

    def reservation_advice(self, stage: str, *, has_own_cap: bool) -> str:
        """Return advice on how to shrink a reservation that a hard budget refuses."""
        return f"A lower max_output_tokens for the {stage} makes the reservation smaller"


DEFAULT_POLICY = CallPolicy()


def current_policy() -> CallPolicy:
    """Return the policy that this task has inherited, or else the default one."""
    policy = inherited().retry_policy
    return policy if isinstance(policy, CallPolicy) else DEFAULT_POLICY


class RequestedRetryStrategy(RetryStrategy):
    """Makes the retries that a request asked its client for, after `waits` in seconds.

    A hard budget needs this, because the client's own retries would have no reservation.
    """

    def __init__(self, waits: Iterable[float], status_codes: Collection[int] | None) -> None:
        self._waits = list(waits)
        self._status_codes = set(map(str, status_codes or ()))

    def for_inner_call(self) -> RetryStrategy:
        """Keep retrying: an outer call that made the retries would have removed the options."""
        return self

    def may_retry(self, outcome: Outcome) -> bool:
        """Retry a transient fault, unless the request lists statuses. Never retry a fatal one."""
        fault, code = fault_of(outcome), outcome.error_code or ""
        if not self._waits or fault is None or fault.is_fatal:
            return False
        if self._status_codes and code.isdigit():
            return code in self._status_codes
        return fault.is_transient

    async def wait_for_retry(self, failed: Outcome) -> bool:
        seconds, run = self._waits.pop(0) * _jitter.uniform(1, 1.25), interrupting_run()
        with internal_wait():
            await (sleep_unless_stopped(seconds, run) if run else anyio.sleep(seconds))
        return not ((run and run.is_stopping) or is_batch_discarded())
