import json
import os
import shutil
import signal
import threading
from collections import namedtuple
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import anyio
import pytest
import redis

from adk_runctx import (
    OptimizationCancelledError,
    OptimizationFailedError,
    RootBudget,
    RootBudgetExceeded,
    RootStoreError,
    metered_model,
    metered_sampler,
)
from adk_runctx.redis import RedisStore
from adk_runctx.testing import ScriptedModel, reply
from support import asyncio_only, context, each_driver, statuses
from support.agents import SwallowingSampler
from support.optimizers import ask, optimize, seed_agent
from support.provider import Answer

pytestmark = [pytest.mark.anyio, asyncio_only]

KEY = "adk_runctx:root:n"

WORKER = """
import asyncio, sys
from redis.asyncio import Redis
from google.adk.models.google_llm import Gemini
import adk_runctx as lib
from adk_runctx.redis import RedisStore

async def spend(llm):
    try:
        while True:
            await lib.bounded_call(llm, system="s", prompt="p", stage="worker")
    except lib.RootBudgetExceeded:
        pass

async def main():
    async with Redis(unix_socket_path=sys.argv[1]) as client:
        store = RedisStore(client, timeout=60)
        root = lib.RootBudget(max_model_calls=int(sys.argv[2]), name="n", store=store)
        for tenant in sys.argv[4:]:
            root = lib.RootBudget(max_model_calls=45, name=tenant, store=store, parent=root)
        with root.bind():
            llm = Gemini(model="gemini-2.5-flash")
            await asyncio.gather(*(spend(llm) for _ in range(int(sys.argv[3]))))

asyncio.run(main())
"""


@pytest.fixture
def worker(warm, redis_server):
    """Takes the limit, the number of tasks and, if there is one, the tenant."""
    return partial(warm.start, "-c", WORKER, redis_server.socket)


def root_in(client, name="n", ttl=None, timeout=30, **limits):
    return RootBudget(name=name, store=RedisStore(client, ttl=ttl, timeout=timeout), **limits)


async def spend(root, *script):
    with root.bind():
        await ask(metered_model(ScriptedModel(script=list(script)), stage="agent"))


Counts = namedtuple("Counts", "started settled tokens")


async def counts(root):
    usage = await root.usage()
    return Counts(usage.started_calls, usage.settled_calls, usage.charged_tokens)


async def test_four_processes_start_exactly_the_limit(worker, redis_client, provider):
    # Each process has 3 calls in flight at most, so 12 at once means that all four compete.
    everyone = threading.Barrier(12)
    provider.answer = lambda e: (e.number <= 12 and everyone.wait(120), Answer())[1]
    workers = [worker(60, 3) for _ in range(4)]
    assert [await anyio.to_thread.run_sync(each.wait) for each in workers] == [0] * 4
    requests, tokens = provider.tally()
    counted = await counts(root_in(redis_client, max_model_calls=60))
    assert counted == Counts(started=60, settled=requests, tokens=tokens)


async def test_four_processes_under_two_tenants_start_exactly_the_companys_limit(
    worker, redis_client, provider
):
    everyone = threading.Barrier(12)
    provider.answer = lambda e: (e.number <= 12 and everyone.wait(120), Answer())[1]
    workers = [worker(60, 3, tenant) for tenant in "aabb"]
    assert [await anyio.to_thread.run_sync(each.wait) for each in workers] == [0] * 4
    a, b = [await counts(root_in(redis_client, name, max_model_calls=45)) for name in "ab"]
    company = await counts(root_in(redis_client, max_model_calls=60))
    requests, tokens = provider.tally()
    assert company == Counts(started=60, settled=requests, tokens=tokens)
    assert company == Counts(*map(sum, zip(a, b, strict=True)))
    assert max(a.started, b.started) <= 45


async def test_a_killed_workers_call_stays_started(worker, redis_client, provider):
    provider.answer = lambda _: (victim.kill(), victim.wait(), Answer())[-1]
    victim = worker(2, 1)
    await anyio.to_thread.run_sync(victim.wait)
    root = root_in(redis_client, max_model_calls=2)
    await spend(root)
    with pytest.raises(RootBudgetExceeded):
        await spend(root)
    assert await counts(root) == Counts(started=2, settled=1, tokens=10)


