"""The cap that a hard budget sets, and the timeout that a job sets, on ADK's real clients."""

import threading

import pytest
from google.genai import Client

from adk_runctx import OptimizationStopped, RootBudget, RootBudgetExceeded, metered_model
from adk_runctx._adk.metering.caps import set_cap
from adk_runctx._adk.metering.clients import has_timeout
from adk_runctx._calls import retries
from adk_runctx.testing import ScriptedModel
from support import asyncio_only
from support.clients import client_for
from support.job_calls import as_in_a_job, call
from support.optimizers import request
from support.provider import Answer
from support.tickets import healthy, role_of, ticket_job

pytestmark = pytest.mark.anyio

BUDGET = {"thinking_config": {"thinking_budget": 10_240}}


@asyncio_only
@pytest.mark.parametrize(
    ("client", "fields", "config", "output_cap", "cap"),
    [
        ("Gemini", {}, {}, 500, 500),
        ("Gemini", {}, BUDGET, 500, 10_740),
        ("Gemini", {}, {"thinking_config": {"thinking_level": "HIGH"}}, 500, 500),
        ("Gemini", {}, {"max_output_tokens": 900}, 500, 900),
        ("AnthropicLlm", {}, {}, None, 8192),
        ("AnthropicLlm", {}, {}, 500, 500),
        ("AnthropicLlm", {"max_tokens": 900}, {}, 500, 900),
        ("OpenAILlm", {}, {}, 500, 500),
        ("LiteLlm", {"max_tokens": 900}, {}, 500, 900),
        ("LiteLlm", {"model": "openai/gpt-4o-mini"}, BUDGET, None, 16_384),
        ("LiteLlm", {"model": "gpt-4o-mini"}, {}, 50_000, 16_384),
        ("LiteLlm", {"model": "hosted_vllm/gpt-4o-mini"}, {}, 50_000, 50_000),
        ("OpenAIResponsesLlm", {}, {}, None, 8192),
        ("OpenAIResponsesLlm", {"reasoning": {"effort": "high"}}, {}, None, 32_768),
    ],
    ids=str,
)
async def test_the_cap_that_is_sent_is_the_one_reserved_for(
    provider, client, fields, config, output_cap, cap
):
    provider.answer = lambda _: Answer(status=502)  # which leaves the reservation to be seen
    with as_in_a_job(retries=0, hard_limit=10**6, output_cap=output_cap) as (_, root):
        await call(client_for(client, provider.url, **fields), **config)
    assert [each.cap for each in provider.exchanges] == [cap]
    assert cap < (await root.usage()).reserved_tokens < cap + 1500


@asyncio_only
async def test_without_a_hard_limit_output_cap_changes_nothing():
    llm = ScriptedModel()
    with as_in_a_job(output_cap=500):
        await call(llm)
    assert llm.requests[0].config.max_output_tokens is None


@asyncio_only
@pytest.mark.parametrize(
    ("fields", "config", "cap"),
    [({}, {}, 8192), ({}, {"max_output_tokens": 9}, 9), ({"max_completion_tokens": 9}, {}, 9)],
    ids=str,
)
async def test_deepseek_gets_the_cap_under_the_name_that_it_reads(provider, fields, config, cap):
    llm = client_for("LiteLlm-deepseek", provider.url, extra_body={"kept": 1}, **fields)
    with RootBudget(max_total_tokens=10**6, hard=True).bind():
        await call(metered_model(llm, stage="twice"), **config)
    (exchange,) = provider.exchanges
    assert exchange.body["max_tokens"] == cap
    assert exchange.body["kept"] == 1


@pytest.mark.parametrize(("port", "body"), [(11434, {"max_tokens": 9}), (8000, None)])
def test_ollama_at_its_usual_port_gets_the_cap_as_max_tokens(port, body):
    sent = request(model="openai/a", config={"http_options": {}})  # It is never sent.
    set_cap(client_for("LiteLlm", f"http://127.0.0.1:{port}/v1"), sent, 9)
    assert sent.config.http_options.extra_body == body


@asyncio_only
@pytest.mark.parametrize("role", ["agent", "reflect"])
async def test_a_400_on_a_request_that_we_capped_names_the_cap(provider, role):
    provider.answer = lambda e: Answer(status=400) if role_of(e) == role else healthy(e)
    with pytest.raises(OptimizationStopped, match="output_cap") as stop:
        await ticket_job(max_total_tokens=10**6, hard=True).run()
    assert f"at {provider.exchanges[-1].cap} tokens" in str(stop.value)


@asyncio_only
@pytest.mark.parametrize(("config", "warns"), [({}, True), ({"max_output_tokens": 9}, False)])
async def test_outside_a_job_a_400_warns_of_a_cap_that_we_added(provider, caplog, config, warns):
    provider.answer = lambda _: Answer(status=400)
    with RootBudget(max_total_tokens=10**6, hard=True).bind():
        await call(client_for("Gemini", provider.url), **config)
    assert ("at 8192 tokens" in caplog.text) is warns
    assert "output_cap" not in caplog.text


@asyncio_only
@pytest.mark.parametrize(
    ("config", "advice"),
    [({}, "A lower output_cap"), ({"max_output_tokens": 5000}, "has a cap of its own")],
)
async def test_a_jobs_refusal_advises_what_a_resume_accepts(config, advice):
    with as_in_a_job(hard_limit=5000), pytest.raises(RootBudgetExceeded, match=advice) as refusal:
        await call(ScriptedModel(), **config)
    assert "unanswered" not in str(refusal.value)


@asyncio_only
async def test_a_refusal_says_when_unanswered_attempts_have_used_up_the_room():
    llm = ScriptedModel(script=["ok", ConnectionResetError()])
    with as_in_a_job(retries=0, hard_limit=15_000):
        await call(llm)
        await call(llm)
        with pytest.raises(RootBudgetExceeded, match=r"10 charged and 9229 reserved.*unanswered"):
            await call(llm)


@asyncio_only
@pytest.mark.parametrize("client", ["Gemini", "LiteLlm", "AnthropicLlm"])
async def test_a_real_client_is_cut_off_when_its_provider_stays_silent(
    provider, client, monkeypatch
):
    llm, is_over = client_for(client, provider.url), threading.Event()
    monkeypatch.setattr(retries, "IDLE_TIMEOUT_SECONDS", 0.05)
    provider.answer = lambda _: is_over.wait() and Answer()
    with as_in_a_job(retries=0):
        batch = await call(llm)
    is_over.set()
    assert batch.outcome.error_type == "TimeoutError"


def test_a_clients_timeout_counts_as_the_requests_own(provider):
    def has_one(name, **fields):
        return has_timeout(client_for(name, provider.url, **fields), request())

    options = {"base_url": provider.url, "timeout": 9000}
    assert not any(map(has_one, ["Gemini", "LiteLlm", "AnthropicLlm"]))
    assert has_one("LiteLlm", timeout=900)
    assert has_one("Gemini", client=Client(api_key="dummy", http_options=options))
    claude = client_for("AnthropicLlm", provider.url)
    claude.client = claude.client.with_options(timeout=900)
    assert has_timeout(claude, request())
