"""A metric that fails to judge never passes a case."""

import json
import re
import sqlite3
from contextlib import closing

import pytest
from google.adk.evaluation.eval_case import EvalCase
from google.adk.evaluation.evaluator import EvaluationResult
from google.adk.evaluation.safety_evaluator import SafetyEvaluatorV1
from google.adk.evaluation.trajectory_evaluator import TrajectoryEvaluator

from adk_runctx import OptimizationFailedError
from adk_runctx.testing import ScriptedModel, reply
from support import asyncio_only
from support.dependencies import SECRET, Weather, errors_of, sampler_of, verdict
from support.local_eval import said
from support.optimizers import seed_agent
from support.provider import Answer
from support.tickets import ticket_job

pytestmark = [pytest.mark.anyio, asyncio_only]

MATCH, RUBRICS = "final_response_match_v2", "rubric_based_final_response_quality_v1"
BLOCKED = Answer(body={"promptFeedback": {"blockReason": "SAFETY"}})


async def test_a_metric_that_raises_after_the_seed_fails_the_run_by_name(monkeypatch):
    uses = []
    weather = Weather(
        monkeypatch, lambda what, _: what == "metric" and (uses.append(1) or uses[3:])
    )
    with pytest.raises(OptimizationFailedError, match="metric 'strict'") as stop:
        await weather.job(rounds=1).run()
    assert SECRET not in str(stop.value)


async def test_a_metric_that_raises_for_some_cases_errors_them(monkeypatch):
    weather = Weather(monkeypatch, lambda what, case: what == "metric" and case != "a")
    assert errors_of(await weather.job().run()) == {"b": "no_verdict", "c": "no_verdict"}


async def test_a_cut_off_answer_is_not_passed_by_a_metric_that_raises(monkeypatch):
    weather = Weather(monkeypatch, lambda what, case: what == "metric" and case == "b")
    model = ScriptedModel(script=[reply("sunny", finish_reason="MAX_TOKENS")] * 20)
    assert errors_of(await weather.job(seed_agent(model=model)).run()) == {"b": "no_verdict"}


def turn(text, rubric=None):
    """The simulated judge does what the `text` of the turn, or its rubric, says."""
    content = {"text_property": rubric}
    rubrics = [{"rubric_id": "1", "rubric_content": content, "type": "FINAL_RESPONSE_QUALITY"}]
    return {
        "user_content": said(f"SAY_{text}"),
        "final_response": said("ok"),
        "rubrics": rubrics if rubric else None,
    }


def simulated_judge(exchange):
    if exchange.model == "gemini-agent":
        return Answer("ok")
    if rubric := re.search(r"RUBRIC_(\w+)", exchange.text):
        said_to_hold = "yes" if rubric[1] == "yes" else "no"
        head = (
            "Property: Other words" if rubric[1] == "reworded" else f"ID: 1\nProperty: {rubric[0]}"
        )
        return Answer(f"{head}\nRationale: So.\nVerdict: {said_to_hold}")
    word = re.findall(r"SAY_(\w+)", exchange.text)[-1]
    label = Answer(json.dumps({"is_the_agent_response_valid": word, "is_valid": word == "valid"}))
    return {"blocked": BLOCKED, "nonsense": Answer("Hmm"), "nothing": Answer("")}.get(word, label)


def judged(threshold=0.5):
    options = {"judge_model": "gemini-judge", "num_samples": 2}
    return {"threshold": threshold, "judge_model_options": options}


@pytest.fixture
def evaluate(provider, tmp_path):
    """Run a case beside one that works, and return what the receipt has for it."""

    async def evaluate(criteria, turns):
        good = [turn("valid", "RUBRIC_yes" if RUBRICS in criteria else None)]
        cases = [EvalCase(eval_id=i, conversation=c) for i, c in {"a": good, "b": turns}.items()]
        job = ticket_job(sampler=sampler_of(cases, criteria), max_metric_calls=2, folder=tmp_path)
        return (await job.run()).receipt.cases[1]

    provider.answer = simulated_judge
    return evaluate


@pytest.mark.parametrize("word", ["blocked", "nonsense", "nothing"])
async def test_a_turn_with_no_verdict_errors_the_case(evaluate, word):
    assert (await evaluate({MATCH: judged()}, [turn("valid"), turn(word)])).error == "no_verdict"


async def test_an_empty_conversation_among_good_cases_errors_alone(evaluate):
    assert (await evaluate({MATCH: judged()}, [])).error == "no_verdict"


