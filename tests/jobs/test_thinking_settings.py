"""In a job, ADK's default thinking settings go only to Gemini, and the user's go as written."""

import pytest
from google.adk.models import FallbackModel
from google.adk.models.anthropic_llm import AnthropicLlm
from google.adk.models.google_llm import Gemini
from google.genai import types

from adk_runctx import Job
from adk_runctx._adk.optimizers.thinking import settings_for
from adk_runctx.testing import ScriptedSampler
from support import asyncio_only, context
from support.agents import Wrapper
from support.optimizers import config_for, optimizer_for, seed_agent

pytestmark = [pytest.mark.anyio, asyncio_only]

# LiteLLM passes thinking settings on only for a model that it knows to reason.
OTHERS = ["openai/o3-mini", "gemma-3-27b-it"]


def thinks(exchange):
    return "thinkingConfig" in exchange.text or "reasoning_effort" in exchange.text


async def run_one_round(optimizer):
    await Job(optimizer, seed_agent(), ScriptedSampler(), rounds=1).run()


@pytest.mark.parametrize("model", ["gemini-2.5-flash", *OTHERS])
async def test_the_default_goes_only_to_gemini_and_the_config_stays(kind, model, provider):
    config = config_for(kind, optimizer_model=model)
    await run_one_round(optimizer_for(kind, config=config))
    assert list(map(thinks, provider.exchanges)) == [model not in OTHERS]
    assert config == config_for(kind, optimizer_model=model)


@pytest.mark.parametrize("model", OTHERS)
async def test_settings_that_the_user_wrote_are_sent_even_if_they_equal_the_default(
    kind, model, provider
):
    written = config_for(kind).model_configuration
    await run_one_round(optimizer_for(kind, optimizer_model=model, model_configuration=written))
    assert thinks(provider.exchanges[0])


async def test_outside_a_job_the_default_is_sent_as_adk_sends_it(kind, provider):
    optimizer = optimizer_for(kind, optimizer_model=OTHERS[0])
    await optimizer.optimize(seed_agent(), ScriptedSampler(), run_context=context())
    assert thinks(provider.exchanges[0])


async def test_settings_that_were_changed_in_place_are_kept():
    config, claude = config_for("simple"), AnthropicLlm(model="claude-any")
    config.model_configuration.temperature = 0.5
    assert settings_for(claude, config) == types.GenerateContentConfig(temperature=0.5)
    config.model_configuration.thinking_config.thinking_budget = 2000
    assert settings_for(claude, config).thinking_config.thinking_budget == 2000


@pytest.mark.parametrize("second", ["gemini-b", "claude-any"])
async def test_a_model_that_holds_others_gets_the_default_only_if_all_are_gemini(second):
    llm = Wrapper(inner=FallbackModel(models=[Gemini(model="gemini-a"), second]))
    thinking = settings_for(llm, config_for("simple")).thinking_config
    assert (thinking is not None) == (second == "gemini-b")
