"""By default a job's folder is private and limited, keeps edits, and notices changed code."""

import json
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from support.desk import keys, receipt_in, write_cases


@pytest.fixture
def optimize(desk_commands):
    return lambda *flags, **where: desk_commands.optimize("--resume", *flags, **where)


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def mode_of(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_a_change_to_a_tool_refuses_a_resume_until_it_is_allowed(optimize):
    optimize("--rounds", 1)
    edit("desk/tools.py", "< 6", "< 7")
    for flags in ((), ("--dry-run",)):
        refused = optimize("--rounds", 2, *flags)
        assert refused.status == 2
        assert "desk/tools.py changed" in refused.err
        assert "--allow-changed-code" in refused.err
    for flags in (("--allow-changed-code",), ()):
        done = optimize("--rounds", 2, *flags)
        assert done.status == 0
        assert "the code changed between runs (desk/tools.py)" in done.out


def test_a_module_beside_the_agent_counts_even_if_only_a_function_imports_it(optimize):
    Path("rates.py").write_text("RATE = 1\n")
    Path("unrelated.py").write_text("RATE = 1\n")
    edit("desk/tools.py", "    if key.isupper():", "    import rates\n    if key.isupper():")
    optimize("--rounds", 0)
    edit("unrelated.py", "1", "2")
    assert optimize("--rounds", 0).status == 0
    edit("rates.py", "1", "2")
    assert "rates.py changed" in optimize("--rounds", 0).err


def test_a_custom_metrics_file_counts(cli, desk_commands):
    Path("desk/checks.py").write_text(
        "from google.adk.evaluation.evaluator import *\n"
        "def own(metric, actual, *_):\n"
        "    turn = PerInvocationResult(actual_invocation=actual[0], eval_status=1)\n"
        "    return EvaluationResult(overall_eval_status=1, per_invocation_results=[turn])\n"
    )
    metric = {"own": {"code_config": {"name": "desk.checks.own"}}}
    Path("test_config.json").write_text(
        json.dumps({"criteria": {"own": 1}, "custom_metrics": metric})
    )
    command = "compare", "desk", "--cases", "cases.csv", "--output-dir", "out", "--resume"
    cli(*command)
    edit("desk/checks.py", "status=1", "status=2")
    assert "desk/checks.py changed" in cli(*command).err


def test_comments_formatting_and_a_move_are_no_change(optimize, tmp_path, monkeypatch):
    optimize("--rounds", 1)
    edit("desk/tools.py", '{"found": key}', "({\r\n        'found': key,  # As given.\r\n    })")
    edit("desk/agent.py", "import os\nimport re", "import re\nimport os")
    Path("desk/__init__.py").touch()
    for name in ("desk", "out"):
        shutil.copytree(name, tmp_path / "moved" / name)
    shutil.copy("cases.csv", "moved")
    monkeypatch.chdir("moved")
    done = optimize("--rounds", 1)
    assert done.status == 0
    assert "code changed" not in done.out


def test_a_resume_refuses_another_split_or_other_rows(optimize):
    optimize("--rounds", 0)
    assert optimize("--rounds", 0, "--split", "10/60/30").status == 2
    write_cases(keys(31))
    assert optimize("--rounds", 0).status == 2


def test_an_edited_best_prompt_is_kept_and_used(optimize, desk_commands):
    optimize("--rounds", 1)
    best = Path("out/best_prompt.txt")
    best.write_bytes(b"\xef\xbb\xbf" + best.read_bytes() + b"\r\n")  # as an editor saves it
    assert "your edit" not in optimize("--rounds", 1).out
    best.write_text("Say.")  # The seed is an edit too.
    done = optimize("--rounds", 3)
    assert best.read_text() == "Say."
    assert "best_prompt.txt keeps your edit" in done.out
    assert "out/best_prompt.txt.new" in done.out
    own = Path("out/best_prompt.txt.new").read_text()
    assert own.startswith("Say. q")
    desk_commands.compare(["ALL"], "out")
    assert receipt_in("compared")["best_score"] == 0
    best.unlink()
    optimize("--rounds", 3)
    assert best.read_text() == own
    assert not Path("out/best_prompt.txt.new").exists()


def test_an_edited_prompt_of_one_agent_among_several_is_kept_and_used(optimize, desk_commands):
    with Path("desk/agent.py").open("a") as file:
        file.write("from google.adk.agents import SequentialAgent\n")
        file.write("root_agent = SequentialAgent(name='line', sub_agents=[root_agent])\n")
    optimize("--rounds", 1)
    (best := Path("out/best_prompts/desk.txt")).write_text("ALL")
    assert "best_prompts/desk.txt keeps your edit" in optimize("--rounds", 3).out
    assert best.read_text() == "ALL"
    assert Path("out/best_prompts/desk.txt.new").read_text().startswith("Say. q")
    desk_commands.compare("out", "out")
    assert receipt_in("compared")["best_score"] == 1


@pytest.mark.parametrize("is_named", [True, False])
def test_a_new_folder_is_private_and_ignored_by_git(cli, desk_commands, is_named):
    flags = ["--output-dir", "runs/out"] * is_named
    cli("compare", "desk", "--cases", "cases.csv", "--metric", "exact_match", *flags)
    (folder,) = (each.parent for each in Path().rglob("receipt.json"))
    assert mode_of(folder) == 0o700
    assert (folder / ".gitignore").read_text() == "*\n"


def test_an_existing_folder_is_left_as_it_is(optimize):
    Path("out").mkdir()
    Path("out").chmod(0o755)
    optimize("--rounds", 0)
    assert mode_of("out") == 0o755
    assert not Path("out/.gitignore").exists()


def test_a_page_with_answers_is_private_even_if_it_replaces_a_file(optimize, cli):
    optimize("--rounds", 0)
    for name in ("page.html", ".page.html.tmp"):
        Path(name).touch(0o644)
    cli("report", "out", "--html", "page.html", "--answers")
    assert mode_of("page.html") == 0o600


def test_a_job_with_no_limit_gets_one_and_says_so(optimize):
    done = optimize("--rounds", 0, "--max-model-calls", 5)
    assert "10,000,000 tokens by default" in done.err
    assert receipt_in()["root_limits"]["max_total_tokens"] == 10_000_000
    optimize("--rounds", 0, "--max-total-calls", 500, out="own")
    assert receipt_in("own")["root_limits"]["max_total_tokens"] is None


def test_a_resume_with_no_limit_keeps_the_last_one(optimize):
    optimize("--rounds", 0, "--max-total-tokens", "1M", "--hard")
    Path("out/receipt.json").unlink()  # as after a kill
    done = optimize("--rounds", 1, "--output-cap", 500)
    assert "keeps its hard limit of 1,000,000 tokens" in done.err
    limits = {"max_total_calls": None, "max_total_tokens": 1_000_000, "hard": True}
    assert receipt_in()["root_limits"] == limits


def test_an_output_cap_needs_a_hard_limit(optimize):
    done = optimize("--output-cap", 500)
    assert (done.status, "--hard" in done.err) == (2, True)
    assert not Path("out").exists()


@pytest.mark.parametrize(("config", "proposals"), [({}, 10), ({"max_metric_calls": 1}, 0)])
def test_only_a_limit_that_the_config_states_cuts_the_rounds(optimize, config, proposals):
    write_cases(keys(200))
    Path("config.json").write_text(json.dumps(config | {"reflection_minibatch_size": 20}))
    optimize("--rounds", 10, "--optimizer-config-file-path", "config.json", "--split", "95/5/0")
    assert receipt_in()["proposals"] == proposals


def test_the_printed_resume_command_works_with_control_characters(desk_commands, cli):
    guidance = "--guidance", "Be brief.\r\nBe kind."
    stopped = desk_commands.optimize(*guidance, "--max-total-calls", 3, out="a\x1bb")
    line = stopped.out.partition("To resume")[2].strip().removeprefix("adk-runctx")
    words = subprocess.run(["sh", "-c", f"printf '%s\\0' {line}"], capture_output=True, check=True)
    resumed = cli(*words.stdout.decode().split("\0")[:-1])
    assert "\x1b" not in stopped.out
    assert resumed.status in (0, 3)
    assert receipt_in("a\x1bb")["earlier_runs"]["runs"] == 1


def test_prohibitions_are_counted_put_back_and_listed_unless_keep_none(optimize):
    Path("seed.txt").write_text("Say. Never give legal advice.")
    done = optimize("--prompts", "seed.txt", "--rounds", 1, "--split", "100/0/0")
    assert "1 prohibition of the seed" in done.err
    assert "put back: 'Never give legal advice.'" in done.out
    assert "Never give legal advice." in Path("out/best_prompt.txt").read_text()
    optimize(
        "--prompts", "seed.txt", "--rounds", 1, "--split", "100/0/0", "--keep", "none", out="b"
    )
    assert "Never" not in Path("b/best_prompt.txt").read_text()


def test_a_fix_needs_no_flag_while_nothing_is_scored(optimize):
    edit("desk/agent.py", "words, key = prompt", "words, key = promt")
    assert optimize("--rounds", 0).status == 1
    edit("desk/agent.py", "promt", "prompt")
    done = optimize("--rounds", 0)
    assert (done.status, "code changed" in done.out) == (0, False)


def test_a_comparison_stops_at_the_default_limit_and_resumes(desk_commands, monkeypatch):
    monkeypatch.setattr("adk_runctx._api.limits._DEFAULT_TOKENS", 20)
    assert desk_commands.compare([], ["ALL"]).status == 3
    assert receipt_in("compared")["root_limits"]["max_total_tokens"] == 20
    assert desk_commands.compare([], ["ALL"], "--resume", "--max-total-tokens", "1M").status == 0
