"""A hard limit is never passed, by the tally of a provider that bills all that it can."""

import random
from collections import namedtuple
from contextlib import aclosing, suppress
from functools import partial

import anyio
import pytest
from google.adk.agents import LlmAgent
from google.adk.models import FallbackModel, Gemini
from google.adk.models.lite_llm import LiteLlm
from google.adk.models.registry import LLMRegistry
from google.genai import types

from adk_runctx import (
    OptimizationCancelledError,
    OptimizationFailedError,
    RootBudget,
    RootBudgetExceeded,
    RootBudgetPlugin,
    bounded_call,
    govern,
    metered_model,
    metered_sampler,
)
from adk_runctx._budgets import memory
from adk_runctx._budgets.redis import store as redis_store
from adk_runctx.redis import RedisStore
from adk_runctx.testing import ScriptedModel, reply
from support import asyncio_only, context, each_driver
from support.agents import SwallowingSampler, Wrapper, calling, chat
from support.optimizers import Gate, ask, optimize, request, seed_agent
from support.provider import CLIENTS, Answer

pytestmark = pytest.mark.anyio

ONE = 1000 + 32 + len("Hello") + 8192  # what `ask` reserves
TEXTS = ["Plain words.", "漢字かな" * 200, "👩‍👩‍👧‍👦" * 100, "def f(x):\n\treturn x\n" * 20]
each_store = pytest.mark.parametrize(
    ("anyio_backend", "store"), [("asyncio", "memory"), ("trio", "memory"), ("asyncio", "redis")]
)
on_asyncio = pytest.mark.parametrize(
    ("anyio_backend", "store"), [("asyncio", "memory"), ("asyncio", "redis")]
)


@pytest.fixture
def hard(store, request, anyio_backend):
    shared = RedisStore(request.getfixturevalue("redis_client")) if store == "redis" else None
    return lambda tokens: RootBudget(max_total_tokens=tokens, hard=True, name="n", store=shared)


def metered(*script):
    return metered_model(ScriptedModel(script=list(script)), stage="agent")


Counts = namedtuple("Counts", "charged reserved")


async def counts(root):
    usage = await root.usage()
    return Counts(usage.charged_tokens, usage.reserved_tokens)


@on_asyncio
@pytest.mark.parametrize("client", CLIENTS)
async def test_64_callers_with_every_kind_of_failure_stay_under_the_limit(hard, client, provider):
    chance, limit = random.Random(0), 400_000
    most = partial(Answer, bills_the_most=True)
    answers = [most(), most(), most(report_usage=False), most(reset=True), most(status=502)]
    provider.answer = lambda _: chance.choice([*answers, Answer(status=429), Answer(status=503)])
    llm = metered_model(LLMRegistry.new_llm(CLIENTS[client]), stage="agent")
    retries = types.HttpRetryOptions(attempts=3, initial_delay=0.001)

    async def call():
        config = types.GenerateContentConfig(
            max_output_tokens=chance.choice([None, 50, 2000]),
            http_options=types.HttpOptions(retry_options=chance.choice([None, retries])),
        )
        sent = request(chance.choice(TEXTS), model=llm.model, config=config)
        # With no report, a streamed LiteLlm makes one up, which no budget can see through.
        streams = client == "Gemini" and chance.random() < 0.5
        with anyio.move_on_after(chance.choice([0.01, 600, 600, 600])):
            async with aclosing(llm.generate_content_async(sent, streams)) as responses:
                async for _ in responses:
                    if chance.random() < 0.3:
                        break

    async def caller():
        while True:
            try:
                await call()
            except RootBudgetExceeded:
                return
            except Exception:
                assert sum(await counts(root)) <= limit

    with hard(limit).bind() as root, RootBudget(parent=root).bind():
        async with anyio.create_task_group() as tasks:
            for _ in range(64):
                tasks.start_soon(caller)
    assert limit / 2 < provider.tally()[1] <= sum(await counts(root)) <= limit


@each_store
async def test_callers_that_do_not_fit_wait_their_turn_and_all_succeed(hard):
    in_flight, order, most = set(), [], []

    async def caller(number):
        async def answer(_):
            in_flight.add(number)
            order.append(number)
            most.append(len(in_flight))
            await anyio.lowlevel.checkpoint()
            in_flight.remove(number)

        await ask(metered([answer, "ok"]))

    with hard(2 * ONE + 640).bind() as root:
        async with anyio.create_task_group() as tasks:
            for number in range(64):
                tasks.start_soon(caller, number)
    assert sorted(order) == list(range(64))
    assert max(most) == 2
    assert await counts(root) == Counts(charged=640, reserved=0)


