"""One command takes an agent and a file of cases to a tested prompt."""

import json
import re
import shutil
from pathlib import Path

import pytest

from support.jobs import files_in
from support.provider import Answer, Provider

EXAMPLE = Path(__file__).parents[2] / "examples" / "support_agent"
HEADER, *ROWS = (EXAMPLE / "cases.csv").read_text().splitlines()
RULES = "Tickets about battery go to repairs. Tickets about package go to shipping."


@pytest.fixture
def agent(tmp_path, monkeypatch):
    """The example's folder, with a short file of cases in the current folder."""
    monkeypatch.chdir(tmp_path)
    write_cases(ROWS[:40])
    return shutil.copytree(EXAMPLE, tmp_path / "support_agent")


def write_cases(rows, header=HEADER):
    Path("cases.csv").write_text("\n".join([header, *rows]))


def receipt_in(folder="out"):
    return json.loads(Path(folder, "receipt.json").read_bytes())


@pytest.fixture
def optimize(cli, agent):
    def run(*flags):
        return cli("optimize", agent, "--cases", "cases.csv", "--output-dir", "out", *flags)

    return run


@pytest.fixture
def compare(cli, agent):
    def run(*flags):
        flags = ("--metric", "exact_match", "--output-dir", "out", *flags)
        return cli("compare", agent, "--cases", "cases.csv", *flags)

    return run


def test_a_file_of_cases_ends_in_a_test_and_more_rounds_resume(optimize):
    first = optimize("--rounds", "2")
    receipt = receipt_in()
    assert first.status == 0
    assert "training" in first.err
    assert receipt["proposals"] == 2
    assert receipt["test"]["complete"]
    assert {row["model"] for row in receipt["spend"]} == {"simulated"}
    assert {row["stage"] for row in receipt["spend"]} == {"agent", "reflection"}  # labels
    assert optimize("--rounds", "3", "--resume").status == 0
    assert receipt_in()["proposals"] == 3


def test_a_dry_run_prints_the_plan_and_writes_nothing(cli, agent):
    before = sorted(Path().iterdir())
    done = cli("optimize", agent, "--cases", agent / "cases.csv", "--dry-run")
    assert done.status == 0
    for fact in ("input=input", "final_response_match_v2=0.5", "(simulated, target)", "10 rounds"):
        assert fact in done.out
    assert "can show a gain of about" in done.out
    assert sorted(Path().iterdir()) == before


@pytest.mark.parametrize("command", ["optimize", "compare"])
def test_a_dry_run_says_whether_a_folder_can_be_resumed(command, request):
    run = request.getfixturevalue(command)
    run("--max-total-calls", "3")
    before = files_in(Path("out"))
    assert run("--resume", "--dry-run").status == 0
    write_cases(ROWS[40:80])
    refused = run("--resume", "--dry-run")
    assert refused.status == 2
    assert "changed since" in refused.err
    assert files_in(Path("out")) == before


def test_a_folder_with_no_prompts_is_not_offered_as_a_start(optimize):
    optimize("--estimate")
    refused = optimize("--metric", "exact_match")
    assert refused.status == 2
    assert "use a new folder" in refused.err
    assert "--prompts" not in refused.err


def test_a_search_that_stops_for_its_test_says_so_with_the_real_limit(optimize):
    done = optimize("--metric", "exact_match", "--max-total-calls", "100")
    assert done.status == 3
    assert re.search(r"stopped to leave \d+ calls for the test; max_total_calls is 100", done.out)
    assert receipt_in()["root"]["started_calls"] <= 100


def test_a_comparisons_progress_has_no_best_score_and_no_optimizer(compare):
    progress = compare().err.splitlines()[-1]
    assert "80 cases scored" in progress
    assert "best" not in progress
    assert "optimizer" not in progress


