"""Redis under load, after stalls, with changed limits, in a cluster, and with a hard limit."""

import re
import signal
import threading
import time
from functools import partial
from pathlib import Path

import anyio
import pytest
from google.genai import types
from redis.asyncio import RedisCluster

from adk_runctx import RootBudget, RootBudgetExceeded, RootStoreError, metered_model
from adk_runctx.redis import RedisStore
from adk_runctx.testing import ScriptedModel
from support import asyncio_only
from support.optimizers import Gate, ask, request
from support.provider import Answer
from support.redis_server import redis_cluster

pytestmark = [pytest.mark.anyio, asyncio_only]

KEY = "adk_runctx:root:n"


async def spend(root, *script):
    with root.bind():
        return await ask(metered_model(ScriptedModel(script=list(script)), stage="agent"))


async def at_once(count, call):
    async with anyio.create_task_group() as tasks:
        for _ in range(count):
            tasks.start_soon(call)


async def round_trips(client):
    return (await client.info("commandstats"))["cmdstat_evalsha"]["calls"]


async def test_neither_our_queue_nor_a_stalled_loop_is_taken_for_silence(redis_client):
    root = RootBudget(name="n", store=RedisStore(redis_client, timeout=1))
    send = redis_client.evalsha

    async def after_a_stall(*arguments):
        redis_client.evalsha = send
        time.sleep(1.2)  # noqa: ASYNC251
        return await send(*arguments)

    redis_client.evalsha = after_a_stall
    await at_once(2000, partial(spend, root))
    assert (await root.usage()).settled_calls == 2000
    assert await round_trips(redis_client) < 40


async def test_charges_owed_after_a_stall_are_paid_once_with_no_further_call(
    redis_server, redis_client
):
    store, gate, started = RedisStore(redis_client, timeout=0.5), Gate(), anyio.Semaphore(0)
    root, answers = RootBudget(name="n", store=store), []

    async def call():
        answers.extend(await spend(root, [lambda _: started.release(), gate, "paid"]))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(at_once, 1000, call)
        for _ in range(1000):
            await started.acquire()
        redis_server.process.send_signal(signal.SIGSTOP)
        gate.opened.set()
    with pytest.raises(RootStoreError):
        await spend(root)
    redis_server.process.send_signal(signal.SIGCONT)
    await store.flush()
    usage = await RedisStore(redis_client).usage("n")
    assert len(answers) == 1000
    assert usage.settled_calls == 1000
    assert usage.charged_tokens == 10_000
    assert await round_trips(redis_client) < 30


async def test_a_store_that_saw_the_counts_warns_when_their_key_is_evicted(redis_client, caplog):
    new_root = partial(RootBudget, name="n", max_model_calls=1, store=RedisStore(redis_client))
    for _ in range(2):
        await spend(new_root())
        await redis_client.delete(KEY)
    assert caplog.text.count("Redis has lost the counts of root budget 'n'") == 1


async def test_changed_limits_hold_for_every_holder(redis_client):
    def holder(calls):
        return RootBudget(name="n", max_model_calls=calls, store=RedisStore(redis_client))

    reader, first = RedisStore(redis_client), holder(1)
    assert await reader.usage("n") is None
    await spend(first)
    await holder(1).set_limits(max_model_calls=2)
    await spend(second := holder(2))
    await holder(2).set_limits(max_model_calls=4)
    for root in (first, second):
        await spend(root)
    for root in (first, second, holder(1), holder(4)):
        with pytest.raises(RootBudgetExceeded, match="max_model_calls is 4"):
            await spend(root)
    with pytest.raises(ValueError, match="max_model_calls=4"):
        await spend(holder(2))
    assert await reader.usage("n") == await first.usage()


async def test_a_hard_root_refuses_a_holder_that_is_not_hard(redis_client):
    store = RedisStore(redis_client)
    await spend(RootBudget(name="hard", max_total_tokens=10**6, hard=True, store=store))
    with pytest.raises(ValueError, match="1000000 hard"):
        await spend(RootBudget(name="hard", max_total_tokens=10**6, store=store))


async def test_one_tenants_broken_key_fails_nobody_else_in_the_round_trip(redis_client):
    store = RedisStore(redis_client)
    await redis_client.set(KEY, "text")

    async def broken():
        with pytest.raises(RootStoreError, match="not a hash"):
            await spend(RootBudget(name="n", store=store))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(broken)
        tasks.start_soon(spend, RootBudget(name="other", store=store))
    assert (await store.usage("other")).charged_tokens == 10