class Failed(Exception):
    def __init__(self, code):
        self.code = code


@on_asyncio
@pytest.mark.parametrize(
    ("steps", "charged", "reserved"),
    [
        ([reply(tokens=7)], 7, 0),
        ([Failed(429)], 0, 0),
        ([Failed(503)], 0, 0),
        ([Failed(408)], 0, ONE),
        ([Failed(500)], 0, 0),
        ([Failed(502)], 0, ONE),
        ([reply(tokens=None)], 0, ONE),
        ([reply(tokens=7, partial=True), ConnectionError()], 7, ONE - 7),
    ],
    ids=str,
)
async def test_what_was_not_reported_stays_reserved(hard, steps, charged, reserved):
    with hard(10**6).bind() as root, suppress(Failed, ConnectionError):
        await ask(metered(steps))
    assert await counts(root) == Counts(charged, reserved)


@on_asyncio
async def test_a_report_above_the_reservation_is_charged_in_full_and_warned_of(hard, caplog):
    with hard(ONE).bind() as root:
        await ask(metered(reply(tokens=20_000)))
    assert await counts(root) == Counts(charged=20_000, reserved=0)
    assert str(ONE) in caplog.text


@on_asyncio
async def test_a_call_that_can_never_fit_is_refused_with_the_remedy(hard):
    llm = metered()
    with hard(ONE - 1).bind():
        remedy = f"{ONE} tokens.*max_output_tokens.*agent"
        with pytest.raises(RootBudgetExceeded, match=remedy):
            await ask(llm)
        small = request(config=types.GenerateContentConfig(max_output_tokens=100))
        assert len([each async for each in llm.generate_content_async(small)]) == 1


@each_store
async def test_each_retry_that_a_request_asks_for_has_its_own_reservation(hard):
    llm = metered(Failed(504), Failed(503), Failed(504), "never sent")
    options = types.HttpOptions(retry_options={"attempts": 7, "initial_delay": 0.001})
    sent = request(config=types.GenerateContentConfig(http_options=options))
    with hard(3 * ONE - 1).bind() as root, pytest.raises(RootBudgetExceeded):
        await anext(llm.generate_content_async(sent))
    assert len(llm.requests) == 3
    assert await counts(root) == Counts(charged=0, reserved=2 * ONE)
    assert (await root.usage()).started_calls == 1
    assert sent.config.max_output_tokens is None


@each_store
async def test_a_stop_ends_the_wait_and_a_raised_limit_lets_a_waiter_in(hard):
    gate, run, late = Gate(), context(), metered()

    async def stopped():
        with pytest.raises(OptimizationCancelledError):
            await govern(run, lambda governed: ask(governed.model(late, stage="own")))
        over.set()

    async def until_it_waits():
        while not root._root.counter.waiting_room.has_waiters:
            await anyio.lowlevel.checkpoint()

    with hard(ONE + 10).bind() as root:
        async with anyio.create_task_group() as tasks:
            over = anyio.Event()
            tasks.start_soon(ask, metered([gate, "ok"]))
            await gate.reached.wait()
            tasks.start_soon(stopped)
            await until_it_waits()
            run.request_cancel()
            await over.wait()
            async with anyio.create_task_group() as waiter:
                waiter.start_soon(ask, late)
                await until_it_waits()
                assert late.requests == []
                await root.set_limits(max_total_tokens=2 * ONE)
            gate.opened.set()
    assert len(late.requests) == 1
    assert await counts(root) == Counts(charged=20, reserved=0)


@each_store
async def test_nobody_waits_for_an_old_reservation(hard, monkeypatch):
    for module in (memory, redis_store):
        monkeypatch.setattr(module, "STALE_HOLD_SECONDS", 0)
    gate = Gate()
    with hard(ONE + 10).bind() as root:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ask, metered([gate, "ok"]))
            await gate.reached.wait()
            with pytest.raises(RootBudgetExceeded):
                await ask(metered())
            assert await counts(root) == Counts(charged=0, reserved=ONE)
            gate.opened.set()


@each_store
async def test_a_call_inside_another_fits_or_is_refused_and_never_waits(hard):
    llm = metered_model(Wrapper(inner=metered()), stage="outer")
    with hard(2 * ONE - 1).bind() as root:
        await ask(metered_model(metered(), stage="twice"))
        with pytest.raises(RootBudgetExceeded):
            await ask(llm)
        await root.set_limits(max_total_tokens=10 * ONE)
        await ask(llm)
    assert len(llm.inner.requests) == 1
    assert (await root.usage()).charged_tokens == 20


