"""The docs' examples run, what they show is what happens, and the reference is complete."""

import ast
import csv
import dataclasses
import inspect
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import yaml

import adk_runctx
from adk_runctx._adk.evaluation.case_scope import CaseResult
from adk_runctx._cli.flags import SECTIONS
from adk_runctx._core import answers
from adk_runctx._folder.journal import JournalLine
from adk_runctx._job.settings import Keywords
from adk_runctx._record.receipt import HeldOutTest, Receipt, UnfitProposals
from adk_runctx._record.record import Evaluation, JobRecord
from adk_runctx.testing import ScriptedModel, ScriptedSampler
from support import asyncio_only
from support.command import run_command
from support.manual import PAGES, ROOT, blocks, commands, comparable, text_of
from support.optimizers import config_for, seed_agent

EXAMPLE = ROOT / "examples" / "support_agent"
ROWS = (EXAMPLE / "cases.csv").read_text().splitlines(keepends=True)[1:31]
RULES = " ".join(
    "Tickets about {} go to {}.".format(max(re.findall(r"\w+", ticket.lower()), key=len), team)
    for ticket, team in csv.reader(ROWS)
)
"""A prompt with which the simulated agent knows every one of those rows."""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The current folder has the files that the guides name."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(EXAMPLE, "support_agent")
    Path("cases.csv").write_text("".join(["input,expected\n", *ROWS]))
    Path("tickets.csv").write_text("".join(["ticket,team\n", *ROWS]))
    Path("safety.txt").write_text("Name the team")
    Path("edited.txt").write_text("Name the team.")


def fragments(page):
    """Return the Python blocks that are not a whole file. Whole files have tests of their own."""
    whole_file = re.compile(r"^(root_agent =|asyncio\.run)", re.MULTILINE)
    return [source for source in blocks(page, "python") if not whole_file.search(source)]


@pytest.mark.anyio
@asyncio_only
@pytest.mark.parametrize("page", [page for page in PAGES if fragments(page)])
async def test_the_examples_run(page, provider, monkeypatch, request, tmp_path):
    monkeypatch.chdir(tmp_path)
    if "REDIS_URL" in text_of(page):
        monkeypatch.setenv("REDIS_URL", f"unix://{request.getfixturevalue('redis_server').socket}")
    names = {
        "config": config_for("gepa-prompt"),
        "agent": seed_agent(model=ScriptedModel()),
        "sampler": ScriptedSampler(),
        "llm": ScriptedModel(),
    }
    given = set(names)
    for source in fragments(page):
        outcome = eval(compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
        if inspect.iscoroutine(outcome):
            await outcome
    used = [
        value
        for name, value in names.items()
        if name not in given and type(value).__module__.startswith("adk_runctx")
    ]
    assert used != []


def test_the_whole_program_ends_in_a_verdict(project, warm):
    done = warm.run("-c", blocks("service.md", "python")[0])
    assert "verdict=" in done.stdout, done.stderr


def test_the_readme_shows_the_commands_real_output(tmp_path):
    """Uses a new interpreter, so that the command has to make all of its imports itself."""
    arguments = shlex.split(blocks("README.md", "sh")[0].partition("bin/adk-runctx ")[2])
    shutil.copytree(EXAMPLE, tmp_path / "examples/support_agent")
    command = [sys.executable, "-m", "adk_runctx", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert comparable(done.stdout) == comparable(blocks("README.md", "text")[0])


@pytest.mark.parametrize("page", ["cases.md", "rewriting.md", "gain.md", "cost.md"])
def test_a_guides_commands_pass_their_checks(page, project):
    assert {run_command(*arguments, "--dry-run") for arguments, _ in commands(page)} == {0}


def test_the_production_agent_reads_its_prompt_file(project, provider):
    Path("support_agent/agent.py").write_text(blocks("production.md", "python")[0])
    Path("runs/first").mkdir(parents=True)
    Path("runs/first/best_prompt.txt").write_text("The winning prompt.")
    subprocess.run(blocks("production.md", "sh")[0], shell=True, check=True)
    run_command("compare", "support_agent", "--cases", "cases.csv", "--max-total-calls", "1")
    assert "The winning prompt." in provider.exchanges[0].text


@pytest.mark.parametrize(("proposed", "status"), [(RULES, 0), ("Name a team.", 5)])
def test_the_pull_request_gate_fails_a_worse_prompt(project, proposed, status):
    steps = yaml.safe_load(blocks("ci.md", "yaml")[0])["jobs"]["prompt"]["steps"]
    *_, fetch_baseline, gate = (step["run"] for step in steps if "run" in step)
    agent, prompt = Path("support_agent/agent.py"), Path("support_agent/prompt.txt")
    agent.write_text(f"{agent.read_text()}root_agent.instruction = open('{prompt}').read()")
    prompt.write_text(RULES)
    commit = "git -c user.name=a -c user.email=a@example.com commit -qm a"
    script = f"git init -q; git add {prompt}; {commit}; git update-ref refs/remotes/origin/main @"
    subprocess.run(["sh", "-ec", script], check=True)
    prompt.write_text(proposed)
    subprocess.run(fetch_baseline, shell=True, check=True)
    assert run_command(*shlex.split(gate)[1:], "--metric", "exact_match") == status


def test_the_nightly_search_has_a_status_for_each_outcome(project):
    nightly = [*commands("ci.md")[0][0], "--metric", "exact_match", "--rounds", "0"]
    assert run_command(*nightly, "--timeout", "0") == 4
    assert run_command(*nightly) == 5


def test_the_recipe_for_teams_charges_both_budgets(project, redis_server, monkeypatch, capfd):
    monkeypatch.setenv("ADK_RUNCTX_REDIS_URL", f"unix://{redis_server.socket}")
    for arguments, _ in commands("ci.md")[1:]:
        short = ["--metric", "exact_match", "--rounds", "0"] if "optimize" in arguments else []
        words = [word.replace("$month", "2027-01") for word in arguments]
        assert run_command(*words, *short) == 0
    spent = json.loads(Path("runs/support/receipt.json").read_bytes())["root"]["charged_tokens"]
    capfd.readouterr()
    run_command("budget", "show", "--json")
    budgets = json.loads(capfd.readouterr().out)
    assert [each["usage"]["charged_tokens"] for each in budgets] == [spent, spent]


def code_words_of(page):
    prose = re.sub(r"^```.*?^```$", "", text_of(page), flags=re.DOTALL | re.MULTILINE)
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`(.*?)`", prose))))


def test_the_reference_has_every_public_name():
    assert set(adk_runctx.__all__) - code_words_of("reference.md") == set()


def test_the_reference_has_every_flag():
    flags = {option.opts[0] for section in SECTIONS.values() for _, option in section}
    assert flags - code_words_of("command-line.md") == set()


def test_the_formats_page_has_every_stored_field():
    shapes = [Receipt, HeldOutTest, UnfitProposals, Evaluation, CaseResult, *JournalLine.__args__]
    shapes += [answers.Answers, answers.Turn, answers.ToolCall, answers.Metric]
    fields = {field.encode_name for shape in shapes for field in msgspec.structs.fields(shape)}
    fields |= {field.name for field in dataclasses.fields(JobRecord)}
    stored_under_other_names = {"seed_prompts", "target_spec"}
    assert fields - stored_under_other_names - code_words_of("formats.md") == set()


def test_the_reference_has_every_keyword_of_a_job():
    assert Keywords.__annotations__.keys() - code_words_of("reference.md") == set()


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