async def test_a_plain_evaluator_that_returns_no_result_has_no_verdict(evaluate, monkeypatch):
    def for_b_nothing(self, actual_invocations, *args, **kwargs):
        is_b = actual_invocations[0].user_content.parts[0].text == "SAY_b"
        return None if is_b else verdict(True, actual_invocations)

    monkeypatch.setattr(TrajectoryEvaluator, "evaluate_invocations", for_b_nothing)
    criteria = {"response_match_score": 0.5, "tool_trajectory_avg_score": 1}
    assert (await evaluate(criteria, [turn("b")])).error == "no_verdict"


async def test_a_judge_with_no_verdict_does_not_leave_it_to_another_metric(evaluate):
    criteria = {"response_match_score": 0.5, MATCH: judged()}
    assert (await evaluate(criteria, [turn("nothing")])).error == "no_verdict"


@pytest.mark.parametrize(("threshold", "error"), [(1, None), (0.5, "no_verdict")])
async def test_a_failure_stands_if_no_missing_verdict_could_change_it(evaluate, threshold, error):
    case = await evaluate({MATCH: judged(threshold)}, [turn("invalid"), turn("nonsense")])
    assert case.error == error


async def test_a_rubric_that_the_judge_rewords_has_no_verdict(evaluate):
    turns = [turn("valid", "RUBRIC_yes"), turn("valid", "RUBRIC_reworded")]
    assert (await evaluate({RUBRICS: judged(1)}, turns)).error == "no_verdict"


async def test_a_vote_that_leaves_a_rubric_out_is_held_again(evaluate, provider):
    def answer(exchange):
        found = simulated_judge(exchange)
        if exchange.model == "gemini-judge" and provider.tally("gemini-judge")[0] > 4:
            return Answer(f"{found.text}\n\nID: 2\nProperty: Is kind\nRationale: So.\nVerdict: yes")
        return found

    provider.answer = answer
    rubrics = [{"rubric_id": "2", "rubric_content": {"text_property": "Is kind"}}]
    case = await evaluate({RUBRICS: judged(1) | {"rubrics": rubrics}}, [turn("b", "RUBRIC_yes")])
    assert case.baseline == 1
    assert provider.tally("gemini-judge")[0] == 8


async def test_a_case_with_no_rubric_is_scored_by_the_other_metrics(evaluate):
    case = await evaluate({"response_match_score": 0.5, RUBRICS: judged()}, [turn("valid")])
    assert case.baseline == 1


async def test_of_two_rubrics_with_one_id_the_one_that_failed_is_kept(evaluate, tmp_path):
    await evaluate({RUBRICS: judged(1)}, [turn("valid", "RUBRIC_no"), turn("valid", "RUBRIC_yes")])
    with closing(sqlite3.connect(tmp_path / "saved_work.sqlite")) as database:
        saved = str(database.execute("SELECT value FROM answers").fetchall())
    assert re.findall(r"RUBRIC_\w+", saved) == ["RUBRIC_no"]


@pytest.mark.parametrize(
    ("metric", "criterion"),
    [
        ("hallucinations_v1", judged()),
        ("safety_v1", 0.5),
        (MATCH, {"threshold": 0.5, "judge_model_options": {"judge_model": "no such model"}}),
    ],
    ids=["unreadable steps", "a hosted metric with no score", "a judge that cannot be built"],
)
async def test_a_metric_that_never_judges_fails_the_run(
    evaluate, provider, monkeypatch, metric, criterion
):
    monkeypatch.setattr(
        SafetyEvaluatorV1, "evaluate_invocations", lambda *_, **__: EvaluationResult()
    )
    provider.answer = lambda _: Answer("ok")
    with pytest.raises(OptimizationFailedError, match=metric):
        await evaluate({"response_match_score": 0.5, metric: criterion}, [turn("valid")])


async def test_a_simulated_users_judge_must_give_its_verdict_on_the_ending(provider):
    scenario = {"starting_prompt": "Hi", "conversation_plan": "Say no more."}
    metric = "per_turn_user_simulator_quality_v1"
    sampler = sampler_of(
        [EvalCase(eval_id="a", conversation_scenario=scenario)], {metric: judged()}
    )
    provider.answer = lambda _: Answer("</finished>")
    with pytest.raises(OptimizationFailedError, match=metric):
        await ticket_job(sampler=sampler, max_metric_calls=1).run()