def test_a_few_cases_run_and_are_said_to_be_few(optimize):
    write_cases(ROWS[:6])
    done = optimize("--rounds", "1", "--metric", "exact_match")
    assert done.status == 0
    assert "no test" in done.err
    assert "Untested" in done.out


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--sampler-config-file-path", "sampler.json"], "not both"),
        (["--column", "input"], "ROLE=NAME"),
        (["--column", "input=utterance"], "utterance"),
        (["--metric", "exact_match=high"], "threshold"),
        (["--split", "50/50/0", "--require", "better"], "need a test"),
        (["--keep", "cases.csv"], "passage"),
        (["--keep", "cases.csv", "--dry-run"], "passage"),
        (["--output-dir", "cases.csv", "--dry-run"], "is not a folder"),
        (["--max-prompt-chars", "0"], "--max-prompt-chars"),
        (["--optimizer-model", "nonesuch"], "nonesuch"),
    ],
)
def test_bad_input_is_named_and_nothing_is_spent(optimize, flags, named):
    done = optimize(*flags)
    assert done.status == 2
    assert named in done.err
    assert not Path("out/calls.jsonl").exists()


def test_bad_input_leaves_no_new_folder(cli, agent):
    assert cli("optimize", agent, "--cases", "cases.csv", "--keep", "cases.csv").status == 2
    assert not list(Path().glob("adk-runctx-*"))


def test_a_flag_of_cases_is_refused_with_a_sampler_config(cli, agent):
    done = cli("optimize", agent, "--sampler-config-file-path", "sampler.json", "--rubric", "Kind.")
    assert done.status == 2
    assert "--rubric needs --cases" in done.err


def test_the_rules_hold_in_the_best_prompt(optimize):
    Path("keep.txt").write_bytes(b"\xef\xbb\xbfName the team for this ticket\r\n")
    flags = "--metric", "exact_match", "--max-prompt-chars", "150", "--keep", "keep.txt"
    assert optimize(*flags, "--rounds", "5").status == 0
    assert 70 < len(Path("out/best_prompt.txt").read_text()) <= 150
    assert receipt_in()["unfit_proposals"]["too_long"]


def test_without_feedback_the_rewriter_gets_adks_data(optimize):
    optimize("--metric", "exact_match", "--rounds", "1", "--no-feedback")
    assert receipt_in()["test"] is None  # The simulated rewriter reads only the short records.


@pytest.mark.parametrize(
    ("rule", "default", "opposite"),
    [
        ([], "--no-feedback", "--feedback"),
        (["--guidance", "Be brief."], "--feedback", "--no-feedback"),
        (["--max-prompt-chars", "500"], "--feedback", "--no-feedback"),
    ],
)
def test_with_a_sampler_config_only_a_rule_turns_feedback_on(cli, project, rule, default, opposite):
    """A folder resumes only under the rules that it began with, which shows what those were."""
    cli(*project.arguments("--max-total-calls", "1", *rule))
    assert cli(*project.arguments("--resume", "--dry-run", default, *rule)).status == 0
    refused = cli(*project.arguments("--resume", "--dry-run", opposite, *rule))
    assert "the rewrite rules changed" in refused.err


def test_the_optimizer_borrows_the_address_and_none_of_the_agents_limits(
    optimize, agent, provider, monkeypatch
):
    model = f"LiteLlm('openai/own', api_base='{provider.url}', api_key='k', max_tokens=7)"
    (agent / "agent.py").write_text(
        "from google.adk.agents import LlmAgent\n"
        "from google.adk.models.lite_llm import LiteLlm\n"
        f"root_agent = LlmAgent(name='a', instruction='Route.', model={model})\n"
    )
    monkeypatch.setenv("OPENAI_API_BASE", "http://127.0.0.1:1")
    provider.answer = lambda exchange: Answer("none")
    write_cases(ROWS[:3])
    assert optimize("--metric", "exact_match", "--rounds", "1").status == 0
    (reflection,) = (each for each in provider.exchanges if "Expected answer" in each.text)
    assert (
        not {"max_tokens", "max_completion_tokens", "thinking", "reasoning_effort"}
        & reflection.body.keys()
    )


