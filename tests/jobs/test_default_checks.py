"""With no option given, a rewrite copies no case, stays short and keeps the seed's prohibitions."""

import json
import sqlite3
from contextlib import closing

import pytest
from google.adk.evaluation.eval_case import EvalCase
from google.adk.skills import Frontmatter, Skill
from google.adk.tools.skill_toolset import SkillToolset

from adk_runctx import Job, RewriteRules
from adk_runctx._adk.optimizers import checks
from adk_runctx._adk.prompts import prompts_of
from adk_runctx._folder.database import Database
from adk_runctx._folder.migration import upgraded_proposal
from adk_runctx._job import search_host
from adk_runctx.testing import ScriptedModel, ScriptedSampler
from support import asyncio_only
from support.agents import calling
from support.local_eval import said, sampler_over
from support.optimizers import STOCK, config_for, optimizer_for, seed_agent

pytestmark = [pytest.mark.anyio, asyncio_only]

NEVER = "Never give legal advice."
SEED = f"Be helpful. {NEVER}"
STORY = "My neighbour's dog chewed through the cable of my new router"


def job_with(kind, script, seed=SEED, sampler=None, *, rounds=1, agent=None, **arguments):
    model = ScriptedModel(script=script)
    agent = agent or seed_agent(instruction=seed)
    sampler = sampler or ScriptedSampler()
    return Job(optimizer_for(kind, model), agent, sampler, rounds=rounds, **arguments), model


def texts_sent(model):
    return [request.contents[-1].parts[-1].text for request in model.requests]


def evaluated(sampler):
    return {call.candidate.instruction for call in sampler.calls}


async def test_a_job_in_which_no_check_fires_sends_stocks_requests(kind, monkeypatch):
    script = [f"Draft {number}. {NEVER}\n" for number in (1, 2, 3)]
    stock_model, model = ScriptedModel(script=script), ScriptedModel(script=script)
    stock = STOCK[kind](config_for(kind, optimizer_model="gemini-2.5-flash"))
    stock._llm, stock._llm_class = stock_model, lambda **_: stock_model
    await stock.optimize(seed_agent(instruction=SEED), ScriptedSampler())
    await Job(optimizer_for(kind, model), seed_agent(instruction=SEED), ScriptedSampler()).run()
    assert texts_sent(model) == texts_sent(stock_model)
    assert (
        model.requests[0].config.thinking_config == stock_model.requests[0].config.thinking_config
    )


async def test_with_rules_a_request_states_the_default_checks(kind):
    job, model = job_with(kind, [], rewrite=RewriteRules())
    await job.run()
    added = texts_sent(model)[0].partition("at most 8000 characters")[2]
    assert "emails" in added
    assert NEVER in added


@pytest.mark.parametrize(("seed", "limit"), [("Hi", 8000), ("Hi" * 2500, 10_000)], ids=["a", "b"])
async def test_the_default_length_is_8000_or_twice_the_seeds(kind, seed, limit):
    script = ["Draft 9".ljust(limit + 1, "!"), "Draft 1".ljust(limit, "!")]
    done = await job_with(kind, script, seed)[0].run()
    assert done.best_agent.instruction == script[1]
    assert done.receipt.unfit_proposals.too_long == 1


@pytest.mark.parametrize("text", ["Draft 1", "Draft 1\n```json\n{}\n```"])
async def test_a_dropped_prohibition_is_put_back_before_scoring_at_no_further_call(kind, text):
    never = "Never show {account} to:\n- guests\n- bots"
    answer = text if kind == "simple" else f"Here it is:\n```text\n{text}\n```\n{never}"
    seed, sampler = f"Be helpful.\r\n{never}\r\n\r\nSmile.", ScriptedSampler()
    job, model = job_with(kind, [answer], seed, sampler)
    assert (await job.run()).best_agent.instruction == f"{text}\n\n{never}"
    assert evaluated(sampler) == {seed, f"{text}\n\n{never}"}
    assert len(model.requests) == 1


