"""A proposal that cannot serve as a prompt is never evaluated."""

import shutil
from pathlib import Path

import pytest
from google.adk.models.registry import LLMRegistry
from google.adk.skills import Frontmatter, Skill
from google.adk.tools.skill_toolset import SkillToolset
from msgspec import structs

from adk_runctx import Job, OptimizationFailedError
from adk_runctx.testing import ScriptedModel, ScriptedSampler, reply
from support import asyncio_only
from support.optimizers import optimizer_for, seed_agent, skilled_agent
from support.provider import CLIENTS, Answer

pytestmark = [pytest.mark.anyio, asyncio_only]

SEED = "Help a {tier} user with {topic?}."
ACCEPTED = "Draft 1 for {tier}"
REJECTED = {
    "empty": (" ", "it was empty"),
    "cut_off": (reply("Draft 9 for {tier} and", finish_reason="MAX_TOKENS"), "cut off"),
    "think_block": ("<think>Draft 9 for {tier}", "<think>"),
    "missing_placeholder": ("Draft 9", "left out {tier}"),
    "new_placeholder": ("Draft 9 for {tier} in {queue_name}", "added {queue_name}"),
}


def job_with(kind, script, rounds=1, agent=None):
    size = {"num_iterations": rounds} if kind == "simple" else {"max_metric_calls": 2 + 3 * rounds}
    model, sampler = ScriptedModel(script=script), ScriptedSampler()
    agent = agent or seed_agent(instruction=SEED)
    return Job(optimizer_for(kind, model, **size), agent, sampler), model, sampler


def evaluated(sampler):
    return {call.candidate.instruction for call in sampler.calls}


def rejections(receipt):
    return {reason: n for reason, n in structs.asdict(receipt.unfit_proposals).items() if n}


@pytest.mark.parametrize("reason", REJECTED)
async def test_the_model_is_told_what_was_wrong_and_asked_once_more(kind, reason):
    answer, complaint = REJECTED[reason]
    job, model, sampler = job_with(kind, [answer, ACCEPTED])
    done = await job.run()
    assert done.best_agent.instruction == ACCEPTED
    assert evaluated(sampler) == {SEED, ACCEPTED}
    assert rejections(done.receipt) == {reason: 1}
    assert done.receipt.run.started_calls == 2
    first, second = (request.contents[-1].parts[-1].text for request in model.requests)
    assert complaint in second.removeprefix(first)


@pytest.mark.parametrize(
    "text", ["Draft 1 {tier} {new?}", 'Draft 1 { tier } {"json": 1} {a b}', "Draft 1 {{tier}}"]
)
async def test_optional_placeholders_and_other_braces_are_free(kind, text):
    job, *_ = job_with(kind, [text])
    assert (await job.run()).best_agent.instruction == text


async def test_a_round_with_two_rejected_proposals_is_lost_and_the_search_goes_on(kind):
    job, model, sampler = job_with(kind, ["Draft 9", "Draft 9", ACCEPTED], rounds=2)
    done = await job.run()
    assert done.best_agent.instruction == ACCEPTED
    assert evaluated(sampler) == {SEED, ACCEPTED}
    assert rejections(done.receipt) == {"missing_placeholder": 2}
    assert len(model.requests) == 3


async def test_five_lost_rounds_end_the_search(kind, caplog):
    job, model, _ = job_with(kind, [ACCEPTED], rounds=50)
    done = await job.run()
    assert done.receipt.run.run_status == "completed"
    assert len(model.requests) == 11
    assert done.best_agent.instruction == ACCEPTED
    assert "ends early" in caplog.text


async def test_the_run_fails_if_all_proposals_are_rejected_and_a_resume_asks_again(kind):
    job, model, _ = job_with(kind, ["Draft 9"] * 10 + [ACCEPTED], rounds=50)
    with pytest.raises(OptimizationFailedError, match="10 missing_placeholder"):
        await job.run()
    assert len(model.requests) == 10
    assert (await job.run()).best_agent.instruction == ACCEPTED


async def test_a_skill_is_held_to_its_own_placeholders():
    agent = skilled_agent().clone(update={"instruction": SEED})
    job, *_ = job_with("gepa-root", ["Draft 1"], agent=agent)
    assert rejections((await job.run()).receipt) == {}


ENDPOINT = "Draft 1: GET /tickets/{ticket_id}"


def skill_job(script, metadata=None, **arguments):
    """One round, which rewrites the agent's only skill. Each case's data names that skill."""

    def score(agent, case):
        return 0.5 if "Draft" in agent.tools[0].skills[0].instructions else 0

    frontmatter = Frontmatter(name="example", description="Tickets", metadata=metadata or {})
    toolset = SkillToolset(skills=[Skill(frontmatter=frontmatter, instructions="Look it up.")])
    model, sampler = ScriptedModel(script=script), ScriptedSampler(score)
    optimizer = optimizer_for("gepa-root", model, max_metric_calls=5)
    return Job(optimizer, seed_agent(tools=[toolset]), sampler, **arguments), model, sampler


def best_skill(done):
    return done.best_agent.tools[0].skills[0].instructions


@pytest.mark.parametrize(("injects_state", "best"), [(False, ENDPOINT), (True, "Draft 2")])
async def test_braces_in_a_skill_are_placeholders_only_if_it_injects_state(injects_state, best):
    job, *_ = skill_job([ENDPOINT], {"adk_inject_state": injects_state})
    assert best_skill(await job.run()) == best


async def test_braces_are_plain_text_in_the_skill_of_a_sub_agent():
    toolset = skilled_agent().tools[0]
    root = seed_agent(name="front", sub_agents=[seed_agent(tools=[toolset])])
    model, sampler = ScriptedModel(script=[ENDPOINT]), ScriptedSampler(train=["refunds"])
    optimizer = optimizer_for("gepa-root", model, max_metric_calls=3)
    await Job(optimizer, root, sampler, targets=["agent"]).run()
    assert sampler.calls[-1].candidate.sub_agents[0].tools[0].skills[0].instructions == ENDPOINT


async def test_a_skill_that_a_release_rejected_for_its_braces_is_not_paid_for_again(tmp_path):
    """The sample is `skill_job([ENDPOINT])` as that release ran it, with "Draft 2" as the retry."""
    sample = Path(__file__).parents[1] / "samples/37fe46f/skill-with-braces"
    job, model, sampler = skill_job([], folder=shutil.copytree(sample, tmp_path / "job"))
    assert best_skill(await job.run()) == "Draft 2"
    assert model.requests == []
    assert sampler.calls == []


@pytest.mark.parametrize("client", CLIENTS)
async def test_a_cut_off_answer_is_rejected_on_every_client(kind, client, provider):
    provider.answer = lambda e: Answer(f"Draft {e.number}", cut_off=e.number == 1)
    size = {"num_iterations": 1} if kind == "simple" else {"max_metric_calls": 5}
    optimizer = optimizer_for(kind, LLMRegistry.new_llm(CLIENTS[client]), **size)
    done = await Job(optimizer, seed_agent(), ScriptedSampler()).run()
    assert done.best_agent.instruction == "Draft 2"
    assert rejections(done.receipt) == {"cut_off": 1}
    requests, tokens = provider.tally()
    assert requests == 2
    assert done.receipt.root.charged_tokens == tokens
