from contextlib import suppress

import pytest

from adk_runctx import (
    OptimizationBudgetExceeded,
    OptimizationCancelledError,
    OptimizationFailedError,
    OptimizationProviderError,
    RunContextMisuseError,
)
from support import attached, both_backends, context, statuses, usage

pytestmark = pytest.mark.anyio


async def test_a_provider_error_outranks_an_overshoot_in_the_same_response():
    run = attached(max_provider_reported_tokens=5)
    handle = run.begin_model_call("s")
    with pytest.raises(OptimizationProviderError, match=r"call 1 \(s\).*Quota.*429") as stop:
        run.end_model_call(handle, usage_metadata=usage(9), error_code=429, error_type="Quota")
    snapshot = run.snapshot()
    assert stop.value.error_code == "429"
    assert snapshot.terminal_error_type == "Quota"
    assert snapshot.run_status == "failed"
    assert snapshot.exceeded_limit is None
    assert snapshot.verified_total_tokens == 9
    assert snapshot.token_budget_status == "exceeded"
    assert snapshot.terminal_sequence == 1


async def test_a_pending_cancel_outranks_a_failure_and_a_budget():
    run = attached(max_provider_reported_tokens=5)
    handle = run.begin_model_call("s")
    run.request_cancel("user")
    assert run.snapshot().run_status is None
    with pytest.raises(OptimizationCancelledError, match="cancelled: user"):
        run.end_model_call(handle, usage_metadata=usage(9), error_code=429)
    assert statuses(run) == ["provider_error"]
    assert run.snapshot().verified_total_tokens == 9


async def test_a_pending_cancel_outranks_the_call_limit():
    run = attached(max_model_calls=0)
    run.request_cancel()
    with pytest.raises(OptimizationCancelledError):
        run.begin_model_call("s")


async def test_a_call_that_settles_after_the_ending_adds_its_evidence():
    run = attached(max_provider_reported_tokens=5)
    first, second = run.begin_model_call("s"), run.begin_model_call("s")
    with pytest.raises(OptimizationBudgetExceeded):
        run.end_model_call(first, usage_metadata=usage(6))
    assert statuses(run) == ["completed", None]
    run.request_cancel()
    for step in (
        lambda: run.end_model_call(second, usage_metadata=usage(4), error_code="LATE"),
        lambda: run.begin_model_call("s"),
        run.raise_if_stopped,
        run.finalize_success,
    ):
        with pytest.raises(OptimizationBudgetExceeded, match="call 1"):
            step()
    snapshot = run.snapshot()
    assert statuses(run) == ["completed", "provider_error"]
    assert snapshot.verified_total_tokens == 10
    assert snapshot.terminal_error_code is None


async def test_an_abort_fails_the_run():
    run = attached()
    with pytest.raises(OptimizationFailedError, match=r"aborted.*KeyError"):
        run.abort_model_call(run.begin_model_call("s"), error_type="KeyError")
    assert statuses(run) == ["aborted"]
    assert run.snapshot().terminal_error_type == "KeyError"


async def test_a_cancelled_call_raises_nothing_and_does_not_hide_an_overshoot():
    run = attached(max_provider_reported_tokens=5)
    run.end_model_call(run.begin_model_call("s"), usage_metadata=usage(9), cancelled=True)
    with pytest.raises(OptimizationBudgetExceeded, match="to 9"):
        run.begin_model_call("s")
    assert statuses(run) == ["cancelled"]


async def test_a_native_cancel_outranks_the_overshoot_of_the_call_that_it_cut_off():
    run = attached(max_provider_reported_tokens=5)
    run.end_model_call(run.begin_model_call("s"), usage_metadata=usage(9), cancelled=True)
    run.finalize_cancelled("native")
    assert run.snapshot().run_status == "cancelled"
    assert run.snapshot().verified_total_tokens == 9


async def test_success_with_an_open_call_fails_the_run():
    run = attached()
    run.begin_model_call("s")
    with pytest.raises(OptimizationFailedError, match=r"\b1 .*open"):
        run.finalize_success()
    assert run.snapshot().run_status == "failed"
    assert statuses(run) == ["aborted"]


@pytest.mark.parametrize("finalize", ["finalize_success", "finalize_failed"])
async def test_a_pending_cancel_decides_any_finalization(finalize):
    run = attached()
    run.request_cancel()
    if finalize == "finalize_success":
        with pytest.raises(OptimizationCancelledError):
            run.finalize_success()
    else:
        run.finalize_failed(error_type="Boom")
    assert run.snapshot().run_status == "cancelled"
    assert run.snapshot().terminal_error_type is None


