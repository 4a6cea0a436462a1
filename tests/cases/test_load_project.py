"""What `load_project` makes of a sampler config and its eval sets."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from google.adk.cli.utils import evals
from google.adk.evaluation.eval_set import EvalSet

from adk_runctx import Project, load_project

pytestmark = pytest.mark.anyio


def eval_set(*parts):
    turns = [{"user_content": {"parts": each}} for each in ([{"text": "Hi"}], list(parts))]
    return {"eval_set_id": "set", "eval_cases": [{"eval_id": "odd", "conversation": turns}]}


def python(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("kind", [str, Path])
async def test_relative_paths_give_a_frozen_project(folder, kind):
    made = folder()
    made.write("../sampler.json", made.config)
    project = await load_project(kind("shop/"), kind("sampler.json"))
    assert project == Project(project.agent, project.app, project.sampler)
    assert project.sampler.get_train_example_ids() == ["train"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        project.agent = None


async def test_a_missing_folder_is_a_value_error(folder):
    with pytest.raises(ValueError, match=r"nowhere.*folder"):
        await load_project("nowhere", "sampler.json")


@pytest.mark.parametrize("name", ["unseen", Path("unseen")])
async def test_another_validation_set_is_used_whole(folder, name):
    made = folder()
    made.config["validation_eval_case_ids"] = ["validation"]
    for case in "ab":
        made.write(f"../unseen/{case}.test.json", [{"query": case}])
    project = await made.load(validation_eval_set=name)
    assert project.sampler.get_validation_example_ids() == ["a", "b"]
    with pytest.raises(ValueError, match="validation_eval_set is empty"):
        await made.load(validation_eval_set="")


@pytest.mark.parametrize(
    ("key", "typo"),
    [("train_eval_set", "train_evalset"), ("app_name", "appname"), ("eval_config", "evalconfig")],
)
async def test_a_misspelled_required_key_is_named(folder, key, typo):
    made = folder()
    made.config[typo] = made.config.pop(key)
    with pytest.raises(ValueError, match=f"'{typo}'.*'{key}'"):
        await made.load()


async def test_a_misspelled_required_key_of_a_case_is_named(folder):
    made = folder()
    made.write("train.evalset.json", {"eval_set_id": "set", "eval_cases": [{"evalid": "a"}]})
    with pytest.raises(ValueError, match=r"'eval_cases\.0\.evalid'.*'eval_id'"):
        await made.load()


async def test_a_real_key_is_not_taken_for_a_misspelling_of_a_missing_one(folder):
    made = folder()
    made.config["train_eval_case_ids"] = [made.config.pop("train_eval_set")]
    with pytest.raises(ValueError, match="train_eval_set: Field required"):
        await made.load()


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("mine", "mine.test.json"),
        ("mine", "../mine.test.json"),
        ("evals/mine", "../evals/mine.test.json"),
        ("evals/mine", "../evals/mine.evalset.json"),
    ],
)
async def test_a_sets_name_may_leave_out_the_suffix(folder, name, file):
    made = folder()
    made.config["train_eval_set"] = name
    made.write(file, [{"query": "Hi"}])
    assert (await made.load()).sampler.get_train_example_ids() == ["mine"]


async def test_a_name_with_no_file_is_looked_up_in_remote_storage(folder, monkeypatch):
    stored = {"remote": EvalSet.model_validate(eval_set({"text": "Hi"}))}
    sets = SimpleNamespace(get_eval_set=lambda _, name: stored.get(name))
    simulated = SimpleNamespace(eval_sets_manager=sets, eval_set_results_manager=None)
    monkeypatch.setattr(evals, "create_gcs_eval_managers_from_uri", lambda _: simulated)
    monkeypatch.setenv("ADK_EVAL_STORAGE_URI", "gs://simulated")
    project = await folder().load(validation_eval_set="remote")
    assert project.sampler.get_validation_example_ids() == ["odd"]
    with pytest.raises(ValueError, match="'nowhere' not found"):
        await folder().load(validation_eval_set="nowhere")


async def test_a_test_file_is_suggested(folder):
    made = folder()
    made.write("refunds.test.json", [{"query": "Hi"}])
    with pytest.raises(ValueError, match="'refunds'"):
        await made.load(validation_eval_set="refnuds")


@pytest.mark.parametrize(
    ("parts", "is_blank"),
    [
        ([{"text": None}], True),
        ([{"text": ""}, {"text": " \n"}], True),
        ([], True),
        ([{"text": ""}, {"text": "Hi"}], False),
        ([{"inline_data": {"mime_type": "image/png", "data": "AAAA"}}], False),
    ],
)
async def test_a_turn_with_no_input_is_warned_of(folder, caplog, parts, is_blank):
    made = folder()
    made.write("train.evalset.json", eval_set(*parts))
    await made.load()
    assert caplog.text.count("no input") == (1 if is_blank else 0)
    if is_blank:
        assert re.search("'train'.*'odd'.*turn 2", caplog.text)


def test_nothing_is_printed(folder):
    """Uses a new interpreter, since an import may print too."""
    made = folder({"root_agent.yaml": "name: root\nmodel: gemini-2.5-flash\ninstruction: seed\n"})
    judged = {"criteria": {"final_response_match_v2": {"threshold": 1}}}
    made.write("sampler.json", made.config | {"owner": "us", "eval_config": judged})
    done = python(
        "import asyncio, logging, adk_runctx; logging.basicConfig(filename='log');"
        "logging.captureWarnings(True);"  # An older ADK warns of its own experimental parts.
        "asyncio.run(adk_runctx.load_project('shop', 'shop/sampler.json'))"
    )
    assert done.returncode == 0
    assert done.stdout == ""
    assert done.stderr == ""
    assert "unknown key 'owner'" in Path("log").read_text()


async def test_a_missing_extra_is_named(folder, monkeypatch):
    monkeypatch.delitem(sys.modules, "adk_runctx._cases.sampler_config", raising=False)
    monkeypatch.setitem(sys.modules, "google.adk.optimization.local_eval_sampler", None)
    with pytest.raises(ImportError, match=r"'cli' extra.*google"):
        await folder().load()


@pytest.mark.parametrize("flag", ["--sampler-config-file-path", "--optimizer-config-file-path"])
@pytest.mark.parametrize("file", ["nowhere.json", "shop/agent.py"])
async def test_the_command_refuses_an_unreadable_config_before_it_imports_adk(folder, flag, file):
    made = folder()
    made.write("../sampler.json", made.config)
    done = python(
        "import sys; from adk_runctx._cli import run; print(run(), 'google.adk' in sys.modules)",
        *("optimize", "shop", "--sampler-config-file-path", "sampler.json", flag, file),
    )
    assert done.stdout == "2 False\n"
    assert file in done.stderr
