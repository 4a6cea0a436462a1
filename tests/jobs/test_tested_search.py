"""A job with a test compares its seed and its winner on cases that the search never saw."""

import json
import pickle
import shutil
import time
from pathlib import Path
from unittest import mock

import anyio
import msgspec
import pytest

from adk_runctx import (
    Job,
    OptimizationBudgetExceeded,
    OptimizationCancelledError,
    OptimizationFailedError,
    OptimizationStopped,
    OptimizerCapabilities,
    Receipt,
    RootBudget,
    RunEnded,
    RunStarted,
    govern,
)
from adk_runctx._runtime import run as run_module
from adk_runctx._runtime import supervisor
from adk_runctx.testing import ScriptedSampler
from support import both_backends, context, saved_jobs, trees
from support.disk import Disk
from support.jobs import World, failure, simple_and_gepa
from support.optimizers import ask, nothing_left_running, scored, seed_agent
from support.tickets import healthy, ticket_job, ticket_sampler

pytestmark = pytest.mark.anyio

TEST = [f"x{number}" for number in range(8)]


@pytest.fixture
def anyio_backend():
    return "asyncio"


class TestedWorld(World):
    """A `World` whose job has a test, which the seed fails and every draft passes."""

    __test__ = False

    def __init__(self, kind="gepa-prompt", folder=None, *, rounds=2, cases=TEST):
        super().__init__(kind, folder, rounds=rounds)
        self.cases, self.tested = cases, []

    async def score_a_test_case(self, agent, case):
        await self.score(agent, case)
        self.tested.append((agent.instruction, case))
        return float(agent.instruction != "Draft 0")

    async def run_until_others_leave(self, calls):
        """Run under a shared budget that others use up as the test starts, but for `calls`."""
        score, shared = self.score_a_test_case, RootBudget()

        async def after_the_others(agent, case):
            await shared.set_limits(max_model_calls=self.calls_needed + calls)
            return await score(agent, case)

        with shared.bind(), mock.patch.object(self, "score_a_test_case", after_the_others):
            return await self.job().run()

    def job(self, **arguments):
        test = ScriptedSampler(self.score_a_test_case, validation=self.cases)
        return super().job(**{"test": test, "concurrency": 1} | arguments)


@both_backends
async def test_the_sides_alternate_after_the_search_and_the_receipt_has_both(kind, tmp_path):
    world, events = TestedWorld(kind, tmp_path), []
    run = context(observers=[events.append])
    async with nothing_left_running():
        done = await world.job().run(run)
    receipt = done.receipt
    assert world.tested == [(side, case) for case in TEST for side in ("Draft 0", "Draft 2")]
    assert receipt.test.complete
    assert receipt.test.gain.verdict == "better"
    assert [(row.id, row.baseline, row.best) for row in receipt.test.cases] == [
        (c, 0, 1) for c in TEST
    ]
    assert [row.id for row in receipt.cases] == ["v1", "v2"]
    assert receipt.root.started_calls == world.calls_needed + 2 * len(TEST)
    assert receipt.run == run.snapshot()
    assert receipt.run.run_status == "completed"
    assert receipt.run.started_calls == 2
    assert [type(e) for e in events if type(e) in (RunStarted, RunEnded)] == [RunStarted, RunEnded]
    assert msgspec.json.decode((tmp_path / "receipt.json").read_bytes(), type=Receipt) == receipt
    assert pickle.loads(pickle.dumps(receipt)) == receipt


async def test_no_test_runs_if_the_seed_is_best():
    world = TestedWorld()
    receipt = (await world.job(rounds=0).run()).receipt
    assert receipt.test is None
    assert world.tested == []


async def test_after_a_worse_test_the_seed_is_the_best_agent():
    test = ScriptedSampler(lambda agent, _: float(agent.instruction == "Draft 0"), validation=TEST)
    done = await TestedWorld().job(test=test).run()
    assert done.receipt.test.gain.verdict == "worse"
    assert done.best_agent.instruction == "Draft 0"


async def test_test_cases_that_the_search_has_are_left_out():
    receipt = (await TestedWorld(cases=["t1", "v1", *TEST]).job().run()).receipt
    assert [row.id for row in receipt.test.cases] == TEST
    assert any(note.startswith("2 test cases") for note in receipt.notes)
    with pytest.raises(ValueError, match="no case that is not also"):
        await TestedWorld(cases=["t1", "v1"]).job().run()


