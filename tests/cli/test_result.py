"""What a result says: which scores lead, what they do not show, and what to run next."""

import json
import re
import shutil
from pathlib import Path

import anyio
import pytest
from google.adk.agents import LlmAgent

from adk_runctx import Comparison, Job, OptimizationCancelledError
from adk_runctx.testing import ScriptedModel, ScriptedSampler
from support import context
from support.command import json_report, printed_arguments, report, resume_arguments
from support.jobs import World
from support.optimizers import SEED, optimizer_for, seed_agent
from support.pages import Page

pytestmark = pytest.mark.anyio

SUPPORT_AGENT = Path(__file__).parents[2] / "examples" / "support_agent"
IDS = [f"case_{number}" for number in range(12)]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job_with_a_test(score):
    return World("gepa-prompt", "job").job(
        test=ScriptedSampler(score, validation=IDS), concurrency=1
    )


async def compared(score, **arguments):
    sampler = ScriptedSampler(
        lambda agent, case: score(agent.instruction != SEED, case), validation=IDS
    )
    await Comparison(
        seed_agent(), seed_agent(instruction="New"), sampler, folder="job", **arguments
    ).run()
    return report("job").out


async def test_every_result_leads_with_the_test(cli, page_of):
    done = await job_with_a_test(lambda agent, _: float(agent.instruction == "Draft 0")).run()
    for text in report("job").out, page_of("job").text, Page(done._repr_html_()).text:
        assert text.count("Worse:") == 1
        assert text.index("of 12 test cases") < text.index("2 validation cases")
        assert "case_11" in text
    findings = json_report("job")["findings"]
    assert findings["result"]["verdict"] == "worse"
    assert [case["id"] for case in findings["case_groups"]["worse"]] == IDS
    shown = json.loads(cli("show", "job", "case_3", "--json").out)
    assert [side["score"] for side in shown["candidates"]] == [1, 0]


async def test_an_unfinished_test_has_no_verdict():
    run = context()

    def score(agent, case):
        if case == "case_10":
            run.request_cancel()
        return float(agent.instruction != "Draft 0")

    with pytest.raises(OptimizationCancelledError):
        await job_with_a_test(score).run(run)
    assert re.match(r"Unfinished.*\(10 of 12\)", report("job").out)
    assert json_report("job")["findings"]["result"]["verdict"] == "unfinished"


def test_the_printed_command_tests_a_winner_with_the_same_metric(cli):
    agent = shutil.copytree(SUPPORT_AGENT, "support_agent")
    header, *rows = (SUPPORT_AGENT / "cases.csv").read_text().splitlines()
    for name, part in ("cases.csv", rows[:14]), ("new.csv", rows[14:20]):
        Path(name).write_text("\n".join([header, *part]))
    done = cli("optimize", agent, "--cases", "cases.csv", "--metric=exact_match", "--rounds", "4")
    assert done.out.startswith("Untested")
    assert cli(*printed_arguments(done.out, "--html")).status == 0
    words = printed_arguments(done.out.replace("NEW_CASES", "new.csv"), "new.csv")
    assert "--metric=exact_match" in words
    assert "of 6 cases" in cli(*words).out


def test_the_advised_limit_buys_a_candidate(cli, project):
    project.edit(project.optimizer, max_metric_calls=200)
    done = cli(*project.arguments("--max-total-tokens", "6000"))
    for _ in range(2):
        before = len(project.receipt()["candidates"])
        done = cli(*resume_arguments(done.out))
        assert len(project.receipt()["candidates"]) > before
        if done.status == 0:
            break


async def test_an_unclear_comparison_says_how_many_cases_would_settle_it():
    text = await compared(lambda is_new, case: float(case in IDS[: 6 + 2 * is_new]))
    assert text.startswith("Unclear")
    assert "not mean equal" in text
    assert 30 < int(re.search(r"About (\d+) cases", text)[1]) < 100
    assert "few cases" in text


async def test_a_tie_with_a_wide_interval_is_not_called_equal():
    text = await compared(lambda is_new, case: float((case in IDS[:6]) == is_new))
    assert "+0 points" in text
    assert "not mean equal" in text


async def test_a_gain_on_cases_that_the_search_saw_is_explained_in_the_headline():
    optimizer = optimizer_for("gepa-prompt", ScriptedModel(script=["New"]), max_metric_calls=50)
    sampler = ScriptedSampler(lambda agent, _: float(agent.instruction != SEED), validation=IDS)
    winner = (await Job(optimizer, seed_agent(), sampler).run()).best_agent
    await Comparison(seed_agent(), winner, sampler, folder="job").run()
    headline = report("job").out.split("\n\n")[0]
    assert headline.startswith("Unclear")
    assert "saw all of these cases" in headline


async def test_a_seed_that_wins_with_simple_has_one_score(page_of):
    optimizer = optimizer_for("simple", ScriptedModel(script=["New"] * 9))
    sampler = ScriptedSampler(lambda _, case: float(case not in IDS[:3]), validation=IDS)
    await Job(optimizer, seed_agent(), sampler, folder="job").run()
    assert "The seed passed 75% of 12 validation cases" in report("job").out
    assert "Case Seed case_0 failed" in page_of("job").text


async def test_a_comparison_names_each_agents_prompt_and_numbers_no_candidate(cli, page_of):
    tree = seed_agent(sub_agents=[LlmAgent(name="helper", instruction="Help.")])
    sampler = ScriptedSampler(lambda *_: 1.0, validation=IDS)
    await Comparison(tree, tree, sampler, folder="job").run()
    text = page_of("job").text
    assert f"The prompt of {tree.name}" in text
    assert text.count("Help.") == 1
    assert "Candidate: 1.000" in cli("show", "job", "case_3").out


