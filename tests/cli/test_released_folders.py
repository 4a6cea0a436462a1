"""A folder that a release's command made resumes with that command, as it was made."""

import json
import shutil
from pathlib import Path

import pytest

from adk_runctx import load_project, with_prompts
from support import asyncio_only, saved_commands

SAMPLES = Path(__file__).parents[1] / "samples" / "e67b045"


@pytest.fixture
def resume(cli, provider, tmp_path):
    saved_commands.write_project(tmp_path)
    provider.answer = saved_commands.answer

    def run(sample, *flags):
        if not Path("out").exists():
            shutil.copytree(SAMPLES / sample, "out")
        command = saved_commands.COMMANDS[sample.partition("-")[0]]
        return cli(*command, "--output-dir", "out", "--resume", *flags)

    return run


def receipt_in(folder):
    return json.loads(Path(folder, "receipt.json").read_bytes())


def scores_in(folder):
    receipt = receipt_in(folder)
    return receipt["cases"], receipt["candidates"], receipt["test"] and receipt["test"]["cases"]


@pytest.mark.parametrize("sample", ["cases-finished", "compare-finished", "config-finished"])
def test_a_finished_folder_resumes_twice_to_the_same_scores_for_nothing(resume, provider, sample):
    for _ in range(2):
        assert resume(sample).status == 0
        assert scores_in("out") == scores_in(SAMPLES / sample)
    assert provider.exchanges == []
    assert not list(Path("out").glob("*.new"))
    assert not Path("out/.gitignore").exists()


def test_a_folder_that_stopped_in_its_test_pays_only_for_the_rest(resume, provider):
    assert resume("cases-stopped-in-test").status == 0
    whole = SAMPLES / "cases-finished"
    assert scores_in("out") == scores_in(whole)
    assert receipt_in("out")["root"]["started_calls"] == receipt_in(whole)["root"]["started_calls"]


def test_a_folder_that_stopped_in_its_search_keeps_its_split_and_its_candidates(resume, provider):
    before = receipt_in(SAMPLES / "cases-stopped-in-search")
    plan = resume("cases-stopped-in-search", "--dry-run")
    assert "14 training, 13 validation, 21 test" in plan.out
    assert resume("cases-stopped-in-search").status == 0
    after, whole = receipt_in("out"), receipt_in(SAMPLES / "cases-finished")
    assert after["candidates"][: len(before["candidates"])] == before["candidates"]
    assert [c["id"] for c in after["test"]["cases"]] == [c["id"] for c in whole["test"]["cases"]]
    assert after["root"]["started_calls"] <= whole["root"]["started_calls"] + 1  # asked once more


def test_near_copies_in_a_kept_test_are_no_evidence(resume):
    resume("cases-finished")
    released, now = (receipt_in(each)["test"] for each in (SAMPLES / "cases-finished", "out"))
    assert (released["gain"]["verdict"], now["gain"]["verdict"]) == ("better", "unclear")
    assert now["gain"]["cases"] < released["gain"]["cases"]
    assert "counting near-copies, has seen" in " ".join(receipt_in("out")["notes"])


def test_a_folder_keeps_its_limit_and_the_judge_that_scored_it(resume, provider):
    assert resume("config-stopped").status == 3
    assert provider.exchanges == []
    resume("config-stopped", "--max-total-calls", "500")
    models = {row["stage"]: row["model"] for row in receipt_in("out")["spend"]}
    assert models["judge"] == models["reflection"] == "gemini-2.5-flash"


def test_its_code_is_checked_from_its_first_resume_on(resume):
    with Path("desk/agent.py").open("a") as file:
        file.write("FIRST = 1\n")
    assert resume("compare-finished").status == 0
    with Path("desk/agent.py").open("a") as file:
        file.write("SECOND = 2\n")
    assert resume("compare-finished").status == 2


def test_an_edit_made_under_the_release_is_kept(resume):
    shutil.copytree(SAMPLES / "cases-finished", "out")
    Path("out/best_prompt.txt").write_text("Mine.")
    assert resume("cases-finished").status == 0
    assert Path("out/best_prompt.txt").read_text() == "Mine."


@pytest.mark.anyio
@asyncio_only
async def test_a_released_folder_whose_test_said_worse_gives_the_seed(resume):
    folder = shutil.copytree(SAMPLES / "cases-finished", Path("out"))
    scores = json.loads((folder / "scores.json").read_bytes())
    for _, batch in scores["test"]["evaluations"]:
        batch["scores"] = dict.fromkeys(batch["scores"], float(batch["purpose"] == "baseline"))
    (folder / "scores.json").write_text(json.dumps(scores))
    project = await load_project("desk", cases="cases.csv")
    assert with_prompts(project.agent, folder).instruction == saved_commands.SEED


def test_a_folder_whose_record_is_damaged_keeps_its_whole_test(resume, provider):
    shutil.copytree(SAMPLES / "cases-finished", "out")
    Path("out/scores.json").write_text("{")
    assert resume("cases-finished").status == 0
    assert receipt_in("out")["test"]["cases"] == scores_in(SAMPLES / "cases-finished")[2]
    assert provider.exchanges == []


def test_a_note_that_only_an_older_receipt_has_is_reported(cli):
    assert "1 new_placeholder" in cli("report", SAMPLES.parent / "37fe46f/skill-with-braces").out
