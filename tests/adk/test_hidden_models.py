"""Models that ADK's parts hold out of sight, or build for themselves, against the tally."""

import json
from pathlib import Path

import pytest
from google.adk.agents import LlmAgent
from google.adk.agents.context_cache_config import ContextCacheConfig
from google.adk.labs.classifiers import (
    Binary,
    ClassifierNode,
    GeminiDecisionsClassifier,
    LlmClassifier,
)
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.environment_simulation import EnvironmentSimulationFactory
from google.adk.tools.environment_simulation.environment_simulation_config import (
    EnvironmentSimulationConfig,
    MockStrategy,
)
from google.adk.tools.model_consult import ModelConsultTool
from google.adk.workflow import Workflow
from pydantic import BaseModel

from adk_runctx import RootBudget, RootBudgetExceeded, RootBudgetPlugin, metered_sampler
from adk_runctx._adk.metering.agents import metered_tree
from adk_runctx.testing import ScriptedModel
from support import asyncio_only
from support.agents import by_stage, calling, chat, plugged, sampled
from support.local_eval import local_sampler, said
from support.provider import Answer

pytestmark = [pytest.mark.anyio, asyncio_only]

QUESTION = Binary(instructions="Is it urgent?")


class Input(BaseModel):
    text: str


def two_items():
    return ["a", "b"]


def a_question():
    return {"question": "Why?", "request": "Why?"}


STEPS = {
    "parallel worker": lambda: (
        two_items,
        LlmAgent(name="worker", model="gemini-hidden", parallel_worker=True),
    ),
    "classifier": lambda: (
        two_items,
        ClassifierNode(
            name="sort", classifier=LlmClassifier(model="gemini-hidden"), question=QUESTION
        ),
    ),
    "advisor": lambda: (a_question, ModelConsultTool(model="gemini-hidden")),
    "agent tool": lambda: (
        a_question,
        AgentTool(LlmAgent(name="inner", model="gemini-hidden"), include_plugins=False),
    ),
}


def workflow(steps, **fields):
    return Workflow(name="flow", description="d", edges=[("START", *STEPS[steps]())], **fields)


def behind_an_agent(way):
    async def run(steps):
        llm = ScriptedModel(script=[calling("flow", tokens=None, text="x"), "done"])
        tools = [workflow(steps, input_schema=Input)]
        _, stages = await way(LlmAgent(name="top", model=llm, tools=tools))
        calls, tokens = map(sum, zip(*stages.values(), strict=True))
        return calls - 2, tokens - 10

    return run


async def as_the_root(steps):
    _, stages = await plugged(workflow(steps))
    return tuple(map(sum, zip(*stages.values(), strict=True)))


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize(
    "way",
    [behind_an_agent(sampled), behind_an_agent(plugged), as_the_root],
    ids=["sampler", "plugin", "plugin at the root"],
)
async def test_each_kind_of_workflow_node_is_counted(provider, way, steps, recwarn):
    provider.answer = lambda _: Answer(json.dumps({"route": {"probability": 1}}))
    counted = await way(steps)
    assert counted == provider.tally()
    assert counted[0] == (2 if steps == "parallel worker" else 1)
    assert not [each for each in recwarn if "cannot see" in str(each.message)]


@pytest.mark.parametrize("model", ["gemini-mock", "gemini-4-mock", "openai/mock"])
@pytest.mark.parametrize("way", ["sampler", "plugin", "plugin and the simulation's plugin"])
async def test_simulated_tools_are_counted_and_their_requests_stay_the_same(provider, way, model):
    def look_up(order: str) -> str:
        """Looks an order up."""
        raise AssertionError

    config = EnvironmentSimulationConfig(
        simulation_model=model,
        tool_simulation_configs=[
            {"tool_name": "look_up", "mock_strategy_type": MockStrategy.MOCK_STRATEGY_TOOL_SPEC}
        ],
    )

    def set_up():
        llm = ScriptedModel(script=[calling("look_up", order="7"), "done"])
        agent = LlmAgent(name="a", model=llm, tools=[look_up])
        if way.endswith("simulation's plugin"):
            return agent, EnvironmentSimulationFactory.create_plugin(config)
        agent.before_tool_callback = EnvironmentSimulationFactory.create_callback(config)
        return (agent,)

    provider.answer = lambda _: Answer('{"stateful_parameters": []}')
    await chat(*set_up())
    stock = [(exchange.model, exchange.raw) for exchange in provider.exchanges]
    provider.exchanges.clear()
    _, stages = await (sampled if way == "sampler" else plugged)(*set_up())
    assert [(exchange.model, exchange.raw) for exchange in provider.exchanges] == stock
    assert stages["tool_simulator"] == provider.tally()
    assert len(stock) == 2