@both_backends
@simple_and_gepa
async def test_a_cancel_at_any_call_resumes_to_the_same_test(kind):
    cases = TEST[:3]
    whole = (await TestedWorld(kind, cases=cases).job().run()).receipt
    for number in range(1, whole.root.started_calls + 1):
        world, run = TestedWorld(kind, cases=cases), context()

        async def cancel(n, run=run, number=number):
            if n == number:
                run.request_cancel("enough")

        world.in_call, job = cancel, world.job()
        with pytest.raises(OptimizationCancelledError) as stop:
            await job.run(run)
        assert run.snapshot().cancel_reason == "enough"
        assert (stop.value.partial_result.receipt.test is None) == (number <= world.calls_needed)
        assert (await job.run()).receipt.test == whole.test
        assert world.requests == whole.root.started_calls


@both_backends
async def test_a_native_cancel_in_the_test_leaves_the_finished_cases_in_the_receipt(tmp_path):
    world, run = TestedWorld(folder=tmp_path), context()
    async with nothing_left_running():
        with anyio.CancelScope() as scope:

            async def cancel(number):
                if number == world.calls_needed + 5:
                    scope.cancel()
                    await anyio.sleep_forever()

            world.in_call = cancel
            await world.job().run(run)
    receipt = json.loads((tmp_path / "receipt.json").read_bytes())
    assert run.snapshot().cancel_reason == "native"
    assert not receipt["test"]["complete"]
    assert receipt["test"]["gain"]["cases"] == 2


@both_backends
async def test_a_timeout_that_expires_in_the_test_interrupts_its_call(monkeypatch):
    world, run, skipped = TestedWorld(), context(timeout=3600, cancel_grace=0), [0]
    for module in (run_module, supervisor):
        monkeypatch.setattr(module, "monotonic", lambda: time.monotonic() + skipped[0])

    async def hang(number):
        if number == world.calls_needed:  # The search's last call takes nearly all of the time.
            skipped[0] = 3599.7
        if number > world.calls_needed:
            await anyio.sleep_forever()

    world.in_call = hang
    async with nothing_left_running():
        with pytest.raises(OptimizationCancelledError, match="deadline") as stop:
            await world.job().run(run)
    assert stop.value.partial_result.receipt.run == run.snapshot()
    assert stop.value.partial_result.best_agent.instruction == "Draft 2"


async def test_an_expired_timeout_stops_before_any_call():
    world = TestedWorld()
    with pytest.raises(OptimizationCancelledError, match="deadline") as stop:
        await world.job().run(context(timeout=0))
    assert world.requests == 0
    assert stop.value.partial_result.result.optimized_agents


async def test_an_outage_in_the_test_fails_the_run_and_the_test_finishes_first(tmp_path):
    world = TestedWorld(folder=tmp_path)

    async def fail(number):
        if number > world.calls_needed + 4:
            raise failure(401)

    world.in_call = fail
    with pytest.raises(OptimizationFailedError):
        await world.job().run()
    world.in_call, world.rounds = World.in_call.__get__(world), 3
    world.tested.clear()
    receipt = (await world.job().run()).receipt
    rest_of_the_first = [(side, case) for case in TEST[2:] for side in ("Draft 0", "Draft 2")]
    second = [(side, case) for case in TEST for side in ("Draft 0", "Draft 3")]
    assert world.tested == rest_of_the_first + second
    one_winner = (await TestedWorld().job().run()).receipt
    assert receipt.test.gain.low < one_winner.test.gain.low
    assert any("2 winners" in note for note in receipt.notes)


@simple_and_gepa
@pytest.mark.parametrize("limit", [{"max_total_calls": 50}, {"max_total_tokens": 500}])
async def test_the_search_leaves_enough_of_the_limit_for_the_test(kind, limit, tmp_path):
    world = TestedWorld(kind, tmp_path, rounds=30)
    for _ in range(2):  # The second run has nothing left to do.
        with pytest.raises(OptimizationBudgetExceeded, match="for the test") as stop:
            await world.job(**limit).run(context())
        assert stop.value.partial_result.receipt.test.complete
        assert 45 <= world.requests <= 50
        assert len(world.tested) == 2 * len(TEST)


async def test_a_test_that_would_take_over_two_fifths_of_the_limit_uses_fewer_cases():
    world = TestedWorld(rounds=30, cases=[f"x{number}" for number in range(100)])
    receipt = (await world.job(max_total_calls=50).run()).receipt
    assert receipt.test.complete
    assert len(receipt.test.cases) == 9
    assert any("9 of its 100" in note for note in receipt.notes)


async def test_the_optimizers_limit_is_followed_by_the_test():
    done = (
        await TestedWorld()
        .job()
        .run(context(max_model_calls=1, on_budget_exceeded="return_partial"))
    )
    assert done.receipt.run.exceeded_limit == "max_model_calls"
    assert done.receipt.test.complete


