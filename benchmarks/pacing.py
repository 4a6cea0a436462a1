"""Jobs under a provider's rate limits, and under a hard limit, on a simulated clock.

The task is the judged one, with 64 validation cases and no verdict reused. Its three roles are
three models, and the limit is on the judge, which gets most of the requests and tokens.
"""

import asyncio
import itertools
import logging
import math
import random
from collections import deque
from unittest import mock

from google.genai.errors import ClientError, ServerError

from adk_runctx import OptimizationStopped
from adk_runctx._calls import pace, retries

from . import judged_task as task
from . import simulated_clock
from .harness import figure, worst
from .simulated_clock import now

LATENCY, SECONDS_TO_REFUSE = 1, 0.1
CONCURRENCIES = (4, 16, 64)


class RefillingLimit:
    """A rate limit that holds a minute's allowance, and refills steadily."""

    def __init__(self, per_minute):
        self.per_minute, self.spent = per_minute, 0

    def seconds_until_accepted(self, cost):
        refilled = now() * self.per_minute / 60
        spent = max(self.spent, refilled) + cost
        if (excess := spent - refilled - self.per_minute) > 0:
            return excess * 60 / self.per_minute
        self.spent = spent
        return 0

    def least_seconds(self, costs):
        return (sum(costs) / self.per_minute - 1) * 60


class PerMinuteLimit:
    """A rate limit that gives its whole allowance at the start of each minute."""

    def __init__(self, per_minute):
        self.per_minute, self.minute, self.spent = per_minute, 0, 0

    def seconds_until_accepted(self, cost):
        if now() // 60 != self.minute:
            self.minute, self.spent = now() // 60, 0
        if self.spent + cost > self.per_minute:
            return 60 - now() % 60
        self.spent += cost
        return 0

    def least_seconds(self, costs):
        return (math.ceil(sum(costs) / self.per_minute) - 1) * 60


LIMITS = {
    "60 requests a minute, refilled": lambda: (RefillingLimit(60), lambda tokens: 1),
    "60 requests in each minute": lambda: (PerMinuteLimit(60), lambda tokens: 1),
    "30,000 tokens a minute, refilled": lambda: (RefillingLimit(30_000), lambda tokens: tokens),
    "30,000 tokens in each minute": lambda: (PerMinuteLimit(30_000), lambda tokens: tokens),
}


