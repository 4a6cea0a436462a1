"""The docs' examples run, and what they show is what happens."""

import ast
import inspect
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import adk_runctx
from adk_runctx.testing import ScriptedModel, ScriptedSampler
from support import asyncio_only
from support.optimizers import config_for, seed_agent

ROOT = Path(__file__).parents[1]
PAGES = {p.name: p for p in [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]}


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text_of(page), re.DOTALL | re.MULTILINE)


@pytest.mark.anyio
@asyncio_only
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page != "tutorial.md"]
)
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
    for source in blocks(page, "python"):
        if page == "README.md" and source == blocks(page, "python")[0]:
            continue  # a whole program, which has a test of its own
        outcome = eval(compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
        if inspect.iscoroutine(outcome):
            await outcome
    used = [
        value
        for name, value in names.items()
        if name not in given and type(value).__module__.startswith("adk_runctx")
    ]
    assert used != []


def test_the_readmes_program_runs_as_it_is(tmp_path, warm):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    done = warm.run("-c", blocks("README.md", "python")[0], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "\n0.0 -> 1.0\n" in done.stdout, done.stderr


def test_the_readme_shows_the_commands_real_output(tmp_path):
    """Uses a new interpreter, so that the command has to make all of its imports itself."""
    (session,) = blocks("README.md", "console")
    command, expected = session.replace("\\\n", "").split("\n", 1)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    arguments = [sys.executable, "-m", "adk_runctx", *shlex.split(command)[2:]]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 3
    assert done.stdout == expected


def test_ci_runs_the_readmes_test_command():
    assert blocks("README.md", "sh")[1] in (ROOT / ".ci" / "run").read_text()


def test_the_reference_has_every_public_name():
    listed = re.findall(r"`(\w+)[`(]", text_of("reference.md"))
    assert [name for name in adk_runctx.__all__ if name not in listed] == []


def code_words_of(page):
    return set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", text_of(page)))))


@pytest.mark.parametrize(
    "name",
    ["Job", "Comparison", "OptimizationRunContext", "RootBudget", "bounded_call", "load_project"],
)
def test_each_argument_is_explained_in_the_docstring_and_the_reference(name):
    public = getattr(adk_runctx, name)
    arguments = list(inspect.signature(public).parameters)
    explained = re.findall(r"^    ([a-z_]+): ", inspect.getdoc(public), re.MULTILINE)
    assert explained == arguments
    assert set(arguments) <= code_words_of("reference.md")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", text_of(page)):
        path = PAGES[page].parent / target
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
