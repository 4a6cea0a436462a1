"""The user's rules are stated in each request, and no rewritten text breaks one."""

import pickle
import random
import re
import shutil
from pathlib import Path

import pytest
from google.adk.skills import Frontmatter, Skill
from google.adk.tools.skill_toolset import SkillToolset

from adk_runctx import Job, OptimizationFailedError, OptimizationStopped, RewriteRules
from adk_runctx._adk.prompts import prompts_of
from adk_runctx.testing import ScriptedModel, ScriptedSampler, reply
from support import asyncio_only, context, saved_jobs
from support.optimizers import optimize, optimizer_for, seed_agent

pytestmark = [pytest.mark.anyio, asyncio_only]

SAFETY = "Never share a password.\nNot even yours."
SEED = f"Be helpful.\n{SAFETY}"
RULES = RewriteRules(guidance="Write in French.", max_chars=60, keep=[SAFETY])
GOOD = f"Draft 1\n{SAFETY}"
BAD = {"too_long": GOOD + " etc." * 20, "missing_passage": "Draft 9\nNever share a password."}


def job_with(kind, script, rules=RULES, *, rounds=1, seed=SEED, config=None, **arguments):
    size = {"num_iterations": rounds} if kind == "simple" else {"max_metric_calls": 2 + 3 * rounds}
    model = ScriptedModel(script=script)
    optimizer = optimizer_for(kind, model, **size | (config or {}))
    agent = seed_agent(instruction=seed)
    return Job(optimizer, agent, ScriptedSampler(), rewrite=rules, **arguments), model


def texts_sent(model):
    return [request.contents[-1].parts[-1].text for request in model.requests]


def note_on_the_rules(done):
    return next((note for note in done.receipt.notes if "in a new folder" in note), None)


async def test_the_rules_follow_the_request(kind):
    (plain, plain_model), (job, model) = job_with(kind, [GOOD], None), job_with(kind, [GOOD])
    await plain.run()
    await job.run()
    stock, (request, *_) = texts_sent(plain_model)[0], texts_sent(model)
    if kind == "gepa-prompt":  # GEPA's own words ask for a long prompt.
        assert "one short general rule" in request
        assert "niche" in stock
        assert "niche" not in request
    else:
        assert request.startswith(stock)
    added = request.rpartition("Follow this guidance")[2]
    assert "Write in French." in added
    assert "60 characters" in added
    assert SAFETY in added


@pytest.mark.parametrize(
    ("reason", "complaint"), [("too_long", "147 characters"), ("missing_passage", "Never share")]
)
async def test_a_proposal_that_breaks_a_rule_is_asked_for_once_more(kind, reason, complaint):
    job, model = job_with(kind, [BAD[reason], GOOD])
    done = await job.run()
    assert done.best_agent.instruction == GOOD
    assert getattr(done.receipt.unfit_proposals, reason) == 1
    first, second = texts_sent(model)
    assert complaint in second.removeprefix(first)
    assert note_on_the_rules(done) is None


async def test_the_rules_apply_to_the_text_in_the_fence(gepa_kind):
    outside = f"{SAFETY}\n```\nDraft 9\n```"
    inside = f"{'Let me think. ' * 9}\n```text\n{GOOD}\n```"
    job, _ = job_with(gepa_kind, [outside, inside])
    assert (await job.run()).best_agent.instruction == GOOD


async def test_a_text_of_exactly_max_chars_is_accepted_though_the_seed_is_longer(kind):
    job, _ = job_with(
        kind, ["Draft 10", "Draft 1\n"], RewriteRules(max_chars=7), seed="Be helpful."
    )
    assert (await job.run()).best_agent.instruction == "Draft 1"


async def test_an_unclosed_fence_does_not_carry_a_text_past_the_limit(gepa_kind):
    answer = reply("\n```markdown\nDraft 1", finish_reason="STOP")
    job, _ = job_with(gepa_kind, [answer], RewriteRules(max_chars=7), seed="Be helpful.")
    assert (await job.run()).best_agent.instruction == "Draft 1"