@on_asyncio
@pytest.mark.parametrize(("room", "texts"), [(100, ["last"]), (0, None)])
async def test_under_the_plugin_the_last_round_must_fit_too(hard, room, texts):
    def look_up() -> str:
        """Looks something up."""
        return "found"

    async def converse(root, tokens):
        llm = ScriptedModel(script=[calling("look_up", tokens=tokens), "last"])
        with root.bind():
            return await chat(LlmAgent(name="a", model=llm, tools=[look_up]), RootBudgetPlugin())

    reserved, root = [], hard(50_000)
    note = [lambda record: reserved.append(record.reserved_tokens)]
    await converse(RootBudget(max_total_tokens=10**6, hard=True, observers=note), 10)
    spent = 50_000 - reserved[2] + 1 if room else 49_000  # The tools no longer fit.
    if texts:
        assert await converse(root, spent) == texts
    else:
        with pytest.raises(RootBudgetExceeded):
            await converse(root, spent)


@pytest.mark.parametrize(
    ("config", "cap"),
    [
        ({}, 8192),
        ({"max_output_tokens": 5}, 5),
        ({"thinking_config": {"thinking_budget": 1000}}, 9192),
        ({"thinking_config": {"thinking_budget": 0}}, 8192),
        ({"thinking_config": {"thinking_budget": -1}}, 32_768),
        ({"thinking_config": {"thinking_level": "HIGH"}}, 32_768),
    ],
    ids=str,
)
@asyncio_only
async def test_a_request_with_no_cap_is_given_one(config, cap, caplog):
    llm = metered(reply(finish_reason="MAX_TOKENS"))
    with RootBudget(max_total_tokens=10**6, hard=True).bind():
        await anext(llm.generate_content_async(request(config=config)))
    assert llm.requests[0].config.max_output_tokens == cap
    assert ("cut off" in caplog.text) == (cap != 5)


@asyncio_only
async def test_a_clients_own_cap_and_number_of_answers_are_reserved_for(provider):
    provider.answer, reserved = lambda _: Answer(bills_the_most=True), []
    llm = metered_model(LiteLlm(CLIENTS["LiteLlm"], max_tokens=20_000, n=3), stage="agent")
    note = [lambda record: reserved.append(record.reserved_tokens)]
    with RootBudget(max_total_tokens=10**6, hard=True, observers=note).bind():
        await ask(llm)
    assert provider.exchanges[0].cap == 20_000
    assert 60_000 < provider.tally()[1] <= reserved[0]


UNBOUNDED = {
    "inline_data": {"system_instruction": types.Part.from_bytes(data=b"x", mime_type="image/png")},
    "file_data": {"system_instruction": types.Part.from_uri(file_uri="a", mime_type="text/plain")},
    "cached_content": {"cached_content": "cachedContents/1"},
    "google_search": {"tools": [types.Tool(google_search=types.GoogleSearch())]},
    "maxOutputTokens": {
        "http_options": {"extra_body": {"generationConfig": {"maxOutputTokens": 9}}}
    },
}


@pytest.mark.parametrize("cause", UNBOUNDED)
@asyncio_only
async def test_a_request_of_unknown_size_is_not_sent(cause):
    llm = metered()
    with (
        RootBudget(max_total_tokens=10**6, hard=True).bind() as root,
        pytest.raises(ValueError, match=cause),
    ):
        await anext(llm.generate_content_async(request(config=UNBOUNDED[cause])))
    assert llm.requests == []
    assert (await root.usage()).started_calls == 0


@asyncio_only
@each_driver
async def test_such_a_request_fails_a_run_whose_sampler_swallows_it(kind):
    agent = seed_agent(model=LiteLlm(CLIENTS["LiteLlm"], extra_body={"max_tokens": 10**6}))
    with (
        RootBudget(max_total_tokens=10**6, hard=True).bind(),
        pytest.raises(OptimizationFailedError, match="override"),
    ):
        await optimize(kind, context(), sampler=metered_sampler(SwallowingSampler()), agent=agent)


@asyncio_only
async def test_a_hard_budget_needs_a_token_limit():
    with pytest.raises(ValueError, match="needs max_total_tokens"):
        RootBudget(hard=True)
    with pytest.raises(ValueError, match="needs max_total_tokens"):
        await RootBudget(max_total_tokens=1, hard=True).set_limits(max_total_tokens=None)


def fallback(*models, each=lambda llm: llm):
    return metered_model(FallbackModel(models=list(map(each, models))), stage="agent")


