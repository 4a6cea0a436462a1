"""Admitting and charging calls at a root, beside the `limits` package, and in crowds."""

import asyncio
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager
from functools import partial

import limits
import limits.aio
from google.adk.models.llm_request import LlmRequest
from redis.asyncio import Redis

from adk_runctx import CallStatus, RootBudget, govern
from adk_runctx._budgets.root import root_of
from adk_runctx._core.outcome import Outcome
from adk_runctx._core.usage import Usage
from adk_runctx.redis import RedisStore
from adk_runctx.testing import ScriptedModel

from .harness import figure, interleaved, ratio


@contextmanager
def redis_socket():
    with tempfile.TemporaryDirectory() as folder:
        command = ["redis-server", "--port", "0", "--save", "", "--unixsocket", f"{folder}/s"]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
            try:
                next(line for line in server.stdout if "ready to accept" in line.lower())
                yield f"{folder}/s"
            finally:
                server.terminate()


async def microseconds_each(cycle, times, callers):
    async def caller():
        for _ in range(times // callers):
            await cycle()

    await cycle()
    start = time.perf_counter()
    await asyncio.gather(*(caller() for _ in range(callers)))
    return (time.perf_counter() - start) / times * 1e6


async def ours(socket, times, callers, depth=1):
    client = socket and Redis(unix_socket_path=socket)
    store, budget = client and RedisStore(client), None
    for _ in range(depth):
        limited = {"max_model_calls": 10**9, "max_total_tokens": 10**15}
        budget = RootBudget(**limited, name=uuid.uuid4().hex, store=store, parent=budget)
    root = root_of(budget)
    counters = [each.counter for each in root.chain]
    outcomes = [Outcome(CallStatus.COMPLETED, Usage(total_token_count=1900))] * depth

    async def cycle():
        ticket = await root.store.admit(counters, "agent", estimate=1200)
        await ticket.charge(outcomes)

    each = await microseconds_each(cycle, times, callers)
    if client:
        await client.aclose()
    return each


async def theirs(socket, times, callers):
    if socket:
        storage = limits.aio.storage.RedisStorage(
            f"async+redis+unix://{socket}", implementation="redispy"
        )
    else:
        storage = limits.aio.storage.MemoryStorage()
    limiter = limits.aio.strategies.FixedWindowRateLimiter(storage)
    calls, tokens = limits.RateLimitItemPerDay(10**9), limits.RateLimitItemPerDay(10**15)

    async def cycle():
        await limiter.hit(calls, "calls")
        await limiter.hit(tokens, "tokens", cost=1900)

    return await microseconds_each(cycle, times, callers)


def compare(where, socket, times, callers, **threshold):
    sides = {"one root": ours, "limits": theirs, "a chain": partial(ours, depth=3)}

    def trial(side):
        return asyncio.run(side(socket, times, callers))

    took = interleaved(9, {name: partial(trial, side) for name, side in sides.items()})
    yield figure(f"root {where}", "µs", took["one root"])
    yield ratio(f"root {where} / limits", took["one root"], took["limits"], **threshold)
    if socket:
        yield ratio(
            f"chain of three / root {where}", took["a chain"], took["one root"], at_most=2.5
        )


async def failures_in_a_crowd(socket, runs, calls):
    """Each run makes its calls all at once."""

    async def one_call(llm):
        return [response async for response in llm.generate_content_async(LlmRequest())]

    async def body(run):
        llm = run.model(ScriptedModel(), stage="crowd")
        await asyncio.gather(*(one_call(llm) for _ in range(calls)))

    async with Redis(unix_socket_path=socket) as client:
        with RootBudget(name=uuid.uuid4().hex, store=RedisStore(client)).bind() as root:
            ends = await asyncio.gather(
                *(govern(None, body) for _ in range(runs)), return_exceptions=True
            )
            uncharged = runs * calls - (await root.usage()).settled_calls
    return sum(end is not None for end in ends) + uncharged


def measure():
    yield from compare("in memory", None, 10_000, 1)
    if shutil.which("redis-server") is None:
        print("skipped the root on Redis: redis-server is not on PATH", file=sys.stderr)
        return
    with redis_socket() as socket:
        yield from compare("on Redis, 1 caller", socket, 500, 1)
        yield from compare("on Redis, 64 callers", socket, 3200, 64, at_most=0.6)
        for runs, calls in ((1000, 4), (120, 50)):
            failures = asyncio.run(failures_in_a_crowd(socket, runs, calls))
            yield figure(f"failures in {runs:,} runs of {calls} calls", "", [failures], at_most=0)
