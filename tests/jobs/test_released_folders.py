"""What the last release stored opens whole, and what it paid for is not paid for again."""

import json
import pickle
import shutil
from pathlib import Path

import msgspec
import pytest

from adk_runctx import Receipt
from support import asyncio_only, saved_jobs
from support.optimizers import scored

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


async def test_a_pickled_receipt_loads():
    pickled = (SAMPLES / "gepa-root-receipt.pickle").read_bytes()
    assert pickle.loads(pickled) == receipt_in(SAMPLES / "gepa-root-finished")