async def test_a_stopped_redis_fails_closed_and_a_charge_lands_once_later(
    redis_server, redis_client
):
    root = root_in(redis_client, timeout=2)
    await spend(root, [lambda _: redis_server.kill(), reply(tokens=7)])  # It keeps its answer.
    with pytest.raises(RootStoreError, match="'n'"):
        await spend(root, AssertionError("a request was sent"))
    redis_server.start()
    await spend(root)
    assert (
        await counts(root)
        == await counts(root_in(redis_client))
        == Counts(started=2, settled=2, tokens=17)
    )


@pytest.mark.parametrize("during", ["admission", "charge"])
async def test_an_operation_whose_answer_never_came_counts_once(redis_server, redis_client, during):
    def freeze(_=None):
        redis_server.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, redis_server.process.pid, os.WSTOPPED | os.WNOWAIT)

    root = root_in(redis_client, timeout=2)
    await spend(root)
    if during == "admission":
        freeze()
    fails = pytest.raises(RootStoreError, match="did not answer")
    with fails if during == "admission" else nullcontext():
        await spend(root, [freeze, reply(tokens=7)])
    redis_server.process.send_signal(signal.SIGCONT)
    await redis_client.ping()
    assert await counts(root) == (
        Counts(started=1, settled=1, tokens=10)
        if during == "admission"
        else Counts(started=2, settled=2, tokens=17)
    )


async def test_a_command_that_the_client_retries_counts_once(redis_client):
    send = redis_client.evalsha

    async def twice(*arguments):
        await send(*arguments)
        return await send(*arguments)

    redis_client.evalsha = twice
    root = root_in(redis_client, max_model_calls=1)
    await spend(root)
    assert await counts(root) == Counts(started=1, settled=1, tokens=10)


async def test_admission_and_charging_are_one_round_trip_each(redis_client):
    root = root_in(redis_client)
    await spend(root)
    await redis_client.config_resetstat()
    await spend(root)
    assert (await redis_client.info("commandstats"))["cmdstat_evalsha"]["calls"] == 2
    assert [field for field in await redis_client.hkeys(KEY) if field.startswith(b"open")] == []


@pytest.mark.parametrize("loss", ["everything", "the latest writes"])
async def test_a_restart_that_lost_counts_fails_closed(redis_server, redis_client, loss):
    root = root_in(redis_client, ttl=3600, max_model_calls=2)
    await spend(root)
    earlier = await redis_client.dump(KEY)
    await spend(root)
    redis_server.kill()
    shutil.rmtree(redis_server.folder / "appendonlydir")
    redis_server.start()
    await redis_client.connection_pool.disconnect()
    if loss != "everything":
        await redis_client.restore(KEY, 0, earlier)
    with pytest.raises(RootStoreError, match="lost counts"):
        await spend(root)


async def test_counts_expire_a_fixed_time_after_the_first_call(redis_client):
    daily = root_in(redis_client, ttl=86400)
    await spend(daily)
    expiry = await redis_client.pexpiretime(KEY)
    await spend(daily)
    assert await redis_client.pexpiretime(KEY) == expiry
    assert 86000 < await redis_client.ttl(KEY) <= 86400

    brief = root_in(redis_client, "brief", ttl=0.01, max_model_calls=1)
    await spend(brief)
    while await redis_client.exists("adk_runctx:root:brief"):
        await redis_client.ping()
    assert await counts(brief) == Counts(started=0, settled=0, tokens=0)
    await spend(brief)


async def test_holders_with_other_limits_are_refused(redis_client):
    await spend(root_in(redis_client, max_model_calls=5))
    other = root_in(redis_client, max_model_calls=6)
    for use in (spend(other), other.usage()):
        with pytest.raises(ValueError, match=r"max_model_calls=5 .*max_model_calls=6"):
            await use