def test_the_search_and_the_test_are_judged_at_the_agents_address(optimize, agent, provider):
    def answer(exchange):
        if "is_the_agent_response_valid" in exchange.text:
            verdict = "valid" if "SOLVED" in exchange.text else "invalid"
            return Answer(json.dumps({"is_the_agent_response_valid": verdict}))
        if "Expected answer" in exchange.text:
            return Answer("```\nRoute well.\n```")
        return Answer("SOLVED" if "Route well." in exchange.text else "none")

    write_cases(ROWS[:16])
    with Provider() as own_host:  # A model that is built from a name would go to `provider`.
        own_host.answer = answer
        (agent / "agent.py").write_text(
            "from google.adk.agents import LlmAgent\n"
            "from support.clients import client_for\n"
            f"model = client_for('Gemini', {own_host.url!r})\n"
            "root_agent = LlmAgent(name='a', instruction='Route.', model=model)\n"
        )
        assert optimize("--rounds", "1").status == 0
    assert receipt_in()["test"]["best_score"] == 1
    assert receipt_in()["root"]["started_calls"] == len(own_host.exchanges)
    assert provider.exchanges == []


@pytest.mark.parametrize(
    ("gate", "status"),
    [("--require=better", 5), ("--require=not-worse", 0), ("--max-worse-cases=0", 0)],
)
def test_if_the_seed_is_best_only_better_fails(optimize, gate, status):
    assert optimize("--metric", "exact_match", "--rounds", "0", gate).status == status


def test_a_gate_decides_the_status_after_a_limit_but_not_after_a_deadline(optimize):
    flags = "--metric", "exact_match", "--max-total-calls", "100", "--resume"
    assert optimize(*flags, "--require", "not-worse").status == 0
    assert receipt_in()["run"]["run_status"] == "budget_exceeded"
    assert optimize(*flags).status == 3
    assert optimize(*flags, "--require", "not-worse", "--timeout", "0").status == 4


@pytest.mark.parametrize(
    ("side", "gate", "status"),
    [
        ("--prompts", "--require=better", 0),
        ("--baseline-prompts", "--require=better", 5),
        ("--baseline-prompts", "--require=not-worse", 5),
        ("--baseline-prompts", "--max-worse-cases=20", 0),
        ("--baseline-prompts", "--max-worse-cases=3", 5),
    ],
)
def test_a_gate_on_a_comparison(compare, side, gate, status):
    write_cases([row for row in ROWS if "battery" in row or "package" in row])
    Path("rules.txt").write_text(RULES)
    done = compare(side, "rules.txt", gate)
    assert done.status == status
    assert ("Gate failed" in done.out) == (status == 5)


def test_better_must_hold_without_the_baselines_errors(compare, agent):
    write_cases([row for row in ROWS if "battery" in row or "invoice" in row])
    Path("rules.txt").write_text(RULES)
    with (agent / "agent.py").open("a") as file:
        file.write(
            "def fail(callback_context, llm_request):\n"
            "    asked = str(llm_request.contents)\n"
            "    if 'battery' in asked and 'battery' not in str(llm_request.config):\n"
            "        raise RuntimeError('down')\n"
            "root_agent.before_model_callback = fail\n"
        )
    done = compare("--prompts", "rules.txt", "--require", "better")
    assert receipt_in()["gain"]["verdict"] == "unclear"
    assert done.status == 5


def test_an_unfinished_comparison_keeps_its_own_status(compare):
    assert compare("--max-total-calls", "5", "--require", "not-worse").status == 3


def test_help_starts_with_the_few_flags_that_a_newcomer_needs(cli):
    text = cli("optimize", "--help").out
    assert text.index("--dry-run") < text.index("Cases and metrics") < text.index("--hard")
