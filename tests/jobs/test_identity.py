"""Saved work is refused after a change to what an agent declares, and after no other change."""

import time
from dataclasses import make_dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal

import pytest
from google.adk.agents import BaseAgent, LlmAgent, LoopAgent
from google.adk.apps import App
from google.adk.models import FallbackModel
from google.adk.models.google_llm import Gemini
from google.adk.models.lite_llm import LiteLlm
from google.adk.planners import BuiltInPlanner
from google.adk.plugins.base_plugin import BasePlugin
from google.adk.plugins.context_filter_plugin import ContextFilterPlugin
from google.adk.plugins.global_instruction_plugin import GlobalInstructionPlugin
from google.adk.skills import Frontmatter, Skill
from google.adk.tools import ModelConsultTool
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.mcp_tool import McpToolset, StreamableHTTPConnectionParams
from google.adk.tools.retrieval.vertex_ai_rag_retrieval import VertexAiRagRetrieval
from google.adk.tools.skill_toolset import SkillToolset
from google.adk.workflow import Workflow
from google.genai import types
from pydantic import Field, create_model

from adk_runctx import Comparison, Job, OptimizationCancelledError
from adk_runctx.testing import ScriptedModel
from support import asyncio_only, context
from support.local_eval import local_sampler, said
from support.optimizers import optimizer_for
from support.tickets import healthy, router, ticket_job

pytestmark = [pytest.mark.anyio, asyncio_only]


class Checker(BaseAgent):
    words: list[str] = Field(default_factory=list)
    threshold: float = 0.5
    api_key: str = ""
    author: str = ""
    client_tier: Any = None
    loaded_at: int = Field(default_factory=time.perf_counter_ns)


class OwnPlugin(BasePlugin):
    def __init__(self, name="own", count=0):
        super().__init__(name)
        self.count = count


class OwnTool(BaseTool):
    def __init__(self, parameter):
        super().__init__(name="own", description="Does nothing.")
        self.parameter = parameter

    def _get_declaration(self):
        schema = {"type": "OBJECT", "properties": {self.parameter: {"type": "STRING"}}}
        return types.FunctionDeclaration(name=self.name, parameters=schema)


def tool_with_choices(choice):
    def pick(queue: Literal["z", choice]):
        """Picks a queue."""

    return pick


def with_a_workflow(route="on", **node):
    def choose():
        """Chooses a route."""

    edges = [("START", choose), (choose, {route: LlmAgent(name="node", **node)})]
    return {"tools": [Workflow(name="flow", description="A flow.", edges=edges)]}


def with_a_skill(description):
    skill = Skill(frontmatter=Frontmatter(name="a", description=description), instructions="Do.")
    return {"tools": [SkillToolset(skills=[skill])]}


def with_bigquery(rows, secret="same"):
    from google.adk.integrations import bigquery
    from google.adk.integrations.bigquery.config import BigQueryToolConfig

    toolset = bigquery.BigQueryToolset(
        credentials_config=bigquery.BigQueryCredentialsConfig(client_id="i", client_secret=secret),
        bigquery_tool_config=BigQueryToolConfig(max_query_result_rows=rows),
    )
    return {"tools": [toolset]}


def with_fields(first):
    inner = create_model("Inner", **dict.fromkeys((first, "a", "b"), str))
    return {"output_schema": create_model("S", inner=inner)}


def with_a_held_agent(instruction):
    team = SimpleNamespace(worker=LlmAgent(name="worker", instruction=instruction))
    return {"sub_agents": [Checker(name="c", client_tier=team)]}


def over_mcp(secret, names=None):
    where = StreamableHTTPConnectionParams(url="http://127.0.0.1:1", headers={"X-Key": secret})
    return {"tools": [McpToolset(connection_params=where, tool_filter=names)]}