@pytest.mark.parametrize("options", [{"decode_responses": True}, {"protocol": 3}, {"protocol": 2}])
async def test_a_name_is_data_with_any_client_settings(redis_server, options):
    names = [
        "a",
        "a:started",
        "a*",
        "{a}",
        "a\r\nFLUSHALL",
        "a\0",
        "é",
        "\udc80",
        "'); return 1 --",
    ]
    async with redis_server.client(**options) as client:
        roots = [root_in(client, name, max_model_calls=1) for name in names]
        for root in roots:
            await spend(root)
        assert [await counts(root) for root in roots] == [
            Counts(started=1, settled=1, tokens=10)
        ] * len(names)


async def test_a_stored_root_of_format_1_opens_and_a_newer_one_is_refused(redis_client):
    sample = Path(__file__).parents[1] / "samples" / "redis-root-v1.json"
    await redis_client.hset(KEY, mapping=json.loads(sample.read_bytes()))
    root = root_in(redis_client, max_model_calls=100)
    await spend(root)
    assert await counts(root) == Counts(started=4, settled=3, tokens=35)
    assert [stage.unverified_calls for stage in (await root.usage()).stages] == [0, 1]
    await redis_client.hset(KEY, "format", "2")
    with pytest.raises(RootStoreError, match="format '2'"):
        await spend(root)


@each_driver
async def test_a_store_failure_fails_a_run_whose_sampler_swallows_it(
    kind, redis_server, redis_client
):
    redis_server.kill()
    run, agent = context(), seed_agent(model=ScriptedModel())
    with root_in(redis_client, timeout=0.2).bind(), pytest.raises(OptimizationFailedError) as stop:
        await optimize(kind, run, sampler=metered_sampler(SwallowingSampler()), agent=agent)
    assert isinstance(stop.value.__cause__, RootStoreError)
    assert stop.value.partial_result.optimized_agents[0].overall_score is None


@each_driver
async def test_a_run_cancelled_while_the_root_admits_leaves_no_count(kind, redis_client):
    run, root, send = context(), root_in(redis_client), redis_client.evalsha
    redis_client.evalsha = lambda *arguments: (run.request_cancel(), send(*arguments))[1]
    with root.bind(), pytest.raises(OptimizationCancelledError):
        await optimize(kind, run)
    assert statuses(run) == []
    assert await counts(root) == Counts(started=0, settled=0, tokens=0)


async def test_mistakes_are_named(redis_client):
    with pytest.raises(ValueError, match="needs a name"):
        RootBudget(store=RedisStore(redis_client))
    with pytest.raises(TypeError, match="RedisStore"):
        RootBudget(name="n", store=redis_client)
    with pytest.raises(TypeError, match=r"redis\.asyncio\.Redis"):
        RedisStore(redis.Redis(unix_socket_path="unused"))
    for setting in ("ttl", "timeout"):
        with pytest.raises(ValueError, match=setting):
            RedisStore(redis_client, **{setting: 0})
    with pytest.raises(RootStoreError, match="asyncio only"):
        await anyio.to_thread.run_sync(
            lambda: anyio.run(root_in(redis_client).usage, backend="trio")
        )


async def test_a_burst_larger_than_the_connection_pool_is_counted(redis_server):
    async with redis_server.client(max_connections=4) as client:
        root = root_in(client, timeout=60)
        async with anyio.create_task_group() as tasks:
            for _ in range(150):
                tasks.start_soon(spend, root)
        assert await counts(root) == Counts(started=150, settled=150, tokens=1500)


async def test_an_owed_charge_outlives_the_root_object_that_owes_it(redis_server, redis_client):
    new_root = partial(RootBudget, name="n", max_total_tokens=5, store=RedisStore(redis_client))
    await spend(new_root(), [lambda _: redis_server.kill(), reply(tokens=7)])
    redis_server.start()
    with pytest.raises(RootBudgetExceeded):
        await spend(new_root())


async def test_a_second_event_loop_is_refused_before_anything_is_sent(redis_client):
    root = root_in(redis_client)
    await spend(root)
    with pytest.raises(RootStoreError, match="another event loop"):
        await anyio.to_thread.run_sync(anyio.run, spend, root)
    assert await counts(root) == Counts(started=1, settled=1, tokens=10)
