import anyio
import pytest
from google.adk.agents import LlmAgent, ParallelAgent, SequentialAgent
from google.adk.apps.app import EventsCompactionConfig
from google.adk.tools.agent_tool import AgentTool
from pydantic import BaseModel

from adk_runctx import RootBudget, RootBudgetExceeded, RootBudgetPlugin, bounded_call, metered_model
from adk_runctx._core.errors import refusal_in
from adk_runctx.redis import RedisStore
from adk_runctx.testing import ScriptedModel, reply
from support import asyncio_only
from support.agents import by_stage, calling, chat
from support.optimizers import Gate

pytestmark = [pytest.mark.anyio, asyncio_only]


def look_up() -> str:
    """Looks something up."""
    return "found"


async def consult() -> str:
    """Asks an advisor."""
    return (await bounded_call(ScriptedModel(), system="s", prompt="p", stage="advisor")).text


def agent_with(*script, name="agent", **fields):
    fields.setdefault("tools", [look_up, consult])
    return LlmAgent(name=name, model=ScriptedModel(script=list(script)), **fields)


def offered(request):
    return [d.name for tool in request.config.tools or () for d in tool.function_declarations]


async def chat_under(root, agent, **options):
    with root.bind():
        return await chat(agent, RootBudgetPlugin(), **options)


async def assert_refused(root, agent):
    with pytest.raises((RootBudgetExceeded, RuntimeError, ExceptionGroup)) as raised:
        await chat_under(root, agent)
    assert refusal_in(raised.value) is not None


async def test_tool_rounds_sub_agents_agent_tools_and_advisors_are_each_charged_once():
    nested = agent_with(calling("consult"), "nested", name="nested")
    child = LlmAgent(name="child")
    agent = agent_with(
        calling("nested", request="x"),
        calling("transfer_to_agent", agent_name="child"),
        "done",
        tools=[AgentTool(nested)],
        sub_agents=[child],
    )
    nested.model = metered_model(nested.model, stage="helper")
    root, model = RootBudget(), agent.model
    assert await chat_under(root, agent) == ["done"]
    assert await by_stage(root) == {"agent": (3, 30), "helper": (2, 20), "advisor": (1, 10)}
    assert agent.model is model
    assert child.model == ""
    assert type(agent) is LlmAgent


async def test_with_no_root_bound_it_does_nothing():
    assert await chat(agent_with("hi"), RootBudgetPlugin()) == ["hi"]


async def test_a_stream_stays_a_stream_and_is_charged_its_last_report():
    seen = anyio.Event()
    chunks = [reply("a", tokens=11, partial=True), lambda _: seen.wait(), reply("ab", tokens=18)]
    agent = agent_with(chunks, after_model_callback=lambda **_: seen.set())
    root = RootBudget()
    assert await chat_under(root, agent, stream=True) == ["a", "ab"]
    assert await by_stage(root) == {"agent": (1, 18)}


async def test_an_answer_from_a_callback_is_not_counted():
    transfer = calling("transfer_to_agent", agent_name="child")
    child = agent_with(name="child", before_model_callback=lambda **_: reply("cached"))
    agent = agent_with(sub_agents=[child], before_model_callback=lambda **_: transfer)
    root = RootBudget(max_model_calls=0)
    assert await chat_under(root, agent) == ["cached"]
    assert await by_stage(root) == {}


async def test_a_failed_or_cancelled_call_is_charged():
    root, gate = RootBudget(), Gate()
    with pytest.raises(ConnectionError):
        await chat_under(root, agent_with([reply(tokens=3, partial=True), ConnectionError()]))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(chat_under, root, agent_with([reply(tokens=4), gate]))
        await gate.reached.wait()
        tasks.cancel_scope.cancel()
    await anyio.wait_all_tasks_blocked()
    assert await by_stage(root) == {"agent": (2, 7)}


@pytest.mark.parametrize("stream", [False, True])
async def test_spent_tokens_leave_one_last_round_without_tools(stream):
    root, agent = RootBudget(max_total_tokens=10), agent_with(calling("look_up"), "my answer")
    assert await chat_under(root, agent, stream=stream) == ["my answer"]
    assert [offered(each) for each in agent.model.requests] == [["look_up", "consult"], []]
    assert await by_stage(root) == {"agent": (2, 20)}


async def test_the_last_round_keeps_the_tool_that_gives_a_structured_answer():
    class Verdict(BaseModel):
        ok: bool

    script = calling("look_up"), calling("set_model_response", ok=True)
    agent = agent_with(*script, output_schema=Verdict)
    assert await chat_under(RootBudget(max_total_tokens=10), agent) == ['{"ok": true}']
    assert offered(agent.model.requests[1]) == ["set_model_response"]


async def test_there_is_no_last_round_for_a_first_round():
    first, second = agent_with("one", name="first"), agent_with(name="second")
    steps = SequentialAgent(name="steps", sub_agents=[first, second])
    await assert_refused(RootBudget(max_total_tokens=10), steps)
    assert second.model.requests == []


async def test_the_call_limit_has_no_last_round():
    agent = agent_with(calling("look_up"))
    await assert_refused(RootBudget(max_model_calls=1, max_total_tokens=10), agent)
    assert len(agent.model.requests) == 1


async def test_an_agent_tool_shares_its_callers_last_round():
    nested = agent_with(calling("look_up"), "nested answer", name="nested")
    agent = agent_with(calling("nested", request="x"), tools=[AgentTool(nested)])
    await assert_refused(RootBudget(max_total_tokens=20), agent)
    assert len(agent.model.requests) == 1
    assert len(nested.model.requests) == 2


async def test_parallel_sub_agents_share_one_last_round():
    gate = Gate()
    one = agent_with([gate, calling("look_up")], name="one")
    two = agent_with([lambda _: gate.opened.set(), calling("look_up")], name="two")
    root = RootBudget(max_total_tokens=10)
    await assert_refused(root, ParallelAgent(name="both", sub_agents=[one, two]))
    assert (await root.usage()).started_calls <= 3


async def test_each_invocation_has_a_last_round_of_its_own():
    plugin = RootBudgetPlugin()
    for _ in range(2):
        with RootBudget(max_total_tokens=10).bind():
            assert await chat(agent_with(calling("look_up"), "last"), plugin) == ["last"]


async def test_a_refused_advisor_does_not_cost_the_agent_its_last_round():
    root = RootBudget(max_total_tokens=10)
    assert await chat_under(root, agent_with(calling("consult"), "on my own")) == ["on my own"]
    assert await by_stage(root) == {"agent": (2, 20)}


async def test_an_agent_that_is_handed_back_to_starts_with_a_first_round():
    child = agent_with(calling("transfer_to_agent", agent_name="agent"), name="child")
    agent = agent_with(calling("transfer_to_agent", agent_name="child"), sub_agents=[child])
    await assert_refused(RootBudget(max_total_tokens=20), agent)
    assert len(agent.model.requests) == 1


async def test_the_last_round_works_through_redis(redis_client):
    root = RootBudget(max_total_tokens=10, name="n", store=RedisStore(redis_client))
    assert await chat_under(root, agent_with(calling("look_up"), "last")) == ["last"]


async def test_event_compaction_is_warned_about():
    compaction = EventsCompactionConfig(compaction_interval=99, overlap_size=1)
    with pytest.warns(UserWarning, match="event compaction"):
        await chat_under(RootBudget(), agent_with("hi"), events_compaction_config=compaction)
