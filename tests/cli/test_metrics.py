"""Scores mean what the user means. The simulated agent answers with its input, or calls it."""

import asyncio
import csv
import functools
import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from adk_runctx import Comparison, OptimizationFailedError, load_project
from adk_runctx._adk.evaluation.turn_data import TurnData, set_turn_data
from adk_runctx._adk.metering.samplers import local_eval_cases
from adk_runctx._folder.database import Database
from adk_runctx._folder.setup import Setup
from support.desk import receipt_in
from support.local_eval import local_sampler
from support.manual import blocks
from support.provider import Answer

MATCH, WORDS = "final_response_match_v2", "response_match_score"
AGENT = """
from google.adk.agents import LlmAgent

def find(city: str) -> str:
    return "found"

root_agent = LlmAgent(name="echo", model="gemini-2.5-flash", instruction="Echo.", tools=[find])
"""
COMPARE = "compare", "echo", "--cases", "cases.csv", "--output-dir", "out", "--concurrency", "1"
BOOKING = '{"day": "Monday", "time": null, "people": 2}'
ONE_WRONG = '```json\n{"people":2.0,"time":null,"day":"Friday"}\n```'


def verdict(word):
    return json.dumps({"is_the_agent_response_valid": word})


@pytest.fixture(autouse=True)
def models(provider, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("echo").mkdir()
    Path("echo/agent.py").write_text(AGENT)
    provider.judged, provider.reflections = [], []
    provider.judge = lambda answer: verdict("valid" if "right" in answer else "invalid")

    def answer(exchange):
        text = exchange.body["contents"][-1]["parts"][0].get("text", "done")
        if "systemInstruction" in exchange.body:
            is_a_call = text.startswith("find")
            return Answer(tool="find", arguments={"city": text}) if is_a_call else Answer(text)
        if not (judged := re.findall(r'"(?:Agent|Reference) response": (.*),', text)[-2:]):
            provider.reflections.append(text)
            return Answer("```\nEcho it.\n```")
        provider.judged.append(tuple(judged))
        return Answer(provider.judge(judged[0]))

    provider.answer = answer
    return provider


def write_rows(*rows):
    with Path("cases.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("input", "expected"), *rows])


def write_conversations(*conversations):
    data = [[{"query": q, "reference": r} for q, r in turns] for turns in conversations]
    named = [{"name": f"c{number}", "data": turns} for number, turns in enumerate(data)]
    Path("turns.evalset.json").write_text(json.dumps(named))
    return "turns.evalset.json"


def load(cases="cases.csv", **options):
    return asyncio.run(load_project("echo", cases=cases, **options))


def scores_of(project):
    sampled = asyncio.run(project.sampler.sample_and_score(project.agent))
    return [score for _, score in sorted(sampled.scores.items())]


def compared(project, **settings):
    return asyncio.run(Comparison(project.agent, project.agent, project.sampler, **settings).run())


def with_data(project, **data):
    ids = project.sampler.get_validation_example_ids()
    for case in local_eval_cases(project.sampler, "validation", ids):
        set_turn_data(case.conversation[0], TurnData(**data))
    return project


def test_field_match_gives_partial_credit_and_show_names_the_field(cli):
    write_rows((ONE_WRONG, BOOKING))
    done = cli(*COMPARE, "--metric", "field_match")
    assert "the candidate scored 67% on 1 case" in done.out
    shown = cli("show", "out", "row_2").out
    assert "field_match: scored 0.667\n    reason: fields that differ: day\n" in shown


@pytest.mark.parametrize(
    ("metrics", "scores"),
    [
        ({"field_match": None}, [1, 2 / 3, 1, 0]),
        ({"field_match": 0.6}, [1, 1, 1, 0]),
        ({"field_match": 1}, [1, 0, 1, 0]),
        ({"exact_match": None}, [1, 0, 0, 0]),
        ({"field_match": None, (lambda: 0.8): None}, [0.8, 2 / 3, 0.8, 0]),
    ],
)
def test_a_case_has_the_lowest_score_and_a_threshold_makes_it_pass_or_fail(metrics, scores):
    answers = f"`{BOOKING}`", ONE_WRONG, BOOKING.replace("}", ', "more": 1}'), "Monday"
    write_rows(*((answer, BOOKING) for answer in answers))
    assert scores_of(load(metrics=metrics)) == scores


@pytest.mark.parametrize("metric", ["field_match", "exact_match"])
def test_feedback_names_the_field(cli, models, metric):
    write_rows((ONE_WRONG, BOOKING))
    assert cli("optimize", *COMPARE[1:], "--metric", metric, "--rounds", 1).status == 0
    assert 'Reason: "fields that differ: day"' in models.reflections[0]


def test_a_perfect_score_ends_a_search_with_partial_credit(cli, models):
    write_rows((BOOKING, BOOKING))
    done = cli("optimize", *COMPARE[1:], "--metric", "field_match")
    assert "The seed scored 100%" in done.out
    assert len(models.exchanges) == 1


def test_partial_credit_skips_no_judge_and_hides_no_missing_verdict(models):
    write_rows(("right", "a"), ("wrong", "b"), ("garbled", "c"), ("zero", "d"))
    judge = models.judge
    models.judge = lambda answer: "?" if answer == "garbled" else judge(answer)
    project = load(metrics=[MATCH, lambda answer: 0 if answer == "zero" else 0.5])
    rows = {row.id: (row.best, row.error) for row in compared(project).receipt.cases}
    assert rows == {
        "row_2": (0.5, None),
        "row_3": (0, None),
        "row_4": (0, "no_verdict"),
        "row_5": (0, None),
    }
    assert "zero" not in dict(models.judged)


@pytest.mark.parametrize(
    ("metrics", "asked"),
    [
        (None, {"right, red"}),
        ([MATCH], {"**Red**", "blue", "right, red", "BLUE"}),
        ([MATCH, "exact_match"], {"**Red**", "BLUE"}),
    ],
)
def test_the_judge_is_asked_only_what_is_open_unless_the_user_named_it(models, metrics, asked):
    write_rows(("**Red**", "red"), ("blue", "red"), ("right, red", "red"), ("BLUE", "blue"))
    with Path("cases.csv").open("a") as file:
        file.write("Blue,blue\n" * (metrics is None))
    rows = compared(load(metrics=metrics)).receipt.cases
    assert set(dict(models.judged)) == asked
    if metrics is None:
        assert {row.id[-1] for row in rows if not row.best} == {"3"}


@pytest.mark.parametrize("metrics", [None, [MATCH], {WORDS: 0.5}, {"exact_match": 0.5}])
def test_one_wrong_turn_fails_a_conversation(metrics):
    right = "right", "right"
    cases = write_conversations([right, ("no", "yes")], [right, right])
    assert scores_of(load(cases, metrics=metrics)) == [0, 1]


def test_a_failed_turn_stands_though_another_has_no_verdict(models):
    models.judge = lambda answer: "?" if answer == "garbled" else verdict("invalid")
    cases = write_conversations([("no", "yes"), ("garbled", "yes")])
    (row,) = compared(load(cases, metrics=[MATCH])).receipt.cases
    assert (row.best, row.error) == (0, None)


@pytest.mark.parametrize("form", ["<think>{}</think>{}", "{}\n</think>\n{}"])
def test_a_draft_verdict_in_a_judges_thinking_does_not_count(models, form):
    models.judge = lambda _: form.format(verdict("invalid"), verdict("valid"))
    write_rows(("a", "b"))
    project = load()
    assert scores_of(project) == [1]
    by_hand = Comparison(project.agent, project.agent, local_sampler(1))
    assert asyncio.run(by_hand.run()).receipt.best_score == 1


@pytest.mark.parametrize("metric", [None, "exact_match", WORDS])
def test_any_of_several_answers_is_right(cli, models, metric):
    write_rows(("new york", "NYC"), ("Boston", "NYC"))
    project = with_data(load(metrics=metric), any_of=("NYC", "New York"))
    assert scores_of(project) == [1, 0]
    assert all('"NYC" or "New York"' in reference for _, reference in models.judged)
    compared(project, folder="out")
    assert "expected: NYC\n  also right: New York" in cli("show", "out", "row_3").out


@pytest.mark.parametrize("metric", [None, "tool_parameter_match"])
def test_names_alone_check_the_calls_and_not_their_arguments(metric):
    calls = [{"tool_name": "find", "tool_input": {"city": "Rome"}}]
    rows = [{"input": text, "expected_tool_use": calls} for text in ("find Oslo", "no call")]
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, rows)))
    project = load("cases.jsonl", metrics=metric)
    assert scores_of(project) == [0, 0]
    assert scores_of(with_data(project, has_tool_names_only=True)) == [1, 0]


