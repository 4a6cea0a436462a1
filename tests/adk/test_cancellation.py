import asyncio
import itertools
import time
from contextlib import suppress

import anyio
import pytest

from adk_runctx import OptimizationCancelledError, RunEnded
from adk_runctx.testing import ScriptedModel, ScriptedSampler, reply
from support import asyncio_only, context, statuses
from support.optimizers import (
    SAMPLER_CALLS,
    SEED,
    Gate,
    at_call,
    nothing_left_running,
    optimize,
    prompts,
    raising,
    scored,
    until_cancel_requested,
)

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["simple", "gepa-prompt"])
def kind(request):
    """One optimizer for each driver. `test_sweep.py` cancels gepa-root as well."""
    return request.param


async def cancelled(run, optimization, reason="requested"):
    with pytest.raises(OptimizationCancelledError) as stop:
        await optimization
    snapshot = run.snapshot()
    assert stop.value.snapshot == snapshot
    assert snapshot.run_status == "cancelled"
    assert snapshot.cancel_reason == reason
    assert snapshot.started_calls == snapshot.settled_calls
    return stop.value.partial_result


def stalling(gate):
    """A model whose first call reports 7 tokens, waits at the gate, and then reports 9."""
    return ScriptedModel(script=[[reply("Draft 1", tokens=7), gate, reply(tokens=9)]])


async def test_a_cancel_before_the_start_comes_before_sampler_discovery(kind):
    run, sampler = context(on_budget_exceeded="return_partial"), ScriptedSampler()
    sampler.get_train_example_ids = raising(AssertionError("discovery ran"))
    run.request_cancel()
    assert scored(await cancelled(run, optimize(kind, run, sampler=sampler))) == [(SEED, None)]


async def test_a_cancel_in_any_sampler_call_lets_nothing_else_start(kind):
    for number in range(1, SAMPLER_CALLS[kind] + 1):
        run, model, spent = context(), ScriptedModel(), []

        def cancel(run=run, model=model, spent=spent):
            run.request_cancel()
            spent.extend(model.requests)

        sampler = ScriptedSampler(on_call=at_call(number, cancel))
        async with nothing_left_running():
            partial = await cancelled(run, optimize(kind, run, model, sampler))
        assert len(sampler.calls) == number
        assert model.requests == spent
    # The last cancel came during the final validation, which finished and is kept.
    assert scored(partial)[-1] == ("Draft 3", 0.75)


async def test_by_default_the_call_in_flight_finishes(kind):
    run, gate = context(), Gate()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(cancelled, run, optimize(kind, run, stalling(gate)))
        await gate.reached.wait()
        await anyio.to_thread.run_sync(run.request_cancel)
        await anyio.wait_all_tasks_blocked()
        gate.opened.set()
    assert statuses(run) == ["completed"]
    assert run.snapshot().verified_total_tokens == 9


@pytest.mark.parametrize(
    ("cancel_grace", "graces"), [(0.01, [None]), (None, [0]), (0, [999]), (999, [None, 0, 999])]
)
async def test_the_earliest_grace_interrupts_the_call_in_flight(kind, cancel_grace, graces):
    run, gate = context(cancel_grace=cancel_grace, max_provider_reported_tokens=5), Gate()
    async with nothing_left_running(), anyio.create_task_group() as tasks:
        tasks.start_soon(cancelled, run, optimize(kind, run, stalling(gate)))
        await gate.reached.wait()
        for grace in graces:
            run.request_cancel(grace=grace)
    assert gate.interrupted
    assert statuses(run) == ["cancelled"]
    assert run.snapshot().verified_total_tokens == 7


