"""A job rewrites any agent of a tree, and leaves the others exactly as they are."""

import json
import random
import re

import pytest
from google.adk.agents import SequentialAgent
from google.adk.apps import App
from google.adk.optimization.data_types import AgentWithScores, OptimizerResult
from google.adk.plugins.global_instruction_plugin import GlobalInstructionPlugin
from google.adk.skills import Frontmatter, Skill
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.skill_toolset import SkillToolset

from adk_runctx import (
    Job,
    OptimizationCancelledError,
    OptimizationFailedError,
    OptimizerCapabilities,
    govern,
    with_prompts,
)
from adk_runctx._adk.prompts import prompts_of
from adk_runctx._adk.tree import nodes_in
from adk_runctx.testing import ScriptedModel, ScriptedSampler, reply
from support import asyncio_only, context
from support.optimizers import nothing_left_running, optimizer_for
from support.trees import TREES, Desk, agent, desk_job, desk_sampler, two_specialists

pytestmark = pytest.mark.anyio

LEARNT = "ROLE_billing. RULE_a RULE_b"


def files_of(folder):
    return {file.stem: file.read_text() for file in (folder / "best_prompts").iterdir()}


def first_requests(llm, role):
    """Later ones hold the specialist's answer, and ids that ADK makes up."""
    return {request for request in llm.asked_as(role) if "QUEUE_" not in request}


@asyncio_only
@pytest.mark.parametrize("nesting", TREES)
async def test_a_specialist_is_rewritten_however_it_is_nested(nesting, tmp_path):
    stock, llm = Desk(), Desk()
    await desk_sampler().sample_and_score(TREES[nesting](stock))
    root = TREES[nesting](llm)
    before = prompts_of(root)
    done = await desk_job(llm, root, targets=["billing"], folder=tmp_path).run()
    receipt = done.receipt
    assert receipt.baseline_score == 0
    assert receipt.best_score == 1
    (note,) = receipt.notes
    assert "chance" in note
    assert receipt.targets == ("billing",)
    assert receipt.root.started_calls == len(llm.requests)
    assert files_of(tmp_path) == {"billing": LEARNT}
    assert not (tmp_path / "best_prompt.txt").exists()
    assert prompts_of(root) == before
    assert prompts_of(done.best_agent).agents == before.agents | {"billing": LEARNT}
    for role in ("front", "intake"):
        assert first_requests(llm, role) == first_requests(stock, role)
    for tree in (done.best_agent, *(each.optimized_agent for each in done.result.optimized_agents)):
        assert type(tree) is type(root)
        assert tree.name == root.name
    assert set((await desk_sampler().sample_and_score(done.best_agent)).scores.values()) == {1}


@pytest.mark.parametrize("nesting", TREES)
def test_every_link_of_a_copy_points_into_the_copy(nesting):
    root = TREES[nesting](Desk())
    copy = with_prompts(root, {"billing": "New"})
    originals, copies = (
        {id(n): n for n in nodes_in(tree) if n.name[0] != "_"} for tree in (root, copy)
    )
    assert len(copies) == len(originals)
    assert copies.keys() & originals.keys() == set()
    for node in copies.values():
        assert all(child.parent_agent is node for child in getattr(node, "sub_agents", ()))
    assert {node.instruction for node in copies.values() if node.name == "billing"} == {"New"}


async def test_one_target_works_with_every_optimizer_and_an_app(kind):
    root = TREES["an agent tool"](llm := Desk())
    app = App(name="app", root_agent=root, plugins=[GlobalInstructionPlugin("RULE_b")])
    async with nothing_left_running():
        done = await desk_job(llm, root, kind, targets="billing", app=app).run()
    assert done.receipt.baseline_score == 0.5
    assert done.receipt.validation_score == 1
    assert "RULE_a" in done.best_agent.tools[0].agent.instruction
    assert done.result.optimized_agents[-1].optimized_agent.name == "front"


