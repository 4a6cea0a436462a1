"""What a job takes, returns, shows and expects to cost."""

import json
import pickle
import random
import re

import anyio
import msgspec
import pytest
from google.adk.optimization.data_types import AgentWithScores, OptimizerResult

from adk_runctx import (
    CallSettled,
    ContextAlreadyAttachedError,
    Job,
    OptimizationBudgetExceeded,
    OptimizerCapabilities,
    Receipt,
    RootBudget,
    UnsupportedOptimizationContextError,
    govern,
)
from adk_runctx.testing import ScriptedModel, ScriptedSampler
from support import asyncio_only, attached, context
from support.jobs import CALLS, World, files_in, findings, simple_and_gepa
from support.optimizers import (
    STOCK,
    config_for,
    nothing_left_running,
    optimize,
    optimizer_for,
    scored,
    seed_agent,
)
from support.provider import Answer
from support.tickets import healthy, router, ticket_job, ticket_sampler

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("concurrency", [1, 3, 32])
@simple_and_gepa
async def test_a_job_finds_what_a_plain_run_does_with_that_many_cases_at_once(kind, concurrency):
    in_flight, most = set(), [0]

    async def score(agent, case):
        in_flight.add(case)
        most[0] = max(most[0], len(in_flight))
        for _ in range(8):
            await anyio.lowlevel.checkpoint()
        in_flight.remove(case)
        return random.Random(agent.instruction + case).randrange(4) / 4

    def sampler():
        return ScriptedSampler(score, train=list("abcdefg"), validation=list("vwxyz"))

    random.seed(0)
    plain = await optimize(kind, context(), sampler=sampler())
    random.seed(0)
    job = Job(
        optimizer_for(kind, ScriptedModel()), seed_agent(), sampler(), concurrency=concurrency
    )
    assert scored((await job.run()).result) == scored(plain)
    assert most[0] == min(concurrency, 5)


@simple_and_gepa
@asyncio_only
async def test_the_receipt_is_what_the_folder_holds_and_names_no_prompt(kind, tmp_path):
    receipt = (await World(kind, tmp_path).job().run()).receipt
    files = files_in(tmp_path)
    assert msgspec.json.decode(files["receipt.json"], type=Receipt) == receipt
    assert hash(pickle.loads(pickle.dumps(receipt))) == hash(receipt)
    assert files["best_prompt.txt"] == b"Draft 3"
    assert b"Draft" not in files["receipt.json"] + files["calls.jsonl"]
    baseline = None if kind == "simple" else 0.001
    assert json.loads(files["receipt.json"])["cases"] == [
        {"id": case, "baseline": baseline, "best": 0.301, "error": None} for case in ("v1", "v2")
    ]


@simple_and_gepa
async def test_a_job_charges_the_bound_root_and_tells_its_observers_each_call_once(kind):
    records = []
    with RootBudget().bind() as parent:
        receipt = (await World(kind).job(observers=[records.append]).run()).receipt
    assert await parent.usage() == receipt.root
    assert sum(isinstance(record, CallSettled) for record in records) == CALLS[kind]
    assert [type(records[end]).__name__ for end in (0, -1)] == ["RunStarted", "RunEnded"]


@simple_and_gepa
async def test_under_a_context_a_budget_stop_is_raised_with_the_jobs_result(kind):
    with pytest.raises(OptimizationBudgetExceeded, match="max_total_calls is 12") as stop:
        await World(kind).job(max_total_calls=12).run(context())
    done = stop.value.partial_result
    assert done.receipt.run == stop.value.snapshot
    assert done.receipt.root.started_calls == 12
    assert done.best_agent.instruction == ("Draft 2" if kind == "simple" else "Draft 1")


@simple_and_gepa
@asyncio_only
async def test_a_search_that_finished_over_its_token_limit_is_over_budget(kind, tmp_path):
    world, limit = World(kind, tmp_path), 10 * CALLS[kind] - 1
    for _ in range(2):
        done = await world.job(max_total_tokens=limit).run()
        assert done.receipt.run.run_status == "budget_exceeded"
        assert done.best_agent.instruction == "Draft 3"
    assert f"{limit + 1} tokens" in done.receipt.why
    assert f"max_total_tokens is {limit}" in done.receipt.why


class TwoAtOnce:
    """A user's optimizer, which scores its candidates side by side."""

    capabilities = OptimizerCapabilities(accepts_run_context=True)

    async def optimize(self, initial_agent, sampler, *, run_context=None):
        found = []

        async def score(instruction):
            agent = initial_agent.clone(update={"instruction": instruction})
            scores = (await sampler.sample_and_score(agent)).scores
            found.append(
                AgentWithScores(optimized_agent=agent, overall_score=sum(scores.values()) / 4)
            )

        async def body(run):
            async with anyio.create_task_group() as tasks:
                for instruction in (initial_agent.instruction, "RULE_a"):
                    tasks.start_soon(score, instruction)
            return OptimizerResult(optimized_agents=found)

        return await govern(run_context, body)