@pytest.mark.parametrize("kind", ["simple", "gepa-prompt", "gepa-root"])
async def test_a_grace_from_another_thread_interrupts_the_final_validation(kind):
    run, gate = context(), Gate()

    async def cancel_and_stall():
        await anyio.to_thread.run_sync(lambda: run.request_cancel(grace=0))
        await gate()

    sampler = ScriptedSampler(on_call=at_call(SAMPLER_CALLS[kind], cancel_and_stall))
    partial = await cancelled(run, optimize(kind, run, sampler=sampler))
    if kind == "simple":
        assert scored(partial) == [("Draft 3", None)]
    else:
        assert prompts(partial) == [SEED, "Draft 1", "Draft 2"]


async def test_the_timeout_cancels_a_run_that_hangs(kind):
    run = context(timeout=0.05, cancel_grace=0)
    async with nothing_left_running():
        optimization = optimize(kind, run, sampler=ScriptedSampler(on_call=Gate()))
        assert scored(await cancelled(run, optimization, "deadline")) == [(SEED, None)]


async def test_an_unused_timeout_leaves_no_timer(kind):
    run = context(timeout=999)
    async with nothing_left_running():
        await optimize(kind, run)
    assert run.snapshot().run_status == "completed"


async def test_a_cancel_racing_success_gives_one_ending_or_the_other(kind):
    endings = set()
    for turns in itertools.count():
        run, last_call = context(), anyio.Event()

        async def cancel_later(run=run, turns=turns, last_call=last_call):
            await last_call.wait()
            for _ in range(2**turns - 1):
                await anyio.lowlevel.checkpoint()
            run.request_cancel()

        sampler = ScriptedSampler(on_call=at_call(SAMPLER_CALLS[kind], last_call.set))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel_later)
            try:
                result, raised = await optimize(kind, run, sampler=sampler), False
            except OptimizationCancelledError as stop:
                result, raised = stop.partial_result, True
        assert scored(result)[-1] == ("Draft 3", 0.75)
        endings.add((run.snapshot().run_status, run.snapshot().cancel_requested, raised))
        if not raised:
            break
    assert endings - {("cancelled", True, True)} == {("completed", False, False)}


async def test_a_cancel_after_the_ending_changes_nothing(kind):
    run = context(observers=[lambda record: isinstance(record, RunEnded) and run.request_cancel()])
    await optimize(kind, run)
    assert run.snapshot().run_status == "completed"
    assert not run.cancel_requested


def assert_drained(kind, run, gate):
    """Simple's call is interrupted at once. GEPA's is left to finish."""
    snapshot = run.snapshot()
    assert snapshot.run_status == "cancelled"
    assert snapshot.cancel_reason == "native"
    if kind == "simple":
        assert gate.interrupted
        assert statuses(run) == ["cancelled"]
        assert snapshot.verified_total_tokens == 7
    else:
        assert not gate.interrupted
        assert statuses(run) == ["completed"]
        assert snapshot.verified_total_tokens == 9


async def test_an_enclosing_scope_cancels_natively(kind):
    run, gate, scope = context(), Gate(), anyio.CancelScope()

    async def host():
        with scope:
            await optimize(kind, run, stalling(gate))

    async with nothing_left_running(), anyio.create_task_group() as tasks:
        tasks.start_soon(host)
        await gate.reached.wait()
        scope.cancel()
        await until_cancel_requested(run)
        gate.opened.set()
    assert scope.cancelled_caught
    assert_drained(kind, run, gate)


async def test_the_grace_bounds_the_drain_after_a_native_cancel(kind):
    run, gate = context(cancel_grace=0), Gate()
    async with nothing_left_running(), anyio.create_task_group() as tasks:
        tasks.start_soon(optimize, kind, run, stalling(gate))
        await gate.reached.wait()
        tasks.cancel_scope.cancel()
    assert statuses(run) == ["cancelled"]
    assert run.snapshot().cancel_reason == "native"


async def test_a_scope_cancelled_beforehand_lets_nothing_start(kind):
    run, sampler = context(), ScriptedSampler()
    with anyio.CancelScope() as scope:
        scope.cancel()
        await optimize(kind, run, sampler=sampler)
    assert scope.cancelled_caught
    assert sampler.calls == []
    assert run.snapshot().run_status == "cancelled"


