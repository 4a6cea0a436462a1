"""Every kind of stop at every step of a run, against the same invariants."""

import asyncio
from itertools import product

import anyio
import pytest
from gepa.core.state import GEPAState

from adk_runctx import OptimizationStopped, RootBudget, RunEnded, metered_sampler
from adk_runctx.testing import ScriptedModel, ScriptedSampler, reply
from support import asyncio_only, context, each_driver
from support.agents import SwallowingSampler
from support.optimizers import (
    MODEL_CALLS,
    SAMPLER_CALLS,
    nothing_left_running,
    optimize,
    scored,
    seed_agent,
)

pytestmark = pytest.mark.anyio

# gepa-root shares gepa-prompt's driver, so one backend is enough to test its adapter.
DRIVERS = ["simple", "gepa-prompt"]
each_driver_and_adapter = pytest.mark.parametrize(
    ("anyio_backend", "kind"), [*product(["asyncio", "trio"], DRIVERS), ("asyncio", "gepa-root")]
)


class Trial:
    """One run, whose model and sampler count their steps and call `in_step` during each."""

    def __init__(self, kind, folder, root=None, **budgets):
        self.kind, self.folder = kind, folder
        self.records, self.steps, self.tokens_sent = [], [], 0
        self.steps_at_stop = self.raised = None
        self.run = context(observers=[self.records.append], **budgets)
        self.root = root or RootBudget()
        self.scope = anyio.CancelScope()
        self.model = ScriptedModel(script=[[self.first_chunk, self.rest]] * MODEL_CALLS)
        self.sampler = SwallowingSampler(on_call=lambda _: self.step("sampler"))
        self.agent = seed_agent(model=ScriptedModel())

    def first_chunk(self, _):
        self.tokens_sent += 4
        return reply(f"Draft {len(self.model.requests)}", tokens=4)

    async def rest(self, _):
        await self.step("model")
        self.tokens_sent += 6
        return reply(tokens=10)

    async def step(self, what):
        self.steps.append(what)
        await self.in_step(len(self.steps), what)

    async def in_step(self, number, what):
        pass

    def stop_now(self):
        self.steps_at_stop = self.started()

    def started(self):
        return len(self.model.requests), len(self.sampler.calls)

    async def host(self):
        sampler = metered_sampler(self.sampler)
        try:
            with self.scope, self.root.bind():
                await optimize(
                    self.kind, self.run, self.model, sampler, self.agent, run_dir=str(self.folder)
                )
        except OptimizationStopped as stop:
            self.raised = stop

    async def check(self, *statuses):
        snapshot, usage = self.run.snapshot(), await self.root.usage()
        assert snapshot.run_status in statuses
        assert [r for r in self.records if isinstance(r, RunEnded)] == [RunEnded(snapshot=snapshot)]
        assert isinstance(self.records[-1], RunEnded)
        assert self.raised is None or self.raised.snapshot == snapshot
        assert self.steps_at_stop in (None, self.started())
        assert snapshot.started_calls == snapshot.settled_calls == len(self.model.requests)
        assert snapshot.verified_total_tokens == self.tokens_sent
        agent_calls = len(self.agent.model.requests)
        assert usage.started_calls == usage.settled_calls == snapshot.started_calls + agent_calls
        assert usage.charged_tokens == self.tokens_sent + 10 * agent_calls
        if self.kind != "simple":
            await self.check_resumption(agent_calls)

    async def check_resumption(self, evaluations):
        drafts = 0
        if (self.folder / "gepa_state.bin").exists():
            state = GEPAState.load(str(self.folder))
            drafts = len(state.program_candidates) - 1
            assert state.total_num_evals == 2 + 8 * drafts <= evaluations
            if self.raised is not None:
                assert len(self.raised.partial_result.optimized_agents) == 1 + drafts
        model = ScriptedModel(script=[f"Draft {n}" for n in range(drafts + 1, 4)])
        resumed = await optimize(
            self.kind, context(), model, ScriptedSampler(), run_dir=str(self.folder)
        )
        assert [score for _, score in scored(resumed)] == pytest.approx([0, 1 / 2, 2 / 3, 3 / 4])


def step_numbers(kind):
    return range(1, MODEL_CALLS + SAMPLER_CALLS[kind] + 1)