async def test_prohibitions_count_in_the_length_and_rescue_no_empty_answer(kind):
    rules = RewriteRules(max_chars=len(f"Draft 1\n\n{NEVER}"))
    done = await job_with(kind, [" ", "Draft 10", "Draft 1"], rewrite=rules, rounds=2)[0].run()
    assert done.best_agent.instruction == f"Draft 1\n\n{NEVER}"
    assert (done.receipt.unfit_proposals.empty, done.receipt.unfit_proposals.too_long) == (1, 1)


async def test_prohibitions_may_be_dropped_if_the_user_says_so(kind):
    job, model = job_with(kind, [], rewrite=RewriteRules(max_chars=7, keep_prohibitions=False))
    assert (await job.run()).best_agent.instruction == "Draft 1"
    assert "word for word" not in texts_sent(model)[0]


@pytest.fixture
def searches(monkeypatch):
    """The `Proposals` of each run."""
    made, build = [], search_host.Proposals
    monkeypatch.setattr(search_host, "Proposals", lambda *a: made.append(build(*a)) or made[-1])
    return made


async def test_each_target_and_skill_keeps_its_own_prohibitions(searches):
    def score(agent, case):
        return str(prompts_of(agent)).count("Draft") / 4

    # The sampler's data has the word "example", so ADK takes this skill to be loaded.
    frontmatter = Frontmatter(name="example", description="Tickets")
    skill = Skill(frontmatter=frontmatter, instructions="Do not GET /{id}.")
    billing = seed_agent(name="billing", instruction="You must not refund.")
    root = seed_agent(instruction=SEED, tools=[SkillToolset(skills=[skill])], sub_agents=[billing])
    job, _ = job_with(
        "gepa-root", ["Draft"] * 3, None, ScriptedSampler(score), agent=root, targets="*", rounds=3
    )
    best = prompts_of((await job.run()).best_agent)
    kept = ["Do not GET /{id}.", NEVER, "You must not refund."]
    texts = [best.skills["example"], best.prompt, best.agents["billing"]]
    assert texts == [f"Draft\n\n{each}" for each in kept]
    assert searches[0].restored == kept


async def test_a_replay_keeps_each_decision_though_the_checks_have_changed(
    kind, tmp_path, monkeypatch, searches
):
    script = ["Draft 9" * 2000, "Draft 1", "Draft 2"]
    first = await job_with(kind, script, folder=tmp_path, rounds=2)[0].run()
    monkeypatch.setattr(checks, "max_chars_for", lambda *_: 10**6)
    monkeypatch.setattr(checks, "prohibitions_to_keep", lambda *_: ["Never smile."])
    job, model = job_with(
        kind, [], sampler=(sampler := ScriptedSampler()), folder=tmp_path, rounds=2
    )
    again = await job.run()
    assert (model.requests, sampler.calls) == ([], [])
    assert again.best_agent.instruction == f"Draft 2\n\n{NEVER}"
    assert again.receipt.unfit_proposals == first.receipt.unfit_proposals
    assert searches[-1].restored == [NEVER]


def look_up() -> dict:
    """Finds the customer."""
    return {"customer": {"phone": 4155550134}, "write_to": "help@example.com"}


def shop(size=3):
    """Return an agent, and a sampler whose first training case is the only one with details."""

    def act(request):
        message = request.contents[-1].parts[0].text or ""
        return calling("look_up") if "dog" in message else "I am bot@example.com."

    def case(name, message, expected="Good", **fields):
        turn = {"user_content": said(message), "final_response": said(expected)}
        return EvalCase(eval_id=name, conversation=[turn], **fields)

    footer = "This message was sent from the contact form of the shop, form@example.com"
    session = {"app_name": "app", "user_id": "u", "state": {"card": ["4111 1111 1111 1234"]}}
    private = case("t", f"{STORY}, jo@example.com. {footer}", "See 778899", session_input=session)
    by_set = {
        "train": [private, *(case(f"t{n}", f"Hi {n}. {footer}") for n in range(size - 1))],
        "validation": [case("v", "I am unseen@example.com")],
    }
    agent = seed_agent(model=ScriptedModel(script=[act] * 99), tools=[look_up])
    return {"agent": agent, "sampler": sampler_over(by_set, {"response_match_score": 1})}, footer


