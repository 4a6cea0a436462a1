"""The same cases and metrics score alike, whether a sampler config or `cases` names them."""

import pytest
from google.adk.evaluation.local_eval_sets_manager import LocalEvalSetsManager
from google.adk.optimization.local_eval_sampler import LocalEvalSampler, LocalEvalSamplerConfig

from adk_runctx import Comparison, load_project
from adk_runctx._adk.evaluation.fingerprint import cases_digest, criteria_digest
from adk_runctx._cases.origin import samplers_for
from adk_runctx._folder.setup import Setup
from support.local_eval import said
from support.provider import Answer

pytestmark = pytest.mark.anyio

WORDS, TOOLS = "response_match_score", "tool_trajectory_avg_score"
RUBRICS = "rubric_based_final_response_quality_v1"
RUBRIC = {"rubric_id": "kind", "rubric_content": {"text_property": "Is kind."}}
TURNS = [
    {"name": "right", "data": [{"query": "a", "reference": "Hello"}]},
    {"name": "wrong", "data": [{"query": "b", "reference": "Bye"}]},
    {"name": "partly", "data": [{"query": "c"}, {"query": "d", "reference": "Hello"}]},
    {"name": "tools", "data": [{"query": "e", "expected_tool_use": []}]},
    {"name": "nothing", "data": [{"query": "f"}]},
]
UNTYPED = {
    "eval_set_id": "train",
    "eval_cases": [
        {"eval_id": "kind", "conversation": [{"user_content": said("Hi")}], "rubrics": [RUBRIC]}
    ],
}


def answer(exchange):
    verdict = "ID: kind\nProperty: Is kind.\nRationale: So.\nVerdict: yes\n"
    return Answer(verdict if "Is kind." in exchange.text else "Hello")


@pytest.fixture
def with_cases(folder, provider):
    provider.answer = answer

    def make(cases, criteria):
        made = folder()
        made.config |= {"validation_eval_set": None, "eval_config": {"criteria": criteria}}
        made.write("train.evalset.json", cases)
        made.write("test_config.json", made.config["eval_config"])
        return made

    return make


@pytest.mark.parametrize(
    ("cases", "criteria", "scores"),
    [
        (TURNS, {WORDS: 0.8, TOOLS: 1}, {"right": 1, "wrong": 0, "partly": 1, "tools": 1}),
        (TURNS, {TOOLS: 1}, {"tools": 1}),
        (TURNS, {"exact_match": 1}, {"right": 1, "wrong": 0, "partly": 1}),
        (UNTYPED, {RUBRICS: 1}, {"kind": 1}),
    ],
)
async def test_both_ways_give_the_same_scores_for_the_same_calls(
    with_cases, provider, cases, criteria, scores
):
    made, calls = with_cases(cases, criteria), []
    for project in (await made.load(), await load_project(made.path, cases="train")):
        assert (await project.sampler.sample_and_score(project.agent)).scores == scores
        calls.append(len(provider.exchanges))
        provider.exchanges.clear()
    assert calls[0] == calls[1]


async def test_a_job_refuses_a_configs_cases_with_nothing_to_check(with_cases, provider, caplog):
    project = await with_cases(TURNS[-1:], {WORDS: 0.8}).load()
    assert "anything to check" in caplog.text
    with pytest.raises(ValueError, match="anything to check"):
        await Comparison(project.agent, project.agent, project.sampler).run()
    assert provider.exchanges == []


@pytest.mark.parametrize(
    ("cases", "criteria"),
    [
        (TURNS, {WORDS: 0.8, TOOLS: 1}),
        (TURNS[-1:], {TOOLS: 1}),
        (UNTYPED, {WORDS: 0.8, RUBRICS: {"threshold": 1}}),
    ],
)
async def test_a_released_folder_keeps_adks_own_cases_and_scoring(with_cases, cases, criteria):
    made = with_cases(cases, criteria)
    project = await made.load()
    kept = samplers_for(Setup(borrows_models=False), project.sampler, None, project.agent).sampler
    manager = LocalEvalSetsManager(str(made.path.parent))
    stock = LocalEvalSampler(LocalEvalSamplerConfig(**made.config), manager)
    assert criteria_digest(kept) == criteria_digest(stock)
    assert cases_digest(kept, "validation") == cases_digest(stock, "validation")
    ours, adks = [await each.sample_and_score(project.agent) for each in (kept, stock)]
    assert ours.scores == adks.scores
