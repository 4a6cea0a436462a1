import anyio
import pytest

from adk_runctx import (
    OptimizationBudgetExceeded,
    OptimizationCancelledError,
    OptimizationFailedError,
    OptimizationProviderError,
    OptimizerCapabilities,
    RunContextMisuseError,
    UnsupportedOptimizationContextError,
    capabilities_of,
    govern,
    run_optimizer,
)
from adk_runctx.testing import ScriptedModel, ScriptedSampler
from support import asyncio_only, context, statuses
from support.optimizers import Gate, ask, optimizer_for, raising, seed_agent

pytestmark = pytest.mark.anyio


class Old:
    async def optimize(self, initial_agent, sampler):
        return "old"


class Declaring:
    def __init__(self, **flags):
        self.capabilities = OptimizerCapabilities(accepts_run_context=True, **flags)

    async def optimize(self, initial_agent, sampler, *, run_context=None):
        return run_context


@asyncio_only
async def test_an_old_optimizer_runs_but_is_refused_a_context(kind):
    assert capabilities_of(Old()) == OptimizerCapabilities()
    assert await run_optimizer(Old(), None, None) == "old"
    run = context()
    with pytest.raises(UnsupportedOptimizationContextError, match=r"Old.*accept"):
        await run_optimizer(Old(), None, None, run_context=run)
    optimizer = optimizer_for(kind, ScriptedModel())
    await run_optimizer(optimizer, seed_agent(), ScriptedSampler(), run_context=run)
    assert run.snapshot().run_status == "completed"


@asyncio_only
async def test_an_inherited_declaration_does_not_cover_an_old_override():
    class Overriding(Old, Declaring):
        pass

    with pytest.raises(UnsupportedOptimizationContextError):
        await run_optimizer(Overriding(), None, None, run_context=context())


@pytest.mark.parametrize(
    ("setting", "value", "flag"),
    [
        ("max_model_calls", 0, "logical_call_limit_enforced"),
        ("max_provider_reported_tokens", 0, "reported_token_limit_enforced"),
        ("require_verified_usage", True, "reported_token_limit_enforced"),
        ("timeout", 0, "cooperative_cancellation"),
        ("cancel_grace", 0, "cooperative_cancellation"),
    ],
)
@asyncio_only
async def test_a_limit_that_would_not_be_enforced_is_refused(setting, value, flag):
    run = context(**{setting: value})
    with pytest.raises(UnsupportedOptimizationContextError, match=f"enforce.*{setting}"):
        await run_optimizer(Declaring(), None, None, run_context=run)
    assert await run_optimizer(Declaring(**{flag: True}), None, None, run_context=run) is run


def test_the_built_ins_declare_all_but_sampler_usage(kind):
    optimizer = optimizer_for(kind)
    declared = capabilities_of(optimizer)
    assert [name for name in declared.__struct_fields__ if not getattr(declared, name)] == [
        "sampler_usage_included"
    ]


async def test_a_body_gets_limits_and_partial_results():
    async def body(run):
        llm = run.model(ScriptedModel(), stage="rewrite")
        assert isinstance(llm, ScriptedModel)
        for _ in range(3):
            (response,) = await ask(llm)
            run.keep(response.content.parts[0].text)
        return "done"

    assert await govern(None, body) == "done"
    partial = context(max_model_calls=2, on_budget_exceeded="return_partial")
    assert await govern(partial, body) == "Draft 2"
    with pytest.raises(OptimizationBudgetExceeded):  # nothing was kept, so nothing can be returned
        await govern(context(max_model_calls=0, on_budget_exceeded="return_partial"), body)


async def test_a_body_that_swallows_errors_cannot_report_success():
    async def swallowing(operation):
        try:
            await operation
        except Exception:
            return "fine"

    failing = ScriptedModel(script=[OSError()])
    with pytest.raises(OptimizationProviderError):
        await govern(context(), lambda run: swallowing(ask(run.model(failing, stage="s"))))
    broken = ScriptedSampler(on_call=raising(OSError()))
    with pytest.raises(OptimizationFailedError):
        await govern(context(), lambda run: swallowing(run.sampler(broken).sample_and_score(None)))


async def test_concurrent_calls_share_the_limit_and_stop_without_a_group():
    gate = Gate()
    model = ScriptedModel(script=[gate] * 9)

    async def body(run):
        async with anyio.create_task_group() as tasks:
            for _ in range(9):
                tasks.start_soon(ask, run.model(model, stage="s"))

    run = context(max_model_calls=4)
    with pytest.raises(OptimizationBudgetExceeded):
        await govern(run, body)
    assert len(model.requests) == 4
    assert statuses(run) == ["cancelled"] * 4


async def test_a_bodys_own_timeout_on_one_call_does_not_cancel_the_run():
    async def body(run):
        with anyio.CancelScope() as scope:
            stall = [lambda _: scope.cancel(), Gate()]
            llm = run.model(ScriptedModel(script=[stall]), stage="s")
            await ask(llm)
        await ask(llm)

    run = context()
    await govern(run, body)
    assert run.snapshot().run_status == "completed"
    assert statuses(run) == ["cancelled", "completed"]


async def test_a_governed_sampler_observes_a_cancel_after_its_call():
    context_, after = context(), []

    async def body(run):
        sampler = run.sampler(ScriptedSampler(on_call=lambda _: context_.request_cancel()))
        after.append(await sampler.sample_and_score(seed_agent()))

    with pytest.raises(OptimizationCancelledError):
        await govern(context_, body)
    assert after == []


@asyncio_only
async def test_a_model_governed_twice_is_one_call():
    run = context()
    await govern(run, lambda r: ask(r.model(r.model(ScriptedModel(), stage="a"), stage="b")))
    assert [event.stage for event in run.snapshot().events] == ["b"]


async def test_what_a_finished_run_handed_out_makes_no_more_calls():
    async def body(run):
        return run.model(ScriptedModel(), stage="s"), run.sampler(ScriptedSampler())

    llm, sampler = await govern(context(), body)
    for use in (ask(llm), sampler.sample_and_score(seed_agent())):
        with pytest.raises(RunContextMisuseError, match="has completed"):
            await use
    assert llm.requests == []
    assert sampler.calls == []
