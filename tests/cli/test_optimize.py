import json
import os
import re

import pytest

from support.provider import Answer

SEED = "Route the support ticket. Answer with the name of one queue and nothing else."
FILES = [
    ".gitignore",
    "best_prompt.txt",
    "calls.jsonl",
    "receipt.json",
    "saved_work.sqlite",
    "scores.json",
]


@pytest.mark.parametrize("optimizer", ["gepa-prompt", "gepa-root"])
def test_a_completed_run_prints_and_saves_what_it_found(cli, project, optimizer):
    project.add_to_agent("print('chatter from the agent')")
    done = cli(*project.arguments("--optimizer", optimizer, "--max_total_tokens", "1.5M"))
    receipt, best = project.receipt(), (project.out / "best_prompt.txt").read_text()
    assert done.status == 0
    assert receipt["run"]["run_status"] == "completed"
    assert receipt["format_version"] == 1
    assert receipt["baseline_score"] == 0
    assert receipt["best_score"] == 0.25
    assert [(s["stage"], s["started_calls"]) for s in receipt["root"]["stages"]] == [
        ("agent", 30),
        ("reflection", 1),
    ]
    assert (
        sum(row["charged_tokens"] for row in receipt["spend"]) == receipt["root"]["charged_tokens"]
    )
    assert sorted(receipt["versions"]) == ["adk-runctx", "gepa", "google-adk"]
    assert sorted(os.listdir(project.out)) == FILES
    for name in ("receipt.json", "calls.jsonl"):
        assert "ticket" not in (project.out / name).read_text().replace("ticket_router", "")

    assert done.out.startswith("Untested: the new prompt passed 25% of 12")
    assert best.splitlines()[0] == SEED
    assert f"\n+{best.splitlines()[-1]}\n" in done.out
    assert cli("report", project.out).out.startswith(done.out.partition("--- seed")[0])
    assert len(done.out.splitlines()) < 25
    assert "chatter" not in done.out
    assert "chatter" in done.err
    assert "30 cases scored, best 0.250 | optimizer: 1 call," in done.err.splitlines()[-1]
    assert "/1,500,000 tokens" in done.err.splitlines()[-1]


def test_simple_says_which_scores_it_compares(cli, project):
    project.optimizer.write_text('{"optimizer_model": "simulated", "num_iterations": 1}')
    done = cli(*project.arguments("--optimizer", "simple"))
    assert done.status == 0
    assert project.receipt()["score_basis"] == "training_batch"
    assert "The seed passed 0% of 12 validation" in done.out
    assert "training batches" not in done.out
    assert "No gain" in done.out


def test_rewritten_skills_are_shown_and_saved_and_an_edit_is_kept(cli, project, provider):
    project.add_to_agent("""
from google.adk.skills import Frontmatter, Skill
from google.adk.tools.skill_toolset import SkillToolset
skill = Skill(frontmatter=Frontmatter(name="queues", description="d"), instructions="Guess.")
root_agent.tools = [SkillToolset(skills=[skill])]
root_agent.model = "gemini-agent"
""")
    project.edit(project.optimizer, optimizer_model="gemini-reflect", reflection_minibatch_size=12)

    def answer(exchange):
        if exchange.model == "gemini-reflect":
            return Answer("Say billing.")
        if "functionResponse" not in exchange.text:
            return Answer(tool="load_skill", arguments={"skill_name": "queues"})
        return Answer("billing" if "Say billing." in exchange.text else "general")

    provider.answer = answer
    done = cli(*project.arguments("--optimizer", "gepa-root"))
    assert json.loads((project.out / "best_skills.json").read_text()) == {"queues": "Say billing."}
    assert "-Guess.\n+Say billing." in done.out

    (best := project.out / "best_skills.json").write_text('{"queues": "Edited."}')
    done = cli(*project.arguments("--optimizer", "gepa-root", "--resume"))
    assert "best_skills.json keeps your edit" in done.out
    assert json.loads(best.read_text()) == {"queues": "Edited."}
    assert json.loads(best.with_suffix(".json.new").read_text()) == {"queues": "Say billing."}
    used = []
    provider.answer = lambda exchange: used.append(exchange.text) or answer(exchange)
    cli(
        "eval", project.dir, "--sampler_config_file_path", project.sampler, "--prompts", project.out
    )
    assert any("Edited." in each for each in used)


