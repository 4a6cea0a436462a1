"""What each release stored opens whole, and what it paid for is not paid for again."""

import json
import pickle
import shutil
from pathlib import Path

import msgspec
import pytest

import adk_runctx
from adk_runctx import (
    Job,
    OptimizationCancelledError,
    Receipt,
    RootBudget,
    RootBudgetExceeded,
    metered_model,
)
from adk_runctx.redis import RedisStore
from adk_runctx.testing import ScriptedModel
from support import asyncio_only, context, saved_jobs
from support.optimizers import SEED, STOCK, ask, optimize, optimizer_for, prompts, scored
from support.tickets import router, ticket_sampler

pytestmark = [pytest.mark.anyio, asyncio_only]

SAMPLES = Path(__file__).parents[1] / "samples"


def receipt_in(folder):
    return msgspec.json.decode((folder / "receipt.json").read_bytes(), type=Receipt)


def scores_in(receipt):
    return receipt.baseline_score, receipt.best_score, receipt.validation_score, receipt.cases


def copy_of(sample, tmp_path):
    return shutil.copytree(SAMPLES / sample, tmp_path / "job")


def prompt_files_in(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*.txt")}


@pytest.mark.parametrize("state", ["stopped", "finished"])
@pytest.mark.parametrize(
    ("release", "name"),
    [("63ddc1d", kind) for kind in STOCK]
    + [(release, name) for release in ("37fe46f", "e67b045") for name in saved_jobs.JOBS],
)
async def test_a_folder_resumes_to_the_same_result_and_pays_only_for_what_it_lacks(
    release, name, state, provider, tmp_path
):
    provider.answer = saved_jobs.answer
    folder = copy_of(f"{release}/{name}-{state}", tmp_path)
    finished = SAMPLES / release / f"{name}-finished"
    before, whole = receipt_in(folder), receipt_in(finished)

    done = await saved_jobs.JOBS[name](folder, concurrency=1).run()

    assert scores_in(done.receipt) == scores_in(whole)
    assert prompt_files_in(folder) == prompt_files_in(finished)
    if name != "comparison":
        result = json.loads((SAMPLES / release / f"{name}-result.json").read_bytes())
        assert scored(done.result) == list(map(tuple, result))
    new_calls = done.receipt.root.started_calls - before.root.started_calls
    missing_calls = whole.root.started_calls - before.root.started_calls
    # The stop may have cut a case short after the agent's call and one of the judge's.
    assert missing_calls <= new_calls <= missing_calls + (2 if state == "stopped" else 0)


@pytest.mark.parametrize("release", ["37fe46f", "e67b045"])
@pytest.mark.parametrize("name", saved_jobs.JOBS)
async def test_a_finished_folder_keeps_its_gain_and_its_candidates(
    release, name, provider, tmp_path
):
    folder = copy_of(f"{release}/{name}-finished", tmp_path)
    before = receipt_in(folder)
    done = await saved_jobs.JOBS[name](folder).run()
    gain, released = (
        each and (each.difference, each.cases) for each in (done.receipt.gain, before.gain)
    )
    assert gain == released
    assert done.receipt.candidates == before.candidates
    assert done.receipt.agent_tokens_per_case == before.agent_tokens_per_case


async def test_a_stop_before_the_replay_loses_no_score_and_no_cost(kind, provider, tmp_path):
    folder = copy_of(f"63ddc1d/{kind}-finished", tmp_path)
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
    folder = copy_of("63ddc1d/simple-finished", tmp_path)
    done = await saved_jobs.job("simple", folder, plugin_text="It was never recorded.").run()
    assert (done.receipt.best_score, provider.exchanges) == (0.75, [])
    with pytest.raises(ValueError, match=r"the seed prompt and .* changed"):
        await Job(optimizer_for("simple"), router(), ticket_sampler(), folder=folder).run()


async def test_a_pickled_receipt_loads():
    pickled = (SAMPLES / "63ddc1d/gepa-root-receipt.pickle").read_bytes()
    assert pickle.loads(pickled) == receipt_in(SAMPLES / "63ddc1d/gepa-root-finished")


@pytest.mark.parametrize("release", ["63ddc1d", "37fe46f", "e67b045"])
class TestPickles:
    def load(self, release, name):
        value = pickle.loads((SAMPLES / release / f"{name}.pickle").read_bytes())
        assert type(value) is getattr(adk_runctx, name)
        return value

    async def test_a_job_result_loads_with_its_report(self, release):
        done = self.load(release, "JobResult")
        assert done.best_agent.instruction.startswith("Route. RULE_")
        assert done.receipt.best_score == 0.25
        assert f"+{done.best_agent.instruction}" in done._repr_html_()

    async def test_a_stop_error_loads_with_its_partial_result(self, release):
        stop = self.load(release, "OptimizationBudgetExceeded")
        assert stop.snapshot.exceeded_limit == "root_budget"
        assert stop.partial_result.receipt.root.started_calls == 20

    async def test_an_estimate_loads(self, release):
        assert self.load(release, "Estimate").seed.calls == 12

    async def test_a_bounded_calls_result_loads(self, release):
        assert self.load(release, "BoundedCallResult").text == "Fine."


@pytest.mark.parametrize("name", ["JobResult", "ComparisonResult"])
async def test_a_new_pickle_names_only_public_paths_and_keeps_the_report(name):
    done = pickle.loads((SAMPLES / f"37fe46f/{name}.pickle").read_bytes())
    pickled = pickle.dumps(done)
    assert b"adk_runctx._" not in pickled
    assert pickle.loads(pickled)._repr_html_() == done._repr_html_()


async def test_a_pickled_job_loads_with_its_test():
    done = pickle.loads((SAMPLES / "e67b045/JobResult-tested.pickle").read_bytes())
    assert done.receipt.test.complete
    assert f"of {len(done.receipt.test.cases)} test cases" in done._repr_html_()


async def test_a_pickled_comparison_loads_with_its_answers():
    done = pickle.loads((SAMPLES / "37fe46f/ComparisonResult.pickle").read_bytes())
    assert done.receipt.gain == receipt_in(SAMPLES / "37fe46f/comparison-finished").gain
    assert "QUEUE_z" in done._repr_html_()


@pytest.mark.parametrize("release", ["37fe46f", "e67b045"])
async def test_a_run_dir_resumes_without_asking_for_its_candidates_again(release, tmp_path):
    run_dir = copy_of(f"{release}/run-dir", tmp_path)
    model = ScriptedModel(script=["Draft 2", "Draft 3"])
    result = await optimize("gepa-prompt", context(), model, run_dir=str(run_dir))
    assert prompts(result) == [SEED, "Draft 1", "Draft 2", "Draft 3"]


@pytest.mark.parametrize("release", ["37fe46f", "e67b045"])
async def test_a_hard_root_in_redis_keeps_its_counts_and_its_changed_limits(release, redis_client):
    fields = json.loads((SAMPLES / release / "redis-root.json").read_bytes())
    await redis_client.hset("adk_runctx:root:team", mapping=fields)
    store = RedisStore(redis_client)
    root = RootBudget(name="team", max_total_tokens=100_000, hard=True, store=store)
    llm = metered_model(ScriptedModel(script=["Hi"] * 50), stage="agent")
    with root.bind():
        for _ in range(48):  # The stored root has had 2 of its 50 calls.
            await ask(llm)
        with pytest.raises(RootBudgetExceeded):
            await ask(llm)
    assert (await root.usage()).charged_tokens == 500