@asyncio_only
async def test_an_optimizer_of_the_users_own_gets_the_target_and_its_steps():
    class Own:
        capabilities = OptimizerCapabilities(accepts_run_context=True)

        async def optimize(self, seed, sampler, *, run_context=None):
            async def body(run):
                winner = seed.clone(update={"instruction": LEARNT, "description": "Not kept."})
                self.data = (await sampler.sample_and_score(winner, "validation", None, True)).data
                found = AgentWithScores(optimized_agent=winner, overall_score=1)
                return OptimizerResult(optimized_agents=[found])

            return await govern(run_context, body)

    done = await Job(
        own := Own(), TREES["a sequence"](Desk()), desk_sampler(), targets=["billing"]
    ).run()
    billing = done.best_agent.sub_agents[1]
    assert billing.instruction == LEARNT
    assert billing.description == ""
    assert done.receipt.best_score == 1
    assert own.data["validation0"]["steps_by_agent"]["billing"][0]["did"] == "model: QUEUE_a"


def rewritten_agents(llm):
    return [re.search(r"agent_to_rewrite\\n(\w+)", each)[1] for each in llm.asked_as("reflection")]


@asyncio_only
async def test_several_targets_take_turns_if_they_took_part_in_what_went_wrong(gepa_kind, tmp_path):
    root = with_prompts(two_specialists(llm := Desk()), {"shipping": "ROLE_shipping. RULE_c"})
    config = {"reflection_minibatch_size": 3}
    job = desk_job(llm, root, gepa_kind, queues="abc", targets="*", config=config, folder=tmp_path)
    receipt = (await job.run()).receipt
    assert receipt.best_score == 1
    assert rewritten_agents(llm) == ["front", "billing"] * 2
    assert receipt.targets == ("front", "billing", "shipping", "legal")
    assert "reached" in receipt.notes[0]
    assert [name for name in receipt.targets if name in receipt.notes[0]] == ["legal"]
    assert files_of(tmp_path) == {
        "front": "ROLE_front.",
        "billing": LEARNT,
        "shipping": "ROLE_shipping. RULE_c",
        "legal": "ROLE_legal.",
    }


@asyncio_only
async def test_no_round_is_spent_if_no_target_took_part(gepa_kind):
    llm, config = Desk(), {"max_metric_calls": 8}
    job = desk_job(llm, two_specialists(llm), gepa_kind, targets=["shipping"], config=config)
    receipt = (await job.run()).receipt
    assert llm.asked_as("reflection") == []
    assert receipt.proposals == 0
    assert receipt.run.run_status == "completed"


@asyncio_only
async def test_where_the_sampler_does_not_show_who_took_part_all_take_turns(gepa_kind):
    llm = ScriptedModel()
    optimizer = optimizer_for(gepa_kind, llm, max_metric_calls=26)
    sampler = ScriptedSampler(lambda tree, _: str(prompts_of(tree)).count("Draft") / 4)
    done = await Job(optimizer, two_specialists(""), sampler, targets=["legal", "front"]).run()
    best = prompts_of(done.best_agent)
    assert best.prompt == "Draft 1"
    assert best.agents["legal"] == "Draft 2"
    assert done.receipt.best_score == 0.5
    assert best.agents["billing"] == "ROLE_billing."


@asyncio_only
async def test_the_reflection_is_told_what_the_agent_received_and_did_behind_a_tool(gepa_kind):
    llm = Desk()
    await desk_job(llm, TREES["an agent tool"](llm), gepa_kind, targets="*").run()
    of_front, of_billing = (
        json.loads(each)["contents"][0]["parts"][0]["text"]
        for each in llm.asked_as("reflection")[:2]
    )
    steps = re.findall(r"# (?:received|did)\n(.*)", of_front.split("# Example 2")[0])
    ticket = steps[0].removeprefix("user: ")
    assert steps == [
        f"user: {ticket}",
        f"model: called billing with {{'request': '{ticket}'}}",
        "user: billing returned {'result': 'QUEUE_z'}",
        "model: QUEUE_z",
    ]
    assert re.findall(r"# (?:received|did)\n(.*)", of_billing)[:2] == [steps[0], "model: QUEUE_z"]


