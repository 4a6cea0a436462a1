"""Roots with a parent, in every mix of memory and Redis."""

import itertools
import pickle
import re
from contextlib import suppress
from functools import partial

import anyio
import pytest
from google.adk.agents import LlmAgent

from adk_runctx import (
    CallSettled,
    OptimizationBudgetExceeded,
    RootBudget,
    RootBudgetExceeded,
    RootBudgetPlugin,
    RootStoreError,
    metered_model,
    metered_sampler,
)
from adk_runctx.redis import RedisStore
from adk_runctx.testing import ScriptedModel, ScriptedSampler
from support import asyncio_only, context, each_driver
from support.agents import SwallowingSampler, by_stage, calling, chat
from support.optimizers import Gate, ask, optimize, seed_agent
from support.races import race

pytestmark = pytest.mark.anyio

# Each letter is a root's store, from the bound one up. m is memory; r and s are Redis stores.
MIXES = ["".join(mix) for mix in itertools.product("mr", repeat=3)] + ["rsr"]
every_mix = pytest.mark.parametrize(
    ("anyio_backend", "mix"), [("trio", "mmm")] + [("asyncio", mix) for mix in MIXES]
)


@pytest.fixture
def chain(mix, request, anyio_backend):
    """Builds a user, its tenant and their company, each with the limits that it is given."""
    stores = {"m": None}
    for letter in set(mix) - {"m"}:
        stores[letter] = RedisStore(request.getfixturevalue("redis_client"), timeout=30)

    def build(**limits):
        roots = []
        for name, letter in reversed(list(zip(("user", "tenant", "company"), mix, strict=True))):
            options = {"store": stores[letter], "parent": roots[0] if roots else None}
            roots.insert(0, RootBudget(name=name, **options, **limits.get(name, {})))
        return roots

    return build


async def spend(root, *script):
    with root.bind():
        await ask(metered_model(ScriptedModel(script=list(script)), stage="agent"))


@every_mix
@pytest.mark.parametrize("tight", ["user", "tenant", "company"])
async def test_the_tightest_limit_is_exact_and_a_refusal_counts_nowhere(chain, tight):
    roots, gate, refusals = chain(**{tight: {"max_model_calls": 10}}), Gate(), []

    async def one():
        try:
            await spend(roots[0], [gate, "ok"])
        except RootBudgetExceeded as refusal:
            refusals.append(pickle.loads(pickle.dumps(refusal)))
            if len(refusals) == 27:
                gate.opened.set()

    async with anyio.create_task_group() as tasks:
        for _ in range(37):
            tasks.start_soon(one)
    assert [await by_stage(root) for root in roots] == [{"agent": (10, 100)}] * 3
    assert {refusal.root_name for refusal in refusals} == {tight}
    assert {refusal.exceeded_limit for refusal in refusals} == {"max_model_calls"}
    (message,) = {str(refusal) for refusal in refusals}
    assert re.search(f"{tight!r}.*10 calls.*max_model_calls.*10", message)


@every_mix
async def test_an_ancestors_own_calls_use_up_its_descendants_room(chain):
    records = {name: [] for name in ("user", "tenant", "company")}
    options = {name: {"observers": [heard.append]} for name, heard in records.items()}
    options["company"]["max_total_tokens"] = 20
    user, tenant, company = chain(**options)
    await spend(user)
    await spend(company)
    with pytest.raises(RootBudgetExceeded, match=r"'company'.*20 tokens") as refusal:
        await spend(user)
    assert refusal.value.usage == await company.usage()
    assert [(await root.usage()).charged_tokens for root in (user, tenant, company)] == [10, 10, 20]
    assert [len(heard) for heard in records.values()] == [2, 2, 4]
    settled = [heard[1] for heard in records.values() if isinstance(heard[1], CallSettled)]
    assert len({record.root_id for record in settled}) == 3


@every_mix
async def test_a_cancelled_call_is_charged_all_the_way_up(chain):
    roots, gate = chain(), Gate()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(spend, roots[0], ["first", gate])
        await gate.reached.wait()
        tasks.cancel_scope.cancel()
    assert [await by_stage(root) for root in roots] == [{"agent": (1, 10)}] * 3