async def test_after_a_shared_budgets_refusal_the_test_waits():
    world, shared = TestedWorld(), RootBudget()
    score = world.score

    async def after_the_others(agent, case):
        if agent.instruction == "Draft 2":  # Other jobs have used the budget up.
            await shared.set_limits(max_model_calls=0)
        return await score(agent, case)

    with shared.bind(), mock.patch.object(world, "score", after_the_others):
        receipt = (await world.job(max_total_calls=1000).run()).receipt
    assert receipt.run.run_status == "budget_exceeded"
    assert receipt.test is None
    assert any("resume the job to test" in note for note in receipt.notes)


async def test_a_limit_too_low_for_the_test_is_warned_of(caplog):
    await TestedWorld().job(max_total_calls=14).run()
    assert "and testing it" in caplog.text


async def test_a_test_may_be_added_to_a_job_but_then_not_changed(tmp_path):
    world = TestedWorld(folder=tmp_path)
    untested = (await world.job(test=None).run()).receipt
    assert any("untested" in note for note in untested.notes)
    assert (await world.job().run()).receipt.test.complete
    assert world.requests == world.calls_needed + 2 * len(TEST)
    for other in (None, ScriptedSampler(validation=TEST[1:])):
        with pytest.raises(ValueError, match="the test changed"):
            await world.job(test=other).run()


async def test_a_custom_optimizer_is_tested_too():
    class TriesOne:
        capabilities = OptimizerCapabilities(accepts_run_context=True)

        async def optimize(self, agent, sampler, *, run_context):
            async def body(run):
                for each in (agent, agent.clone(update={"instruction": "Draft 1"})):
                    await run.sampler(sampler).sample_and_score(each)

            return await govern(run_context, body)

    job = Job(TriesOne(), seed_agent(), ScriptedSampler(), test=ScriptedSampler(validation=TEST))
    assert (await job.run()).receipt.test.gain.difference == 0.5


@simple_and_gepa
async def test_rounds_end_the_search_and_may_be_raised(kind, tmp_path):
    world = World(kind, tmp_path, rounds=10)
    for rounds in (2, 3):
        receipt = (await world.job(rounds=rounds).run()).receipt
        assert receipt.run.run_status == "completed"
        assert receipt.proposals == world.drafts == rounds


async def test_an_estimate_counts_the_rounds_and_the_test():
    world = TestedWorld(rounds=10)
    estimate = await world.job(rounds=2).estimate()
    assert estimate.whole.calls == 2 + 9 * 2 + 2 * len(TEST)


async def test_the_cases_of_an_estimate_are_not_paid_for_again(tmp_path):
    world = TestedWorld(folder=tmp_path)
    await world.job().estimate()
    before = (await world.job().run()).receipt
    await world.job().estimate()
    assert (await world.job().run()).receipt.test == before.test
    assert world.requests == world.calls_needed + 2 * len(TEST)


def unseen_tickets():
    return ticket_sampler(queues="bacdbacd")  # The last four and the first two are new inputs.


@pytest.mark.parametrize(
    ("anyio_backend", "limit"),
    [
        ("asyncio", {"max_total_calls": 110}),
        ("trio", {"max_total_tokens": 90_000, "hard": True, "output_cap": 100}),
    ],
)
async def test_a_judged_job_with_cases_in_flight_leaves_enough_for_its_test(
    anyio_backend, limit, provider
):
    provider.answer = healthy
    job = ticket_job(test=unseen_tickets(), max_metric_calls=99, reuse_verdicts=False, **limit)
    async with nothing_left_running():
        receipt = (await job.run()).receipt
    assert "for the test" in receipt.why
    assert receipt.test.complete
    assert receipt.test.gain.difference > 0
    assert receipt.root.started_calls == len(provider.exchanges)


async def test_a_hard_limits_refusal_keeps_its_advice():
    world = TestedWorld(rounds=30)
    receipt = (await world.job(max_total_tokens=11_500, hard=True).run()).receipt
    assert "for the test" in receipt.why
    assert "must reserve" in receipt.why
    assert "max_total_tokens is 11,500" in receipt.why
    assert "output_cap" in receipt.why


async def test_several_targets_are_tested_as_one_tree(tmp_path):
    llm, test = trees.Desk(), trees.desk_sampler("ba")
    for case in test._eval_sets_manager.get_eval_set("app", "validation").eval_cases:
        case.session_input.state["set"] = "test"
    arguments = {"targets": ["billing", "shipping"], "test": test, "folder": tmp_path}
    done = await trees.desk_job(llm, trees.two_specialists(llm), **arguments).run()
    assert done.receipt.test.baseline_score == done.receipt.baseline_score
    assert done.receipt.test.best_score == done.receipt.best_score > done.receipt.baseline_score