async def test_a_passage_matches_whatever_its_line_ends_and_outer_space():
    rules = RewriteRules(keep=[" " + SAFETY.replace("\n", "\r\n") + "\r\n"])
    proposal = GOOD.replace("\n", "\r")
    job, _ = job_with("simple", [proposal], rules)
    assert (await job.run()).best_agent.instruction == proposal


@pytest.mark.parametrize(
    ("reason", "flag"), [("too_long", "max_chars"), ("missing_passage", "keep")]
)
async def test_a_note_names_the_rule_that_rejected_most_proposals(reason, flag):
    job, _ = job_with("gepa-prompt", [*BAD.values(), BAD[reason], GOOD], rounds=2)
    note = note_on_the_rules(await job.run())
    assert "2 of 4" in note
    assert flag in note


async def test_a_job_whose_proposals_all_break_a_rule_fails_with_the_note():
    job, _ = job_with("simple", [BAD["too_long"]] * 10, rounds=9)
    with pytest.raises(OptimizationFailedError) as failure:
        await job.run()
    assert "10 of 10" in note_on_the_rules(failure.value.partial_result)


async def test_a_checkpoint_brings_in_no_candidate_that_breaks_a_rule(tmp_path):
    config = {"run_dir": str(tmp_path)}
    await optimize("gepa-prompt", context(), agent=seed_agent(instruction=SEED), **config)
    job, _ = job_with("gepa-prompt", [GOOD], config=config)
    assert (await job.run()).best_agent.instruction == GOOD


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"keep": ["Be rude."]}, "in no target"),
        ({"keep": [SAFETY, "Be helpful."], "max_chars": 49}, "take 50 characters"),
        ({"keep": [" \n"]}, "empty"),
        ({"max_chars": 0}, "max_chars"),
        ({"max_chars": True}, "max_chars"),
        ({"max_chars": 22}, "prohibitions .* take 23 characters.* --keep none"),
        ({"feedback": "no"}, "feedback"),
        ({"keep_prohibitions": "no"}, "keep_prohibitions"),
    ],
)
async def test_rules_that_cannot_be_met_are_refused(fields, complaint):
    with pytest.raises(ValueError, match=complaint):
        job_with("simple", [], RewriteRules(**fields))


@pytest.mark.parametrize("fields", [{"guidance": None}, {"keep": [Path("a.txt")]}, {"keep": None}])
async def test_guidance_and_passages_must_be_texts(fields):
    with pytest.raises(TypeError, match="text"):
        RewriteRules(**fields)


async def test_passages_that_overlap_count_once_against_the_limit():
    rules = RewriteRules(keep=["Draft 1", "ft 1 ok", "ok"], max_chars=10)
    job, _ = job_with("simple", ["Draft 1 ok"], rules, seed="ok, Draft 1 ok")
    assert (await job.run()).receipt.unfit_proposals.too_long == 0


async def test_rules_are_a_value():
    assert RewriteRules(keep=SAFETY).keep == (SAFETY,)
    assert pickle.loads(pickle.dumps(RULES)) in {RULES}


async def test_rules_need_a_built_in_optimizer():
    with pytest.raises(ValueError, match="built-in"):
        Job(object(), seed_agent(), ScriptedSampler(), rewrite=RewriteRules())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (None, RULES),
        (RULES, None),
        (RewriteRules(max_chars=60), RewriteRules(max_chars=61)),
        (RewriteRules(), RewriteRules(max_chars=8000)),
        (None, RewriteRules(feedback=False, keep_prohibitions=False)),
    ],
)
async def test_a_folder_refuses_other_rules(first, second, tmp_path):
    await job_with("simple", [GOOD], first, folder=tmp_path)[0].run()
    with pytest.raises(ValueError, match=r"^the rewrite rules changed"):
        await job_with("simple", [GOOD], second, folder=tmp_path)[0].run()


