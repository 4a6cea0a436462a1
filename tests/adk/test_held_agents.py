"""An agent is rewritten and counted wherever a custom agent keeps it."""

import asyncio
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from dataclasses import make_dataclass
from types import MappingProxyType, SimpleNamespace
from typing import Any

import pytest
from google.adk.agents import BaseAgent, LlmAgent
from google.adk.tools.agent_tool import AgentTool
from google.adk.workflow import Workflow, node
from pydantic import ConfigDict, create_model

from adk_runctx import (
    RootBudget,
    RootBudgetExceeded,
    RootBudgetPlugin,
    metered_model,
    metered_sampler,
    with_prompts,
)
from adk_runctx._adk.metering.agents import metered_tree
from adk_runctx._adk.tree import nodes_in
from adk_runctx._job.identity import parts_of_a_tree
from adk_runctx.testing import ScriptedModel
from support import asyncio_only
from support.agents import RunnerSampler, by_stage, calling, chat, sampled

pytestmark = [pytest.mark.anyio, asyncio_only]


class Boss(BaseAgent):
    """Runs the agent that `find` takes out of `team`."""

    model_config = ConfigDict(extra="allow")
    find: Any = None
    rounds: int = 1

    async def _run_async_impl(self, ctx):
        for _ in range(self.rounds):
            async for event in self.find(self.team).run_async(ctx):
                yield event


class Team:
    def __init__(self, worker):
        self.worker = worker


class Roster(list):
    pass


class HashableAgent(LlmAgent):
    __hash__ = object.__hash__


def dataclass_of(**options):
    return make_dataclass("Team", ["worker"], **options), lambda team: team.worker


def dict_of(build):
    return lambda worker: build({"w": worker}), lambda team: team["w"]


def items_of(build):
    return lambda worker: build([worker]), lambda team: next(iter(team))


# Each has a function that puts the worker away, and one that takes it out.
HOLDERS = {
    "an extra": (lambda worker: worker, lambda team: team),
    "a dataclass": dataclass_of(),
    "a frozen dataclass": dataclass_of(frozen=True),
    "a dataclass with slots": dataclass_of(frozen=True, slots=True),
    "an OrderedDict": dict_of(OrderedDict),
    "a defaultdict": dict_of(lambda items: defaultdict(list, items)),
    "a UserDict": dict_of(UserDict),
    "a read-only mapping": dict_of(MappingProxyType),
    "a list's subclass": items_of(Roster),
    "a deque": items_of(deque),
    "a set": items_of(frozenset),
    "a named tuple": (namedtuple("Team", "worker"), lambda team: team.worker),
    "a namespace": (lambda worker: SimpleNamespace(worker=worker), lambda team: team.worker),
    "a model": (lambda w: create_model("Team", worker=Any)(worker=w), lambda team: team.worker),
    "a long list": (lambda w: [Team(w) for _ in range(200)], lambda team: team[-1].worker),
    "the end of a long list": (lambda w: [*map(Team, range(200)), [[w]]], lambda t: t[-1][0][0]),
    "nested objects": (lambda w: Team([Team(w)]), lambda team: team.worker[0].worker),
}


def worker_with(llm, name="worker"):
    return HashableAgent(name=name, model=llm, instruction="Old.")


@pytest.mark.parametrize("is_a_sub_agent", [True, False])
@pytest.mark.parametrize("holder", HOLDERS)
async def test_a_held_agent_is_rewritten_and_counted(holder, is_a_sub_agent):
    hold, find = HOLDERS[holder]
    worker = worker_with(llm := ScriptedModel())
    boss = Boss(name="boss", team=hold(worker), find=find, sub_agents=[worker] * is_a_sub_agent)
    rewritten = with_prompts(boss, {"worker": "New."})
    _, stages = await sampled(rewritten)
    assert stages == {"agent": (1, 10)}
    assert llm.requests[0].config.system_instruction.startswith("New.")
    assert type(rewritten.team) is type(boss.team)
    assert find(boss.team) is worker
    assert worker.instruction == "Old."