@asyncio_only
async def test_each_target_is_held_to_its_own_placeholders(gepa_kind):
    root = with_prompts(two_specialists(""), {"front": "For {tier}.", "billing": "For {account}."})
    llm = ScriptedModel(script=["Draft 1 {tier}", "Draft 2 {tier}", "Draft 3 {account}"])
    sampler = ScriptedSampler(lambda tree, _: str(prompts_of(tree)).count("Draft") / 4)
    optimizer = optimizer_for(gepa_kind, llm, max_metric_calls=18)
    done = await Job(optimizer, root, sampler, targets=["front", "billing"]).run()
    assert done.best_agent.sub_agents[0].instruction == "Draft 3 {account}"
    assert done.receipt.unfit_proposals.missing_placeholder == 1


@asyncio_only
async def test_a_targets_skills_are_rewritten_and_come_back_with_the_jobs_folder(tmp_path):
    class Loading(ScriptedSampler):
        async def sample_and_score(self, *arguments):
            result = await super().sample_and_score(*arguments)
            result.data = {case: {"loaded": "refunds"} for case in result.scores}
            return result

    skill = Skill(frontmatter=Frontmatter(name="refunds", description="d"), instructions="Guess.")
    root = agent("front", sub_agents=[agent("billing", tools=[SkillToolset(skills=[skill])])])
    sampler = Loading(lambda tree, _: str(prompts_of(tree)).count("Draft") / 4)
    optimizer = optimizer_for("gepa-root", ScriptedModel(), max_metric_calls=18)
    done = await Job(optimizer, root, sampler, targets=["billing"], folder=tmp_path).run()
    best = prompts_of(done.best_agent)
    assert best.skills == {"billing/refunds": "Draft 1"}
    assert best.agents == {"billing": "Draft 2"}
    assert prompts_of(with_prompts(root, tmp_path)) == best


@asyncio_only
async def test_by_default_a_root_is_the_target_and_a_workflows_agents_all_are():
    llm, config = Desk(), {"max_metric_calls": 4}
    receipt = (await desk_job(llm, two_specialists(llm), config=config).run()).receipt
    assert receipt.targets == ("front",)
    assert "billing, shipping, legal" in receipt.notes[0]
    named = desk_job(llm, two_specialists(llm), config=config, targets=["front"])
    assert [note for note in (await named.run()).receipt.notes if "chance" not in note] == []
    assert llm.asked_as("reflection")[0].count("agent_to_rewrite") == 0
    receipt = (await desk_job(llm, TREES["a workflow"](llm)).run()).receipt
    assert receipt.targets == ("intake", "billing")
    assert receipt.best_score == 1


async def test_a_function_as_the_instruction_is_refused(kind, tmp_path):
    root = agent("billing", llm := Desk(), instruction=lambda _: "ROLE_billing.")
    with pytest.raises(ValueError, match=r"\{state\}"):
        await desk_job(llm, root, kind, folder=tmp_path / "job").run()
    assert not (tmp_path / "job").exists()


def odd_tree():
    twins = [AgentTool(agent("twin", instruction=text)) for text in ("One.", "Another.")]
    line = SequentialAgent(name="line", sub_agents=[agent("computed", instruction=lambda _: "")])
    return agent("front", tools=twins, sub_agents=[agent("billing"), line])


