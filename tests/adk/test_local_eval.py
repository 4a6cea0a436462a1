"""ADK's real LocalEvalSampler, judge and simulated user, against the provider's own tally."""

import asyncio
import json
import re
import threading

import pytest
from gepa.core.state import GEPAState
from google.adk.agents import LlmAgent

from adk_runctx import OptimizationCancelledError, RootBudget, govern, metered_sampler
from adk_runctx.testing import ScriptedSampler
from support import asyncio_only, context
from support.agents import by_stage
from support.local_eval import JUDGE, local_sampler
from support.optimizers import SEED, optimizer_for, our_threads, scored
from support.provider import Answer

pytestmark = pytest.mark.anyio


def answer(exchange):
    """The seed prompt hands over to a sub-agent that gets it wrong. A draft gets it right."""
    if exchange.model == "gemini-reflect":
        return Answer("Draft 1")
    if exchange.model == "gemini-judge":
        verdict = "invalid" if "Blunder" in exchange.text else "valid"
        return Answer(json.dumps({"is_the_agent_response_valid": verdict}))
    if exchange.model == "gemini-sub":
        return Answer("Blunder")
    if "Draft" in exchange.text:
        return Answer("Good")
    return Answer(tool="transfer_to_agent", arguments={"agent_name": "sub"})


def agent():
    sub = LlmAgent(name="sub", model="gemini-sub")
    return LlmAgent(name="top", model="gemini-top", instruction=SEED, sub_agents=[sub])


async def optimize(run, root, sampler=None, **fields):
    optimizer = optimizer_for(
        "gepa-prompt",
        optimizer_model="gemini-reflect",
        max_metric_calls=8,
        reflection_minibatch_size=2,
        **fields,
    )
    with root.bind():
        sampler = metered_sampler(sampler or local_sampler())
        return await optimizer.optimize(agent(), sampler, run_context=run)


async def test_the_root_equals_the_tally_stage_by_stage(provider):
    provider.answer = answer
    run, root, sampler = context(), RootBudget(), local_sampler()
    before = repr(vars(sampler))
    assert scored(await optimize(run, root, sampler)) == [(SEED, 0.0), ("Draft 1", 1.0)]
    top, sub = provider.tally("gemini-top"), provider.tally("gemini-sub")
    assert await by_stage(root) == {
        "agent": (8 + 4, top[1] + sub[1]),
        "judge": provider.tally("gemini-judge"),
        "reflection": provider.tally("gemini-reflect"),
    }
    reflections, tokens = provider.tally("gemini-reflect")
    assert run.snapshot().started_calls == reflections
    assert run.snapshot().verified_total_tokens == tokens
    assert len(provider.exchanges) == 21
    assert repr(vars(sampler)) == before
    assert our_threads() == []


# Calls 1-6 evaluate the seed, 7-12 a minibatch, 13 reflects, 14-17 try the draft, 18-21 validate.
@pytest.mark.parametrize(
    ("anyio_backend", "limit"),
    [
        pytest.param("asyncio", 3, id="seed"),
        pytest.param("asyncio", 8, id="minibatch"),
        pytest.param("asyncio", 11, id="judge"),
        pytest.param("asyncio", 12, id="reflection"),
        pytest.param("asyncio", 18, id="validation"),
        pytest.param("trio", 11, id="judge, through the asyncio host"),
    ],
)
async def test_a_root_limit_is_exact_wherever_it_falls(provider, limit, tmp_path):
    provider.answer = answer
    run = context(on_budget_exceeded="return_partial")
    result = await optimize(run, RootBudget(max_model_calls=limit), run_dir=str(tmp_path))
    assert len(provider.exchanges) == limit
    assert run.snapshot().exceeded_limit == "root_budget"
    assert scored(result) == [(SEED, None if limit < 6 else 0.0)]
    if limit < 6:
        assert not (tmp_path / "gepa_state.bin").exists()
    else:
        assert GEPAState.load(str(tmp_path)).total_num_evals == 2
    resumed = await optimize(context(), RootBudget(), run_dir=str(tmp_path))
    assert scored(resumed) == [(SEED, 0.0), ("Draft 1", 1.0)]


async def test_the_tasks_left_behind_by_a_cancel_send_nothing_more(provider, anyio_backend):
    run, root, release = context(cancel_grace=0), RootBudget(), threading.Event()

    def stall(exchange):
        if exchange.number == 4:  # as many as ADK runs at once
            run.request_cancel()
        release.wait()
        return answer(exchange)

    provider.answer = stall
    before = asyncio.all_tasks() if anyio_backend == "asyncio" else None
    try:
        with pytest.raises(OptimizationCancelledError):
            await optimize(run, root, local_sampler(size=9))
    finally:
        release.set()
    if before is not None:
        await asyncio.wait(asyncio.all_tasks() - before)
    assert len(provider.exchanges) == 4
    assert (await by_stage(root))["agent"][0] == 4
    assert our_threads() == []


@asyncio_only
@pytest.mark.parametrize("user", ["gemini-4-user", "openai/user"])
async def test_a_simulated_user_is_metered_and_no_request_changes(provider, user):
    provider.answer = lambda e: Answer("</finished>" if "user" in e.model else "valid")
    scenario = {"starting_prompt": "Hi", "conversation_plan": "Say goodbye."}
    sampler = local_sampler(
        1,
        {"conversation_scenario": scenario},
        criteria={"hallucinations_v1": JUDGE},
        user_simulator_config={"model": user},
    )
    root, plain = RootBudget(), LlmAgent(name="top", model="gemini-top")
    with root.bind():
        await sampler.sample_and_score(plain)
        stock = [exchange.raw for exchange in provider.exchanges]
        provider.exchanges.clear()
        await metered_sampler(sampler).sample_and_score(plain)
    assert [exchange.raw for exchange in provider.exchanges] == stock
    assert await by_stage(root) == {
        "agent": provider.tally("gemini-top"),
        "judge": provider.tally("gemini-judge"),
        "user_simulator": provider.tally(user.removeprefix("openai/")),
    }


def test_a_hosted_metric_is_warned_about():
    with pytest.warns(UserWarning, match=re.escape("the hosted metric 'safety_v1'")):
        metered_sampler(local_sampler(criteria={"safety_v1": 0.5}))


async def test_judges_are_metered_inside_a_users_own_sampler(provider):
    class Counting(ScriptedSampler):
        inner, batches = None, 0

        async def sample_and_score(self, *args, **kwargs):
            self.batches += 1
            return await self.inner.sample_and_score(*args, **kwargs)

    provider.answer, root, own = answer, RootBudget(), Counting()
    own.inner = inner = local_sampler()
    with root.bind():
        await govern(None, lambda run: metered_sampler(run.sampler(own)).sample_and_score(agent()))
    assert (await by_stage(root))["judge"] == provider.tally("gemini-judge")
    assert own.batches == 1
    assert own.inner is inner