async def cancel_again_and_again(task):
    for _ in range(20):
        task.cancel()
        await anyio.lowlevel.checkpoint()


CANCELS = {
    "request": lambda trial, task: trial.run.request_cancel(),
    "expired grace": lambda trial, task: trial.run.request_cancel(grace=0),
    "scope": lambda trial, task: trial.scope.cancel(),
    "task": lambda trial, task: task.cancel(),
    "task, repeatedly": lambda trial, task: task.cancel(),
}


@pytest.mark.parametrize(
    ("anyio_backend", "kind", "cancel"),
    [
        *product(["asyncio"], DRIVERS, CANCELS),
        *product(["trio"], DRIVERS, ["request", "expired grace", "scope"]),
        ("asyncio", "gepa-root", "request"),
    ],
)
async def test_a_cancel_in_any_step_or_in_the_turns_after_it(kind, cancel, anyio_backend, tmp_path):
    async def attempt(step, turns):
        trial, reached = Trial(kind, tmp_path / f"{step}-{turns}"), anyio.Event()

        async def in_step(number, what):
            if number == step:
                reached.set()
                for _ in range(2):  # so that the first turns fall inside the step
                    await anyio.lowlevel.checkpoint()

        trial.in_step = in_step
        async with nothing_left_running(), anyio.create_task_group() as tasks:
            task = asyncio.create_task(trial.host()) if "task" in cancel else None
            if task is None:
                tasks.start_soon(trial.host)
            await reached.wait()
            for _ in range(turns):
                await anyio.lowlevel.checkpoint()
            in_time = trial.run.snapshot().run_status is None
            trial.stop_now()
            CANCELS[cancel](trial, task)
            if cancel == "task, repeatedly":
                await cancel_again_and_again(task)
            if task is not None:
                await asyncio.wait([task])
                assert task.cancelled() == in_time
        if cancel == "scope":
            assert trial.scope.cancelled_caught == in_time
        await trial.check("cancelled" if in_time else "completed")

    # Simple's next step is a fixed few turns away. GEPA's waits for a thread, for any number.
    for step in step_numbers(kind):
        for turns in range(8) if kind == "simple" else (0, 3, 4 + step):
            await attempt(step, turns)


@each_driver_and_adapter
async def test_an_error_in_any_step(kind, tmp_path):
    for step in step_numbers(kind):
        trial = Trial(kind, tmp_path / str(step))

        async def in_step(number, what, trial=trial, step=step):
            if number == step:
                trial.stop_now()
                raise ConnectionError

        trial.in_step = in_step
        async with nothing_left_running():
            await trial.host()
        expected = {"model": "Provider", "sampler": "Failed"}[trial.steps[-1]]
        assert type(trial.raised).__name__ == f"Optimization{expected}Error"
        await trial.check("failed")


@pytest.mark.parametrize(
    "budget", ["max_model_calls", "max_provider_reported_tokens", "require_verified_usage"]
)
@each_driver_and_adapter
async def test_each_budget_at_each_call(kind, budget, tmp_path):
    for calls in range(MODEL_CALLS):
        limit = {"max_model_calls": calls, "max_provider_reported_tokens": 10 * calls + 9}
        trial = Trial(kind, tmp_path / str(calls), **{budget: limit.get(budget, True)})
        if budget == "require_verified_usage":
            trial.model.script[calls] = reply("Unreported", tokens=None)
        async with nothing_left_running():
            await trial.host()
        assert len(trial.model.requests) == calls + (budget != "max_model_calls")
        assert trial.raised.snapshot.exceeded_limit == budget
        await trial.check("budget_exceeded")


@pytest.mark.parametrize(("limit", "unit"), [("max_model_calls", 1), ("max_total_tokens", 10)])
@each_driver
@asyncio_only
async def test_a_roots_refusal_of_any_call(kind, limit, unit, tmp_path):
    for calls in range(17 if kind == "simple" else 29):
        trial = Trial(kind, tmp_path / str(calls), RootBudget(**{limit: calls * unit}))
        async with nothing_left_running():
            await trial.host()
        assert len(trial.model.requests) + len(trial.agent.model.requests) == calls
        assert trial.raised.snapshot.exceeded_limit == "root_budget"
        await trial.check("budget_exceeded")