def run_job(error_for=lambda model, tokens: None, *, output_cap=None, latency=LATENCY, **arguments):
    """Return the receipt and the seconds. `error_for` returns the error, if any, for a request."""
    answer = task.JudgedTaskModel.generate_content_async

    async def answer_or_fail(self, request, stream=False):
        if error := error_for(self.model, len(request.contents[-1].parts[0].text) // 4):
            await asyncio.sleep(SECONDS_TO_REFUSE)
            raise error
        async for response in answer(self, request, stream):
            yield response

    task.World.reset(latency=latency)
    job = task.job(size=64, reuse_verdicts=False, output_cap=output_cap, **arguments)
    with (
        mock.patch.object(task.JudgedTaskModel, "generate_content_async", answer_or_fail),
        mock.patch.object(retries, "_jitter", random.Random(0)),
    ):
        done, seconds = simulated_clock.run(job.run())
    return done.receipt, seconds


def run_under_limit(name, concurrency, advises):
    """Return the time over the least that the limit allows, and the refusals for each answer."""
    (limit, cost_of), costs, refusals = LIMITS[name](), [], []

    def error_for(model, tokens):
        if model != "judged-judge":
            return None
        if seconds := limit.seconds_until_accepted(cost_of(tokens)):
            refusals.append(now())
            advice = [{"retryDelay": f"{int(seconds)}s"}] * advises  # rounded down, as Gemini does
            return ClientError(429, {"error": {"details": advice}})
        costs.append(cost_of(tokens))
        return None

    receipt, seconds = run_job(error_for, concurrency=concurrency)
    assert (receipt.run.run_status, receipt.errored_cases.baseline) == ("completed", 0)
    return seconds / limit.least_seconds(costs), len(refusals) / len(costs)


def rate_limits():
    for name in LIMITS:
        trials = itertools.product(CONCURRENCIES, (False, True))
        times, refusals = zip(*(run_under_limit(name, *trial) for trial in trials), strict=True)
        yield worst(f"{name}: time / least", "x", times, at_most=1.3)
        yield worst(f"{name}: 429s / answers", "", refusals, at_most=0.5)


def run_at_20_a_second(latency):
    """Return the time over the least possible, when all models share 20 requests in any second."""
    accepted = deque([-math.inf], maxlen=20)

    def error_for(model, tokens):
        if now() - accepted[0] < 1:
            return ClientError(429, {})
        accepted.append(now())
        return None

    receipt, seconds = run_job(error_for, concurrency=64, latency=latency)
    assert (receipt.run.run_status, receipt.errored_cases.baseline) == ("completed", 0)
    return seconds / (receipt.root.started_calls / 20)


def limit_by_the_second():
    for latency in (0.05, 0.2, 1):
        name = f"20 in any second, calls of {latency} s: time / least"
        yield figure(name, "x", [run_at_20_a_second(latency)], at_most=1.5)


def refused_at_random(share, concurrency, seed):
    """Return the seconds of a job whose every request, to any model, may get a 429."""
    chance = random.Random(seed)

    def error_for(model, tokens):
        return ClientError(429, {}) if chance.random() < share else None

    receipt, seconds = run_job(error_for, concurrency=concurrency)
    assert receipt.run.run_status == "completed"
    return seconds


def random_refusals():
    """Compare with plain back-off: the same retries, with no 429 ever holding a request back."""

    def total_seconds(concurrency):  # One unlucky call can add a minute, so three jobs are summed.
        return sum(refused_at_random(0.2, concurrency, seed) for seed in range(3))

    for concurrency in (16, 64):
        with (
            mock.patch.object(pace.Pace, "record_rate_limit"),
            mock.patch.object(pace.Window, "record_rate_limit"),
        ):
            plain = total_seconds(concurrency)
        name = f"20% refused at random, {concurrency} at once: time / back-off"
        yield figure(name, "x", [total_seconds(concurrency) / plain], at_most=1.5)


def seconds_until_failure(concurrency, answers, advice):
    """Return how long a job goes on, once every request after the first `answers` gets a 429."""
    numbers, refusals = itertools.count(), []

    def error_for(model, tokens):
        if next(numbers) < answers:
            return None
        refusals.append(now())
        return ClientError(429, {"error": {"details": advice}})

    try:
        run_job(error_for, concurrency=concurrency)
    except OptimizationStopped:
        return refusals[-1] - refusals[0]
    raise AssertionError("the job did not fail")


def lasting_refusals():
    backoff = 1 + 2 + 4 + 8 + 16 + 32 + 60 + 60
    for label, advice, waits in (("", [], backoff), (", advised", [{"retryDelay": "60s"}], 8 * 60)):
        trials = itertools.product((1, *CONCURRENCIES), (0, 40))
        times = [seconds_until_failure(*trial, advice) / waits for trial in trials]
        yield worst(f"429 for good{label}: time / one call's retries", "x", times, at_most=1.5)


def hard_limits():
    for label, cap in (("no output_cap", None), ("output_cap 1,000", 1000)):
        numbers = itertools.count(1)

        def error_for(model, tokens, numbers=numbers):
            return None if next(numbers) % 20 else ServerError(500, {})

        receipt, _ = run_job(error_for, output_cap=cap, hard=True, max_total_tokens=200_000)
        spent = receipt.root.charged_tokens / 2000
        yield figure(f"hard, 1 in 20 a 500, {label}: spent", "%", [spent], at_least=90)

    for concurrency in (4, 32):
        # The seed's validation alone, so that all three do the same work.
        same = {"concurrency": concurrency, "max_metric_calls": 64}
        receipt, soft = run_job(**same)
        limit = int(receipt.root.charged_tokens * 1.25)
        for label, cap in (("no output_cap", None), ("output_cap 1,000", 1000)):
            receipt, seconds = run_job(output_cap=cap, hard=True, max_total_tokens=limit, **same)
            assert receipt.run.run_status == "completed"
            yield figure(f"hard / soft time, {concurrency} at once, {label}", "x", [seconds / soft])


def measure():
    logging.disable(logging.ERROR)  # The jobs warn of low limits, and ADK logs each failed case.
    try:
        yield from rate_limits()
        yield from limit_by_the_second()
        yield from random_refusals()
        yield from lasting_refusals()
        yield from hard_limits()
    finally:
        logging.disable(logging.NOTSET)
