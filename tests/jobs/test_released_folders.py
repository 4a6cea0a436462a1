"""What the last release stored opens whole, and what it paid for is not paid for again."""

import json
import pickle
import shutil
from pathlib import Path

import msgspec
import pytest

from adk_runctx import Job, OptimizationCancelledError, Receipt
from support import asyncio_only, context, saved_jobs
from support.optimizers import optimizer_for, scored
from support.tickets import router, ticket_sampler

pytestmark = [pytest.mark.anyio, asyncio_only]

SAMPLES = Path(__file__).parents[1] / "samples" / "jobs-v1"


def receipt_in(folder):
    return msgspec.json.decode((folder / "receipt.json").read_bytes(), type=Receipt)


def scores_in(receipt):
    return receipt.baseline_score, receipt.best_score, receipt.validation_score, receipt.cases


def copy_of(sample, tmp_path):
    return shutil.copytree(SAMPLES / sample, tmp_path / "job")


@pytest.mark.parametrize("state", ["stopped", "finished"])
async def test_a_folder_resumes_to_the_same_result_and_pays_only_for_what_it_lacks(
    kind, state, provider, tmp_path
):
    provider.answer = saved_jobs.answer
    folder, finished = copy_of(f"{kind}-{state}", tmp_path), SAMPLES / f"{kind}-finished"
    before, whole = receipt_in(folder), receipt_in(finished)
    done = await saved_jobs.job(kind, folder, concurrency=1).run()
    result = json.loads((SAMPLES / f"{kind}-result.json").read_bytes())
    assert scored(done.result) == list(map(tuple, result))
    assert scores_in(done.receipt) == scores_in(whole)
    assert (folder / "best_prompt.txt").read_bytes() == (finished / "best_prompt.txt").read_bytes()
    lacking = whole.root.started_calls - before.root.started_calls
    # The stop may have cut a case short after the agent's call and one of the judge's.
    assert lacking <= len(provider.exchanges) <= lacking + (2 if state == "stopped" else 0)


async def test_a_stop_before_the_replay_loses_no_score_and_no_cost(kind, provider, tmp_path):
    folder = copy_of(f"{kind}-finished", tmp_path)
    before, kept = receipt_in(folder), json.loads((folder / "scores.json").read_bytes())
    with pytest.raises(OptimizationCancelledError) as stop:
        await saved_jobs.job(kind, folder).run(context(timeout=0))
    stopped, done = stop.value.partial_result, await saved_jobs.job(kind, folder).run()
    assert stopped.best_agent.instruction == done.best_agent.instruction
    for receipt in (stopped.receipt, done.receipt):
        assert scores_in(receipt) == scores_in(before)
        milestones = [(each["score"], each["tokens"]) for each in kept["milestones"]]
        assert [(each.score, each.tokens) for each in receipt.candidates] == milestones
    assert (stopped.receipt.proposals, done.receipt.proposals) == (None, 3 + (kind == "gepa-root"))
    assert done.receipt.candidates[-1].parent == len(milestones) - 2
    assert json.loads((folder / "scores.json").read_bytes())["milestones"] == kept["milestones"]


async def test_a_folder_is_held_to_what_it_recorded(provider, tmp_path):
    folder = copy_of("simple-finished", tmp_path)
    done = await saved_jobs.job("simple", folder, plugin_text="It was never recorded.").run()
    assert (done.receipt.best_score, provider.exchanges) == (0.75, [])
    with pytest.raises(ValueError, match=r"the agent's tools and .* changed"):
        await Job(optimizer_for("simple"), router(), ticket_sampler(), folder=folder).run()


async def test_a_pickled_receipt_loads():
    pickled = (SAMPLES / "gepa-root-receipt.pickle").read_bytes()
    assert pickle.loads(pickled) == receipt_in(SAMPLES / "gepa-root-finished")