def test_threads_under_two_tenants_never_see_half_an_admission(anyio_backend):
    company = RootBudget(max_model_calls=5)
    tenants = [RootBudget(parent=company, max_model_calls=4) for _ in range(2)]
    race(*[partial(anyio.run, spend, tenant, backend=anyio_backend) for tenant in tenants] * 6)
    started = [anyio.run(root.usage).started_calls for root in (company, *tenants)]
    assert started[0] == sum(started[1:]) == 5


@asyncio_only
@each_driver
async def test_a_parents_refusal_ends_a_run_whose_sampler_swallows_it(kind):
    run, agent = context(), seed_agent(model=ScriptedModel())
    with (
        RootBudget(parent=RootBudget(max_model_calls=1)).bind(),
        pytest.raises(OptimizationBudgetExceeded, match="parent root budget") as stop,
    ):
        await optimize(kind, run, sampler=metered_sampler(SwallowingSampler()), agent=agent)
    assert stop.value.partial_result.optimized_agents[0].overall_score is None


@pytest.mark.parametrize(("tight", "discarded"), [("outer", True), ("inner", False)])
@asyncio_only
async def test_under_an_inner_child_only_the_batchs_own_roots_discard_it(tight, discarded):
    outer = RootBudget(max_model_calls=0 if tight == "outer" else None)
    inner = RootBudget(max_model_calls=0 if tight == "inner" else None, parent=outer)

    async def try_a_call(_):
        with suppress(RootBudgetExceeded):
            await spend(inner)

    result, sampler = None, metered_sampler(ScriptedSampler(on_call=try_a_call))
    with outer.bind(), suppress(RootBudgetExceeded):
        result = await sampler.sample_and_score(seed_agent())
    assert (result is None) == discarded


@pytest.mark.parametrize(("anyio_backend", "mix"), [("asyncio", "mmm"), ("asyncio", "rmr")])
async def test_an_agent_gets_its_last_round_when_ancestors_run_out_of_tokens(chain):
    def look_up() -> str:
        """Looks something up."""
        return "found"

    roots = chain(tenant={"max_total_tokens": 10}, company={"max_total_tokens": 10})
    llm = ScriptedModel(script=[calling("look_up"), "last"])
    with roots[0].bind():
        texts = await chat(LlmAgent(name="a", model=llm, tools=[look_up]), RootBudgetPlugin())
    assert texts == ["last"]
    assert await by_stage(roots[2]) == {"agent": (2, 20)}


@pytest.mark.parametrize(("anyio_backend", "mix"), [("asyncio", "rrr")])
async def test_a_chain_on_one_server_takes_one_round_trip_each_way(chain, redis_client):
    user, *_ = chain()
    await spend(user)
    await redis_client.config_resetstat()
    await spend(user)
    assert (await redis_client.info("commandstats"))["cmdstat_evalsha"]["calls"] == 2


@pytest.mark.parametrize(("anyio_backend", "mix"), [("asyncio", "mrr")])
async def test_a_root_that_lost_its_counts_does_not_cost_the_others_their_charge(
    chain, redis_client
):
    user, _, company = chain()

    async def lose_the_tenant(_):
        await redis_client.delete("adk_runctx:root:tenant")

    await spend(user, [lose_the_tenant, "ok"])
    with pytest.raises(RootStoreError, match="'tenant'"):
        await spend(user)
    assert [await by_stage(root) for root in (user, company)] == [{"agent": (1, 10)}] * 2


@asyncio_only
async def test_mistakes_in_a_chain_are_named(redis_client):
    with pytest.raises(TypeError, match=r"parent.*RootBudget"):
        RootBudget(parent="company")
    store = RedisStore(redis_client)
    middle = RootBudget(parent=RootBudget(name="n", store=store))
    with pytest.raises(ValueError, match=r"'n'.*ancestor"):
        RootBudget(name="n", store=store, parent=middle)
    with pytest.raises(ValueError, match=r"'n'.*ancestor"):
        RootBudget(name="n", store=RedisStore(redis_client), parent=middle)
