"""Admitting and charging one call at a root's counter, beside two hits of the `limits` package."""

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
from redis.asyncio import Redis

from adk_runctx import CallStatus, RootBudget
from adk_runctx._budgets.root import root_of
from adk_runctx._core.outcome import Outcome
from adk_runctx._core.usage import Usage
from adk_runctx.redis import RedisStore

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


async def microseconds_each(cycle, times):
    await cycle()
    start = time.perf_counter()
    for _ in range(times):
        await cycle()
    return (time.perf_counter() - start) / times * 1e6


async def ours(socket, times):
    client = socket and Redis(unix_socket_path=socket)
    store = client and RedisStore(client)
    root = RootBudget(
        max_model_calls=10**9, max_total_tokens=10**15, name=uuid.uuid4().hex, store=store
    )

    root, outcomes = root_of(root), [Outcome(CallStatus.COMPLETED, Usage(total_token_count=1900))]

    async def cycle():
        ticket = await root.store.admit([root.counter], "agent")
        await ticket.charge(outcomes)

    each = await microseconds_each(cycle, times)
    if client:
        await client.aclose()
    return each


async def theirs(socket, times):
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

    return await microseconds_each(cycle, times)


def compare(where, socket, times):
    def trial(side):
        return asyncio.run(side(socket, times))

    mine, peer = interleaved(7, {side: partial(trial, side) for side in (ours, theirs)}).values()
    yield figure(f"root {where}", "µs", mine)
    yield ratio(f"root {where} / limits", mine, peer)


def measure():
    yield from compare("in memory", None, 10_000)
    if shutil.which("redis-server") is None:
        print("skipped the root on Redis: redis-server is not on PATH", file=sys.stderr)
        return
    with redis_socket() as socket:
        yield from compare("on Redis", socket, 500)