def test_a_function_gets_what_it_names():
    async def check(input, answer, expected, tool_calls, row, most):
        seen.append((input, answer, expected, tool_calls, row.pop("id")))
        return most

    write_rows(("find Oslo", "4"))
    seen, project = [], load(metrics=functools.partial(check, most=0.25))
    with_data(project, row={"id": 7}, expected=4)
    assert scores_of(project) == scores_of(project) == [0.25]
    calls = [{"name": "find", "args": {"city": "find Oslo"}}]
    assert seen == [("find Oslo", "done", 4, calls, 7)] * 2


def test_the_tutorials_function_scores_and_its_file_is_checked_on_a_resume(cli):
    (source,) = blocks("score.md", "py")
    Path("checks.py").write_text(source)
    write_rows(("billing", "billing"), ("billing or repairs", "billing"))
    command = *COMPARE, "--metric", "checks.py:names_one_team", "--resume"
    assert "scored 50%" in cli(*command).out
    assert "reason: it names 2 teams" in cli("show", "out", "row_3").out
    Path("checks.py").write_text(source.replace("it names", "names"))
    refused = cli(*command)
    assert (refused.status, "checks.py changed" in refused.err) == (2, True)


def test_a_config_names_a_function_beside_it_and_null_is_the_default_threshold():
    Path("echo/checks.py").write_text("from .agent import find\ndef half(): return 0.5")
    write_rows((ONE_WRONG, BOOKING))
    config = {"app_name": "echo", "train_eval_set": "../cases.csv"}
    for criteria, score in (({"checks.py:half": None}, 0.5), ({"field_match": None}, 2 / 3)):
        config["eval_config"] = {"criteria": criteria}
        Path("echo/sampler.json").write_text(json.dumps(config))
        assert scores_of(asyncio.run(load_project("echo", "echo/sampler.json"))) == [score]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("{}['key']", "line 2, in check"),
        ("next(iter([]))", "StopIteration"),
        ("None", "returned None"),
        ("(2, 'great')", "returned (2, 'great')"),
    ],
)
def test_a_function_that_fails_stops_the_run_which_then_resumes(cli, models, mistake, words):
    source = "def check(answer):\n    return {} if answer == 'c' else True\n"
    Path("checks.py").write_text(source.format(mistake))
    write_rows(*zip("abcd", "abcd", strict=True))
    command = *COMPARE, "--metric", "exact_match", "--metric", "checks.py:check", "--resume"
    done = cli(*command)
    assert (done.status, words in done.err, len(models.exchanges)) == (1, True, 5)
    Path("checks.py").write_text(source.format("False"))
    resume = re.search(r"To resume +adk-runctx (.*)", done.out)[1]
    assert cli(*shlex.split(resume)).status == 0
    assert (receipt_in()["best_score"], len(models.exchanges)) == (0.75, 8 + 1)


