"""`compare`, and the line by which `optimize` leads to it."""

import json
import re
from pathlib import Path

import pytest

from support.command import printed_arguments, resume_arguments
from support.provider import Answer

RULE = 'Send tickets that mention "password" to accounts.'


@pytest.fixture
def compare(cli, project, tmp_path):
    def run(*flags, out="compared"):
        sampler = "--sampler_config_file_path", project.sampler
        done = cli("compare", project.dir, *sampler, "--output-dir", out, *flags)
        receipt = tmp_path / out / "receipt.json"
        done.receipt = json.loads(receipt.read_bytes()) if receipt.exists() else None
        return done

    return run


@pytest.mark.parametrize("has_a_seed_of_its_own", [False, True])
def test_the_printed_line_settles_an_unclear_result(cli, project, tmp_path, has_a_seed_of_its_own):
    Path("seed.txt").write_text('Send tickets that mention "invoice" to billing.')
    searched = cli(
        *project.arguments(*(["--prompts", "seed.txt"] if has_a_seed_of_its_own else []))
    )
    assert searched.out.startswith("Untested")
    assert "chance" in searched.out
    tickets = [("password", "accounts"), ("invoice", "billing")]
    for number in range(20):
        word, queue = tickets[number % 2]
        (file := tmp_path / f"NEW_CASES/{number}.test.json").parent.mkdir(exist_ok=True)
        file.write_text(json.dumps([{"query": f"On {word} {number}", "reference": queue}]))
    done = cli(*printed_arguments(searched.out, "--eval-set"))
    scores = "100% .* 50%" if has_a_seed_of_its_own else "50% .* 0%"
    assert done.status == 0
    assert re.match(f"Better.* {scores}", done.out)
    assert "Note:" not in done.out


@pytest.mark.parametrize("cases", ["validation", "train", "renamed"])
def test_cases_that_the_search_has_seen_are_noted(cli, finished_project, compare, cases):
    seen = (finished_project.dir / "validation.evalset.json").read_text()
    (finished_project.dir / "renamed.evalset.json").write_text(
        seen.replace("validation_", "other_")
    )
    done = compare("--prompts", finished_project.out, "--eval-set", cases)
    assert "seen all 12" in done.receipt["notes"][0]
    assert done.receipt["notes"][0] in done.out


def test_with_no_change_it_compares_the_agent_with_itself(compare):
    done = compare("--repeats", "3")
    gain = done.receipt["gain"]
    assert done.status == 0
    assert gain["verdict"] == "unclear"
    assert gain["difference"] == 0
    assert gain["cases"] == 12
    assert done.receipt["root"]["started_calls"] == 72
    assert "the same prompts" in done.out
    assert "scored the same" in done.out


def test_a_worse_candidate_still_exits_with_0(cli, project, compare):
    project.edit(project.optimizer, max_metric_calls=200)
    cli(*project.arguments())
    done = compare("--baseline-prompts", project.out)
    assert done.status == 0
    assert done.receipt["gain"]["verdict"] == "worse"


@pytest.mark.parametrize(("flags", "calls"), [([], 12), (["--target", "helper"], 0)])
def test_the_model_goes_to_the_targets_of_the_candidate_alone(
    project, compare, provider, page_of, flags, calls
):
    project.add_to_agent("root_agent.sub_agents = [LlmAgent(name='helper', model='simulated')]")
    provider.answer = lambda _: Answer("billing")
    done = compare("--model", "gemini-cheap", *flags)
    assert provider.tally("gemini-cheap")[0] == calls
    assert done.receipt["root"]["started_calls"] == 24
    assert done.receipt["baseline_score"] == 0
    assert (done.receipt["best_score"] > 0) == (calls > 0)
    for text in done.out, page_of("compared").text:
        assert re.search(r"(?s)Baseline +simulated.*Candidate .*gemini-cheap.*'validation'", text)


def test_a_budget_stop_prints_the_command_that_resumes(cli, compare):
    Path("edit.txt").write_text(RULE)
    done = compare("--prompts", "edit.txt", "--max-total-calls", "12", "--concurrency", "1")
    assert done.status == 3
    assert "6 of 12" in done.out
    done = cli(*resume_arguments(done.out))
    assert done.status == 0
    assert "Earlier runs: 12 " in cli("report", "compared").out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--model", "gemnii-2.5-pro"], "did you mean 'gemini-2.5-pro'?"),
        (["--model", "simulated", "--target", "nobody"], ": ticket_router"),
        (["--eval-set", "NEW_CASES"], "eval set 'NEW_CASES' not found"),
        (["--repeats", "0"], "--repeats"),
        (["--baseline-prompts", "."], "holds no prompt"),
        (["--estimate"], "--estimate"),
    ],
)
def test_bad_input_is_named_and_makes_no_folder(compare, tmp_path, flags, words):
    done = compare(*flags)
    assert done.status == 2
    assert words in done.err
    assert not (tmp_path / "compared").exists()


def test_a_better_verdict_does_not_hide_the_cases_that_got_worse(compare, tmp_path):
    Path("old.txt").write_text('Send tickets that mention "invoice" to billing.')
    Path("new.txt").write_text(RULE)
    (tmp_path / "cases").mkdir()
    for number, ticket in enumerate([("invoice", "billing"), *[("password", "accounts")] * 19]):
        case = {"query": f"On {ticket[0]} {number}", "reference": ticket[1]}
        (tmp_path / f"cases/{number}.test.json").write_text(json.dumps([case]))
    done = compare("--baseline-prompts", "old.txt", "--prompts", "new.txt", "--eval-set", "cases")
    assert "1 got worse" in done.out
