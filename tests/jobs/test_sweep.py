"""Every kind of stop in every call of a job: nothing is left behind, and nothing is paid twice."""

import asyncio
import json
from contextlib import suppress

import anyio
import pytest

from adk_runctx import OptimizationStopped, RootBudget
from support import context
from support.jobs import CALLS, World, failure, findings, on_a_jumping_clock
from support.optimizers import nothing_left_running

pytestmark = pytest.mark.anyio


class Revoked(Exception):
    code = 401


class Overloaded(Exception):
    code = 503


class Trial:
    def __init__(self, kind, folder):
        self.world, self.run, self.scope = World(kind, folder), context(), anyio.CancelScope()
        self.task = None

    async def host(self):
        with self.scope, suppress(OptimizationStopped):
            await self.world.job().run(self.run)

    async def run_until_stopped(self, how):
        async with nothing_left_running():
            if how == "task":
                self.task = asyncio.create_task(self.host())
                await asyncio.wait([self.task])
                assert self.task.cancelled()
            else:
                await self.host()
        assert self.scope.cancelled_caught == (how == "scope")

    def stop(self, how):
        if how == "revoked key":
            raise Revoked
        if how == "scope":
            self.scope.cancel()
        elif how == "task":
            self.task.cancel()
        else:
            self.run.request_cancel(grace=0 if how == "expired grace" else None)


async def check_the_receipt_and_resume(world, status, unstopped):
    receipt = json.loads((world.folder / "receipt.json").read_bytes())
    calls = receipt["root"]["started_calls"], receipt["root"]["settled_calls"]
    assert receipt["run"]["run_status"] == status
    assert calls == (world.requests, world.requests)
    world.in_call = World(world.kind).in_call
    done = await world.job().run()
    assert findings(done) == unstopped
    assert world.answers == CALLS[world.kind]
    assert done.receipt.root.started_calls == world.requests
    assert done.receipt.earlier_runs.calls == calls[0]


@pytest.fixture
async def unstopped(kind):
    return findings(await World(kind).job().run())


STOPS = ["request", "expired grace", "scope", "revoked key", "task"]
each_stop = pytest.mark.parametrize(
    ("anyio_backend", "how"),
    [("asyncio", how) for how in STOPS] + [("trio", how) for how in STOPS if how != "task"],
)


@each_stop
async def test_a_stop_in_any_call(kind, how, unstopped, tmp_path):
    for step in range(1, CALLS[kind] + 1):
        trial = Trial(kind, tmp_path / str(step))

        async def in_call(number, trial=trial, step=step):
            if number == step:
                trial.stop(how)
                if how == "expired grace" or (how in ("scope", "task") and kind == "simple"):
                    await anyio.sleep_forever()

        trial.world.in_call = in_call
        await trial.run_until_stopped(how)
        assert trial.world.requests < step + 4  # Only cases in flight beside it had started.
        status = "failed" if how == "revoked key" else "cancelled"
        await check_the_receipt_and_resume(trial.world, status, unstopped)


@each_stop
async def test_a_stop_ends_the_wait_for_a_retry(kind, how, unstopped, tmp_path, endless_waits):
    first_proposal = 4 if kind == "simple" else 6
    for step in (1, first_proposal) if how != "revoked key" else (1,):
        trial, failed = Trial(kind, tmp_path / str(step)), anyio.Event()

        async def in_call(number, step=step, failed=failed):
            if number == step:
                failed.set()
                raise Overloaded
            if how == "revoked key" and number == step + 1:
                raise Revoked

        trial.world.in_call = in_call
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(trial.run_until_stopped, how)
            await failed.wait()
            if how != "revoked key":
                await anyio.wait_all_tasks_blocked()
                trial.stop(how)
        status = "failed" if how == "revoked key" else "cancelled"
        await check_the_receipt_and_resume(trial.world, status, unstopped)


# Each kind that a job tells apart, by its status. With none, it is a client that finds no key.
FAULTS = [429, 503, "connection", 401, 403, 400, None]


async def strike(fault):
    if fault == "silence":
        await anyio.sleep_forever()
    raise ConnectionResetError if fault == "connection" else failure(fault)


@pytest.mark.parametrize("lasts", [True, False], ids=["lasting", "passing"])
@pytest.mark.parametrize(
    ("anyio_backend", "kind", "fault"),
    [
        *(("asyncio", "simple", fault) for fault in FAULTS),
        ("trio", "gepa-prompt", 400),
        (on_a_jumping_clock(), "simple", "silence"),
    ],
)
async def test_a_fault_at_any_call_leaves_no_trace(kind, fault, lasts):
    """One round has each kind of step."""
    config = {"num_iterations": 1, "batch_size": 2} if kind == "simple" else {"max_metric_calls": 5}
    spared = World(kind)
    expected = findings(await spared.job(config=config).run()), spared.answers
    for step in range(1, spared.requests + 1):
        world = World(kind)
        job = world.job(config=config, retries=1, case_timeout=5 if fault == "silence" else None)

        async def in_call(number, step=step):
            if number == step or (lasts and number > step):
                await strike(fault)

        world.in_call = in_call
        with suppress(OptimizationStopped):
            await job.run()
            assert not lasts
        world.in_call = spared.in_call
        assert (findings(await job.run()), world.answers) == expected, step


@pytest.mark.parametrize("budget", ["the job's calls", "the job's tokens", "a parent's calls"])
async def test_a_budget_at_any_call(kind, budget, unstopped, tmp_path):
    for calls in range(CALLS[kind]):
        world = World(kind, tmp_path / str(calls))
        limits = {
            "the job's calls": {"max_total_calls": calls},
            "the job's tokens": {"max_total_tokens": 10 * calls, "concurrency": 1},
        }.get(budget, {})
        async with nothing_left_running():
            with RootBudget(max_model_calls=None if limits else calls).bind():
                done = await world.job(**limits).run()
        assert world.requests == calls
        assert done.receipt.run.exceeded_limit == "root_budget"
        await check_the_receipt_and_resume(world, "budget_exceeded", unstopped)


@pytest.mark.parametrize("limit", [{"max_model_calls": 1}, {"max_provider_reported_tokens": 1}])
async def test_a_budget_of_one_proposal_a_night_finishes_the_search(
    kind, limit, unstopped, tmp_path
):
    world = World(kind, tmp_path)
    for _ in range(4):
        done = await world.job().run(context(on_budget_exceeded="return_partial", **limit))
    assert done.receipt.run.run_status == "completed"
    assert findings(done) == unstopped
    assert world.requests == CALLS[kind]
    assert done.receipt.earlier_runs.runs == 3