@pytest.mark.parametrize("release", ["63ddc1d", "37fe46f"])
async def test_a_releases_folder_refuses_rules_but_not_empty_ones(release, provider, tmp_path):
    sample = Path(__file__).parents[1] / "samples" / release / "gepa-prompt-finished"
    folder = shutil.copytree(sample, tmp_path / "job")
    with pytest.raises(ValueError, match=r"^the rewrite rules changed"):
        await saved_jobs.job("gepa-prompt", folder, rewrite=RewriteRules()).run()
    await saved_jobs.job("gepa-prompt", folder, rewrite=RewriteRules(feedback=False)).run()
    assert provider.exchanges == []


LIMIT = 50
PASSAGES = {"front": "Greet first.", "billing": "Quote no price.", "example": "Ask for\nthe id."}
WRAPPINGS = ["{}", " {}\n", "```\n{}\n```", "Here:\n```text\n{}\n```", "\n```markdown\n{}", "{}```"]


def texts_in(agent):
    prompts = prompts_of(agent)
    return {"front": prompts.prompt, **prompts.agents, **prompts.skills}


def careless_model(luck):
    """Drops the passage, moves it out of the fence or overruns the limit, each at random."""

    def answer(request):
        asked = request.contents[-1].parts[-1].text
        passage = "".join(re.findall(r"<passage>\n(.*?)\n</passage>", asked, re.DOTALL))
        kept = luck.choice([passage] * 6 + ["", passage.upper()])
        text = f"Draft {len(model.requests)} {kept}".ljust(LIMIT + luck.randint(-6, 2), "!")
        text = luck.choice(["", "", "", passage]) + luck.choice(WRAPPINGS).format(text)
        return reply(text, finish_reason="STOP")

    model = ScriptedModel(script=[answer] * 500)
    return model


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("kind", "targets"),
    [("simple", None), ("simple", ["billing"])]
    + [(kind, targets) for kind in ("gepa-prompt", "gepa-root") for targets in (None, "*")],
)
async def test_no_rewritten_text_breaks_a_rule_across_stops(kind, targets, seed, tmp_path):
    def score(agent, case):
        drafts = sum(map(int, re.findall(r"Draft (\d+)", str(texts_in(agent)))))
        return drafts / (drafts + 1)

    def cancel_at_random(_):
        if luck.random() < 0.03:
            run.request_cancel()

    luck = random.Random(f"{kind}{targets}{seed}")
    seeds = {name: f"{'Too long. ' * 6}{passage}" for name, passage in PASSAGES.items()}
    # The sampler's data has the word "example", so ADK takes this skill to be loaded.
    frontmatter = Frontmatter(name="example", description="Tickets")
    root = seed_agent(
        name="front",
        instruction=seeds["front"],
        tools=[
            SkillToolset(skills=[Skill(frontmatter=frontmatter, instructions=seeds["example"])])
        ],
        sub_agents=[seed_agent(name="billing", instruction=seeds["billing"])],
    )
    size = {"num_iterations": 8} if kind == "simple" else {"max_metric_calls": 45}
    optimizer = optimizer_for(kind, careless_model(luck), **size)
    sampler = ScriptedSampler(score, on_call=cancel_at_random)
    rules = RewriteRules(max_chars=LIMIT, keep=list(PASSAGES.values()))
    if targets != "*":
        owned = ["billing"] if targets else ["front", "example"]
        rules = RewriteRules(max_chars=LIMIT, keep=[PASSAGES[name] for name in owned])
    job = {"targets": targets, "rewrite": rules, "folder": tmp_path, "concurrency": 1}
    results, limit = [], 0
    while not results or results[-1].receipt.run.run_status != "completed":
        run, limit = context(), limit + luck.randint(1, 8)
        try:
            results += [await Job(optimizer, root, sampler, max_total_calls=limit, **job).run(run)]
        except OptimizationStopped as stop:
            results += [stop.partial_result]
        assert len(results) < 40

    agents = [done.best_agent for done in results] + [call.candidate for call in sampler.calls]
    agents += [each.optimized_agent for done in results for each in done.result.optimized_agents]
    rewritten = {item for agent in agents for item in texts_in(agent).items()} - seeds.items()
    assert rewritten
    assert [text for _, text in rewritten if len(text) > LIMIT] == []
    assert [text for name, text in rewritten if PASSAGES[name] not in text] == []
