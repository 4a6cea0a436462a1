import threading

import anyio
import pytest
from google.adk.models.registry import LLMRegistry

from adk_runctx import (
    OptimizationBudgetExceeded,
    OptimizationCancelledError,
    OptimizationProviderError,
)
from adk_runctx.testing import ScriptedSampler
from support import asyncio_only, context, each_driver, statuses
from support.agents import Wrapper
from support.optimizers import optimizer_for, our_threads, scored, seed_agent
from support.provider import CLIENTS, Answer

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("client", CLIENTS)]


async def optimize(kind, client, run):
    # This sampler runs on the test's own backend, beside a client that needs asyncio.
    sampler = ScriptedSampler(on_call=lambda _: anyio.lowlevel.checkpoint())
    optimizer = optimizer_for(kind, optimizer_model=CLIENTS[client])
    try:
        return await optimizer.optimize(seed_agent(), sampler, run_context=run)
    finally:
        assert our_threads() == []


async def test_the_ledger_equals_the_servers_tally(kind, client, provider):
    run = context(max_provider_reported_tokens=10**6)
    result = await optimize(kind, client, run)
    snapshot = run.snapshot()
    assert scored(result)[-1] == ("Draft 3", 0.75)
    assert [e.total_tokens for e in snapshot.events] == [e.tokens for e in provider.exchanges]
    requests, tokens = provider.tally()
    assert snapshot.started_calls == requests
    assert snapshot.verified_total_tokens == tokens
    assert snapshot.token_budget_status == "within_limit"
    assert snapshot.events[0].finish_reason == "STOP"


@each_driver
@asyncio_only
async def test_the_server_sees_exactly_the_call_limit(kind, client, provider):
    with pytest.raises(OptimizationBudgetExceeded):
        await optimize(kind, client, context(max_model_calls=2))
    assert len(provider.exchanges) == 2


@each_driver
async def test_a_403_ends_the_run_after_one_call(kind, client, provider):
    provider.answer = lambda _: Answer(status=403)
    run = context()
    with pytest.raises(OptimizationProviderError) as stop:
        await optimize(kind, client, run)
    assert stop.value.error_code == "403"
    assert statuses(run) == ["provider_error"]
    # ADK's Simple turns on retries, and LiteLLM spends them even on a 403, inside the one call.
    assert len(provider.exchanges) == 1 or (kind, client) == ("simple", "LiteLlm")
    assert "secret" not in str(stop.value) + repr(run.snapshot())


@each_driver
@asyncio_only
async def test_missing_usage_is_indeterminate(kind, client, provider):
    provider.answer = lambda exchange: Answer(f"Draft {exchange.number}", report_usage=False)
    run = context(max_provider_reported_tokens=10**6)
    await optimize(kind, client, run)
    snapshot = run.snapshot()
    assert snapshot.token_budget_status == "indeterminate"
    assert snapshot.usage_coverage == "unreported"


@pytest.mark.parametrize("native", [False, True])
@each_driver
async def test_a_cancel_reaches_a_request_that_hangs(kind, client, provider, native):
    arrived, release = threading.Event(), threading.Event()
    provider.answer = lambda _: (arrived.set(), release.wait(), Answer())[-1]
    run = context(cancel_grace=0)

    async def host():
        with pytest.raises(OptimizationCancelledError):
            await optimize(kind, client, run)

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(host)
            await anyio.to_thread.run_sync(arrived.wait, abandon_on_cancel=True)
            (tasks.cancel_scope.cancel if native else run.request_cancel)()
    finally:
        release.set()
    assert statuses(run) == ["cancelled"]
    assert run.snapshot().run_status == "cancelled"
    assert len(provider.exchanges) == 1


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_a_hosted_client_leaves_no_connection_open_even_inside_a_wrapper(client, provider):
    provider.keep_alive = True
    llm = Wrapper(model=CLIENTS[client], inner=LLMRegistry.new_llm(CLIENTS[client]))
    for _ in range(2):
        await optimizer_for("simple", llm).optimize(
            seed_agent(), ScriptedSampler(), run_context=context()
        )
        assert provider.hung_up.acquire(timeout=30)
    assert len(provider.exchanges) == 6
