"""`--target` and `--prompts`, on the help desk and on other kinds of root."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from support.manual import commands

ROOT = Path(__file__).parents[2]
SEED = "Answer questions about billing."
LINE = """
from google.adk.agents import SequentialAgent
from google.adk.workflow import Workflow
def stage(agent):
    return agent.clone({"model": SimulatedDesk(), "mode": None})
intake = stage(LlmAgent(name="intake", instruction="\\n".join(
    f'On "{t}", say: About {t}' for t in "invoice refund card parcel courier".split())))
"""
ROOTS = {
    "a sequence": "SequentialAgent(name='line', sub_agents=[intake, stage(billing)])",
    "a workflow": "Workflow(name='flow', edges=[('START', intake, stage(billing))])",
}
YAML = {
    "root_agent.yaml": """
name: front
model: simulated-desk
instruction: "Hand invoice, refund, card, parcel, courier to billing."
sub_agents: [{config_path: billing.yaml}]
""",
    "billing.yaml": f"name: billing\ninstruction: {SEED}\n",
    "__init__.py": "from . import simulated\n",
}


@pytest.fixture
def desk(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(
        ROOT / "examples/help_desk", tmp_path / "examples/help_desk", ignore=ignored
    )


def arguments(desk, *flags, out="out"):
    return [
        *("optimize", desk, "--output-dir", desk.parent / out, *flags),
        *("--sampler-config-file-path", desk / "sampler_config.json"),
        *("--optimizer-config-file-path", desk / "optimizer_config.json"),
    ]


def receipt_of(desk, out="out"):
    return json.loads((desk.parent / out / "receipt.json").read_bytes())


def add_to_agent(desk, code):
    with (desk / "agent.py").open("a", encoding="utf-8") as file:
        file.write(f"\n{code}\n")


def test_the_guides_command_improves_the_specialist(cli, desk):
    (command,) = (each for each in commands("improve.md") if "--target" in each)
    assert cli(*command).status == 0
    assert "Refunds take five days" in Path("runs/desk/best_prompts/billing.txt").read_text()
    cli("report", "runs/desk", "--html", "page.html")
    assert "The best prompt of billing, in full" in Path("page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("root", [*ROOTS, "YAML"])
def test_another_kind_of_root_gets_a_better_specialist(cli, desk, root):
    if root == "YAML":
        (desk / "agent.py").unlink()
        for name, text in YAML.items():
            (desk / name).write_text(text)
    else:
        add_to_agent(desk, f"{LINE}root_agent = {ROOTS[root]}")
    done = cli(*arguments(desk, *(["--target", "billing"] if root == "YAML" else [])))
    receipt = receipt_of(desk)
    assert done.status == 0
    assert receipt["baseline_score"] == 0
    assert receipt["targets"][-1] == "billing"
    assert receipt["best_score"] >= 0.6
    assert "+++ best prompt of billing" in done.out


def test_a_winner_is_the_seed_of_a_new_folder_after_the_cases_have_changed(cli, desk):
    cli(*arguments(desk, "--target", "billing"))
    shutil.copy(desk / "unseen.evalset.json", desk / "validation.evalset.json")
    refused = cli(*arguments(desk, "--target", "billing", "--resume"))
    assert refused.status == 2
    assert "--prompts" in refused.err
    cli(*arguments(desk, "--target", "*", "--prompts", desk.parent / "out", out="next"))
    assert receipt_of(desk, "next")["baseline_score"] == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--target", "biling"], "front, billing, shipping"),
        (["--target", "*", "--optimizer", "simple"], "GEPA"),
        (["--prompts", "nowhere.txt"], "nowhere.txt"),
    ],
)
def test_a_bad_target_or_path_is_refused_with_no_folder_made(cli, desk, flags, words):
    done = cli(*arguments(desk, *flags))
    assert done.status == 2
    assert words in done.err
    assert not (desk.parent / "out").exists()


def test_after_kill_9_several_targets_resume_to_the_same_prompts(cli, desk, warm):
    cli(*arguments(desk, "--target", "*", out="whole"))
    add_to_agent(
        desk,
        """import itertools, os
cases = itertools.count(1)
def die(**_):
    if next(cases) == int(os.environ.get("DIES_AT", 0)):
        os.kill(os.getpid(), 9)
root_agent.before_agent_callback = die""",
    )
    command = arguments(desk, "--target", "*", "--resume", "--concurrency", "1")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DIES_AT", "50")
        assert warm.start("-m", "adk_runctx", *command).wait() == -signal.SIGKILL
    assert cli(*command).status == 0
    whole, resumed = receipt_of(desk, "whole"), receipt_of(desk)
    assert resumed["root"] == whole["root"]
    assert resumed["candidates"] == whole["candidates"]
    for file in (desk.parent / "whole/best_prompts").iterdir():
        assert (desk.parent / "out/best_prompts" / file.name).read_bytes() == file.read_bytes()


@pytest.mark.parametrize("kind", ["search", "comparison"])
def test_a_stored_folder_opens_whole_and_resumes_for_nothing(cli, desk, kind):
    samples = shutil.copytree(ROOT / "tests/samples/targets-v1", desk.parent / "stored")
    stored = json.loads((samples / kind / "receipt.json").read_bytes())
    assert stored["gain"]["verdict"] in cli("report", samples / kind).out.lower()
    assert cli("show", samples / kind, stored["cases"][0]["id"]).out.count("answer by") == 2
    command = arguments(desk, "--resume", "--target", "billing", out="stored/search")
    if kind == "comparison":
        command = ["compare", desk, "--resume", "--output-dir", samples / kind]
        command += ["--sampler-config-file-path", desk / "sampler_config.json"]
        command += ["--prompts", samples / "search", "--eval-set", "unseen"]
    assert cli(*command).status == 0
    resumed = json.loads((samples / kind / "receipt.json").read_bytes())
    for field in ("root", "cases", "candidates"):
        assert resumed[field] == stored[field]
    for field in ("difference", "cases", "verdict"):
        assert resumed["gain"][field] == stored["gain"][field]
