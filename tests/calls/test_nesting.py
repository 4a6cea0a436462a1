"""Models that call other metered models: each reported token is counted, and counted once."""

from contextlib import aclosing, suppress
from types import SimpleNamespace
from typing import Any

import anyio
import pytest
from google.adk.models.base_llm import BaseLlm
from google.genai import types

from adk_runctx import (
    CallSettled,
    OptimizationBudgetExceeded,
    RootBudget,
    bounded_call,
    govern,
    metered_model,
)
from adk_runctx.testing import ScriptedModel, reply
from support import asyncio_only, context
from support.agents import Wrapper, by_stage
from support.optimizers import Gate, ask, request

pytestmark = pytest.mark.anyio


class Composite(BaseLlm):
    """A model that answers with whatever `body` returns. `body` may call other models."""

    model: str = "composite"
    body: Any

    async def generate_content_async(self, llm_request, stream=False):
        yield await self.body()


class Overloaded(Exception):
    code = 503


def member(*steps):
    return metered_model(ScriptedModel(script=[list(steps)]), stage="member")


async def answer_of(*steps):
    """Call a metered model that takes these steps, and return its last response."""
    return (await ask(member(*steps)))[-1]


async def spend(llm, **budgets):
    """Make one governed call under a root. Return what the ledger and the root counted."""
    run, root = context(**budgets), RootBudget()
    with root.bind(), suppress(OptimizationBudgetExceeded):
        await govern(run, lambda governed: ask(governed.model(llm, stage="own")))
    usage, (event,) = await root.usage(), run.snapshot().events
    assert usage.started_calls == usage.settled_calls
    return SimpleNamespace(
        ledger_tokens=event.total_tokens,
        budget_status=run.snapshot().token_budget_status,
        root_calls=usage.started_calls,
        root_tokens=usage.charged_tokens,
        unverified_calls=usage.unverified_calls,
    )


@asyncio_only
@pytest.mark.parametrize("mark", ["error_code", "finish_reason"], ids=["LiteLlm", "Gemini"])
async def test_a_fallback_after_a_cut_off_answer_is_one_call_with_all_its_tokens(mark):
    async def fall_back():
        await answer_of(reply(tokens=1000, **{mark: types.FinishReason.MAX_TOKENS}))
        return await answer_of(reply(tokens=10))

    spent = await spend(Composite(body=fall_back), max_provider_reported_tokens=100)
    assert spent.ledger_tokens == 1010
    assert spent.root_calls == 1
    assert spent.root_tokens == 1010
    assert spent.unverified_calls == 0
    assert spent.budget_status == "exceeded"


@asyncio_only
@pytest.mark.parametrize(
    ("first", "tokens", "unverified"),
    [
        ([Overloaded()], 10, 0),
        ([ConnectionError()], 10, 1),
        ([reply(tokens=7, partial=True), ConnectionError()], 17, 1),
    ],
    ids=["declined", "no answer", "broken stream"],
)
async def test_a_failed_attempt_leaves_the_total_unverified_unless_it_was_declined(
    first, tokens, unverified
):
    async def fall_back():
        with suppress(Overloaded, ConnectionError):
            await answer_of(*first)
        return await answer_of(reply(tokens=10))

    status = "indeterminate" if unverified else "within_limit"
    spent = await spend(Composite(body=fall_back), max_provider_reported_tokens=100)
    assert spent.ledger_tokens == tokens
    assert spent.root_calls == 1
    assert spent.root_tokens == tokens
    assert spent.unverified_calls == unverified
    assert spent.budget_status == status


@asyncio_only
@pytest.mark.parametrize("wrappers", [0, 1, 2])
async def test_a_guards_tokens_are_added_to_the_models_own(wrappers):
    async def guarded():
        await answer_of(reply(tokens=500))
        return reply(tokens=10)

    llm = Composite(body=guarded)
    for _ in range(wrappers):
        llm = Wrapper(inner=metered_model(llm, stage="inner"))
    spent = await spend(llm)
    assert spent.ledger_tokens == 510
    assert spent.root_calls == 1
    assert spent.root_tokens == 510
    assert spent.unverified_calls == 0


@pytest.mark.parametrize(("own", "total"), [(1, 321), (300, 321), (321, 321), (5, 326)])
async def test_an_ensembles_own_report_is_added_unless_it_repeats_its_members(own, total):
    async def consult_all():
        async with anyio.create_task_group() as tasks:
            for tokens in (1, 20, 300):
                tasks.start_soon(answer_of, reply(tokens=tokens))
        return reply(tokens=own)

    spent = await spend(Composite(body=consult_all))
    assert spent.ledger_tokens == total
    assert spent.root_calls == 3
    assert spent.root_tokens == total
    assert spent.unverified_calls == 0

    run = context()  # and with no root, the ledger alone gets them all
    await govern(run, lambda governed: ask(governed.model(Composite(body=consult_all), stage="s")))
    assert run.snapshot().verified_total_tokens == total


