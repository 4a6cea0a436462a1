import pickle
import subprocess
import sys
import time

import anyio
import msgspec
import pytest

import adk_runctx
from adk_runctx import (
    ContextAlreadyAttachedError,
    OptimizationRunContext,
    OptimizationRunSnapshot,
    OptimizationStopped,
    RunContextMisuseError,
)
from support import attached, both_backends, context, usage

pytestmark = pytest.mark.anyio

STOP_ERRORS = [
    adk_runctx.OptimizationBudgetExceeded,
    adk_runctx.OptimizationCancelledError,
    adk_runctx.OptimizationProviderError,
    adk_runctx.OptimizationFailedError,
]


async def test_an_event_records_the_whole_call():
    run = attached()
    before = time.time()
    handle = run.begin_model_call("reflection", "gemini-x")
    (opened,) = run.snapshot().events
    run.end_model_call(
        handle,
        usage_metadata=usage(21, prompt=1, output=2, reasoning=3, cached=4, tool_use=5),
        returned_model_version="gemini-x-001",
        finish_reason="STOP",
    )
    (event,) = run.snapshot().events
    assert opened.status is None
    assert opened.end_time is None
    assert opened.usage_coverage is None
    assert before <= opened.start_time == event.start_time <= event.end_time <= time.time()
    assert msgspec.structs.asdict(event) | {"start_time": 0, "end_time": 0} == {
        "sequence": 1,
        "stage": "reflection",
        "requested_model": "gemini-x",
        "returned_model_version": "gemini-x-001",
        "start_time": 0,
        "end_time": 0,
        "status": "completed",
        "finish_reason": "STOP",
        "error_code": None,
        "error_type": None,
        "prompt_tokens": 1,
        "output_tokens": 2,
        "reasoning_tokens": 3,
        "cached_tokens": 4,
        "tool_use_tokens": 5,
        "total_tokens": 21,
        "usage_coverage": "verified",
    }


async def test_events_stay_in_admission_order():
    run = attached()
    first, second = run.begin_model_call("a"), run.begin_model_call("b")
    run.end_model_call(second)
    snapshot = run.snapshot()
    assert snapshot.started_calls == 2
    assert snapshot.settled_calls == 1
    run.end_model_call(first)
    assert [(e.sequence, e.stage) for e in run.snapshot().events] == [(1, "a"), (2, "b")]
    assert snapshot.events[0].status is None


@pytest.mark.parametrize("stage", ["", "two words", "a\n", "x" * 65, None, 3, ["a"], "a:b"])
async def test_a_bad_stage_is_refused_before_admission(stage):
    run = attached(max_model_calls=1)
    with pytest.raises(ValueError, match="stage"):
        run.begin_model_call(stage)
    run.begin_model_call("x" * 64)
    assert run.snapshot().started_calls == 1


@pytest.mark.parametrize(
    ("reports", "coverage"),
    [
        ([], None),
        ([usage(5), usage(6)], "verified"),
        ([None, usage(0, 0, 0)], "unreported"),
        ([usage(prompt=3)], "partial"),
        ([usage(5), None], "partial"),
        ([usage(prompt=3), None], "partial"),
    ],
)
async def test_the_runs_coverage_sums_up_its_settled_calls(reports, coverage):
    run = attached()
    run.begin_model_call("left_open")
    for report in reports:
        run.end_model_call(run.begin_model_call("s"), usage_metadata=report)
    assert run.snapshot().usage_coverage == coverage


@pytest.mark.parametrize("settle", ["end_model_call", "abort_model_call"])
async def test_a_foreign_or_settled_handle_changes_nothing(settle):
    run, other = attached(), attached()
    settled, _ = run.begin_model_call("s"), run.begin_model_call("s")
    other.begin_model_call("s")
    foreign = other.begin_model_call("s")
    run.end_model_call(settled, usage_metadata=usage(5))
    before, other_before = run.snapshot(), other.snapshot()
    for handle in (settled, foreign, None, [1]):
        with pytest.raises(RunContextMisuseError, match=r"(?i)handle"):
            getattr(run, settle)(handle)
    assert run.snapshot() == before
    assert other.snapshot() == other_before


@pytest.mark.parametrize("owner", [None, object()])
@both_backends
async def test_a_context_attaches_once(owner):
    run = context()
    run.attach(owner)
    with pytest.raises(ContextAlreadyAttachedError, match="object" if owner else "another run"):
        run.attach(owner)


def test_a_context_is_built_without_a_loop_but_attached_in_one():
    run = OptimizationRunContext()
    assert run.snapshot().run_status is None
    with pytest.raises(RunContextMisuseError, match="event loop"):
        run.attach()

    async def attach():
        run.attach()

    anyio.run(attach)
    run.begin_model_call("s")
    assert run.snapshot().started_calls == 1


@both_backends
async def test_snapshots_share_their_events_and_are_immutable():
    run = attached()
    run.end_model_call(run.begin_model_call("s"))
    run.begin_model_call("s")
    one, two = run.snapshot(), await anyio.to_thread.run_sync(run.snapshot)
    assert [a is b for a, b in zip(one.events, two.events, strict=True)] == [True, True]
    assert type(one.events) is tuple
    for value, field in (
        (one, "run_id"),
        (one.events[0], "stage"),
        (one.budgets, "max_model_calls"),
    ):
        with pytest.raises(AttributeError):
            setattr(value, field, 1)


async def test_snapshots_survive_json_and_pickle():
    run = attached(max_model_calls=9)
    for _ in range(3):
        run.end_model_call(run.begin_model_call("s"), usage_metadata=usage(2**63 - 1))
    run.begin_model_call("s")
    run.request_cancel("\udc80 why")
    snapshot = run.snapshot()
    encoded = msgspec.json.encode(snapshot)
    assert msgspec.json.decode(encoded, type=OptimizationRunSnapshot) == snapshot
    assert pickle.loads(pickle.dumps(snapshot)) == snapshot
    assert b"_accounting" not in pickle.dumps(snapshot)


@pytest.mark.parametrize("error_class", STOP_ERRORS)
def test_stop_errors_survive_pickle_and_are_siblings(error_class):
    error = error_class("why", context().snapshot(), {"best": 1})
    copy = pickle.loads(pickle.dumps(error))
    assert type(copy) is error_class
    assert str(copy) == "why"
    assert copy.snapshot == error.snapshot
    assert copy.partial_result == {"best": 1}
    assert error_class.__bases__ == (OptimizationStopped,)


def test_a_partial_result_that_cannot_be_pickled_is_left_out_with_a_note():
    error = STOP_ERRORS[0]("why", context().snapshot(), lambda: None)
    copy = pickle.loads(pickle.dumps(error))
    assert copy.snapshot == error.snapshot
    assert copy.partial_result is None
    assert "cannot be pickled" in copy.__notes__[0]
    assert error.partial_result is not None


def test_the_context_and_the_values_do_not_import_adk():
    program = """
import sys, anyio, adk_runctx as lib
async def main():
    run = lib.OptimizationRunContext(lib.OptimizationBudgets(max_model_calls=1))
    run.attach()
    run.end_model_call(run.begin_model_call("s"))
    run.finalize_success()
    await lib.RootBudget().usage()
anyio.run(main)
print([name for name in sys.modules if name.startswith(("google.adk", "gepa", "pydantic"))])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_every_public_name_can_be_imported():
    assert all(getattr(adk_runctx, name).__name__ == name for name in adk_runctx.__all__)
    assert dir(adk_runctx) == sorted(adk_runctx.__all__)
    assert not hasattr(adk_runctx, "missing")
