import pytest
from google.adk.agents import BaseAgent, LlmAgent, SequentialAgent
from google.adk.models.registry import LLMRegistry
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.base_toolset import BaseToolset
from google.adk.workflow import Workflow
from google.genai import types
from pydantic import BaseModel

from adk_runctx import RootBudget, RootBudgetPlugin, bounded_call
from adk_runctx.testing import ScriptedModel
from support import asyncio_only
from support.agents import by_stage, calling, chat, plugged, sampled
from support.optimizers import ask, our_threads
from support.provider import CLIENTS, Answer

pytestmark = pytest.mark.anyio


class Delegating(BaseAgent):
    helper: LlmAgent

    async def _run_async_impl(self, ctx):
        async for event in self.helper.run_async(ctx):
            yield event


@asyncio_only
async def test_the_whole_tree_is_metered_and_the_original_is_not():
    script = [
        calling("nested", request="x"),
        "from the tool",
        calling("single", request="x"),
        "from the single turn",
        calling("transfer_to_agent", agent_name="steps"),
        "inherited",
        "custom",
    ]
    llm = ScriptedModel(script=script)
    custom = Delegating(name="custom", helper=LlmAgent(name="helper", model=llm))
    steps = SequentialAgent(name="steps", sub_agents=[LlmAgent(name="heir"), custom])
    tool = AgentTool(LlmAgent(name="nested", model=llm))
    single = LlmAgent(name="single", mode="single_turn")
    agent = LlmAgent(name="top", model=llm, tools=[tool], sub_agents=[steps, single])

    texts, stages = await sampled(agent)
    assert texts[-2:] == ["inherited", "custom"]
    assert stages == {"agent": (7, 70)}
    assert agent.model is tool.agent.model is custom.helper.model is llm
    assert agent.tools[0] == tool
    assert steps.parent_agent == agent
    assert type(agent) is LlmAgent


@asyncio_only
async def test_a_model_that_the_agent_picks_for_itself_is_metered():
    class Picky(LlmAgent):
        async def canonical_model_async(self, ctx):
            return ScriptedModel(script=["picked"])

    texts, stages = await sampled(Picky(name="picky"))
    assert texts == ["picked"]
    assert stages == {"agent": (1, 10)}


class Advising(BaseTool):
    def __init__(self):
        super().__init__(name="advise", description="Asks a model.")
        self.llm, self.uses = ScriptedModel(), 0

    def _get_declaration(self):
        return types.FunctionDeclaration(name=self.name)

    async def run_async(self, *, args, tool_context):
        self.uses += 1
        return len(await ask(self.llm))


class MakingTools(BaseToolset):
    async def get_tools(self, readonly_context=None):
        return [AgentTool(LlmAgent(name="made", model=ScriptedModel()), include_plugins=False)]


@asyncio_only
@pytest.mark.parametrize("way", [sampled, plugged])
async def test_models_in_tools_toolsets_and_workflows_are_metered(way):
    class Job(BaseModel):
        text: str

    node = LlmAgent(name="node", model=ScriptedModel())
    flow = Workflow(name="flow", description="d", input_schema=Job, edges=[("START", node)])
    script = [calling("advise"), calling("made", request="x"), calling("flow", text="x"), "done"]
    advising = Advising()
    agent = LlmAgent(
        name="top", model=ScriptedModel(script=script), tools=[advising, MakingTools(), flow]
    )
    texts, stages = await way(agent)
    assert texts[-1] == "done"
    assert stages == {"agent": (6, 60), "advisor": (1, 10)}
    assert advising.uses == 1
    assert type(advising.llm) is ScriptedModel
    assert len(node.model.requests) == 1


@asyncio_only
@pytest.mark.parametrize("way", [sampled, plugged])
async def test_an_agent_that_calls_out_is_warned_about(way):
    class RemoteA2aAgent(Delegating):
        """Named as ADK's is, which needs an extra."""

    remote = RemoteA2aAgent(name="far", helper=LlmAgent(name="helper", model=ScriptedModel()))
    with pytest.warns(UserWarning, match=r"cannot see.*RemoteA2aAgent 'far'"):
        await way(remote)


@asyncio_only
@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("way", ["sampler", "plugin", "streaming plugin"])
async def test_requests_are_the_same_with_and_without_metering(client, way, provider):
    def look_up(order: str) -> str:
        """Looks an order up."""
        return "shipped"

    def agent():
        return LlmAgent(name="a", model=CLIENTS[client], instruction="Help.", tools=[look_up])

    tool_call = Answer(tool="look_up", arguments={"order": "7"})
    provider.answer = lambda exchange: tool_call if exchange.number % 2 else Answer("On its way")
    stream, root = way == "streaming plugin", RootBudget()
    plain = await chat(agent(), stream=stream)
    if way == "sampler":
        texts, stages = await sampled(agent())
    else:
        with root.bind():
            texts = await chat(agent(), RootBudgetPlugin(), stream=stream)
        stages = await by_stage(root)
    bodies = [exchange.raw for exchange in provider.exchanges]
    assert bodies[2:] == bodies[:2]
    assert texts == plain
    assert stages == {"agent": (2, provider.tally()[1] // 2)}


@pytest.mark.parametrize("client", CLIENTS)
async def test_a_bounded_call_works_with_the_real_clients(client, provider):
    provider.answer = lambda _: Answer("Cut sho", cut_off=True)
    llm = LLMRegistry.new_llm(CLIENTS[client])
    result = await bounded_call(llm, system="s", prompt="p", stage="advisor")
    assert result.text == "Cut sho"
    assert result.finish_reason == "MAX_TOKENS"
    requests, tokens = provider.tally()
    assert requests == 1
    assert result.usage.total_tokens == tokens
    assert our_threads() == []


@asyncio_only
async def test_a_tool_that_drops_the_plugin_is_counted_without_a_warning(recwarn):
    steps = SequentialAgent(name="steps", sub_agents=[LlmAgent(name="x", model=ScriptedModel())])
    llm = ScriptedModel(script=[calling("steps", request="x")])
    agent = LlmAgent(name="top", model=llm, tools=[AgentTool(steps, include_plugins=False)])
    assert (await plugged(agent))[1] == {"agent": (3, 30)}
    assert not [each for each in recwarn if "cannot see" in str(each.message)]
