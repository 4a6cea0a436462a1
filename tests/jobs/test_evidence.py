"""A gain counts only cases that are independent, and that the candidate's search never saw."""

import pytest
from google.adk.agents import LlmAgent
from google.adk.evaluation.eval_case import EvalCase
from google.adk.evaluation.in_memory_eval_sets_manager import InMemoryEvalSetsManager
from google.adk.models.base_llm import BaseLlm
from google.adk.optimization.local_eval_sampler import LocalEvalSampler, LocalEvalSamplerConfig

from adk_runctx import Comparison, Job, with_prompts
from adk_runctx.testing import ScriptedModel, ScriptedSampler, reply
from support import asyncio_only
from support.jobs import failure
from support.local_eval import said
from support.optimizers import optimizer_for, request, seed_agent

pytestmark = [pytest.mark.anyio, asyncio_only]

SEARCHED = [f"s{number}" for number in range(12)]
NEW = [f"n{number}" for number in range(10)]


class KnowsWhatItIsTold(BaseLlm):
    """A simulated model that answers "yes" to the questions that its instruction names."""

    model: str = "simulated"

    async def generate_content_async(self, llm_request, stream=False):
        question = llm_request.contents[-1].parts[0].text
        yield reply("yes" if question in llm_request.config.system_instruction else "no")


def sampler_of(questions, states=None):
    sets = InMemoryEvalSetsManager()
    sets.create_eval_set("app", "cases")
    for number, question in enumerate(questions):
        turn = {"user_content": said(question), "final_response": said("yes")}
        session = states and {"app_name": "app", "user_id": "user", "state": states[number]}
        case = EvalCase(eval_id=f"c{number}", conversation=[turn], session_input=session)
        sets.add_eval_case("app", "cases", case)
    criteria = {"criteria": {"response_match_score": 1}}
    config = LocalEvalSamplerConfig(app_name="app", train_eval_set="cases", eval_config=criteria)
    return LocalEvalSampler(config, sets)


def sides(*instructions):
    return [LlmAgent(name="a", model=KnowsWhatItIsTold(), instruction=i) for i in instructions]


async def test_nine_copies_of_one_question_count_as_one_case():
    sampler = sampler_of(["Q1"] * 9 + ["Q2", "Q3", "Q4"])
    receipt = (await Comparison(*sides("None.", "Q1"), sampler).run()).receipt
    assert receipt.gain.cases == 4
    assert receipt.gain.difference == 0.25
    assert receipt.gain.verdict == "unclear"
    assert any("8 of the cases are copies" in note for note in receipt.notes)


async def test_one_question_in_different_states_is_different_cases():
    sampler = sampler_of(["Q1"] * 3, [{"plan": "free"}, {"plan": "paid"}, {"plan": "free"}])
    assert (await Comparison(*sides("None.", "Q1"), sampler).run()).receipt.gain.cases == 2


async def test_a_lucky_run_on_scores_up_to_100_is_not_better():
    sampler = ScriptedSampler(lambda agent, _: int(agent.instruction), validation=NEW)
    done = await Comparison(
        seed_agent(instruction="90"), seed_agent(instruction="100"), sampler
    ).run()
    assert done.receipt.gain.difference == pytest.approx(10)
    assert done.receipt.gain.verdict == "unclear"


def passes_after_a_rewrite(agent, case):
    return float(agent.instruction.count("Draft"))


async def search(folder, seed=None, validation=SEARCHED):
    sampler = ScriptedSampler(passes_after_a_rewrite, validation=validation)
    optimizer = optimizer_for("gepa-prompt", ScriptedModel(), max_metric_calls=20)
    return await Job(optimizer, seed or seed_agent(), sampler, folder=folder).run()


async def compare(candidate, cases, baseline=None):
    sampler = ScriptedSampler(passes_after_a_rewrite, validation=cases)
    return (await Comparison(baseline or seed_agent(), candidate, sampler).run()).receipt


@pytest.mark.parametrize("source", ["folder", "file", "later job", "result"])
async def test_a_comparison_leaves_out_what_the_search_saw(source, tmp_path):
    candidate = (await search(tmp_path / "first")).best_agent
    if source != "result":
        name = "first/best_prompt.txt" if source == "file" else "first"
        candidate = with_prompts(seed_agent(), tmp_path / name)
    if source == "later job":
        await search(tmp_path / "second", candidate, validation=["other"])
        candidate = with_prompts(seed_agent(), tmp_path / "second")

    partly_new = await compare(candidate, ["t1", *SEARCHED, *NEW])
    assert partly_new.gain.cases == len(NEW)
    assert partly_new.gain.verdict == "better"
    assert any("seen 13 of these 23" in note for note in partly_new.notes)

    all_seen = await compare(candidate, SEARCHED)
    assert all_seen.gain.cases == len(SEARCHED)
    assert all_seen.gain.verdict == "unclear"
    assert any("seen all 12" in note for note in all_seen.notes)


async def test_cases_that_only_the_baselines_search_saw_stay_in_the_gain(tmp_path):
    receipt = await compare(seed_agent(), SEARCHED, baseline=(await search(tmp_path)).best_agent)
    assert receipt.gain.verdict == "worse"
    assert any("flatter the baseline" in note for note in receipt.notes)


async def test_a_search_does_not_mark_the_callers_seed(tmp_path):
    seed = seed_agent(instruction="Draft 9")
    await search(tmp_path, seed)
    assert (await compare(seed, SEARCHED)).gain.verdict == "better"


async def test_tokens_are_compared_on_the_cases_that_both_sides_finished():
    def answer(asked):
        prompt, case = asked.contents[0].parts[0].text.split()
        if case == "large" and prompt == "long":
            raise failure(400)
        return reply("ok", tokens=5000 if case == "large" else {"short": 100, "long": 120}[prompt])

    async def score(agent, case):
        async for _ in agent.canonical_model.generate_content_async(
            request(f"{agent.instruction} {case}")
        ):
            pass
        return 1

    llm = ScriptedModel(script=[answer] * 20)
    agents = [seed_agent(instruction=each, model=llm) for each in ("short", "long")]
    sampler = ScriptedSampler(score, validation=["a", "b", "large"])
    tokens = (await Comparison(*agents, sampler).run()).receipt.agent_tokens_per_case
    assert tokens.baseline == 100
    assert tokens.best == 120
