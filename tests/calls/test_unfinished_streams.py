"""A report from before the end of a stream is kept, but only as a lower bound."""

import pytest
from google.adk.models.google_llm import Gemini
from google.adk.models.registry import LLMRegistry

from adk_runctx import (
    CallSettled,
    OptimizationProviderError,
    RootBudget,
    bounded_call,
    govern,
    metered_model,
)
from adk_runctx.testing import ScriptedModel, reply
from support import asyncio_only, context
from support.agents import Wrapper
from support.optimizers import ask, request
from support.provider import CLIENTS, Answer

pytestmark = pytest.mark.anyio


@asyncio_only
async def test_a_gemini_stream_closed_after_its_first_chunk_is_unverified(provider):
    records = []
    root = RootBudget(observers=[records.append])
    llm = metered_model(LLMRegistry.new_llm(CLIENTS["Gemini"]), stage="agent")
    with root.bind():
        stream = llm.generate_content_async(request(model=llm.model), stream=True)
        first = await anext(stream)
        await stream.aclose()
    usage = await root.usage()
    assert usage.charged_tokens == first.usage_metadata.prompt_token_count < provider.tally()[1]
    assert usage.unverified_calls == 1
    assert isinstance(records[-1], CallSettled)
    assert records[-1].usage_is_lower_bound


@asyncio_only
@pytest.mark.parametrize(
    ("last_step", "status"),
    [(ConnectionError(), "indeterminate"), (reply(tokens=7, error_code="SAFETY"), "within_limit")],
    ids=["broken", "read to its end"],
)
async def test_compliance_is_unknown_after_a_broken_stream(last_step, status):
    run = context(max_provider_reported_tokens=100)
    llm = ScriptedModel(script=[[reply(tokens=7, partial=True), last_step]])
    with pytest.raises(OptimizationProviderError):
        await govern(run, lambda governed: ask(governed.model(llm, stage="s")))
    snapshot = run.snapshot()
    assert snapshot.verified_total_tokens == 7
    assert snapshot.token_budget_status == status


@pytest.mark.parametrize("wrap", [lambda llm: llm, lambda llm: Wrapper(model=llm.model, inner=llm)])
async def test_a_bounded_call_is_one_request_though_gemini_offers_to_continue(provider, wrap):
    provider.answer = lambda e: Answer("Part", continuation=e.number <= 3)
    llm = wrap(Gemini(model=CLIENTS["Gemini"]))
    result = await bounded_call(llm, system="s", prompt="p", stage="advisor")
    requests, tokens = provider.tally()
    assert requests == 1
    assert result.text == "Part"
    assert result.usage.total_tokens == tokens
