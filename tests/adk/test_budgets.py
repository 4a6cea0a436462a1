import pickle

import pytest

from adk_runctx import OptimizationBudgetExceeded
from adk_runctx.testing import ScriptedModel, ScriptedSampler, reply
from support import both_backends, context, each_driver, statuses
from support.optimizers import MODEL_CALLS, SEED, optimize, prompts, scored, skilled_agent

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    """Tests that depend on the backend are marked `both_backends`."""
    return "asyncio"


async def test_a_run_that_needs_exactly_its_limits_completes(kind):
    run = context(max_model_calls=MODEL_CALLS, max_provider_reported_tokens=10 * MODEL_CALLS)
    result = await optimize(kind, run)
    snapshot = run.snapshot()
    assert scored(result)[-1] == ("Draft 3", 0.75)
    assert snapshot.run_status == "completed"
    assert snapshot.token_budget_status == "within_limit"
    stage = "candidate_generation" if kind == "simple" else "reflection"
    assert [(e.stage, e.requested_model) for e in snapshot.events] == [(stage, "scripted")] * 3


@pytest.mark.parametrize("limit", [0, 1, 2])
@both_backends
async def test_the_call_limit_is_exact(kind, limit):
    run, model = context(max_model_calls=limit), ScriptedModel()
    with pytest.raises(OptimizationBudgetExceeded) as stop:
        await optimize(kind, run, model)
    assert len(model.requests) == run.snapshot().settled_calls == limit
    assert stop.value.snapshot == run.snapshot()
    assert prompts(stop.value.partial_result)[-1] == (f"Draft {limit}" if limit else SEED)


async def test_nothing_follows_the_call_that_crosses_the_token_limit(kind):
    sampler, seen = ScriptedSampler(), []
    model = ScriptedModel(script=["Draft 1", [lambda _: seen.extend(sampler.calls), "Draft 2"]])
    run = context(max_provider_reported_tokens=19)
    with pytest.raises(OptimizationBudgetExceeded) as stop:
        await optimize(kind, run, model, sampler)
    assert statuses(run) == ["completed"] * 2
    assert run.snapshot().terminal_sequence == 2
    assert sampler.calls == seen
    assert len(model.requests) == 2
    assert prompts(stop.value.partial_result)[-1] == "Draft 1"


async def test_return_partial_gives_what_raising_carries_in_adks_own_type(kind):
    whole = await optimize(kind, context())
    with pytest.raises(OptimizationBudgetExceeded) as stop:
        await optimize(kind, context(max_model_calls=1))
    run = context(max_model_calls=1, on_budget_exceeded="return_partial")
    sampler = ScriptedSampler()
    result = await optimize(kind, run, sampler=sampler)
    assert type(result) is type(whole)
    assert run.snapshot().run_status == "budget_exceeded"
    assert scored(result) == scored(stop.value.partial_result)
    if kind == "simple":
        assert scored(result) == [("Draft 1", None)]
        assert "validation" not in [call.example_set for call in sampler.calls]
    else:
        assert scored(result) == [(SEED, 0.0), ("Draft 1", 0.5)]
        assert result.gepa_result["best_idx"] == 1
        assert result.gepa_result["total_metric_calls"] == 10


async def test_a_rejected_candidate_is_not_the_partial_result(kind):
    run = context(max_model_calls=2, on_budget_exceeded="return_partial")
    result = await optimize(kind, run, ScriptedModel(script=["Draft 5", "Draft 1"]))
    assert prompts(result)[-1] == "Draft 5"


@each_driver
async def test_missing_usage_is_indeterminate_or_fails_closed(kind):
    script = [reply("Draft 1", tokens=None)]
    run = context(max_provider_reported_tokens=100)
    await optimize(kind, run, ScriptedModel(script=script))
    assert run.snapshot().token_budget_status == "indeterminate"
    run = context(require_verified_usage=True)
    with pytest.raises(OptimizationBudgetExceeded, match="require_verified_usage"):
        await optimize(kind, run, ScriptedModel(script=script))
    assert statuses(run) == ["completed"]


@each_driver
async def test_the_last_usage_report_of_a_stream_counts(kind):
    chunks = [reply("Draft 1", tokens=tokens) for tokens in (11, 18, None, 0)]
    chunks[0].model_version = "scripted-001"
    run = context()
    await optimize(kind, run, ScriptedModel(script=[chunks]))
    event = run.snapshot().events[0]
    assert event.total_tokens == 18
    assert event.returned_model_version == "scripted-001"


async def test_a_limit_that_falls_between_a_skills_calls_commits_no_half_proposal(monkeypatch):
    import gepa.api

    every_component = {"module_selector": "all"}
    real = gepa.api.optimize
    monkeypatch.setattr(gepa.api, "optimize", lambda **kwargs: real(**kwargs | every_component))
    run, model = context(max_model_calls=5, on_budget_exceeded="return_partial"), ScriptedModel()
    result = await optimize("gepa-root", run, model, agent=skilled_agent())
    assert len(model.requests) == 5
    assert list(result.gepa_result["candidates"][-1].values()) == ["Draft 1", "Draft 2", "Draft 3"]
    (toolset,) = result.optimized_agents[-1].optimized_agent.tools
    assert [skill.instructions for skill in toolset.skills] == ["Draft 1", "Draft 2"]


async def test_a_stop_error_is_pickled_with_its_partial_result(kind):
    with pytest.raises(OptimizationBudgetExceeded) as stop:
        await optimize(kind, context(max_model_calls=1))
    copy = pickle.loads(pickle.dumps(stop.value))
    assert scored(copy.partial_result) == scored(stop.value.partial_result)