def write_objects(*rows):
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "cases.jsonl"


@pytest.mark.parametrize("column", ["expected", "ideal"])
def test_a_very_small_or_large_number_matches(column):
    rows = [{"input": text, column: float(text)} for text in ("0.00001", "10000000000000000")]
    assert scores_of(load(write_objects(*rows), metrics=["exact_match"])) == [1, 1]


@pytest.mark.parametrize(("metric", "if_wrong"), [("exact_match", 0), ("field_match", 0.5)])
def test_a_cell_equals_what_it_spells_and_a_blank_one_nothing(metric, if_wrong):
    right = [("0.0000001", "0.0000001"), ("1e3", "1,000"), ("0.00001", "1e-05"), ("null", "null")]
    right += [("null", ""), ('""', ""), ("[]", ""), (None, "")]
    wrong = [("7", ""), ("0", ""), ("false", ""), ("null", "0"), ("1e999999999", "1"), (None, "1")]
    for pairs, score in ((right, 1), (wrong, if_wrong)):
        rows = [('{"a": "x"' + (f', "b": {b}}}' if b else "}"), "x", cell) for b, cell in pairs]
        with Path("cases.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("input", "a", "b"), *rows])
        project = load(metrics=[metric], columns={"expected": ["a", "b"]})
        assert scores_of(project) == [score] * len(pairs)


@pytest.mark.parametrize("columns", [["parts", "role"], "whole"])
def test_an_expected_object_may_have_a_field_named_parts(columns):
    fields = {"parts": [{"name": "bolt"}], "role": "x"} | ({"n": 2} if columns == "whole" else {})
    cases = write_objects({"input": json.dumps(fields), "whole": fields, **fields})
    assert scores_of(load(cases, metrics=["exact_match"], columns={"expected": columns})) == [1]


def test_show_and_the_rewriter_get_the_last_earlier_messages(cli, models):
    history = [{"role": ("user", "assistant")[n % 2], "content": f"m{n}"} for n in range(8)]
    cases = write_objects({"history": history, "input": "Who?", "expected": "Ada"})
    options = "--metric", "exact_match", "--rounds", "1", "--output-dir", "out"
    cli("optimize", "echo", "--cases", cases, *options)
    assert 'Earlier: "user: m6"\nEarlier: "agent: m7"\nInput: "Who?"' in models.reflections[0]
    shown = cli("show", "out", "row_1").out
    assert ("user: m2" in shown, "m1" in shown) == (True, False)


def test_in_python_the_functions_error_is_a_cause():
    write_rows(("a", "a"))
    project = load(metrics=[lambda: 1 / 0])
    with pytest.raises(OptimizationFailedError) as stop:
        compared(project)
    assert isinstance(stop.value.__cause__.__cause__, ZeroDivisionError)
    with pytest.raises(Exception, match="gave no score"):
        scores_of(project)


@pytest.mark.parametrize(
    ("metrics", "words"),
    [
        (["field_match"], "that of 'row_2' is not"),
        (["exact_match=0"], "no answer can fail exact_match"),
        (["exact_match", f"{WORDS}=0"], f"no answer can fail {WORDS}"),
        (["response_evaluation_score"], "--metric response_evaluation_score=4"),
        (["checks.py:good=0"], "no answer can fail good"),
        (["checks.py:good=2"], "can reach"),
        (["checks.py"], "checks.py:FUNCTION"),
        (["other.py:good"], "no file other.py"),
        (["checks.py:god"], "did you mean 'good'?"),
        (["checks.py:bad"], "cannot be given 'output'"),
        (["broken.py:good"], "ModuleNotFoundError"),
    ],
)
def test_a_bad_metric_is_refused_before_anything_is_spent(cli, models, metrics, words):
    Path("checks.py").write_text("def good(): ...\ndef bad(output): ...")
    Path("broken.py").write_text("import nothing_of_this_name")
    write_rows(("a", "a"))
    done = cli(*COMPARE, *(word for each in metrics for word in ("--metric", each)))
    assert (done.status, words in done.err, models.exchanges) == (2, True, [])


def test_a_released_comparison_is_scored_again_for_free_once_it_grows(cli, models):
    write_rows(("4.0", "4"), ("5", "5"))
    command = *COMPARE, "--metric", "exact_match", "--resume"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("adk_runctx._adk.evaluation.own_metrics.is_equal", lambda a, b, _: a == b)
        cli(*command)
    database = Database(Path("out/saved_work.sqlite"))
    database.put_setup(Setup(borrows_models=False))
    database.close()
    for flags, score, calls in (([], 0.5, 4), (["--repeats", 2], 1, 8), (["--repeats", 2], 1, 8)):
        assert cli(*command, *flags).status == 0
        assert (receipt_in()["best_score"], len(models.exchanges)) == (score, calls)


def test_a_function_given_in_python_has_its_file_checked_too():
    write_rows(("a", "a"))

    def run(source):
        Path("checks.py").write_text(source)
        compared(load(metrics=[runpy.run_path("checks.py")["check"]]), folder="out")

    run("def check(): return True")
    with pytest.raises(ValueError, match=r"checks\.py changed"):
        run("def check(): return False")


def test_an_earlier_message_is_cut_and_stays_text(cli, models):
    history = [{"role": "user", "content": "<script>alert(1)</script>" + "long " * 5000}]
    cases = write_objects({"history": history, "input": "Who?", "expected": "Ada"})
    options = "--metric", "exact_match", "--rounds", "1", "--output-dir", "out"
    cli("optimize", "echo", "--cases", cases, *options)
    cli("report", "out", "--answers", "--html", "page.html")
    page = Path("page.html").read_text()
    for text in (models.reflections[0], cli("show", "out", "row_1").out, page):
        assert "alert(1)" in text
        assert "long " * 1000 not in text
    assert "<script>alert" not in page


def test_a_draft_verdict_in_a_part_that_is_marked_as_a_thought_does_not_count(models):
    parts = [{"text": verdict("invalid"), "thought": True}, {"text": verdict("valid")}]
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}
    judged, usual = Answer(body={"candidates": [candidate]}), models.answer
    models.answer = lambda sent: usual(sent) if "systemInstruction" in sent.body else judged
    write_rows(("a", "b"))
    assert scores_of(load()) == [1]