async def test_another_optimizer_makes_a_job_but_cannot_resume_it(provider, tmp_path):
    provider.answer = healthy
    job = Job(TwoAtOnce(), router(), ticket_sampler(), folder=tmp_path)
    async with nothing_left_running():
        done = await job.run()
    assert done.best_agent.instruction == "RULE_a"
    assert done.receipt.optimizer == "TwoAtOnce"
    assert done.receipt.baseline_score == 0
    assert done.receipt.best_score == 0.25
    with pytest.raises(ValueError, match="TwoAtOnce cannot resume"):
        await job.run()


@pytest.mark.parametrize(
    "bad",
    [{"concurrency": 0}, {"concurrency": True}, {"retries": -1}, {"max_total_tokens": 1.5}],
    ids=str,
)
def test_a_bad_argument_is_named(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
        World("simple").job(**bad)


@asyncio_only
async def test_a_mistake_of_the_callers_leaves_no_folder(tmp_path):
    folder, stock = tmp_path / "job", STOCK["simple"](config_for("simple"))
    with pytest.raises(UnsupportedOptimizationContextError):
        await Job(stock, seed_agent(), ScriptedSampler(), folder=folder).run()
    with pytest.raises(ContextAlreadyAttachedError):
        await World("simple", folder).job().run(attached())
    assert not folder.exists()


@asyncio_only
async def test_an_estimate_runs_a_few_cases_which_the_job_keeps(kind, tmp_path):
    world, sampler = World(kind, tmp_path), {"validation": [f"v{n}" for n in range(8)]}
    estimate = await world.job(sampler=sampler).estimate()
    first = 3 if kind == "simple" else 5
    assert await world.job(sampler=sampler).estimate() == estimate
    assert world.requests == first
    done = await world.job(sampler=sampler).run()
    assert estimate.whole.calls == done.receipt.root.started_calls == world.requests
    assert estimate.seed.calls * 10 == estimate.seed.tokens == (30 if kind == "simple" else 80)
    assert estimate.candidate.calls == 1 + 8 + (3 if kind == "simple" else 6)
    assert findings(done) == findings(await World(kind).job(sampler=sampler).run())


@asyncio_only
async def test_an_estimate_removes_a_receipt_only_as_it_is_about_to_make_it_false(tmp_path):
    world, receipt, was_there = World("gepa-prompt", tmp_path), tmp_path / "receipt.json", []

    async def in_call(number):
        was_there.append(receipt.exists())

    await world.job(max_total_calls=1).run()
    assert receipt.exists()
    world.in_call = in_call
    await world.job().estimate()
    assert was_there == [False]
    await world.job().run()
    await world.job().estimate()
    assert receipt.exists()


@asyncio_only
async def test_an_estimate_counts_reused_verdicts_as_if_they_were_paid(provider):
    provider.answer, sampler = healthy, ticket_sampler(queues="aaaa")
    cases = sampler._eval_sets_manager.get_eval_set("app", "validation").eval_cases
    for case in cases:
        case.conversation = cases[0].conversation
    estimate = await ticket_job(sampler=sampler).estimate()
    assert estimate.seed.calls == 4 * 3
    assert len(provider.exchanges) == 4 + 2


@pytest.mark.parametrize(("limit", "warned"), [(10, 1), (11, 0)])
@asyncio_only
async def test_a_limit_too_low_for_one_candidate_is_warned_of_at_the_first_case(
    limit, warned, caplog
):
    world, logged = World("gepa-prompt"), []

    async def in_call(number):
        logged.append(caplog.text.count("about 11 calls"))

    world.in_call = in_call
    await world.job(max_total_calls=limit, concurrency=1).run()
    assert logged[1] == warned
    assert logged[-1] == warned


@asyncio_only
async def test_progress_shows_the_search_the_spend_and_each_wait(provider, capsys):
    provider.answer = lambda e: Answer(status=503) if e.number == 1 else healthy(e)
    await ticket_job(max_metric_calls=12, max_total_calls=500).run()
    assert capsys.readouterr().err == ""
    provider.exchanges.clear()
    await ticket_job(max_metric_calls=12, max_total_calls=500, progress=True).run()
    first, second, *_, last = capsys.readouterr().err.splitlines()
    assert re.search("agent.*503.*retry 1 of 8.* 0 s", first)
    assert second.startswith("validation batch scored 0.000 | 4 cases scored")
    assert "| 12 cases scored, best 0.250" in last
    assert f"in all: {len(provider.exchanges) - 1}/500 calls" in last
