"""The flags and the output that belong to jobs."""

import json
import re
import shlex
import shutil
import threading
from pathlib import Path

import pytest

from support.command import resume_arguments
from support.jobs import files_in
from support.provider import Answer

ROOT = Path(__file__).parents[2]


def test_a_budget_stop_prints_the_command_that_resumes(cli, project):
    done = cli(*project.arguments("--max_total_calls=14"))
    assert done.status == 3
    assert re.search("next candidate.* 19 calls", done.out)
    assert "about 31 calls" in done.err
    command = resume_arguments(done.out)
    assert command[-3:] == ["--max-total-calls", "33", "--resume"]
    done = cli(*command)
    assert done.status == 0
    assert project.receipt()["root"]["started_calls"] == 31
    assert "Earlier runs: 14 " in cli("report", project.out).out
    assert "3 cases improved" in done.out


def test_the_report_of_a_killed_job_has_its_scores_and_earlier_runs(cli, project):
    cli(*project.arguments("--max-total-calls", "14"))
    cli(*project.arguments("--resume", "--max-total-calls", "1000"))
    from_receipt = json.loads(cli("report", project.out, "--json").out)
    (project.out / "receipt.json").unlink()
    from_journal = json.loads(cli("report", project.out, "--json").out)
    assert from_journal == from_receipt | {"source": "journal"}
    assert from_journal["findings"]["best_score"] == 0.25
    assert from_journal["earlier_runs"]["calls"] == 14


def test_the_docs_nightly_command_finishes_the_search(cli, tmp_path):
    page = (ROOT / "docs" / "ci.md").read_text(encoding="utf-8").replace("\\\n", "")
    command = shlex.split(
        re.search(r"^ *(adk-runctx optimize .*--timeout.*?)( \|\|.*)?$", page, re.M)[1]
    )
    folder = shutil.copytree(ROOT / "examples" / "support_agent", tmp_path / "support_agent")
    shutil.copy(folder / "cases.csv", tmp_path)
    # The deadline comes at the 100th case of each night, in the place of the clock's.
    with (folder / "agent.py").open("a", encoding="utf-8") as agent:
        agent.write(
            "import itertools\nfrom adk_runctx._runtime.inherited import inherited\n"
            "cases = itertools.count(1)\n"
            "def tick(**_):\n    if next(cases) == 100:\n        inherited().run.deadline = 0\n"
            "root_agent.before_agent_callback = tick\n"
        )
    nights = [cli(*command[1:])]
    while nights[-1].status == 4:
        assert resume_arguments(nights[-1].out) == command[1:]
        nights.append(cli(*command[1:]))
    unstopped = cli(*command[1:], "--output-dir", "other")
    while unstopped.status == 4:
        unstopped = cli(*command[1:], "--output-dir", "other", "--concurrency", "1")
    assert len(nights) > 1
    assert nights[-1].status == 0
    assert nights[-1].out.splitlines()[:4] == unstopped.out.splitlines()[:4]


def test_an_estimate_spends_five_cases_and_the_job_then_needs_no_resume(cli, project):
    done = cli(*project.arguments("--estimate"))
    assert re.findall(r"(\d+) calls and", done.out) == ["12", "19", "31"]
    assert "estimate" in cli("report", project.out).out
    assert cli(*project.arguments()).status == 0
    receipt = project.receipt()
    assert receipt["root"]["started_calls"] == 31
    assert receipt["earlier_runs"]["calls"] == 5


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("no flag", "add --resume"),
        ("changed", "the seed prompt changed"),
        ("release", "no saved work"),
        ("no folder", "--resume needs --output-dir"),
    ],
)
def test_what_cannot_be_resumed_gets_one_line_and_is_left_alone(cli, project, case, message):
    arguments = project.arguments(*([] if case == "no flag" else ["--resume"]))
    if case == "release":
        shutil.copytree(ROOT / "tests" / "samples" / "run-v1", project.out)
    else:
        cli(*project.arguments("--max-total-calls", "2"))
    if case == "changed":
        project.add_to_agent("root_agent.instruction = 'Another prompt.'")
    if case == "no folder":
        del arguments[2:4]
    before, done = files_in(project.out), cli(*arguments)
    assert done.status == 2
    assert done.out == ""
    assert len(done.err.splitlines()) == 1
    assert message in done.err
    assert files_in(project.out) == before


@pytest.mark.parametrize(("flags", "at_once"), [([], 12), (["--concurrency", "6"], 6)])
def test_the_eval_configs_parallelism_is_the_default_concurrency(
    cli, project, provider, flags, at_once
):
    together = threading.Barrier(at_once, timeout=60)
    provider.answer = lambda _: (together.wait(), Answer())[-1]
    project.add_to_agent("root_agent.model = 'gemini-agent'")
    criteria = {"response_match_score": 1}
    project.edit(project.sampler, eval_config={"criteria": criteria, "parallelism": 16})
    project.edit(project.optimizer, max_metric_calls=12)
    assert cli(*project.arguments("--retries", "0", *flags)).status == 0
    assert not together.broken
    assert len(provider.exchanges) == 12


def test_a_hard_limit_needs_a_figure_and_its_stop_says_how_to_resume(cli, project):
    assert cli(*project.arguments("--hard")).status == 2
    done = cli(*project.arguments("--hard", "--max-total-tokens", "9500"))
    assert done.status == 3
    assert "output_cap" in done.out
    command = resume_arguments(done.out)
    assert cli(*command).status == 0


def test_an_outage_is_no_reason_to_raise_a_hard_limit(cli, project, provider):
    provider.shutdown()
    provider.socket.close()
    project.add_to_agent("root_agent.model = 'gemini-agent'")
    arguments = project.arguments("--hard", "--max-total-tokens", "200000", "--retries", "0")
    done = cli(*arguments)
    assert done.status == 1
    assert resume_arguments(done.out) == [*map(str, arguments), "--resume"]
    assert "budget set" not in done.out


@pytest.mark.parametrize("was_killed", [True, False])
def test_an_estimate_does_not_finish_the_search(cli, project, was_killed):
    if was_killed:
        cli(*project.arguments("--max-total-calls", "2"))
        journal = project.out / "calls.jsonl"
        journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:-1]))
        (project.out / "receipt.json").unlink()
    assert cli(*project.arguments("--estimate", "--resume", "--max-total-calls", 99)).status == 0
    report = json.loads(cli("report", project.out, "--json").out)
    assert report["run_status"] is None
    assert ("killed" if was_killed else "unfinished") in report["why"]