@asyncio_only
@pytest.mark.parametrize("times", [1, 5])
async def test_task_cancel_is_raised_again_after_the_drain(kind, times):
    run, gate = context(timeout=999), Gate()
    async with nothing_left_running():
        task = asyncio.create_task(optimize(kind, run, stalling(gate)))
        await gate.reached.wait()
        for _ in range(times):
            task.cancel()
            await anyio.wait_all_tasks_blocked()
        if kind == "simple":
            await asyncio.wait([task])
        else:
            assert not task.done()
        gate.opened.set()
        await asyncio.wait([task])
    assert task.cancelled()
    assert_drained(kind, run, gate)


@asyncio_only
async def test_asyncio_timeout_sees_its_own_cancellation(kind):
    run = context(cancel_grace=0)

    async def expire_and_stall(_):
        limit.reschedule(0)
        await anyio.sleep_forever()

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as limit:
            await optimize(kind, run, stalling(expire_and_stall))
    assert statuses(run) == ["cancelled"]
    assert asyncio.current_task().cancelling() == 0


@asyncio_only
@pytest.mark.parametrize("turns", range(5))
async def test_a_grace_never_swallows_a_task_cancel(kind, turns):
    run, gate = context(), Gate()
    task = asyncio.create_task(optimize(kind, run, stalling(gate)))
    await gate.reached.wait()
    run.request_cancel(grace=0)
    for _ in range(turns):
        await anyio.lowlevel.checkpoint()
    delivered = task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() if delivered else task.exception()


async def test_a_keyboard_interrupt_in_a_call_cancels_the_run(kind):
    run = context()
    model = ScriptedModel(script=[[reply(tokens=7), KeyboardInterrupt()]])
    async with nothing_left_running():
        with pytest.raises(KeyboardInterrupt):
            await optimize(kind, run, model)
    assert statuses(run) == ["cancelled"]
    assert run.snapshot().verified_total_tokens == 7
    assert run.snapshot().run_status == "cancelled"
    assert run.snapshot().cancel_reason == "native"


async def test_a_batch_that_hides_its_cancellation_is_not_scored(kind):
    run = context()

    async def cancel_and_swallow():
        run.request_cancel(grace=0)
        with suppress(anyio.get_cancelled_exc_class()):
            await anyio.sleep_forever()

    sampler = ScriptedSampler(on_call=at_call(SAMPLER_CALLS[kind], cancel_and_swallow))
    partial = await cancelled(run, optimize(kind, run, sampler=sampler))
    assert ("Draft 3", 0.75) not in scored(partial)


@asyncio_only
@pytest.mark.parametrize("instead", [None, ConnectionError()])
async def test_a_task_cancel_survives_a_sampler_that_swallows_or_replaces_it(instead):
    run, model, cleaned_up = context(), ScriptedModel(), []

    async def cancel_and_swallow():
        task.cancel()
        with suppress(asyncio.CancelledError):
            await anyio.sleep_forever()
        cleaned_up.append(await asyncio.sleep(0, "with an await"))
        if instead:
            raise instead

    sampler = ScriptedSampler(on_call=at_call(1, cancel_and_swallow))
    task = asyncio.create_task(optimize("simple", run, model, sampler))
    await asyncio.wait([task])
    assert task.cancelled()
    assert model.requests == []
    assert cleaned_up == ["with an await"]
    assert run.snapshot().run_status == "cancelled"


async def test_the_timeout_counts_from_attachment(kind, monkeypatch):
    # The clock jumps past the deadline between the attachment and the start of the timer.
    monkeypatch.setattr("adk_runctx._runtime.supervisor.monotonic", lambda: time.monotonic() + 999)
    run = context(timeout=999, cancel_grace=0)
    await cancelled(run, optimize(kind, run, sampler=ScriptedSampler(on_call=Gate())), "deadline")