async def test_a_semantic_matcher_is_counted_and_limited(provider):
    def look_up(city: str) -> str:
        """Looks a city up."""
        return "sunny"

    def answer(exchange):
        if exchange.model == "gemini-match":
            return Answer('{"verdict": true}')
        if "sunny" in exchange.text:
            return Answer("Sunny")
        return Answer(tool="look_up", arguments={"city": f"NYC {exchange.number}"})

    expected = {"tool_uses": [{"name": "look_up", "args": {"city": "New York"}}]}
    case = {"conversation": [{"user_content": said("Hi"), "intermediate_data": expected}]}
    matcher = {"default_matcher": {"type": "semantic", "model": "gemini-match"}}
    criteria = {"tool_parameter_match": {"threshold": 1, "args_matcher": matcher}}
    sampler = metered_sampler(local_sampler(2, case, criteria=criteria))
    provider.answer, agent = answer, LlmAgent(name="a", model="gemini-a", tools=[look_up])
    with RootBudget().bind() as root:
        assert set((await sampler.sample_and_score(agent)).scores.values()) == {1}
    assert (await by_stage(root))["judge"] == provider.tally("gemini-match")
    with RootBudget(max_model_calls=4).bind(), pytest.raises(RootBudgetExceeded):
        await sampler.sample_and_score(agent)
    assert len(provider.exchanges) == 6 + 4


@pytest.mark.parametrize("way", ["sampler", "plugin"])
async def test_a_context_cache_is_warned_about(way):
    agent, plugins = LlmAgent(name="a", model=ScriptedModel()), [RootBudgetPlugin()]
    if way == "sampler":
        agent, plugins = metered_tree(agent), []
    with RootBudget().bind(), pytest.warns(UserWarning, match="context cache"):
        await chat(agent, *plugins, context_cache_config=ContextCacheConfig())


async def test_a_hosted_classifier_and_a_tool_that_embeds_are_warned_about():
    def similarity_search() -> None:
        """In the place of Spanner's, which needs an extra."""

    similarity_search.__module__ = "google.adk.tools.spanner.search_tool"
    hosted = ClassifierNode(
        name="sort", classifier=GeminiDecisionsClassifier.model_construct(), question=QUESTION
    )
    flow = Workflow(name="flow", description="d", input_schema=Input, edges=[("START", hosted)])
    with pytest.warns(UserWarning, match="cannot see") as warned:
        await sampled(LlmAgent(name="a", model=ScriptedModel(), tools=[flow, similarity_search]))
    text = " ".join(str(each.message) for each in warned)
    assert "GeminiDecisionsClassifier" in text
    assert "'similarity_search'" in text


REFUSALS = """
import asyncio, contextlib, sys, warnings
warnings.simplefilter("ignore")
from google.adk.agents import LlmAgent
from adk_runctx import *
from adk_runctx.testing import ScriptedModel
from support.agents import chat
from support.local_eval import local_sampler

async def main():
    for limit in (10, 40):  # The agent is refused, and then the judge.
        with RootBudget(max_model_calls=limit).bind(), contextlib.suppress(RootBudgetExceeded):
            agent = LlmAgent(name="a", model="gemini-a")
            await metered_sampler(local_sampler(30)).sample_and_score(agent)
    with RootBudget(max_model_calls=0).bind(), contextlib.suppress(RootBudgetExceeded):
        await chat(agent, RootBudgetPlugin())
    print("a real error follows", file=sys.stderr)
    broken = LlmAgent(name="a", model=ScriptedModel(script=[OSError("broken")]))
    await metered_sampler(local_sampler(1)).sample_and_score(broken)

asyncio.run(main())
"""


async def test_a_refusal_prints_nothing_and_another_error_is_logged_as_before(provider, warm):
    done = warm.run("-c", REFUSALS, cwd=Path(__file__).parents[1])
    assert done.returncode == 0, done.stderr
    refusals, error = done.stderr.split("a real error follows")
    assert len(provider.exchanges) == 50
    assert refusals == ""
    assert "Traceback" in error