@pytest.mark.parametrize(
    ("finalize", "error", "closed_as"),
    [
        (lambda run: run.finalize_cancelled("why"), OptimizationCancelledError, "cancelled"),
        (lambda run: run.finalize_failed(error_type="Boom"), OptimizationFailedError, "aborted"),
    ],
)
async def test_finalizing_closes_open_calls_and_seals_the_snapshot(finalize, error, closed_as):
    run = attached()
    handle = run.begin_model_call("s")
    finalize(run)
    sealed = run.snapshot()
    assert statuses(run) == [closed_as]
    assert sealed.settled_calls == 1
    assert sealed.events[0].end_time >= sealed.events[0].start_time
    with pytest.raises(error):
        run.end_model_call(handle, usage_metadata=usage(5))
    run.end_model_call(handle, usage_metadata=usage(5), cancelled=True)
    run.request_cancel("late")
    run.finalize_cancelled("later")
    run.finalize_failed(error_type="Other")
    assert run.snapshot() == sealed


async def test_after_completion_only_a_new_call_is_a_mistake():
    run = attached()
    run.finalize_success()
    sealed = run.snapshot()
    run.finalize_success()
    run.raise_if_stopped()
    run.request_cancel()
    with pytest.raises(RunContextMisuseError, match="has completed"):
        run.begin_model_call("s")
    assert run.snapshot() == sealed
    assert sealed.run_status == "completed"
    assert not run.cancel_requested


async def test_before_attachment_every_authors_method_is_a_mistake():
    run, handle = context(), attached().begin_model_call("s")
    before = run.snapshot()
    for step in (
        run.raise_if_stopped,
        run.finalize_success,
        run.finalize_failed,
        lambda: run.finalize_cancelled("why"),
        lambda: run.begin_model_call("s"),
        lambda: run.end_model_call(handle),
        lambda: run.abort_model_call(handle),
    ):
        with pytest.raises(RunContextMisuseError, match="not attached"):
            step()
    assert run.snapshot() == before


@pytest.mark.parametrize(
    ("given", "kept"),
    [("a\nb\x1b", "a b"), ("x" * 999, "x" * 256), ("", "requested"), (None, "requested"), (7, "7")],
)
def test_the_first_cancel_reason_is_kept_as_one_line(given, kept):
    run = context()
    run.request_cancel(given)
    run.request_cancel("second")
    assert run.cancel_requested
    assert run.snapshot().cancel_reason == kept


async def test_a_cancel_before_attachment_refuses_the_first_call():
    run = context()
    run.request_cancel()
    run.attach()
    with pytest.raises(OptimizationCancelledError):
        run.begin_model_call("s")


@both_backends
async def test_the_timeout_holds_for_an_optimizer_that_drives_the_context_by_hand():
    assert not context(timeout=0).cancel_requested
    assert not attached(timeout=999).cancel_requested
    assert attached(timeout=0).cancel_requested
    assert attached(timeout=0).snapshot().cancel_reason == "deadline"
    with pytest.raises(OptimizationCancelledError, match="deadline"):
        attached(timeout=0).begin_model_call("s")


async def test_a_cancel_refuses_the_next_call_and_stops_a_routine_one():
    run = attached()
    run.request_cancel()
    with pytest.raises(OptimizationCancelledError):
        run.begin_model_call("s")
    run = attached()
    handle = run.begin_model_call("s")
    run.request_cancel()
    with pytest.raises(OptimizationCancelledError):
        run.end_model_call(handle, usage_metadata=usage(3, 1, 2))


async def test_a_call_cut_off_by_a_pending_cancel_ends_the_run():
    run = attached()
    handle = run.begin_model_call("s")
    run.request_cancel()
    run.end_model_call(handle, usage_metadata=usage(3, 1, 2), cancelled=True)
    assert run.snapshot().run_status == "cancelled"
    assert statuses(run) == ["cancelled"]


@pytest.mark.parametrize(
    ("failure", "status"),
    [
        ({"error_code": 500}, "provider_error"),
        ({"error_type": "Boom"}, "provider_error"),
        ({"cancelled": True}, "cancelled"),
    ],
)
async def test_a_full_usage_report_does_not_hide_a_failure(failure, status):
    run = attached()
    with suppress(OptimizationProviderError):
        run.end_model_call(run.begin_model_call("s"), usage_metadata=usage(3, 1, 2), **failure)
    assert statuses(run) == [status]
