"""A call that may have been billed counts against a token limit, even if it reports no usage."""

from contextlib import aclosing, suppress

import anyio
import pytest
from google.adk.models.llm_request import LlmRequest
from google.genai import types

from adk_runctx import CallSettled, RootBudget, RootBudgetExceeded, metered_model
from adk_runctx._budgets.redis import store as redis_store
from adk_runctx.redis import RedisStore
from adk_runctx.testing import ScriptedModel, reply
from support import asyncio_only
from support.agents import Wrapper
from support.clients import client_for
from support.job_calls import as_in_a_job, call
from support.jobs import failure
from support.optimizers import Gate, request
from support.provider import Answer

pytestmark = pytest.mark.anyio

QUESTION, ANSWER = "q" * 384, "a" * 200  # 100 tokens with its framing, and 50


def model(*steps):
    return metered_model(ScriptedModel(script=[list(steps)] * 100), stage="agent")


async def send(llm, sent=None, stream=False):
    sent = sent or request(QUESTION, model=llm.model)
    return [each async for each in llm.generate_content_async(sent, stream)]


async def counts_of(root):
    usage = await root.usage()
    return usage.charged_tokens, usage.reserved_tokens


def silent(text=ANSWER, **fields):
    return reply(text, tokens=None, **fields)


def reporting(**counts):
    return reply(ANSWER, usage_metadata=types.GenerateContentResponseUsageMetadata(**counts))


@pytest.mark.parametrize(
    ("steps", "counts"),
    [
        ([silent()], (0, 150)),
        ([reply(ANSWER, tokens=7)], (7, 0)),
        ([reporting(prompt_token_count=7)], (7, 50)),
        ([reporting(candidates_token_count=7)], (7, 100)),
        ([reporting(prompt_token_count=7, candidates_token_count=2)], (9, 0)),
        ([silent("a" * 100, partial=True)] * 2 + [silent()], (0, 150)),
        ([reply("a", tokens=2, partial=True), silent(partial=True), failure(500)], (2, 50)),
        ([failure(502)], (0, 100)),
        ([TimeoutError()], (0, 100)),
        ([failure(429)], (0, 0)),
        ([failure(503)], (0, 0)),
    ],
)
async def test_a_root_and_its_parent_reserve_an_estimate_of_what_was_not_reported(steps, counts):
    parent, events = RootBudget(), []
    with (
        RootBudget(parent=parent, observers=[events.append]).bind() as root,
        suppress(RuntimeError, TimeoutError),
    ):
        await send(model(*steps), stream=True)
    assert await counts_of(root) == await counts_of(parent) == counts
    settled = [each for each in events if isinstance(each, CallSettled)]
    assert [(each.charged_tokens, each.reserved_tokens) for each in settled] == [counts]


async def test_a_stream_that_is_closed_early_counts_what_arrived():
    llm = model(silent(partial=True), silent(partial=True))
    with RootBudget().bind() as root:
        async with aclosing(llm.generate_content_async(request(QUESTION), True)) as responses:
            await anext(responses)
    assert await counts_of(root) == (0, 150)


async def test_a_cancel_during_the_wait_after_an_unbilled_attempt_reserves_nothing():
    with as_in_a_job() as (policy, root), anyio.CancelScope() as scope:
        policy.on_wait = lambda wait: scope.cancel()
        await call(ScriptedModel(script=[failure(429)]))
    assert (await root.usage()).settled_calls == 1
    assert await counts_of(root) == (0, 0)


async def test_a_wrapper_and_its_metered_model_reserve_one_estimate():
    with RootBudget().bind() as root:
        await send(metered_model(Wrapper(inner=model(silent())), stage="agent"))
    assert await counts_of(root) == (0, 150)


async def test_a_soft_root_keeps_the_estimate_where_its_hard_parent_keeps_the_most():
    parent = RootBudget(max_total_tokens=10**6, hard=True)
    with RootBudget(max_total_tokens=1000, parent=parent).bind() as root:
        await send(model(silent()))
    assert await counts_of(root) == (0, 150)
    assert await counts_of(parent) == (0, 1000 + 32 + 384 + 8192)


TOOL = types.Tool(function_declarations=[{"name": "f", "description": "d" * 4000}])


@pytest.mark.parametrize(
    ("part", "config"),
    [
        (types.Part(text="é" * 2000), {}),
        (types.Part(text=""), {"system_instruction": "s" * 4000}),
        (types.Part(text=""), {"tools": [TOOL]}),
        (types.Part(text=""), {"response_json_schema": {"description": "d" * 4000}}),
        (types.Part.from_function_call(name="f", args={"a": "x" * 4000}), {}),
        (types.Part.from_function_response(name="f", response={"a": "x" * 4000}), {}),
        (types.Part.from_bytes(data=b"x" * 10**6, mime_type="image/png"), {}),
    ],
    ids=["bytes", "instruction", "tools", "schema", "tool call", "tool result", "image"],
)
async def test_the_estimate_covers_all_that_a_request_sends(part, config):
    with RootBudget().bind() as root:
        await send(model(silent("")), LlmRequest(contents=[{"parts": [part]}], config=config))
    assert 1000 <= (await root.usage()).reserved_tokens < 1040


@asyncio_only
@pytest.mark.parametrize("client", ["Gemini", "LiteLlm"])
@pytest.mark.parametrize("where", ["memory", "redis"])
async def test_a_provider_that_sends_no_usage_is_stopped_near_the_limit(
    client, where, provider, redis_client
):
    provider.answer = lambda _: Answer(ANSWER * 4, report_usage=False)
    llm = metered_model(client_for(client, provider.url), stage="agent")
    store = RedisStore(redis_client) if where == "redis" else None
    parent = RootBudget(max_total_tokens=2000, name="team", store=store)
    with RootBudget(parent=parent).bind():
        for _ in range(7):
            await send(llm)
        with pytest.raises(RootBudgetExceeded, match="0 tokens charged and 2100 estimated"):
            await send(llm)
    assert 2000 < provider.tally()[1] < 2400
    assert (await parent.usage()).exhausted


@asyncio_only
async def test_redis_counts_an_overdue_call_until_its_worker_settles_it(redis_client, monkeypatch):
    def holder():
        return RootBudget(max_total_tokens=100, name="team", store=RedisStore(redis_client))

    monkeypatch.setattr(redis_store, "_OVERDUE_SECONDS", 0)
    gate, other_worker = Gate(), holder()
    async with anyio.create_task_group() as tasks:
        with holder().bind():
            tasks.start_soon(send, model(gate, reply(tokens=7)))
        await gate.reached.wait()
        with other_worker.bind(), pytest.raises(RootBudgetExceeded):
            await send(model("ok"))
        assert await counts_of(other_worker) == (0, 100)
        gate.opened.set()
    assert await counts_of(other_worker) == (7, 0)
    assert not [key for key in await redis_client.hkeys("adk_runctx:root:team") if b"hold" in key]


@asyncio_only
async def test_redis_reserves_nothing_for_a_call_that_has_just_started(redis_client):
    async def look(_):
        seen.append(await counts_of(root))

    seen = []
    with RootBudget(name="team", store=RedisStore(redis_client)).bind() as root:
        await send(model(look, "ok"))
    assert seen == [(0, 0)]
