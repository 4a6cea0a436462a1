"""Every kind of stop in every call of a job: nothing is left behind, and nothing is paid twice."""

import asyncio
import json
import math
from contextlib import suppress

import anyio
import pytest

from adk_runctx import OptimizationStopped, RootBudget
from support import asyncio_only, context
from support.jobs import CALLS, World, failure, findings, on_a_jumping_clock
from support.optimizers import nothing_left_running

pytestmark = pytest.mark.anyio


class Revoked(Exception):
    code = 401


class Overloaded(Exception):
    code = 503


def two_rounds(kind, folder=None):
    """The first round rewrites the seed, and the second a candidate. A third adds no new step."""
    return World(kind, folder, rounds=2)


class Trial:
    def __init__(self, kind, folder):
        self.world, self.run, self.scope = two_rounds(kind, folder), context(), anyio.CancelScope()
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
    started_calls = receipt["root"]["started_calls"]
    assert receipt["run"]["run_status"] == status
    assert started_calls == world.requests
    assert receipt["root"]["settled_calls"] == world.requests
    world.in_call = World(world.kind).in_call
    done = await world.job().run()
    assert findings(done) == unstopped
    assert world.answers == world.calls_needed
    assert done.receipt.root.started_calls == world.requests
    assert done.receipt.earlier_runs.calls == started_calls


@pytest.fixture
async def unstopped(kind):
    return findings(await two_rounds(kind).job().run())


STOPS = ["request", "expired grace", "scope", "revoked key", "task"]
STOPS_BY_BACKEND = [("asyncio", how) for how in STOPS] + [("trio", how) for how in STOPS[:-1]]
each_stop = pytest.mark.parametrize(
    ("anyio_backend", "how", "kind"),
    [
        *((*stop, kind) for stop in STOPS_BY_BACKEND for kind in ("simple", "gepa-prompt")),
        # It has the same driver, but its own adapter, through which a stop or an error must pass.
        ("asyncio", "revoked key", "gepa-root"),
        ("trio", "expired grace", "gepa-root"),
    ],
)


@each_stop
async def test_a_stop_in_any_call(kind, how, unstopped, tmp_path):
    for step in range(1, two_rounds(kind).calls_needed + 1):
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
RETRIED = [429, 503, "connection"]


async def status_of_a_run(job):
    try:
        done = await job.run()
    except OptimizationStopped as stop:
        done = stop.partial_result
    return done.receipt.run.run_status


async def strike(fault):
    if fault == "silence":
        await anyio.sleep_forever()
    raise ConnectionResetError if fault == "connection" else failure(fault)


@pytest.mark.parametrize("lasts", [True, False], ids=["lasting", "transient"])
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
    expected = findings(await spared.job(config=config).run())
    for step in range(1, spared.requests + 1):
        world = World(kind)
        job = world.job(config=config, retries=1, case_timeout=5 if fault == "silence" else None)

        async def in_call(number, step=step):
            if number == step or (lasts and number > step):
                await strike(fault)

        world.in_call = in_call
        status = await status_of_a_run(job)
        if lasts:
            assert status == "failed", step
        elif fault in RETRIED:
            assert status == "completed", step
        world.in_call = spared.in_call
        assert findings(await job.run()) == expected, step
        assert world.answers == spared.answers, step


@pytest.mark.parametrize("lasts", [True, False], ids=["lasting", "once"])
@pytest.mark.parametrize("dependency", ["toolset", "connection", "metric"])
@asyncio_only
async def test_a_hidden_failure_at_any_step_leaves_no_trace(dependency, lasts, monkeypatch):
    """The steps are the seed's validation, both sides of one minibatch, and the rewrite's."""
    from support.dependencies import Weather  # It needs the cli extra, and the other tests do not.

    uses, step = 0, math.inf

    def is_down(what, case):
        nonlocal uses
        uses += what == dependency
        return what == dependency and (uses >= step if lasts else uses == step)

    weather = Weather(monkeypatch, is_down)
    expected = findings(await weather.job(ids="ab", rounds=1).run())
    assert uses == 8
    for failing_step in range(1, uses + 1):
        uses, step, job = 0, failing_step, weather.job(ids="ab", rounds=1)
        assert await status_of_a_run(job) == ("failed" if lasts else "completed"), failing_step
        step = math.inf
        assert findings(await job.run()) == expected, failing_step


BUDGETS = ["the job's calls", "the job's tokens", "a parent's calls"]


@pytest.mark.parametrize(
    ("anyio_backend", "kind", "budget"),
    [
        *(("asyncio", kind, budget) for kind in ("simple", "gepa-prompt") for budget in BUDGETS),
        *(("trio", kind, "the job's calls") for kind in CALLS),
    ],
)
async def test_a_budget_at_any_call(kind, budget, unstopped, tmp_path):
    for calls in range(two_rounds(kind).calls_needed):
        world = two_rounds(kind, tmp_path / str(calls))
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
@asyncio_only
async def test_a_budget_of_one_proposal_a_night_finishes_the_search(
    kind, limit, unstopped, tmp_path
):
    world = two_rounds(kind, tmp_path)
    for _ in range(3):
        done = await world.job().run(context(on_budget_exceeded="return_partial", **limit))
    assert done.receipt.run.run_status == "completed"
    assert findings(done) == unstopped
    assert world.requests == world.calls_needed
    assert done.receipt.earlier_runs.runs == 2