def test_the_command_to_test_says_where_its_metrics_come_from(cli):
    agent = shutil.copytree(SUPPORT_AGENT, Path("support_agent"))
    (agent / "test_config.json").write_text('{"criteria": {"exact_match": 1}}')
    flags = "--cases", agent / "cases.csv", "--rounds", "3", "--split", "70/30/0"
    done = cli("optimize", agent, *flags)
    assert re.search(r"NEW_CASES stands for .* beside \S*test_config.json", done.out)
    assert "raise rounds" in done.out


def test_a_target_that_no_case_reaches_gets_no_guess_and_no_advice_on_budget(cli, page_of):
    agent = shutil.copytree(SUPPORT_AGENT, Path("support_agent"))
    with (agent / "agent.py").open("a") as code:
        code.write("root_agent.sub_agents.append(LlmAgent(name='idle', instruction='Wait.'))\n")
    flags = "--cases", agent / "cases.csv", "--metric", "exact_match", "--output-dir", "job"
    done = cli("optimize", agent, *flags, "--target", "idle", "--rounds", "1")
    assert "choose other targets" in done.out
    assert "To search more" not in done.out
    assert "reference" not in done.err
    assert "The unchanged prompt of idle" in page_of("job").text


def test_an_estimate_says_that_it_includes_the_test(cli):
    agent = shutil.copytree(SUPPORT_AGENT, Path("support_agent"))
    flags = "--cases", agent / "cases.csv", "--metric", "exact_match", "--estimate"
    text = cli("optimize", agent, *flags).out
    assert "with its test" in text
    assert "verdict" not in text


def test_an_agent_that_raises_before_its_first_call_is_not_called_unmetered(cli):
    agent = shutil.copytree(SUPPORT_AGENT, Path("support_agent"))
    with (agent / "agent.py").open("a") as code:
        code.write("root_agent.before_agent_callback = lambda **_: 1 / 0\n")
    done = cli("compare", agent, "--cases", agent / "cases.csv", "--metric", "exact_match")
    assert done.status == 1
    assert "metered sampler" not in done.err


async def test_repeats_are_counted_as_passes():
    runs = iter([1.0, 0.0, 1.0])
    text = await compared(
        lambda is_new, case: next(runs) if is_new and case == "case_0" else 1.0, repeats=3
    )
    assert "passed 2 of 3" in text
    assert "3 repeats" in text


async def test_cases_left_out_of_the_gain_are_explained():
    async def score(agent, case):
        if (agent.instruction, case) == (SEED, "case_5"):
            await anyio.sleep_forever()
        return float(agent.instruction != SEED)

    optimizer = optimizer_for("gepa-prompt", ScriptedModel(script=["New"] * 9), max_metric_calls=50)
    sampler = ScriptedSampler(score, validation=IDS)
    await Job(optimizer, seed_agent(), sampler, folder="job", case_timeout=0.5).run()
    assert re.search("11 cases.* 1 that errored", report("job").out)


async def test_a_search_with_no_proposal_says_so():
    optimizer = optimizer_for("gepa-prompt", ScriptedModel(script=[]))
    await Job(optimizer, seed_agent(), ScriptedSampler(lambda *_: 1.0), folder="job").run()
    assert "no proposal was tried" in report("job").out


async def test_simples_scores_are_labelled_as_training_scores(page_of):
    await World("simple", "job").job().run()
    for text in report("job").out, page_of("job").text:
        assert "training score" in text


def leave_as_if_killed(folder):
    """Leave the folder as a kill after the first of two repeats would."""
    scores = json.loads((folder / "scores.json").read_bytes())
    (folder / "scores.json").write_text(json.dumps(scores | {"repeats": 2}))
    (folder / "receipt.json").unlink()
    (folder / "calls.jsonl").write_text("")


async def test_a_killed_comparison_shows_its_finished_cases(page_of):
    await compared(lambda is_new, _: float(is_new))
    leave_as_if_killed(Path("job"))
    text = page_of("job").text
    for words in (seed_agent().name, "Unfinished", "1 of 2 repeats", "+New", "12 better", "killed"):
        assert words in text
    assert "search" not in text


async def test_show_takes_the_start_of_an_id_if_that_is_unique(cli):
    sampler = ScriptedSampler(lambda *_: 1.0, validation=["a" * 150, "b1", "b2"])
    await Comparison(seed_agent(), seed_agent(), sampler, folder="job").run()
    assert cli("show", "job", "a" * 100 + "...").status == 0
    assert "2 cases" in cli("show", "job", "b").err


async def test_each_line_of_a_prompt_has_its_own_direction(page_of):
    seed = seed_agent(instruction="Answer in the language of the ticket.\nشكر")
    await Comparison(seed, seed, ScriptedSampler(lambda *_: 1.0), folder="job").run()
    assert {each.get("dir") for each in page_of("job").all("div")} >= {"ltr", "rtl"}


def test_the_advised_limit_buys_a_candidate_and_its_test(cli):
    agent = shutil.copytree(SUPPORT_AGENT, "support_agent")
    flags = "--metric", "exact_match", "--max-total-tokens", "6000", "--output-dir", "job"
    done = cli("optimize", agent, "--cases", SUPPORT_AGENT / "cases.csv", *flags)
    before = len(json_report("job")["findings"]["candidates"])
    cli(*resume_arguments(done.out))
    findings = json_report("job")["findings"]
    assert len(findings["candidates"]) > before
    assert findings["test"]["complete"]
