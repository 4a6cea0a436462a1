"""One set of rules for the store in memory, on both backends, and for Redis."""

import asyncio
import pickle
from collections import namedtuple
from functools import partial

import anyio
import msgspec
import pytest
from google.genai import types

from adk_runctx import RootBudget, RootBudgetExceeded, RootUsage, metered_model
from adk_runctx.redis import RedisStore
from adk_runctx.testing import ScriptedModel, reply
from support.optimizers import Gate, ask, request

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize(
        ("anyio_backend", "store"),
        [("asyncio", "memory"), ("trio", "memory"), ("asyncio", "redis")],
    ),
]

MAX = 2**63 - 1


@pytest.fixture
def new_root(store, request, anyio_backend):
    if store == "memory":
        return RootBudget
    return partial(RootBudget, name="n", store=RedisStore(request.getfixturevalue("redis_client")))


def metered(*script, stage="agent"):
    return metered_model(ScriptedModel(script=list(script)), stage=stage)


def reporting(**counts):
    usage = {f"{name}_token_count": count for name, count in counts.items()}
    return reply(usage_metadata=types.GenerateContentResponseUsageMetadata(**usage))


Counts = namedtuple("Counts", "started settled tokens unverified")


async def counts(root):
    usage = await root.usage()
    return Counts(
        usage.started_calls, usage.settled_calls, usage.charged_tokens, usage.unverified_calls
    )


async def test_usage_is_kept_by_stage(new_root):
    root = new_root()
    assert await counts(root) == Counts(started=0, settled=0, tokens=0, unverified=0)
    with root.bind():
        await ask(metered(reply(tokens=None), stage="judge"))
        await ask(metered(reply(tokens=7), stage="judge"))
        await ask(metered(reply(tokens=5)))
    usage = await root.usage()
    assert await counts(root) == Counts(started=3, settled=3, tokens=12, unverified=1)
    assert not usage.exhausted
    assert [msgspec.structs.astuple(stage) for stage in usage.stages] == [
        ("agent", 1, 1, 5, 0),
        ("judge", 2, 2, 7, 1),
    ]
    assert msgspec.json.decode(msgspec.json.encode(usage), type=RootUsage) == usage


async def test_the_call_limit_is_exact_among_calls_in_flight(new_root):
    root, gate, refusals = new_root(max_model_calls=5), Gate(), []
    llm = metered(*[[gate, "ok"]] * 40)

    async def one():
        try:
            await ask(llm)
        except RootBudgetExceeded as refusal:
            refusals.append(refusal)
            if len(refusals) == 35:
                gate.opened.set()

    with root.bind():
        async with anyio.create_task_group() as tasks:
            for _ in range(40):
                tasks.start_soon(one)
    assert len(llm.requests) == 5
    assert await counts(root) == Counts(started=5, settled=5, tokens=50, unverified=0)
    refusal = pickle.loads(pickle.dumps(refusals[0]))
    assert "5 calls" in str(refusal)
    assert "max_model_calls is 5" in str(refusal)
    assert refusal.usage.settled_calls == 0
    assert refusal.usage.exhausted


@pytest.mark.parametrize("limit", ["max_model_calls", "max_total_tokens"])
async def test_a_limit_of_zero_admits_nothing(new_root, limit):
    root = new_root(**{limit: 0})
    with root.bind(), pytest.raises(RootBudgetExceeded, match=f"{limit} is 0"):
        await ask(metered())
    assert (await root.usage()).exhausted
    assert (await root.usage()).stages == ()


async def test_reaching_the_token_limit_lets_calls_in_flight_finish(new_root):
    root, gate = new_root(max_total_tokens=10), Gate()
    with root.bind():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ask, metered([gate, reply(tokens=3)]))
            await gate.reached.wait()
            await ask(metered(reply(tokens=9)))
            await ask(metered(reply(tokens=1)))
            with pytest.raises(RootBudgetExceeded, match="10 tokens charged"):
                await ask(metered())
            gate.opened.set()
    assert await counts(root) == Counts(started=3, settled=3, tokens=13, unverified=0)


@pytest.mark.parametrize(
    ("report", "charged"),
    [
        (reporting(prompt=3, candidates=4, thoughts=100), 7),
        (reporting(prompt=3, candidates=-4, total=0), 3),
        (reporting(thoughts=100), 0),
    ],
)
async def test_without_a_total_the_known_counts_are_charged(new_root, report, charged):
    root = new_root()
    with root.bind():
        await ask(metered(report))
    assert await counts(root) == Counts(started=1, settled=1, tokens=charged, unverified=1)


async def test_counts_are_exact_beyond_doubles_and_saturate(new_root):
    root = new_root(max_total_tokens=2**53 + 2)
    with root.bind():
        await ask(metered(reporting(total=2**53 + 1)))
        assert await counts(root) == Counts(started=1, settled=1, tokens=2**53 + 1, unverified=0)
        await ask(metered(reporting(prompt=MAX, candidates=MAX)))
        with pytest.raises(RootBudgetExceeded):
            await ask(metered())
    usage = await root.usage()
    assert usage.charged_tokens == usage.stages[0].charged_tokens == MAX


async def test_a_stream_error_is_charged_and_raised_as_itself(new_root):
    root = new_root()
    with root.bind(), pytest.raises(ConnectionError):
        await ask(metered([reply(tokens=7, partial=True), ConnectionError()]), stream=True)
    assert await counts(root) == Counts(started=1, settled=1, tokens=7, unverified=1)


async def test_an_early_close_is_charged(new_root):
    root = new_root()
    with root.bind():
        stream = metered([reply(tokens=7, partial=True), Gate()]).generate_content_async(
            request(), stream=True
        )
        await anext(stream)
    assert await counts(root) == Counts(started=1, settled=0, tokens=0, unverified=0)
    await stream.aclose()
    assert await counts(root) == Counts(started=1, settled=1, tokens=7, unverified=1)


async def test_a_cancelled_call_is_charged(new_root, anyio_backend):
    root, gate = new_root(), Gate()
    with root.bind():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ask, metered([reply(tokens=7), gate]))
            await gate.reached.wait()
            tasks.cancel_scope.cancel()
    assert await counts(root) == Counts(started=1, settled=1, tokens=7, unverified=1)


async def test_a_cancel_at_any_turn_leaves_the_counts_true(new_root, anyio_backend):
    root, llm = new_root(), metered()
    for turns in range(40):
        with root.bind():
            if anyio_backend == "asyncio":
                task = asyncio.create_task(ask(llm))
                for _ in range(turns):
                    await asyncio.sleep(0)
                while task.cancel():  # noqa: ASYNC110 - again and again is the point
                    await asyncio.sleep(0)
            else:
                with anyio.move_on_after(0 if turns % 2 else None):
                    await ask(llm)
        sent = len(llm.requests)
        assert await counts(root) == Counts(
            started=sent, settled=sent, tokens=10 * sent, unverified=0
        )