@on_asyncio
@pytest.mark.parametrize("each", [lambda llm: llm, partial(metered_model, stage="inner")])
async def test_callers_of_a_fallback_model_wait_and_all_succeed(hard, provider, each):
    provider.answer = lambda sent: Answer(status=429 if sent.model == "gemini-a" else 200)
    llm = fallback(Gemini(model="gemini-a"), Gemini(model="gemini-b"), each=each)
    with hard(ONE + 5000).bind() as root:
        async with anyio.create_task_group() as tasks:
            for _ in range(8):
                tasks.start_soon(ask, llm)
    assert provider.tally()[0] == 16
    assert await counts(root) == Counts(charged=provider.tally()[1], reserved=0)
    assert (await root.usage()).started_calls == 8


@on_asyncio
@pytest.mark.parametrize("backup", [Answer(bills_the_most=True), Answer(status=429)])
async def test_each_attempt_of_a_fallback_model_is_reserved_for(hard, provider, backup):
    billed_failure = Answer(status=502, bills_the_most=True)
    provider.answer = lambda sent: billed_failure if sent.model == "gemini-a" else backup
    with hard(30_000).bind() as root:
        for _ in range(6):
            with suppress(Exception):
                await ask(fallback("gemini-a", "gemini-b"))
    assert 20_000 < provider.tally()[1] <= sum(await counts(root)) <= 30_000


@asyncio_only
async def test_a_fallback_models_clients_keep_their_caps_and_retries(provider):
    provider.answer = lambda sent: Answer(status=503 if sent.model == "gemini-a" else 200)
    retries = types.HttpRetryOptions(attempts=3, initial_delay=0.001)
    models = Gemini(model="gemini-a", retry_options=retries), LiteLlm("openai/b", max_tokens=100)
    with RootBudget(max_total_tokens=10**6, hard=True).bind():
        await ask(fallback(*models))
    assert [sent.cap for sent in provider.exchanges] == [8192, 8192, 8192, 100]


@each_store
async def test_callers_of_a_wrapper_wait_for_room_for_its_inner_call_too(hard):
    llm = metered_model(Wrapper(inner=metered()), stage="outer")
    with hard(3 * ONE + 100).bind() as root:
        async with anyio.create_task_group() as tasks:
            for _ in range(8):
                tasks.start_soon(ask, llm)
    assert await counts(root) == Counts(charged=80, reserved=0)


@each_store
async def test_the_reader_of_a_stream_does_not_wait_for_that_stream(hard):
    stream = metered([reply("a", partial=True), reply("ab")]).generate_content_async(
        request(), True
    )
    guard = partial(bounded_call, ScriptedModel(), system="s", prompt="p", stage="guard")
    with hard(ONE + 100).bind():
        await anext(stream)
        with pytest.raises(RootBudgetExceeded):
            await guard()
        assert len([response async for response in stream]) == 1
        assert (await guard()).usage.total_tokens == 10


@on_asyncio
async def test_a_503_in_the_middle_of_an_answer_gives_nothing_back(hard):
    class Overloaded(Exception):
        code = 503

    with hard(ONE).bind() as root, pytest.raises(Overloaded):
        await ask(metered([reply("a", tokens=None, partial=True), Overloaded()]))
    assert await counts(root) == Counts(charged=0, reserved=ONE)


@asyncio_only
async def test_a_gemini_stream_that_just_stops_is_not_verified(provider):
    provider.answer = lambda _: Answer(stops_early=True, bills_the_most=True)
    llm = metered_model(Gemini(model="gemini-a"), stage="agent")
    with RootBudget(max_total_tokens=ONE, hard=True).bind() as root:
        async for _ in llm.generate_content_async(request(model=llm.model), True):
            pass
    assert sum(await counts(root)) == ONE
    assert (await root.usage()).unverified_calls == 1


@asyncio_only
async def test_what_a_client_adds_to_a_request_is_reserved_for_or_refused(provider):
    schema = {
        "type": "json_schema",
        "json_schema": {"name": "x", "schema": {"title": "x" * 20_000}},
    }
    with RootBudget(max_total_tokens=2 * ONE, hard=True).bind():
        with pytest.raises(RootBudgetExceeded):
            await ask(metered_model(LiteLlm("openai/a", response_format=schema), stage="agent"))
        with pytest.raises(ValueError, match="fallbacks"):
            await ask(metered_model(LiteLlm("openai/a", fallbacks=["openai/b"]), stage="agent"))
    assert provider.exchanges == []


@asyncio_only
async def test_one_reservation_is_one_request_though_gemini_offers_to_continue(provider):
    provider.answer = lambda sent: Answer("Part", continuation=sent.number <= 3)
    with RootBudget(max_total_tokens=ONE, hard=True).bind() as root:
        await ask(metered_model(Gemini(model="gemini-a"), stage="agent"))
    requests, tokens = provider.tally()
    assert requests == 1
    assert tokens == (await root.usage()).charged_tokens
