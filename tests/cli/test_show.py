"""What is behind a score: `show`, the reasons in `report`, and the page with `--answers`."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import anyio
import pytest
from google.adk.agents import LlmAgent
from google.adk.evaluation.eval_case import EvalCase
from google.adk.evaluation.in_memory_eval_sets_manager import InMemoryEvalSetsManager
from google.adk.optimization.local_eval_sampler import LocalEvalSampler, LocalEvalSamplerConfig

from adk_runctx import Comparison, Job
from adk_runctx._adk.evaluation import local_cases
from adk_runctx._report import page as page_module
from adk_runctx.testing import ScriptedModel
from benchmarks import judged_task
from support import asyncio_only
from support.jobs import World
from support.local_eval import JUDGE, said
from support.optimizers import optimizer_for
from support.pages import MARKUP, Page
from support.provider import Answer

pytestmark = pytest.mark.anyio

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests" / "samples"
BLOCKED = {"candidates": [{"finishReason": "SAFETY"}]}
HOSTILE = f"{MARKUP}\x1b[2J\u202e\nSeed: 1.000"


def sampler_of(ids, criteria=None):
    sets = InMemoryEvalSetsManager()
    sets.create_eval_set("app", "cases")
    for each in ids:
        turn = {"user_content": said(f"Question {each}"), "final_response": said("Right answer")}
        sets.add_eval_case("app", "cases", EvalCase(eval_id=each, conversation=[turn]))
    criteria = criteria or {"response_match_score": 0.8}
    config = LocalEvalSamplerConfig(
        app_name="app", train_eval_set="cases", eval_config={"criteria": criteria}
    )
    return LocalEvalSampler(config, sets)


@pytest.fixture
def compared(provider, tmp_path):
    """Compare an agent that is always right with one that gives these answers, by case."""

    def run(answers, criteria=None, judge=None, tools=(), **settings):
        def answer(exchange):
            if exchange.model == "gemini-judge":
                return Answer(judge(exchange.text))
            if "New text" not in exchange.text or "functionResponse" in exchange.text:
                return Answer("Right answer")
            return next(a for case, a in answers.items() if f"Question {case}" in exchange.text)

        provider.answer = answer
        agents = [
            LlmAgent(name="desk", model="gemini-2.5-flash", instruction=text, tools=list(tools))
            for text in ("Old text", "New text")
        ]
        settings = {"folder": tmp_path / "job"} | settings
        return anyio.run(Comparison(*agents, sampler_of(answers, criteria), **settings).run)

    return run


def test_each_case_that_got_worse_says_why(cli, compared, page_of):
    answers = {
        "fine": Answer("Right answer"),
        "wrong": Answer("Something else"),
        "blocked": Answer(body=BLOCKED),
        "cut": Answer("Ri", cut_off=True),
        "refused": Answer(status=400),
    }
    done = compared(answers)
    report, page = cli("report", "job").out, page_of("job")
    for case, why in {
        "wrong": "failed response_match_score",
        "blocked": "the provider blocked the answer (SAFETY)",
        "cut": "the answer was cut off",
        "refused": "for the candidate: a call of the agent failed with ClientError 400",
    }.items():
        lines = [line for line in report.splitlines() if f" {case} (" in line]
        assert [why in line for line in lines] == [True] * (1 + (case == "refused"))
        assert why in page.text
        assert why.split(": ")[-1] in cli("show", "job", case).out
    assert "4 worse" in report  # A pass that became an error is one of them.
    for private in ("Something else", "Question wrong"):
        assert private not in report + page.text + Path("job/scores.json").read_text()
        assert private in page_of("job", "--answers").text
        assert private in Page(done._repr_html_()).text
    assert "secret" not in cli("show", "job", "refused", "--json").out


def test_show_prints_both_sides_and_makes_no_call(cli, compared, provider):
    compared({"one": Answer("Something else")})
    calls = len(provider.exchanges)
    assert cli("show", "job", "one").out.splitlines() == [
        *("Case one", "", "Baseline: 1.000"),
        *("  input: Question one", "  expected: Right answer", "  answer by desk: Right answer"),
        "  response_match_score: passed with 1.000 (threshold 0.8)",
        *("", "Candidate: 0.000 (failed response_match_score)"),
        *("  input: Question one", "  expected: Right answer", "  answer by desk: Something else"),
        "  response_match_score: failed with 0.000 (threshold 0.8)",
    ]
    assert len(provider.exchanges) == calls


def runs_of(cli, folder, case, *flags):
    sides = json.loads(cli("show", folder, case, "--json", *flags).out)["candidates"]
    return [[run["answers"] for run in side["runs"]] for side in sides]


def test_tool_calls_and_what_a_tool_raised_are_shown(cli, compared):
    def look_up(order: int):
        return {"days": 6 // order}

    calls = {f"n{n}": Answer(tool="look_up", arguments={"order": n}) for n in (2, 0)}
    compared(calls, tools=[look_up])
    assert 'call by desk: look_up {"order": 2} -> {"days": 3}' in cli("show", "job", "n2").out
    shown = cli("show", "job", "n0").out
    assert "by zero" in shown
    assert 'look_up {"order": 0}' in shown
    assert "by zero" not in cli("report", "job").out


def test_answers_that_cannot_be_collected_cost_no_score(compared, monkeypatch, caplog):
    monkeypatch.setattr(local_cases, "answers_of", lambda *_: 1 / 0)
    assert compared({"one": Answer("Right answer")}).receipt.best_score == 1
    assert re.search("answers.*'one'", caplog.text)


def test_a_failed_rubric_comes_with_the_judges_reason(cli, compared):
    def judge(prompt):
        verdict = "no" if "A refund is coming" in prompt else "yes"
        return f"Property: It promises nothing.\nRationale: I read {verdict}.\nVerdict: {verdict}"

    rubric = {"rubric_id": "r", "rubric_content": {"text_property": "It promises nothing."}}
    criteria = {"rubric_based_final_response_quality_v1": JUDGE | {"rubrics": [rubric]}}
    compared({"one": Answer("A refund is coming")}, criteria, judge)
    shown = cli("show", "job", "one").out
    assert "failed rubric: It promises nothing.\n    the judge's reason: I read no." in shown


def test_a_reused_verdict_and_each_repeat_are_told_apart(cli, compared):
    judged = JUDGE | {"judge_model_options": {"judge_model": "gemini-judge", "num_samples": 3}}
    valid = json.dumps({"is_the_agent_response_valid": "valid"})
    criteria = {"final_response_match_v2": judged}
    compared({"one": Answer("Also right")}, criteria, lambda _: valid, repeats=2)
    for runs in runs_of(cli, "job", "one"):
        assert [each["reused_a_verdict"] for each in runs] == [False, True]


def test_answers_stay_text_and_long_ones_are_cut(cli, compared, page_of):
    compared({"hostile": Answer(HOSTILE), "long": Answer("word " * 4000)})
    shown, page = cli("show", "job", "hostile").out, page_of("job", "--answers")
    assert "\x1b" not in shown
    assert "\u202e" not in shown
    assert "\nSeed" not in shown
    assert MARKUP in page.text
    assert runs_of(cli, "job", "hostile")[1][0]["turns"][0]["answer"] == HOSTILE
    assert "[cut: 16,000 more characters]" in cli("show", "job", "long").out


def test_a_page_says_which_answers_it_had_no_room_for(compared, page_of, monkeypatch):
    sizes = [800, 500, 500, 500, 1]
    compared({f"n{number}": Answer("word " * size) for number, size in enumerate(sizes)})
    monkeypatch.setattr(page_module, "_CHARACTERS_OF_ANSWERS", 4900)
    text = page_of("job", "--answers").text
    assert text.count("Question n") == 2
    assert "answers of 3 listed cases" in text


def test_any_candidate_of_a_search_can_be_shown_after_a_resume(cli, project):
    project.edit(project.optimizer, max_metric_calls=70)
    assert cli(*project.arguments("--max-total-calls", 36)).status == 3
    assert cli(*project.arguments("--resume", "--max-total-calls", 1000)).status == 0
    receipt = project.receipt()
    assert cli("show", project.out).out == (project.out / "best_prompt.txt").read_text() + "\n"
    assert len(receipt["candidates"]) > 2
    for row in receipt["candidates"]:
        flags, right = ("--candidate", row["number"]), []
        for case in receipt["cases"]:
            (turn,) = runs_of(cli, project.out, case["id"], *flags)[-1][0]["turns"]
            right.append(turn["answer"] == turn["expected_answer"])
        assert sum(right) / len(right) == pytest.approx(row["score"])


@asyncio_only
async def test_with_no_folder_only_the_seeds_and_the_bests_answers_are_kept():
    judged_task.World.reset(latency=0)
    done = await judged_task.job(size=10, max_metric_calls=50).run()
    assert len(done.receipt.candidates) > 2
    assert len(done._answers) == 2 * 10
    assert Page(done._repr_html_()).text.count("validation ticket") == 10


def test_a_running_job_shows_what_it_has_saved(provider, tmp_path, cli):
    def answer(exchange):
        if "New text" in exchange.text and not (tmp_path / "copy").exists():
            shutil.copytree(tmp_path / "job", tmp_path / "copy")  # as a kill would leave it
        return Answer("Something else")

    provider.answer = answer
    seed = LlmAgent(name="desk", model="gemini-2.5-flash", instruction="Old text")
    optimizer = optimizer_for("gepa-prompt", ScriptedModel(script=["New text"] * 9))
    anyio.run(Job(optimizer, seed, sampler_of(["one"]), folder=tmp_path / "job").run)
    before = {path.name: path.read_bytes() for path in (tmp_path / "copy").iterdir()}
    assert "answer by desk: Something else" in cli("show", "copy", "one").out
    assert {path.name: path.read_bytes() for path in (tmp_path / "copy").iterdir()} == before


@asyncio_only
async def test_another_sampler_has_scores_alone(cli, tmp_path):
    done = await World("gepa-prompt", tmp_path / "job").job().run()
    assert cli("show", "job", done.receipt.cases[0].id).out.count("was not saved") == 2


def test_an_older_folder_shows_what_it_holds(cli, finished_project):
    """It has no table of answers, but the data that GEPA asked for."""
    with closing(sqlite3.connect(finished_project.out / "saved_work.sqlite")) as database:
        database.execute("DROP TABLE answers")
    seed, best = cli("show", finished_project.out, "validation_2").out.split("\nBest")
    assert "was not saved" in seed
    assert "answer: accounts" in best


@pytest.mark.parametrize("folder", ["run-v1", "job-v1", "63ddc1d/simple-finished"])
def test_a_released_folder_shows_its_prompt(cli, folder):
    prompt = (SAMPLES / folder / "best_prompt.txt").read_text()
    assert json.loads(cli("show", SAMPLES / folder, "--json").out)["prompts"] == {"root": prompt}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["validaton_2"], "did you mean 'validation_2'?"),
        (["--candidate", "9"], "candidate 9"),
        (["--candidate", "-1"], "--candidate"),
    ],
)
def test_what_is_not_there_is_named(cli, finished_project, arguments, words):
    done = cli("show", finished_project.out, *arguments)
    assert done.status == 2
    assert words in done.err


def test_an_empty_answer_is_put_in_words(cli, compared, page_of):
    compared({"one": Answer("")})
    assert "empty" in cli("show", "job", "one").out
    assert "(empty)" in page_of("job", "--answers").text