@pytest.mark.parametrize(
    ("flags", "status", "limit", "calls"),
    [
        (["--max-model-calls", "0"], 3, "max_model_calls", 15),
        (["--max-provider-reported-tokens", "1"], 3, "max_provider_reported_tokens", 16),
        (["--max-total-calls", "5"], 3, "root_budget", 5),
        (["--max-total-tokens", "0"], 3, "root_budget", 0),
        (["--timeout", "0"], 4, None, 0),
    ],
)
def test_a_stop_has_its_own_status_and_still_leaves_the_files(
    cli, project, flags, status, limit, calls
):
    done = cli(*project.arguments(*flags))
    receipt = project.receipt()
    assert done.status == status
    assert receipt["run"]["exceeded_limit"] == limit
    assert receipt["root"]["started_calls"] == calls
    assert receipt["root"]["settled_calls"] == calls
    assert (project.out / "best_prompt.txt").read_text() == SEED
    assert done.out.startswith(("Unfinished", "No result"))
    assert receipt["why"] in done.out
    assert "error" not in done.err


def test_the_stop_file_exits_with_4(cli, project, tmp_path):
    (tmp_path / "gepa.stop").touch()
    project.edit(project.optimizer, run_dir=str(tmp_path))
    assert cli(*project.arguments()).status == 4


def test_unverified_usage_is_said_and_can_stop_the_run(cli, project, provider):
    provider.answer = lambda _: Answer(report_usage=False)
    project.edit(project.optimizer, optimizer_model="gemini-reflect")
    done = cli(*project.arguments("--require-verified-usage"))
    assert done.status == 3
    assert "partial (1 of 16 calls" in done.out


@pytest.mark.parametrize("stage", ["agent", "judge", "reflection"])
def test_a_provider_that_is_down_fails_the_run(cli, project, provider, stage):
    provider.answer = lambda _: Answer(status=403)
    if stage == "agent":
        project.add_to_agent("root_agent.model = 'gemini-down'")
    elif stage == "judge":
        judge = {
            "threshold": 1,
            "judgeModelOptions": {"judgeModel": "gemini-down", "numSamples": 1},
        }
        project.edit(project.sampler, eval_config={"criteria": {"final_response_match_v2": judge}})
    else:
        project.edit(project.optimizer, optimizer_model="gemini-down")
    done = cli(*project.arguments())
    receipt = project.receipt()
    assert done.status == 1
    assert receipt["run"]["run_status"] == "failed"
    assert stage in receipt["why"]
    assert "403" in receipt["why"]
    assert receipt["baseline_score"] == (0 if stage == "reflection" else None)
    assert len(provider.exchanges) == (
        1 if stage == "reflection" else 2 * 12
    )  # two attempts of each
    assert "Traceback" not in done.err
    assert "secret" not in json.dumps(receipt)


def test_agent_code_that_exits_still_leaves_the_files(cli, project):
    project.add_to_agent("import sys; root_agent.before_agent_callback = lambda **_: sys.exit(0)")
    assert cli(*project.arguments()).status == 1
    assert project.receipt()["run"]["terminal_error_type"] == "SystemExit"