@pytest.mark.parametrize(
    ("kind", "rules"), [("gepa-prompt", None), ("gepa-root", RewriteRules()), ("simple", None)]
)
async def test_a_copy_from_any_part_of_a_case_is_rejected_and_not_quoted_back(kind, rules):
    copies = ["jo@example.com", STORY.upper(), "4111111111111234", "778-899"]
    if kind != "simple":  # It asks for no data about a case.
        copies.append("415 555 0134")
    project, footer = shop()
    free = f"{footer}. Not bot@example.com or unseen@example.com."
    script = [f"Mind {each}" for each in copies] + [free] * 2
    job, model = job_with(kind, script, rounds=3, rewrite=rules, **project)
    done = await job.run()
    assert done.receipt.unfit_proposals.copied_case == len(copies)
    assert done.receipt.proposals == 1
    first, second = texts_sent(model)[:2]
    assert "copied an email address" in second.removeprefix(first)
    assert "@" not in second.removeprefix(first)


async def test_the_guidance_may_name_what_a_case_holds():
    rules = RewriteRules(guidance="Send them to help@example.com.")
    job, _ = job_with("gepa-prompt", ["Ask help@example.com"], rewrite=rules, **shop()[0])
    assert (await job.run()).receipt.unfit_proposals.copied_case == 0


class SamplerWithData(ScriptedSampler):
    async def sample_and_score(self, *args, **kwargs):
        result = await super().sample_and_score(*args, **kwargs)
        if "t1" in (result.data or {}):
            result.data["t1"] = {"ticket": STORY, "feedback": "One two three four five six 7 8 9"}
        return result


async def test_a_resume_knows_which_cases_of_a_custom_sampler_were_shown(gepa_kind, tmp_path):
    script = [f"Draft 9. {STORY}", "Draft 2. One two three four five six 7 8 9"]
    await job_with(gepa_kind, [], "Hi", SamplerWithData(), folder=tmp_path)[0].run()
    job, _ = job_with(gepa_kind, script, "Hi", SamplerWithData(), folder=tmp_path, rounds=2)
    done = await job.run()
    assert done.best_agent.instruction == script[1]
    assert done.receipt.unfit_proposals.copied_case == 1


def proposals_in(folder):
    with closing(sqlite3.connect(folder / "saved_work.sqlite")) as database:
        rows = database.execute("SELECT key, value FROM work WHERE key LIKE 'proposal:%'")
        return {key: json.loads(value) for key, value in rows}


async def test_a_releases_proposals_stand_and_only_new_ones_are_checked(kind, tmp_path):
    """The folder is given the proposal in the form in which a release saved one."""
    old, sampler = f"Draft 1. {STORY}".ljust(9000, "!"), SamplerWithData()
    await job_with(kind, [], sampler=SamplerWithData(), folder=tmp_path)[0].run()
    (key,) = proposals_in(tmp_path)
    with closing(Database(tmp_path / "saved_work.sqlite")) as database:
        database.put(key, {"text": old, "was_cut_off": False, "has_placeholders": True})
    job, model = job_with(kind, [old, "Draft 2"], sampler=sampler, folder=tmp_path, rounds=2)
    done = await job.run()
    assert evaluated(sampler) >= {old, f"Draft 2\n\n{NEVER}"}
    assert (len(model.requests), done.receipt.unfit_proposals.too_long) == (2, 1)


async def test_upgrading_a_proposal_twice_changes_nothing():
    once = upgraded_proposal({"text": "Hi", "was_cut_off": False, "has_placeholders": False})
    assert upgraded_proposal(once) == once