@asyncio_only
async def test_a_model_that_reports_nothing_of_its_own_is_not_verified_by_its_guard():
    async def guarded():
        await answer_of(reply(tokens=5))
        return reply(tokens=None)

    spent = await spend(Composite(body=guarded), max_provider_reported_tokens=100)
    assert spent.ledger_tokens == 5
    assert spent.root_calls == 1
    assert spent.root_tokens == 5
    assert spent.unverified_calls == 1
    assert spent.budget_status == "indeterminate"


@asyncio_only
async def test_counts_without_a_total_are_charged_but_never_made_into_one():
    async def guarded():
        counts = types.GenerateContentResponseUsageMetadata(prompt_token_count=4)
        await answer_of(reply(usage_metadata=counts))
        return reply(tokens=10)

    spent = await spend(Composite(body=guarded))
    assert spent.ledger_tokens == 10
    assert spent.root_calls == 1
    assert spent.root_tokens == 14
    assert spent.unverified_calls == 1


async def test_the_loser_of_a_race_is_charged_when_it_ends():
    slow, records = Gate(), []
    root = RootBudget(observers=[records.append])
    async with anyio.create_task_group() as background:

        async def hedge():
            background.start_soon(answer_of, slow, reply(tokens=1000))
            await slow.reached.wait()
            return await answer_of(reply(tokens=10))

        with root.bind():
            await ask(metered_model(Composite(body=hedge), stage="outer"))
        slow.opened.set()
    assert await by_stage(root) == {"outer": (1, 1000), "member": (1, 10)}
    assert [r.call.total_tokens for r in records if isinstance(r, CallSettled)] == [10, 1000]


async def test_a_governed_model_inside_itself_is_one_event():
    async def body(run):
        inner = metered_model(Wrapper(inner=run.model(ScriptedModel(), stage="inner")), stage="m")
        await ask(run.model(Wrapper(inner=inner), stage="outer"))

    run = context(max_model_calls=1)
    await govern(run, body)
    (event,) = run.snapshot().events
    assert event.stage == "outer"
    assert event.total_tokens == 10


async def test_a_root_that_a_model_binds_pays_in_place_of_the_outer_one():
    outer, inner = RootBudget(), RootBudget()

    async def guarded():
        with inner.bind():
            await answer_of(reply(tokens=500))
        return await answer_of(reply(tokens=10))

    with outer.bind():
        await ask(metered_model(Composite(body=guarded), stage="outer"))
    assert await by_stage(outer) == {"outer": (1, 10)}
    assert await by_stage(inner) == {"member": (1, 500)}


@asyncio_only
async def test_a_shared_ancestor_is_charged_once_when_a_model_binds_its_child():
    company = RootBudget(max_model_calls=1)
    tenant = RootBudget(parent=company)

    async def route():
        with tenant.bind():
            return await answer_of(reply(tokens=10))

    with company.bind():
        await ask(metered_model(Composite(body=route), stage="outer"))
    assert await by_stage(company) == {"outer": (1, 10)}
    assert await by_stage(tenant) == {"member": (1, 10)}


async def test_a_bounded_call_returns_the_usage_of_its_inner_calls_too():
    async def guarded():
        await answer_of(reply(tokens=500))
        return reply(tokens=10)

    result = await bounded_call(Composite(body=guarded), system="s", prompt="p", stage="advisor")
    assert result.usage.total_tokens == 510


@asyncio_only
async def test_a_guards_total_does_not_satisfy_require_verified_usage():
    async def body():
        await answer_of(reply(tokens=5))
        return reply(tokens=None)

    run = context(require_verified_usage=True)
    with pytest.raises(OptimizationBudgetExceeded, match="require_verified_usage"):
        await govern(run, lambda governed: ask(governed.model(Composite(body=body), stage="own")))


async def test_a_chunk_that_a_wrapper_passed_on_before_it_stopped_is_not_charged_again():
    async def body():
        chunks = [reply(tokens=total, partial=True) for total in (1000, 1010, 1020)]
        async with aclosing(member(*chunks).generate_content_async(request(), True)) as stream:
            first, _ = await anext(stream), await anext(stream)
        return first

    spent = await spend(Composite(body=body))
    assert spent.ledger_tokens == 1010
    assert spent.root_calls == 1
    assert spent.root_tokens == 1010
    assert spent.unverified_calls == 1


@asyncio_only
async def test_a_fallback_after_a_guard_is_no_further_call():
    async def body():
        await answer_of(reply(tokens=5))
        with suppress(Overloaded):
            await answer_of(Overloaded())
        return await answer_of(reply(tokens=20))

    spent = await spend(Composite(body=body))
    assert spent.ledger_tokens == 25
    assert spent.root_calls == 2
    assert spent.root_tokens == 25
    assert spent.unverified_calls == 1


@asyncio_only
async def test_a_guard_asked_through_bounded_call_is_in_the_ledger_too():
    async def body():
        guard = ScriptedModel(script=[reply(tokens=500)])
        await bounded_call(guard, system="s", prompt="p", stage="guard")
        return reply(tokens=10)

    spent = await spend(Composite(body=body), max_provider_reported_tokens=100)
    assert spent.ledger_tokens == 510
    assert spent.root_calls == 2
    assert spent.root_tokens == 510
    assert spent.unverified_calls == 0
    assert spent.budget_status == "exceeded"