def test_a_models_text_never_acts_on_the_terminal(cli, project, provider):
    rule = 'Send tickets that mention "e" to accounts.'
    text = f"{rule}\n\x1b]0;title\x07[bold red]\x9b2J\r\u202e"
    provider.answer = lambda _: Answer(f"{text}end")
    project.edit(project.optimizer, optimizer_model="gemini-reflect", reflection_minibatch_size=12)
    done = cli(*project.arguments("--log_level", "info", "--print_detailed_results"))
    assert r"+\x1b]0;title\x07[bold red]\x9b2J\r\u202eend" in done.out
    assert '"best_idx": 1' in done.out
    assert "[bold red]" in done.err
    assert set(done.out + done.err) & set("\x1b\x07\x9b\r\u202e") == set()
    assert (project.out / "best_prompt.txt").read_bytes() == f"{text}end".encode()


def test_each_run_gets_a_new_folder_by_default(cli, project, tmp_path):
    arguments = project.arguments("--timeout", "0")
    del arguments[2:4]
    named = [cli(*arguments).out.split("adk-runctx report ")[1].split()[0] for _ in range(3)]
    assert [(tmp_path / name / "receipt.json").exists() for name in set(named)] == [True] * 3


def test_a_file_that_cannot_be_written_does_not_lose_the_rest(cli, project):
    blocker = project.out / "receipt.json" / "x"
    project.add_to_agent(
        f"import os; root_agent.before_agent_callback = lambda **_: os.makedirs({str(blocker)!r}, "
        "exist_ok=True)"
    )
    done = cli(*project.arguments())
    assert done.status == 1
    assert "cannot write" in done.err
    assert "+Send tickets" in done.out
    assert sorted(os.listdir(project.out)) == FILES


def test_sets_that_share_ids_are_still_validated_on_the_validation_cases(cli, project):
    path = project.dir / "validation.evalset.json"
    cases = json.loads(path.read_text().replace('"validation_', '"train_'))["eval_cases"]
    for case in cases[:2]:
        case["conversation"][0]["final_response"]["parts"][0]["text"] = "general"
    project.edit(path, eval_cases=cases)
    project.edit(
        project.sampler, validation_eval_case_ids=["train_1", "train_2", "train_3", "train_4"]
    )
    cli(*project.arguments())
    assert project.receipt()["baseline_score"] == 0.5


def test_a_seed_that_cannot_be_evaluated_fails_the_run(cli, project):
    project.add_to_agent("root_agent.instruction = 'Greet {a_missing_state_key}.'")
    done = cli(*project.arguments())
    assert done.status == 1
    assert project.receipt()["root"]["started_calls"] == 0
    assert "none of the first 12 cases" in done.out
    assert "a_missing_state_key" in done.err


def test_an_agent_that_changes_directory_moves_no_file(cli, project, tmp_path):
    project.add_to_agent("import os; os.chdir(os.path.dirname(__file__))")
    project.edit(project.optimizer, run_dir="checkpoint")
    done = cli(*project.arguments("--output-dir", "out", "--max-total-calls", "13"))
    assert "max_total_calls is 13" in project.receipt()["why"]
    assert done.status == 3
    assert (tmp_path / "checkpoint" / "gepa_state.bin").exists()


@pytest.mark.parametrize("change", ["validation cases", "criteria", "nothing that counts"])
def test_a_checkpoint_is_resumed_only_for_the_same_answers_and_criteria(
    cli, project, tmp_path, change
):
    project.edit(project.optimizer, run_dir=str(tmp_path / "checkpoint"))
    assert cli(*project.arguments("--output-dir", "first")).status == 0
    cases = project.dir / "validation.evalset.json"
    if change == "validation cases":
        cases.write_text(cases.read_text().replace('"billing"', '"general"'))
    elif change == "criteria":
        project.edit(project.sampler, eval_config={"criteria": {"response_match_score": 0.5}})
    else:
        cases.write_text(json.dumps(json.loads(cases.read_text()), indent=4, sort_keys=True))
    done = cli(*project.arguments())
    if change == "nothing that counts":
        assert done.status == 0
        assert "warning" not in done.err
    else:
        assert done.status == 2
        assert re.search(f"checkpoint.*{change}", done.err)