@pytest.mark.parametrize(
    ("targets", "words"),
    [
        (["biling"], "'biling'.*: front, billing$"),
        (["line"], "named 'line'"),
        (["computed"], "named 'computed'"),
        (["twin"], "different agents .*'twin'.*: front, billing$"),
        ("*", "two different agents"),
        (["front", "billing"], "GEPA.*: front, billing$"),
        ([], "targets is empty"),
    ],
)
def test_targets_that_will_not_do_are_refused(targets, words):
    with pytest.raises(ValueError, match=words):
        Job(optimizer_for("simple"), odd_tree(), ScriptedSampler(), targets=targets)


@asyncio_only
@pytest.mark.parametrize("others", [None, ["billing"], ["front", "shipping"]])
async def test_other_targets_are_another_job(others, tmp_path):
    def job(targets):
        return desk_job(Desk(), two_specialists(Desk()), targets=targets, folder=tmp_path)

    for targets in (["billing", "shipping"], ["shipping", "billing", "billing"]):
        with pytest.raises(OptimizationCancelledError):
            await job(targets).run(context(timeout=0))
    with pytest.raises(ValueError, match=r"targets changed.*--prompts"):
        await job(others).run()


@asyncio_only
async def test_stopped_every_few_calls_under_a_hard_limit_it_finds_the_same(tmp_path):
    def job(llm, **arguments):
        root = two_specialists(llm)
        return desk_job(llm, root, queues="abcd", targets="*", concurrency=1, **arguments)

    whole, llm, limit = await job(unstopped := Desk()).run(), Desk(), 0
    estimate = await job(llm, folder=tmp_path).estimate()
    assert estimate.seed.calls == 8
    assert len(llm.requests) == 8
    hard = {"max_total_tokens": 10**6, "hard": True, "folder": tmp_path}
    while (
        done := await job(llm, max_total_calls=(limit := limit + 13), **hard).run()
    ).receipt.next_candidate:
        assert len(llm.requests) == done.receipt.root.started_calls == limit
    assert prompts_of(done.best_agent) == prompts_of(whole.best_agent)
    assert done.receipt.best_score == 1
    assert rewritten_agents(llm) == rewritten_agents(unstopped)
    assert len(llm.requests) <= len(unstopped.requests) + limit // 13  # a case cut short each time


@asyncio_only
async def test_a_noisy_front_agent_does_not_keep_the_specialists_from_improving():
    chance = random.Random(0)

    class Noisy(Desk):
        def answer(self, role, *arguments):
            slips = role == "front" and chance.random() < 0.1
            return reply("Sorry?") if slips else super().answer(role, *arguments)

    llm, config = Noisy(), {"max_metric_calls": 120, "reflection_minibatch_size": 3}
    job = desk_job(
        llm, two_specialists(llm), queues="abcd", targets="*", config=config, concurrency=1
    )
    best = prompts_of((await job.run()).best_agent).agents
    assert sorted(re.findall(r"RULE_(\w)", best["billing"] + best["shipping"])) == list("abcd")


@asyncio_only
async def test_a_checkpoint_is_refused_once_another_agent_has_changed(tmp_path):
    llm, config = Desk(), {"run_dir": str(tmp_path)}
    for _ in ("the first job", "one from its checkpoint"):
        done = await desk_job(llm, two_specialists(llm), targets="billing", config=config).run()
        assert done.receipt.best_score == 1
    changed = with_prompts(two_specialists(llm), {"front": "ROLE_front. Be brief."})
    with pytest.raises(OptimizationFailedError, match="other prompts"):
        await desk_job(llm, changed, targets="billing", config=config).run()


@asyncio_only
async def test_the_reflection_is_told_what_filled_a_placeholder(gepa_kind):
    llm = Desk()
    billing = agent("billing", llm, instruction="ROLE_billing.\nIt is on {topic}.")
    line = SequentialAgent(
        name="line", sub_agents=[agent("intake", llm, output_key="topic"), billing]
    )
    await desk_job(llm, line, gepa_kind, targets=["billing"]).run()
    assert "instruction: It is on TICKET_" in llm.asked_as("reflection")[0]