async def test_the_commands_that_the_docs_list_are_enough(redis_server, redis_client):
    page = (Path(__file__).parents[2] / "docs" / "budgets.md").read_text(encoding="utf-8")
    rules = re.search(r"^ACL SETUSER adk on >PASSWORD (.*)", page, re.MULTILINE)[1].split()
    await redis_client.execute_command("ACL", "SETUSER", "adk", "on", ">secret", *rules)
    async with redis_server.client(username="adk", password="secret") as client:
        root = RootBudget(name="n", max_total_tokens=1, hard=True, store=RedisStore(client, ttl=99))
        await root.set_limits(max_total_tokens=10**6)
        await spend(root)
        assert (await root.usage()).charged_tokens == 10


async def test_a_chain_is_exact_on_a_cluster():
    with redis_cluster() as port:
        async with RedisCluster("127.0.0.1", port) as client:
            store = RedisStore(client, timeout=30)
            limits = {"max_model_calls": 50, "max_total_tokens": 30_000, "hard": True}
            company = RootBudget(name="company", store=store, **limits)
            tenants = [RootBudget(name=name, store=store, parent=company) for name in "abcdef"]

            async def until_refused(tenant):
                with pytest.raises(RootBudgetExceeded, match="'company' refused"):  # noqa: PT012
                    while True:
                        await spend(tenant)

            async with anyio.create_task_group() as tasks:
                for tenant in tenants * 4:
                    tasks.start_soon(until_refused, tenant)
            calls = [(await root.usage()).started_calls for root in (company, *tenants)]
            nodes = {client.get_node_from_key(f"adk_runctx:root:{name}").port for name in "abcdef"}
    assert calls[0] == 50
    assert sum(calls[1:]) == 50
    assert len(nodes) == 3


WORKER = """
import asyncio, contextlib, sys
from redis.asyncio import Redis
from google.adk.models.google_llm import Gemini
import adk_runctx as lib
from adk_runctx._budgets.redis import store
from adk_runctx.redis import RedisStore

store.STALE_HOLD_SECONDS = 3  # for the reservations of the worker that is killed

async def spend(llm):
    with contextlib.suppress(lib.RootBudgetExceeded):
        while True:
            await lib.bounded_call(llm, system=sys.argv[2], prompt="漢字" * 300, stage="worker")

async def main():
    async with Redis(unix_socket_path=sys.argv[1]) as client:
        shared = RedisStore(client, timeout=60)
        with lib.RootBudget(max_total_tokens=400_000, hard=True, name="n", store=shared).bind():
            llm = Gemini(model="gemini-2.5-flash")
            await asyncio.gather(*(spend(llm) for _ in range(4)))

asyncio.run(main())
"""


async def test_four_processes_keep_to_a_hard_limit_though_one_is_killed(
    redis_server, redis_client, provider, warm
):
    everyone = threading.Barrier(16)

    def answer(exchange):
        if exchange.number <= 16:
            everyone.wait(120)
        if "doomed" in exchange.text:
            workers[0].kill()
            workers[0].wait()
        return Answer(bills_the_most=True)

    provider.answer = answer
    command = ["-c", WORKER, redis_server.socket]
    workers = [warm.start(*command, name) for name in ("doomed", "b", "c", "d")]
    assert [await anyio.to_thread.run_sync(each.wait) for each in workers] == [-9, 0, 0, 0]
    usage = await RedisStore(redis_client).usage("n")
    assert usage.started_calls - usage.settled_calls == 4
    assert 350_000 < provider.tally()[1] <= usage.charged_tokens + usage.reserved_tokens <= 400_000


async def end_the_period(client):
    """Moves the period's end to now, as the clock would."""
    await client.hset(KEY, "expiry", 1)
    if await client.ttl(KEY) > 0:
        await client.delete(KEY)


async def test_a_changed_limit_outlasts_the_period(redis_client):
    def holder(calls):
        return RootBudget(name="n", max_model_calls=calls, store=RedisStore(redis_client, ttl=999))

    await spend(holder(100))
    await holder(100).set_limits(max_model_calls=1)
    for first in (100, 1):
        await end_the_period(redis_client)
        await spend(holder(first))
        for calls in (100, 1):
            with pytest.raises(RootBudgetExceeded, match="max_model_calls is 1"):
                await spend(holder(calls))


async def test_a_retry_after_the_period_has_ended_reserves_in_the_new_one(redis_client):
    class Broken(Exception):
        code = 502

    async def fail(_):
        while len(sent) == 0 and await redis_client.exists(KEY):
            await anyio.lowlevel.checkpoint()
        sent.append(1)
        raise Broken

    sent, retries = [], types.HttpRetryOptions(attempts=6, initial_delay=0.001)
    config = types.GenerateContentConfig(http_options={"retry_options": retries})
    llm = metered_model(ScriptedModel(script=[fail] * 6), stage="agent")
    store = RedisStore(redis_client, ttl=0.5)
    root = RootBudget(name="n", max_total_tokens=10_000, hard=True, store=store)
    with root.bind(), pytest.raises(RootBudgetExceeded):
        await anext(llm.generate_content_async(request(config=config)))
    assert len(sent) == 1