@pytest.mark.parametrize("kind", ["simple", "gepa-root"])
async def test_a_test_added_to_a_releases_folder_pays_only_for_itself(kind, provider, tmp_path):
    provider.answer = saved_jobs.answer
    sample = Path(__file__).parents[1] / "samples" / "37fe46f" / f"{kind}-finished"
    folder = shutil.copytree(sample, tmp_path / "job")
    receipt = (await saved_jobs.job(kind, folder, test=unseen_tickets()).run()).receipt
    assert receipt.test.complete
    assert sum(each.model == "gemini-agent" for each in provider.exchanges) == 2 * 6


@simple_and_gepa
@pytest.mark.parametrize("calls_in_the_test", [5, 100])
async def test_a_lost_record_is_rebuilt_with_its_test(kind, calls_in_the_test, tmp_path):
    world = TestedWorld(kind, tmp_path)
    await world.run_until_others_leave(calls_in_the_test)
    (tmp_path / "scores.json").unlink()
    receipt = (await world.job().run()).receipt
    whole = (await TestedWorld(kind).job().run()).receipt
    assert receipt.test == whole.test
    assert [each.score for each in receipt.candidates] == [each.score for each in whole.candidates]
    assert world.requests == whole.root.started_calls


@simple_and_gepa
async def test_a_limit_that_stops_a_resumed_test_keeps_the_searchs_result(kind, tmp_path):
    world = TestedWorld(kind, tmp_path)
    limit = world.calls_needed + 5
    first = await world.run_until_others_leave(5)
    (tmp_path / "scores.json").unlink()
    second = await world.job(max_total_calls=limit).run()
    assert second.receipt.run.run_status == "budget_exceeded"
    assert second.receipt.test == first.receipt.test
    assert scored(second.result) == scored(first.result)
    assert world.requests == limit


async def test_a_nearly_spent_limit_does_not_shrink_the_test_for_good(tmp_path):
    world = TestedWorld(folder=tmp_path)
    await world.job(test=None).run()
    receipt = (await world.job(max_total_calls=world.calls_needed + 3).run()).receipt
    assert receipt.run.run_status == "budget_exceeded"
    assert receipt.test is None
    assert len((await world.job(max_total_calls=1000).run()).receipt.test.cases) == len(TEST)


async def test_a_raised_limit_resumes_the_search_and_tests_its_new_winner(tmp_path):
    world = TestedWorld(folder=tmp_path, rounds=30)
    first, second = [await world.job(max_total_calls=limit).run() for limit in (50, 100)]
    assert second.receipt.best_score > first.receipt.best_score
    assert second.receipt.test.complete
    assert len(world.tested) == 2 * 2 * len(TEST)
    assert 90 <= world.requests <= 100


async def test_cases_whose_costs_vary_get_a_wider_margin():
    async def test_size(calls_of_each):
        async def score(agent, case):
            for _ in range(calls_of_each[int(case[1:]) % 2]):
                await ask(agent.canonical_model)
            return float(agent.instruction != "Draft 0")

        world = TestedWorld(rounds=1, cases=[f"x{number}" for number in range(100)])
        world.score = score
        return len((await world.job(max_total_calls=300).run()).receipt.test.cases)

    assert await test_size([1, 5]) < 0.8 * await test_size([3, 3])


async def test_a_stop_error_from_another_context_is_no_completed_search():
    class UsesAContextOfItsOwn:
        capabilities = OptimizerCapabilities(accepts_run_context=True)

        async def optimize(self, agent, sampler, *, run_context):
            return await govern(
                context(timeout=0), lambda run: run.sampler(sampler).sample_and_score(agent)
            )

    run = context()
    job = Job(
        UsesAContextOfItsOwn(),
        seed_agent(),
        ScriptedSampler(),
        test=ScriptedSampler(validation=TEST),
    )
    with pytest.raises(OptimizationStopped):
        await job.run(run)
    assert run.snapshot().run_status != "completed"


async def test_a_disk_that_fills_at_any_write_of_the_test_fails_the_run(tmp_path, monkeypatch):
    def world_in(name):
        return TestedWorld(folder=tmp_path / name, rounds=1, cases=TEST[:1])

    disk = Disk(monkeypatch, room=1000)
    await world_in("untested").job(test=None).run()
    writes_of_the_search, disk.writes = disk.writes, 0
    whole = (await world_in("whole").job().run()).receipt
    for room in range(writes_of_the_search - 5, disk.writes):
        world, disk.room, disk.writes = world_in(str(room)), room, 0
        with pytest.raises(OptimizationFailedError, match="No space") as stop:
            await world.job().run()
        assert stop.value.partial_result.receipt.root.started_calls == world.requests
        disk.room = 10_000
        assert (await world.job().run()).receipt.test == whole.test
        assert world.requests <= whole.root.started_calls + 1
