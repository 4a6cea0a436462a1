"""The docs' examples run, what they show is what happens, and the reference is complete."""

import ast
import csv
import dataclasses
import inspect
import os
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
from support.manual import EXAMPLE, PAGES, ROOT, blocks, commands, comparable, text_of
from support.optimizers import config_for, seed_agent

ROWS = (EXAMPLE / "cases.csv").read_text().splitlines(keepends=True)[1:31]
RULES = " ".join(
    "Tickets about {} go to {}.".format(max(re.findall(r"\w+", ticket.lower()), key=len), team)
    for ticket, team in csv.reader(ROWS)
)
"""A prompt with which the simulated agent knows every one of those rows."""
WITH_A_TOOL = """
from pathlib import Path

from google.adk.models.llm_response import LlmResponse
from google.genai import types


def look_up_customer() -> dict:
    return {"plan": "basic"}


def call_the_tool_first(callback_context, llm_request):
    if len(llm_request.contents) == 1:
        call = types.Part.from_function_call(name="look_up_customer", args={})
        return LlmResponse(content=types.ModelContent([call]))
    del llm_request.contents[1:]


root_agent.instruction = (Path(__file__).parent / "prompt.txt").read_text()
root_agent.tools = [look_up_customer]
root_agent.before_model_callback = call_the_tool_first
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The current folder has the files that the guides name."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(EXAMPLE, "support_agent")
    Path("cases.csv").write_text("".join(["input,expected\n", *ROWS]))
    Path("tickets.csv").write_text("".join(["ticket,team\n", *ROWS]))
    Path("checks.py").write_text(blocks("score.md", "py")[0])
    Path("examples").symlink_to(ROOT / "examples")
    Path("safety.txt").write_text("Name the team")
    Path("edited.txt").write_text("Name the team.")


def fragments(page):
    """Return the Python blocks that are not a whole file. Whole files have tests of their own."""
    whole_file = re.compile(r"^(root_agent =|asyncio\.run)", re.MULTILINE)
    return [source for source in blocks(page, "python") if not whole_file.search(source)]


@pytest.mark.anyio
@asyncio_only
@pytest.mark.parametrize("page", [page for page in PAGES if fragments(page)])
async def test_the_examples_run(page, provider, monkeypatch, request, project):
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
    assert any(type(names[name]).__module__.startswith("adk_runctx") for name in {*names} - given)


def test_the_readme_shows_the_commands_real_output(tmp_path):
    """Uses a new interpreter, so that the command has to make all of its imports itself."""
    arguments = shlex.split(blocks("README.md", "sh")[0].partition("bin/adk-runctx ")[2])
    shutil.copytree(EXAMPLE, tmp_path / "examples/support_agent")
    command = [sys.executable, "-m", "adk_runctx", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert comparable(done.stdout) == comparable(blocks("README.md", "text")[0])


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_a_pages_other_commands_pass_their_checks(page, project):
    assert {run_command(*arguments, "--dry-run") for arguments in commands(page)} == {0}


def test_the_shipped_agent_reads_its_prompt_file(project, provider):
    Path("support_agent/agent.py").write_text(blocks("improve.md", "python")[0])
    Path("runs/first").mkdir(parents=True)
    Path("runs/first/best_prompt.txt").write_text("The winning prompt.")
    (copy,) = (each for each in blocks("improve.md", "sh") if each.startswith("cp "))
    subprocess.run(copy, shell=True, check=True)
    run_command("eval", "support_agent", "--cases", "cases.csv", "--max-total-calls", "1")
    assert "The winning prompt." in provider.exchanges[0].text


def commit_all():
    commit = "git -c user.name=a -c user.email=a@example.com commit -qm a"
    subprocess.run(["sh", "-ec", f"git init -q; git add -A; {commit}"], check=True)


def run_the_workflow():
    """Run the steps after the install as GitHub does. Return their statuses, and the summary."""
    steps = yaml.safe_load(blocks("ci.md", "yaml")[0])["jobs"]["agent"]["steps"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "GITHUB_STEP_SUMMARY": "summary.md"}
    statuses = []
    for step in (each for each in steps if "name" in each):
        if step.get("if") == "${{ !cancelled() }}" or not any(statuses):
            done = subprocess.run(["bash", "-ec", step["run"]], env=environment)
            statuses.append(done.returncode)
    return statuses, Path("summary.md").read_text()


@pytest.mark.parametrize(
    ("file", "old", "new", "statuses", "said"),
    [
        ("agent.py", 'return {"plan": "basic"}', "raise KeyError", [1, 0, 0], ["Gate not passed"]),
        ("prompt.txt", RULES, "Name a team.", [5, 5, 0], ["failed: --min", "failed: --require"]),
        ("prompt.txt", RULES, f"Be brief. {RULES}", [0, 0, 0], ["Gate passed", "+Be brief."]),
    ],
    ids=["a broken tool", "a worse prompt", "a harmless edit"],
)
def test_the_workflow_judges_a_pull_request(project, file, old, new, statuses, said):
    with open("support_agent/agent.py", "a") as agent:
        agent.write(WITH_A_TOOL)
    Path("support_agent/prompt.txt").write_text(RULES)
    commit_all()
    changed = Path("support_agent", file)
    changed.write_text(changed.read_text().replace(old, new))
    commit_all()
    ended, summary = run_the_workflow()
    assert ended == statuses
    assert all(each in summary for each in said), summary
    assert Path("runs/ci/prompt").exists() == (file == "prompt.txt")


def test_the_nightly_search_has_a_status_for_each_outcome(project):
    nightly = [*commands("ci.md")[0], "--metric", "exact_match", "--rounds", "0"]
    assert run_command(*nightly, "--timeout", "0") == 4
    assert run_command(*nightly) == 5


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
