import pytest

from adk_runctx import OptimizationBudgetExceeded, OptimizationBudgets, OptimizationRunContext
from support import attached, statuses, usage

pytestmark = pytest.mark.anyio


def call(run, report=None, **fields):
    run.end_model_call(run.begin_model_call("s"), usage_metadata=report, **fields)


@pytest.mark.parametrize("field", ["max_model_calls", "max_provider_reported_tokens"])
@pytest.mark.parametrize("limit", [-1, 1.5, True, False, "3", float("nan"), float("inf")])
def test_a_bad_limit_is_refused_by_name(field, limit):
    with pytest.raises(ValueError, match=field):
        OptimizationBudgets(**{field: limit})


def test_other_bad_arguments_are_refused_by_name():
    with pytest.raises(ValueError, match="on_budget_exceeded"):
        OptimizationBudgets(on_budget_exceeded="ignore")
    with pytest.raises(ValueError, match="require_verified_usage"):
        OptimizationBudgets(require_verified_usage="no")
    with pytest.raises(TypeError, match="positional"):
        OptimizationBudgets(3)
    with pytest.raises(TypeError, match="OptimizationBudgets"):
        OptimizationRunContext({"max_model_calls": 3})


@pytest.mark.parametrize("field", ["timeout", "cancel_grace"])
@pytest.mark.parametrize("seconds", [-1, float("nan"), True, "3"])
def test_a_bad_duration_is_refused_by_name(field, seconds):
    with pytest.raises(ValueError, match=field):
        OptimizationRunContext(**{field: seconds})


def test_a_whole_float_is_a_limit():
    assert repr(OptimizationBudgets(max_model_calls=2e3).max_model_calls) == "2000"


@pytest.mark.parametrize("field", ["max_model_calls", "max_provider_reported_tokens"])
async def test_a_limit_of_zero_admits_no_call(field):
    run = attached(**{field: 0})
    run.raise_if_stopped()
    with pytest.raises(OptimizationBudgetExceeded, match=f"{field} is 0"):
        run.begin_model_call("s")
    assert run.snapshot().events == ()
    assert run.snapshot().exceeded_limit == field


async def test_a_run_that_needs_exactly_its_limits_completes():
    run = attached(max_model_calls=2, max_provider_reported_tokens=10)
    call(run, usage(10 - 1))
    call(run, usage(1))
    run.finalize_success()
    snapshot = run.snapshot()
    assert snapshot.run_status == "completed"
    assert snapshot.token_budget_status == "within_limit"


@pytest.mark.parametrize("mode", ["raise", "return_partial"])
async def test_one_call_more_ends_the_run_and_makes_no_event(mode):
    run = attached(max_model_calls=2, on_budget_exceeded=mode)
    call(run)
    call(run)
    with pytest.raises(OptimizationBudgetExceeded, match=r"call 3 .* max_model_calls is 2") as stop:
        run.begin_model_call("s")
    snapshot = stop.value.snapshot
    assert snapshot.run_status == "budget_exceeded"
    assert snapshot.exceeded_limit == "max_model_calls"
    assert snapshot.started_calls == 2
    assert snapshot.terminal_sequence is None


async def test_the_call_that_crosses_the_token_limit_is_recorded():
    run = attached(max_provider_reported_tokens=10)
    call(run, usage(10))
    with pytest.raises(OptimizationBudgetExceeded, match=r"call 2 .* to 11: .* is 10"):
        call(run, usage(1))
    snapshot = run.snapshot()
    assert statuses(run) == ["completed", "completed"]
    assert snapshot.terminal_sequence == 2
    assert snapshot.verified_total_tokens == 11
    assert snapshot.token_budget_status == "exceeded"
    assert snapshot.exceeded_limit == "max_provider_reported_tokens"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda run: run.begin_model_call("s"),
        lambda run: call(run),
        lambda run: call(run, usage(prompt=500)),
        lambda run: call(run, usage(1), cancelled=True),
        lambda run: (run.begin_model_call("s"), run.finalize_failed()),
    ],
    ids=["open", "unreported", "partial", "cancelled", "aborted"],
)
async def test_compliance_is_unknown_without_a_full_report(spoil):
    run = attached(max_provider_reported_tokens=100)
    call(run, usage(5))
    assert run.snapshot().token_budget_status == "within_limit"
    spoil(run)
    assert run.snapshot().token_budget_status == "indeterminate"


async def test_no_token_limit_gives_no_token_status():
    run = attached()
    call(run, usage(5))
    assert run.snapshot().token_budget_status is None


@pytest.mark.parametrize("report", [None, usage(prompt=3, output=4), usage(0)])
async def test_required_usage_fails_closed(report):
    run = attached(require_verified_usage=True)
    call(run, usage(5))
    with pytest.raises(OptimizationBudgetExceeded, match=r"call 2.*token total"):
        call(run, report)
    snapshot = run.snapshot()
    assert snapshot.exceeded_limit == "require_verified_usage"
    assert snapshot.terminal_sequence == 2


async def test_a_large_call_limit_is_exact_too():
    run = attached(max_model_calls=2500)
    for _ in range(2500):
        call(run)
    with pytest.raises(OptimizationBudgetExceeded, match="call 2501"):
        call(run)


async def test_an_infinite_timeout_never_runs_out():
    assert not attached(timeout=float("inf")).cancel_requested
