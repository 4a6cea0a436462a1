import threading

import msgspec
import pytest

from adk_runctx import (
    BatchScored,
    CallSettled,
    CallStarted,
    OptimizationRunContext,
    RootBudget,
    RunEnded,
    metered_sampler,
)
from adk_runctx.testing import ScriptedModel, ScriptedSampler
from support import both_backends, context, each_driver
from support.agents import SwallowingSampler
from support.optimizers import SAMPLER_CALLS, optimize, raising, seed_agent

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    """Tests that depend on the backend are marked `both_backends`."""
    return "asyncio"


def only(kind, records):
    return [record for record in records if isinstance(record, kind)]


@both_backends
async def test_a_run_reports_everything_in_order(kind):
    records = []
    run = context(observers=[records.append])
    await optimize(kind, run)
    snapshot = run.snapshot()
    assert records[0].run_id == snapshot.run_id
    assert records[-1] == RunEnded(snapshot=snapshot)
    calls = only(CallStarted | CallSettled, records)
    assert [record.call.status for record in calls] == [None, "completed"] * 3
    assert tuple(record.call for record in calls[1::2]) == snapshot.events
    batches = only(BatchScored, records)
    assert len(batches) == SAMPLER_CALLS[kind]
    assert batches[-1].example_set == "validation"
    assert batches[-1].example_ids == ("v1", "v2")
    assert batches[-1].mean_score == 0.75
    assert b"Draft" not in msgspec.json.encode(records)


@each_driver
async def test_a_root_reports_every_call_with_its_run(kind):
    records, run = [], context()
    root = RootBudget(observers=[records.append])
    with root.bind():
        sampler = metered_sampler(SwallowingSampler())
        await optimize(kind, run, sampler=sampler, agent=seed_agent(model=ScriptedModel()))
    settled, usage = only(CallSettled, records), await root.usage()
    assert len(only(CallStarted, records)) == len(settled) == usage.started_calls
    assert [record.call.sequence for record in settled] == list(range(1, len(settled) + 1))
    assert sum(record.call.total_tokens for record in settled) == usage.charged_tokens
    assert {(r.run_id, r.in_ledger, r.call.stage == "agent") for r in records} == {
        (run.snapshot().run_id, True, False),
        (run.snapshot().run_id, False, True),
    }


@each_driver
async def test_an_observer_that_raises_is_logged_and_changes_nothing(kind, caplog):
    records = []
    observers = [raising(KeyError()), records.append]
    run, root = context(observers=observers), RootBudget(observers=observers)
    with root.bind():
        await optimize(kind, run)
    assert run.snapshot().run_status == "completed"
    assert (await root.usage()).charged_tokens == 30
    assert caplog.text.count("KeyError") == len(records)


async def test_observers_run_outside_the_lock_and_hear_of_calls_closed_at_the_end():
    seen = []

    def observer(record):
        thread = threading.Thread(target=run.snapshot)
        thread.start()
        thread.join()
        seen.append(type(record).__name__)

    run = context(observers=[observer])
    run.attach()
    run.end_model_call(run.begin_model_call("s"))
    run.begin_model_call("s")
    run.finalize_failed()
    run.finalize_failed()
    assert seen == ["RunStarted", *["CallStarted", "CallSettled"] * 2, "RunEnded"]


async def test_a_mean_that_is_not_finite_is_none():
    records = []
    sampler = ScriptedSampler(lambda *_: float("nan"))
    await optimize("simple", context(observers=[records.append]), sampler=sampler)
    assert {record.mean_score for record in only(BatchScored, records)} == {None}


@pytest.mark.parametrize("owner", [OptimizationRunContext, RootBudget])
@pytest.mark.parametrize("observers", [print, [1], [optimize]])
def test_an_observer_that_would_never_run_is_refused(owner, observers):
    with pytest.raises(TypeError, match="observer"):
        owner(observers=observers)