async def test_an_agent_that_points_back_at_its_holder_points_into_the_copy():
    team = Team(None)
    team.worker = Boss(name="inner", team=team)
    copy = with_prompts(LlmAgent(name="top", sub_agents=[Boss(name="boss", team=team)]), {})
    copied_team = copy.sub_agents[0].team
    assert copied_team is not team
    assert copied_team.worker.team is copied_team


async def test_what_a_holder_counts_reaches_the_original():
    def find(team):
        team.uses += 1
        return team.worker

    team = Team(worker_with(ScriptedModel()))
    team.uses = 0
    await sampled(Boss(name="boss", team=team, find=find))
    assert team.uses == 1


async def test_data_and_the_objects_of_libraries_are_shared_and_not_searched():
    chain, pool = None, asyncio.Queue()
    for _ in range(5000):
        chain = Team(chain)
    pool.put_nowait(worker_with(ScriptedModel()))
    boss = Boss(name="boss", team=[chain, pool], sub_agents=[LlmAgent(name="other")])
    assert with_prompts(boss, {"other": "New."}).team is boss.team


async def test_only_the_first_records_of_a_long_list_are_read():
    read = set()

    class Record(Team):
        def __getattribute__(self, name):
            read.add(id(self))
            return super().__getattribute__(name)

    metered_tree(Boss(name="boss", team=[Record(number) for number in range(1000)]))
    assert len(read) <= 100


async def test_an_object_that_closes_something_when_discarded_is_not_copied():
    class Client(Team):
        def __del__(self):
            pass

    boss = Boss(name="boss", team=Client(ScriptedModel()))
    assert metered_tree(boss).team is boss.team


async def test_a_holder_changes_neither_the_order_of_the_agents_nor_a_stored_digest():
    def tree(*held):
        first, second = (LlmAgent(name=name) for name in ("z", "y"))
        team = Team([second, *held])
        return Boss(name="boss", sub_agents=[Boss(name="inner", team=team), first, second])

    assert [each.name for each in nodes_in(tree(LlmAgent(name="a")))][2:] == ["z", "y", "a"]
    assert parts_of_a_tree(tree(LlmAgent(name="a"))) == parts_of_a_tree(tree())


def in_a_closure(worker, rounds=1):
    return Boss(name="boss", team=None, find=lambda _: worker, rounds=rounds)


def in_a_workflows_function(worker, rounds=1):
    @node(rerun_on_resume=True)
    async def delegate(ctx):
        for _ in range(rounds):
            await ctx.run_node(worker, "Work.")

    return Workflow(name="flow", edges=[("START", delegate)])


@pytest.mark.parametrize("hide", [in_a_closure, in_a_workflows_function])
async def test_a_limit_stops_an_agent_that_no_walk_can_find(hide):
    tree = hide(worker_with(llm := ScriptedModel()), rounds=12)
    with RootBudget(max_model_calls=2).bind(), pytest.raises(RootBudgetExceeded):
        await metered_sampler(RunnerSampler(lambda *_: 0)).sample_and_score(tree)
    assert len(llm.requests) == 2


async def test_an_agent_in_a_closure_is_counted_with_its_tools_and_transfers():
    script = [calling("tool", request="x"), "a", calling("transfer_to_agent", agent_name="heir")]
    llm = ScriptedModel(script=[*script, "done"])
    tool = AgentTool(LlmAgent(name="tool", model=llm), include_plugins=False)
    worker = LlmAgent(name="worker", model=llm, tools=[tool], sub_agents=[LlmAgent(name="heir")])
    texts, stages = await sampled(in_a_closure(worker))
    assert texts[-1] == "done"
    assert stages == {"agent": (4, 40)}


async def test_an_agent_in_a_closure_keeps_the_stage_of_its_metered_model():
    _, stages = await sampled(
        in_a_closure(worker_with(metered_model(ScriptedModel(), stage="own")))
    )
    assert stages == {"own": (1, 10)}


async def test_an_agent_in_a_closure_is_counted_once_under_the_plugin_too():
    class PluggedSampler(RunnerSampler):
        async def sample_and_score(self, candidate):
            await chat(candidate, RootBudgetPlugin())

    root, tree = RootBudget(), in_a_closure(worker_with(ScriptedModel()))
    with root.bind():
        await metered_sampler(PluggedSampler()).sample_and_score(tree)
    assert await by_stage(root) == {"agent": (1, 10)}