# Each makes the agent's fields, or the app's plugins, from "a" at first and then from "b".
CHANGES = {
    "a plugin's text": lambda x: {"plugins": [GlobalInstructionPlugin(x)]},
    "a plugin's number": lambda x: {"plugins": [ContextFilterPlugin(ord(x))]},
    "another plugin's name": lambda x: {"plugins": [OwnPlugin(x)]},
    "another plugin's class": lambda x: {"plugins": [type(x, (OwnPlugin,), {})()]},
    "a static instruction": lambda x: {"static_instruction": types.Content(**said(x))},
    "a schema's choices": lambda x: {"output_schema": create_model("S", queue=Literal["z", x])},
    "a schema in a list": lambda x: {"output_schema": list[create_model("S", **{x: int})]},
    "a tool's choices": lambda x: {"tools": [tool_with_choices(x)]},
    "a tool's declaration": lambda x: {"tools": [OwnTool(x)]},
    "an agent tool's option": lambda x: {"tools": [AgentTool(LlmAgent(name="t"), x == "a")]},
    "a toolset's filter": lambda x: over_mcp("same", [x]),
    "a skill's description": with_a_skill,
    "a node's prompt": lambda x: with_a_workflow(instruction=x),
    "a node's model": lambda x: with_a_workflow(model=f"gemini-{x}"),
    "a workflow's route": with_a_workflow,
    "a loop's length": lambda x: {"sub_agents": [LoopAgent(name="l", max_iterations=ord(x))]},
    "an own agent's list": lambda x: {"sub_agents": [Checker(name="c", words=[x])]},
    "an own agent's number": lambda x: {"sub_agents": [Checker(name="c", threshold=ord(x) / 7)]},
    "an own agent's author": lambda x: {"sub_agents": [Checker(name="c", author=x)]},
    "an own agent's dataclass": lambda x: {
        "sub_agents": [Checker(name="c", client_tier=make_dataclass("Tier", ["name"])(x))]
    },
    "a partial tool": lambda x: {"tools": [partial(tool_with_choices(x))]},
    "a subclass's instruction": lambda x: {
        "sub_agents": [create_model("Own", __base__=LlmAgent, instruction=(str, x))(name="c")]
    },
    "a planner": lambda x: {
        "planner": BuiltInPlanner(thinking_config=types.ThinkingConfig(thinking_budget=ord(x)))
    },
    "a client's option": lambda x: {"model": LiteLlm("openai/agent", extra_body={"mode": x})},
    "a fallback": lambda x: {"model": FallbackModel(models=["gemini-agent", f"gemini-{x}"])},
    "an advisor's instruction": lambda x: {"tools": [ModelConsultTool(executor_instruction=x)]},
    "a corpus": lambda x: {
        "tools": [VertexAiRagRetrieval(name="find", description="Finds.", rag_corpora=[x])]
    },
    "a toolset's config": lambda x: with_bigquery(ord(x)),
    "the order of a schema's fields": with_fields,
    "an agent in another object": with_a_held_agent,
}
NO_CHANGES = {
    "a toolset's credentials": lambda x: with_bigquery(1, x),
    "a key": lambda x: {
        "model": LiteLlm("openai/agent", api_key=x, api_base=f"http://{x}.invalid")
    },
    "a client for a name": lambda x: {
        "model": Gemini(model="gemini-a") if x == "a" else "gemini-a"
    },
    "a header": lambda x: {"generate_content_config": {"http_options": {"headers": {"k": x}}}},
    "a toolset's secret": over_mcp,
    "an own agent's key": lambda x: {"sub_agents": [Checker(name="c", api_key=x)]},
    "a built-in function": lambda x: {"sub_agents": [Checker(name="c", client_tier=time.time)]},
    "a default made up at import": lambda x: {
        "sub_agents": [create_model("Own", __base__=BaseAgent, run_id=(str, x))(name="c")]
    },
    "the order of choices": lambda x: {
        "output_schema": create_model("S", queue=Literal[("y", "z") if x == "a" else ("z", "y")])
    },
    "another plugin's state": lambda x: {"plugins": [OwnPlugin(count=ord(x))]},
    "a new callback": lambda x: {"before_agent_callback": None if x == "a" else print},
}


async def open_folder(folder, fields):
    plugins = fields.pop("plugins", [])
    agent = router(**fields)
    app = App(name="app", root_agent=agent, plugins=plugins)
    run = context(timeout=0)
    with pytest.raises(OptimizationCancelledError) as stop:
        await ticket_job(agent=agent, app=app, folder=folder).run(run)
    return stop.value.partial_result.receipt.earlier_runs.runs


@pytest.mark.parametrize("change", CHANGES)
async def test_a_change_is_refused_and_a_second_load_is_not(change, tmp_path):
    assert [await open_folder(tmp_path, CHANGES[change]("a")) for _ in range(2)] == [0, 1]
    with pytest.raises(ValueError, match="changed"):
        await open_folder(tmp_path, CHANGES[change]("b"))


@pytest.mark.parametrize("change", NO_CHANGES)
async def test_secrets_addresses_and_code_may_change(change, tmp_path):
    assert [await open_folder(tmp_path, NO_CHANGES[change](x)) for x in "ab"] == [0, 1]


async def test_the_default_model_counts_only_where_an_agent_uses_it(tmp_path):
    async def open_with(default, **fields):
        LlmAgent.set_default_model(default)
        fields["sub_agents"] = [LlmAgent(name="heir")]
        return await open_folder(tmp_path / str(len(fields)), fields)

    try:
        assert [await open_with(f"gemini-{x}") for x in "ab"] == [0, 1]
        assert [await open_with("gemini-a", model="") for _ in range(2)] == [0, 1]
        with pytest.raises(ValueError, match="the default model changed"):
            await open_with("gemini-b", model="")
    finally:
        LlmAgent.set_default_model(LlmAgent.DEFAULT_MODEL)


async def test_a_comparison_is_held_to_its_candidates_field_order(tmp_path):
    async def compare(first):
        sides = router(), router(**with_fields(first))
        await Comparison(*sides, local_sampler(), folder=tmp_path).run(context(timeout=0))

    for _ in range(2):
        with pytest.raises(OptimizationCancelledError):
            await compare("a")
    with pytest.raises(ValueError, match=r"order.*candidate"):
        await compare("b")


async def test_a_cases_events_resume_though_adk_makes_up_their_ids(provider, tmp_path):
    def job(earlier_text, folder):
        events = [{"author": "user", "content": said(earlier_text)}]
        case = {
            "conversation": [{"user_content": said("TICKET_v0_a"), "final_response": said("Hi")}],
            "session_input": {"app_name": "app", "user_id": "u", "events": events},
        }
        config = {"max_metric_calls": 2, "run_dir": str(tmp_path / "gepa")}
        optimizer = optimizer_for("gepa-prompt", ScriptedModel(), **config)
        return Job(optimizer, router(), local_sampler(case=case), folder=tmp_path / folder)

    provider.answer = healthy
    first = await job("Hello", "job").run()
    assert (await job("Hello", "job").run()).receipt.root == first.receipt.root
    assert (await job("Hello", "from the checkpoint").run()).receipt.run.run_status == "completed"
    with pytest.raises(ValueError, match="the validation cases changed"):
        await job("Goodbye", "job").run()
