"""`report --html`, and a `JobResult` in a notebook."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from adk_runctx import Job, OptimizationBudgets, OptimizationRunContext
from adk_runctx.testing import ScriptedModel, ScriptedSampler, reply
from support import asyncio_only
from support.jobs import World, simple_and_gepa
from support.optimizers import optimizer_for, seed_agent
from support.pages import MARKUP, Page

pytestmark = pytest.mark.anyio

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLES / "job-v1", tmp_path / "job")


def with_scores(folder, **fields):
    """Leave the folder as a killed job would, with these fields in its standing."""
    (folder / "receipt.json").unlink()
    path = folder / "scores.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | fields))
    return folder


def scored(prompt, cases, **more):
    score = sum(cases.values()) / len(cases)
    return {"texts": {"prompt": prompt}, "score": score, "cases": cases, **more}


def test_the_page_tells_what_the_receipt_does(finished_project, page_of):
    receipt, text = finished_project.receipt(), page_of(finished_project.out).text
    assert f"Seed 0% Best {receipt['best_score']:.0%}" in text
    assert f"Ended completed ({receipt['why']})" in text
    for row in receipt["spend"]:
        assert f"{row['stage']} simulated {row['started_calls']} {row['charged_tokens']:,}" in text
    assert "Case Seed Best validation_2 failed passed" in text
    assert text.count("failed response_match_score") == 2  # once for each group of cases
    assert "--answers" in text
    assert '+Send tickets that mention "password" to accounts.' in text


def test_cases_are_grouped_by_what_became_of_them(folder, page_of):
    seed = scored("old", {"up": 0, "down": 1, "same": 1, "broke": 0})
    best = scored("new", {"up": 1, "down": 0.5, "same": 1, "broke": 0}, errors={"broke": "raised"})
    with_scores(folder, seed=seed, best=best, validation_ids=[*seed["cases"], "new"])
    assert (
        "1 worse down 1.000 0.500 1 errored broke 0.000 0.000 for the best: raised "
        "1 better up 0.000 1.000 1 unchanged same 1.000 1.000 1 not compared new none none"
    ) in page_of(folder).text.replace("Case Seed Best ", "")


@pytest.mark.parametrize(
    ("scores", "heights", "caption"),
    [
        ([0.5], [50], "Only the seed"),
        ([0.5, 0.25], [50, 75], "beaten the seed"),
        ([0, 1, 0.5, 1], [100, 0, 50, 0], "after 50%"),
        ([-5, 5], [100, 0], "after 100%"),
    ],
)
def test_the_chart_places_each_candidate(folder, page_of, scores, heights, caption):
    shares = [place / len(scores) for place in range(1, len(scores) + 1)]
    milestones = [
        {"score": score, "calls": 1, "tokens": int(share * 1e6)}
        for score, share in zip(scores, shares, strict=True)
    ]
    page = page_of(with_scores(folder, milestones=milestones))
    dots = [(float(dot["cx"][:-1]), float(dot["cy"][:-1])) for dot in page.all("circle")]
    assert dots == [(100 * share, height) for share, height in zip(shares, heights, strict=True)]
    assert caption in page.text


def test_a_folder_from_the_release_shows_its_scores_spend_and_prompt(page_of):
    page, prompt = page_of(SAMPLES / "run-v1"), (SAMPLES / "run-v1/best_prompt.txt").read_text()
    receipt = json.loads((SAMPLES / "run-v1/receipt.json").read_bytes())
    assert f"{receipt['best_score']:.3f}" in page.text
    assert "stopped at a limit" in page.text
    assert " ".join(prompt.split()) in page.text
    assert not page.all("svg")


@asyncio_only
@pytest.mark.parametrize("call", [1, 20])
async def test_a_running_job_has_a_page(tmp_path, page_of, call):
    world, texts = World("gepa-prompt", tmp_path / "job"), []

    async def look(number):
        if number == call:
            texts.append(page_of(world.folder).text)

    world.in_call = look
    await world.job(concurrency=1).run()
    assert "killed" in texts[0]
    assert ("No result" if call == 1 else "+Draft") in texts[0]


@asyncio_only
async def test_prompts_ids_and_model_names_stay_text(tmp_path, page_of):
    llm = ScriptedModel(model=f"model {MARKUP}", script=[reply("Better <b>now</b>\u202e")] * 9)
    sampler = ScriptedSampler(
        lambda agent, _: float("Better" in agent.instruction), validation=[f"id {MARKUP}"]
    )
    seed = seed_agent(instruction=f"prompt {MARKUP}")
    done = await Job(
        optimizer_for("gepa-prompt", llm), seed, sampler, folder=tmp_path / "job"
    ).run()
    for page in page_of(tmp_path / "job"), Page(done._repr_html_()):
        assert page.is_self_contained()
        for text in f"model {MARKUP}", f"id {MARKUP}", f"-prompt {MARKUP}", r"<b>now</b>\u202e":
            assert text in page.text


@asyncio_only
@simple_and_gepa
async def test_a_notebook_shows_what_the_page_does(tmp_path, page_of, kind):
    done = await World(kind, tmp_path / "job").job().run()
    shown = Page(done._repr_html_())
    assert page_of(tmp_path / "job", "--answers").text.endswith(shown.text)
    assert len(shown.all("circle")) > 1
    assert not shown.all("body")


@asyncio_only
async def test_a_result_keeps_its_picture_when_the_job_goes_on():
    job = World("gepa-prompt").job()
    budgets = OptimizationBudgets(max_model_calls=1, on_budget_exceeded="return_partial")
    first = await job.run(OptimizationRunContext(budgets))
    before = first._repr_html_()
    assert (await job.run())._repr_html_() != before == first._repr_html_()


@asyncio_only
async def test_a_missing_extra_is_named(cli, folder, monkeypatch, caplog):
    done = await World("simple").job().run()
    monkeypatch.delitem(sys.modules, "adk_runctx._report.page", raising=False)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert done._repr_html_() is None
    assert "'cli' extra" in caplog.text
    refusal = cli("report", folder, "--html", "page.html")
    assert refusal.status == 2
    assert "'cli' extra" in refusal.err


@pytest.mark.parametrize(
    ("name", "words"),
    [("receipt.json", "the job's own receipt.json"), ("calls.jsonl/page.html", "cannot write")],
)
def test_a_file_that_must_not_or_cannot_be_written_is_refused(cli, folder, name, words):
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    done = cli("report", folder, "--html", folder / name)
    assert done.status == 2
    assert words in done.err
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
