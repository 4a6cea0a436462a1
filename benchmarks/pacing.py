"""Jobs run_under_limit a provider's rate limits, and under a hard limit, on a simulated clock.

The task is the judged one, with 64 validation cases and no verdict reused. Its three roles are
three models, and the limit is on the judge, which gets most of the requests and tokens.
"""

import asyncio
import itertools
import logging
import math
import random
from unittest import mock

from google.genai.errors import ClientError, ServerError

from adk_runctx._calls import retries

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


def run_job(error_for=lambda model, tokens: None, *, output_cap=None, **arguments):
    """Return the receipt and the seconds. `error_for` returns the error, if any, for a request."""
    answer = task.JudgedTaskModel.generate_content_async

    async def answer_or_fail(self, request, stream=False):
        if error := error_for(self.model, len(request.contents[-1].parts[0].text) // 4):
            await asyncio.sleep(SECONDS_TO_REFUSE)
            raise error
        async for response in answer(self, request, stream):
            yield response

    task.World.reset(latency=LATENCY)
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


def refused_at_random(share, concurrency, seed):
    """Return the seconds of a job whose every request, to any model, may get a 429."""
    chance = random.Random(seed)

    def error_for(model, tokens):
        return ClientError(429, {}) if chance.random() < share else None

    receipt, seconds = run_job(error_for, concurrency=concurrency)
    assert receipt.run.run_status == "completed"
    return seconds


def random_refusals():
    for concurrency in CONCURRENCIES:
        _, unrefused = run_job(concurrency=concurrency)
        for share in (0.05, 0.2, 0.4):
            times = [refused_at_random(share, concurrency, seed) / unrefused for seed in range(3)]
            name = f"{share:.0%} refused at random, {concurrency} at once: time / unrefused"
            yield figure(name, "x", times)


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
    logging.disable(logging.WARNING)  # The jobs warn that their limits are low.
    try:
        yield from rate_limits()
        yield from random_refusals()
        yield from hard_limits()
    finally:
        logging.disable(logging.NOTSET)
