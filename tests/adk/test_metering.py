import copy
import gc
import pickle
import tracemalloc
from contextlib import suppress
from contextvars import copy_context

import anyio
import pytest
from google.genai import types

from adk_runctx import (
    OptimizationBudgetExceeded,
    OptimizationCancelledError,
    RootBudget,
    RootBudgetExceeded,
    bounded_call,
    current_root,
    govern,
    metered_model,
    metered_sampler,
)
from adk_runctx._budgets.root import root_of
from adk_runctx.testing import ScriptedModel, ScriptedSampler, reply
from support import both_backends, context, each_driver, statuses
from support.agents import SwallowingSampler, Wrapper, by_stage
from support.optimizers import SEED, Gate, ask, optimize, request, scored, seed_agent

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    """Tests that depend on the backend are marked `both_backends`."""
    return "asyncio"


def metered(*script, stage="agent"):
    return metered_model(ScriptedModel(script=list(script)), stage=stage)


def advise(llm, **arguments):
    return bounded_call(llm, **{"system": "s", "prompt": "p", "stage": "advisor"} | arguments)


@pytest.mark.parametrize("limit", ["max_model_calls", "max_total_tokens"])
@pytest.mark.parametrize("value", [-1, 1.5, True])
def test_a_bad_root_limit_is_refused_by_name(limit, value):
    with pytest.raises(ValueError, match=limit):
        RootBudget(**{limit: value})


async def test_with_no_root_bound_a_metered_model_runs_unchanged():
    response = reply()
    assert current_root() is None
    assert (await ask(metered(response)))[0] is response


async def test_a_metered_model_is_a_copy_that_can_be_copied():
    original, root = ScriptedModel(), RootBudget()
    llm = metered_model(original, stage="s")
    llm.script = ["changed"]
    assert isinstance(llm, ScriptedModel)
    assert original.script == []
    assert llm.model_dump() == original.model_dump() | {"script": ["changed"]}
    copies = [copy.deepcopy(llm), pickle.loads(pickle.dumps(llm)), llm.model_copy()]
    with root.bind():
        assert [(await ask(each))[0].content.parts[0].text for each in copies] == ["changed"] * 3
        await ask(original)
    assert await by_stage(root) == {"s": (3, 30)}


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="BaseLlm"):
        metered_model("gemini-2.5-flash", stage="s")
    with pytest.raises(ValueError, match="stage"):
        metered(stage="not a stage")
    with pytest.raises(TypeError, match="Sampler"):
        metered_sampler(None)


async def test_an_inner_binding_replaces_the_outer_one():
    outer, inner = RootBudget(), RootBudget()
    with outer.bind():
        with inner.bind():
            await ask(metered(reply(tokens=1)))
        assert current_root() is outer
        await ask(metered(reply(tokens=2)))
    assert await by_stage(inner) == {"agent": (1, 1)}
    assert await by_stage(outer) == {"agent": (1, 2)}


@both_backends
async def test_a_call_charges_the_root_that_admitted_it():
    first, second = RootBudget(), RootBudget()
    stream = metered([reply(partial=True), reply(tokens=18)]).generate_content_async(
        request(), True
    )
    with first.bind():
        await anext(stream)
    with second.bind():
        assert len([response async for response in stream]) == 1
    assert await by_stage(first) == {"agent": (1, 18)}
    assert await by_stage(second) == {}


@both_backends
async def test_a_whole_answer_is_charged_before_the_consumer_sees_it():
    root = RootBudget()
    with root.bind():
        stream = metered().generate_content_async(request())
        await anext(stream)
    assert await by_stage(root) == {"agent": (1, 10)}
    await stream.aclose()


@both_backends
async def test_responses_before_an_error_still_arrive():
    with RootBudget().bind():
        stream = metered(["first", OSError()]).generate_content_async(request())
        assert (await anext(stream)).content.parts[0].text == "first"
        with pytest.raises(OSError, match=r"^$"):
            await anext(stream)


@both_backends
async def test_one_call_is_charged_once_through_any_wrappers():
    root = RootBudget(max_model_calls=3)
    llm = metered_model(Wrapper(inner=metered_model(metered(), stage="inner")), stage="outer")
    with root.bind():
        await ask(llm)
        await advise(llm)
        await govern(None, lambda run: ask(metered_model(run.model(llm, stage="own"), stage="x")))
    assert await by_stage(root) == dict.fromkeys(["advisor", "outer", "own"], (1, 10))


async def test_an_advisor_that_a_model_consults_is_a_call_of_its_own():
    async def consult(_):
        await advise(ScriptedModel())

    root = RootBudget()
    with root.bind():
        await ask(metered([consult, "ok"]))
    assert await by_stage(root) == {"advisor": (1, 10), "agent": (1, 10)}


async def test_a_roots_memory_does_not_grow_with_its_calls():
    llm = metered()

    async def spend(calls):
        for _ in range(calls):
            await ask(llm)
            llm.requests.clear()
        gc.collect()
        ours = tracemalloc.Filter(True, "*/adk_runctx/*")
        return sum(t.size for t in tracemalloc.take_snapshot().filter_traces([ours]).traces)

    tracemalloc.start()
    try:
        with RootBudget(max_model_calls=10**6, observers=[id]).bind():
            before, after = await spend(300), await spend(1000)
    finally:
        tracemalloc.stop()
    assert after - before < 4000


@both_backends
async def test_a_governed_run_charges_the_root_and_keeps_its_own_ledger(kind):
    run, root = context(), RootBudget()
    with root.bind():
        sampler = metered_sampler(SwallowingSampler())
        await optimize(kind, run, metered(), sampler, seed_agent(model=ScriptedModel()))
    examples = sum(len(call.batch) for call in sampler.calls)
    stage = run.snapshot().events[0].stage
    assert await by_stage(root) == {"agent": (examples, 10 * examples), stage: (3, 30)}
    assert run.snapshot().verified_total_tokens == 30


@each_driver
async def test_a_refusal_by_either_budget_is_counted_by_neither(kind):
    for run, root, limit in (
        (context(max_model_calls=1), RootBudget(), "max_model_calls"),
        (context(), RootBudget(max_model_calls=1), "root_budget"),
    ):
        with root.bind(), pytest.raises(OptimizationBudgetExceeded, match="max_model_calls is 1"):
            await optimize(kind, run)
        assert statuses(run) == ["completed"]
        assert (await root.usage()).started_calls == 1
        assert run.snapshot().exceeded_limit == limit


@pytest.mark.parametrize("wrap", [metered_sampler, lambda sampler: sampler])
@both_backends
@each_driver
async def test_a_swallowed_refusal_discards_the_batch(kind, wrap):
    run, agent = context(on_budget_exceeded="return_partial"), seed_agent(model=metered())
    with RootBudget(max_model_calls=1).bind():
        result = await optimize(kind, run, sampler=wrap(SwallowingSampler()), agent=agent)
    assert scored(result) == [(SEED, None)]
    assert run.snapshot().exceeded_limit == "root_budget"


@each_driver
async def test_a_run_that_spends_the_root_exactly_completes(kind):
    calls = {"simple": 3 + 3 * (1 + 3) + 2}.get(kind, 26 + 3)
    run, root = context(), RootBudget(max_model_calls=calls)
    with root.bind():
        sampler = metered_sampler(SwallowingSampler())
        await optimize(kind, run, sampler=sampler, agent=seed_agent(model=ScriptedModel()))
    assert run.snapshot().run_status == "completed"
    assert (await root.usage()).exhausted


@both_backends
async def test_another_batchs_refusal_discards_nothing():
    gate, results = Gate(), []
    slow = seed_agent(model=ScriptedModel(script=[[gate, "ok"]]))
    sampler = metered_sampler(SwallowingSampler(lambda *_: 1.0))

    async def sample(agent):
        results.append(await sampler.sample_and_score(agent, "train", ["t1"]))

    with RootBudget(max_model_calls=1).bind():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(sample, slow)
            await gate.reached.wait()
            with pytest.raises(RootBudgetExceeded):
                await sample(seed_agent(model=ScriptedModel()))
            gate.opened.set()
    assert [result.scores for result in results] == [{"t1": 1.0}]


async def test_an_ungoverned_optimizer_is_limited_through_its_sampler(kind):
    root, agent = RootBudget(max_model_calls=7), seed_agent(model=ScriptedModel())
    with root.bind(), pytest.raises(RootBudgetExceeded):
        await optimize(kind, None, sampler=metered_sampler(SwallowingSampler()), agent=agent)
    assert await by_stage(root) == {"agent": (7, 70)}


@pytest.mark.parametrize("rebinds", [False, True])
@both_backends
async def test_only_a_job_that_binds_the_root_outlives_an_interrupted_batch(rebinds):
    root, gate, go, outcome = RootBudget(), Gate(), anyio.Event(), []

    async def job():
        await go.wait()
        try:
            if rebinds:
                with current_root().bind():
                    await ask(metered())
            else:
                await ask(metered())
        except RuntimeError as error:
            outcome.append(str(error))

    async with anyio.create_task_group() as background:
        sampler = ScriptedSampler(on_call=lambda _: (background.start_soon(job), gate())[1])
        with root.bind():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(metered_sampler(sampler).sample_and_score, seed_agent())
                await gate.reached.wait()
                tasks.cancel_scope.cancel()
        go.set()
    assert await by_stage(root) == ({"agent": (1, 10)} if rebinds else {})
    assert ["interrupted" in text for text in outcome] == ([] if rebinds else [True])


async def test_a_bounded_call_sends_two_messages_and_no_tools():
    parts = [types.Part(text="hm", thought=True), types.Part(text="Yes.")]
    whole = reply(content=types.Content(parts=parts), tokens=9)
    llm = ScriptedModel(script=[[reply("Ye", partial=True), whole]])
    result = await advise(llm, max_output_tokens=5)
    (sent,) = llm.requests
    assert result.text == "Yes."
    assert result.usage.total_tokens == 9
    assert sent.config.model_dump(exclude_none=True) == {
        "system_instruction": "s",
        "max_output_tokens": 5,
    }
    assert sent.contents == request("p").contents


async def test_oversized_input_is_refused_before_it_is_counted():
    root, llm = RootBudget(), ScriptedModel()
    with root.bind():
        with pytest.raises(ValueError, match=r"5 bytes.*max_input_bytes.*4"):
            await advise(llm, prompt="éé", max_input_bytes=4)
        assert llm.requests == []
        assert await by_stage(root) == {}
        await advise(llm, prompt="éé", max_input_bytes=5)


@pytest.mark.parametrize("cap", [-1, 0, None])
async def test_a_bounded_call_needs_a_cap_and_does_not_advise_going_without(cap):
    with pytest.raises(ValueError, match=r"max_output_tokens.*\b1\b") as error:
        await bounded_call(ScriptedModel(), system="", prompt="", stage="s", max_output_tokens=cap)
    assert "None" not in str(error.value).removesuffix(repr(cap))


@both_backends
async def test_a_bounded_call_that_times_out_is_charged():
    root = RootBudget()
    with root.bind(), pytest.raises(TimeoutError, match="advisor"):
        await advise(ScriptedModel(script=[[reply(tokens=7), Gate()]]), timeout=1)
    assert await by_stage(root) == {"advisor": (1, 7)}


async def test_a_bounded_call_does_not_pass_an_error_off_as_an_answer():
    with pytest.raises(RuntimeError, match="SAFETY"):
        await advise(ScriptedModel(script=[reply(error_code="SAFETY")]))


async def test_each_further_call_of_an_ensemble_is_counted_and_a_fallback_is_not():
    async def consult_all(_):
        with suppress(OSError):
            await ask(metered(OSError(), stage="member"))
        return [(await ask(metered(reply(tokens=n), stage="member")))[0] for n in (1, 20, 300)][-1]

    root = RootBudget()
    with root.bind():
        await ask(metered_model(Wrapper(inner=metered(consult_all)), stage="outer"))
    assert await by_stage(root) == {"outer": (1, 1), "member": (2, 320)}

    run = context()
    with RootBudget(max_model_calls=2).bind(), pytest.raises(OptimizationBudgetExceeded):
        await optimize("simple", run, ScriptedModel(script=[consult_all]))
    assert run.snapshot().exceeded_limit == "root_budget"
    assert statuses(run) == ["aborted"]


@each_driver
async def test_another_roots_refusal_does_not_spoil_the_batch(kind):
    async def try_an_advisor(_):
        with RootBudget(max_model_calls=0).bind(), suppress(RootBudgetExceeded):
            await advise(ScriptedModel())

    run = context()
    with RootBudget().bind():
        await optimize(kind, run, sampler=metered_sampler(ScriptedSampler(on_call=try_an_advisor)))
    assert run.snapshot().run_status == "completed"


async def test_a_bounded_call_to_a_governed_model_is_counted_only_if_its_run_admits_it():
    texts = []

    async def body(run):
        for _ in range(2):
            answer = await advise(run.model(ScriptedModel(), stage="own"))
            texts.append((answer.text, answer.usage.total_tokens))

    root = RootBudget()
    with root.bind(), pytest.raises(OptimizationBudgetExceeded):
        await govern(context(max_model_calls=1), body)
    assert texts == [("Draft 1", 10)]
    assert await by_stage(root) == {"own": (1, 10)}


@pytest.mark.parametrize("sampler", [ScriptedSampler, SwallowingSampler])
async def test_a_sampler_whose_calls_cannot_be_seen_is_warned_about_once(sampler, caplog):
    wrapped = metered_sampler(sampler())
    with RootBudget().bind():
        for _ in range(2):
            await wrapped.sample_and_score(seed_agent(model=ScriptedModel()))
    assert caplog.text.count("made no call") == (sampler is ScriptedSampler)


async def test_a_metered_candidate_can_be_pickled_and_its_model_changed():
    sampler, root = ScriptedSampler(), RootBudget()
    agent = seed_agent(model=ScriptedModel(script=["old"]), sub_agents=[seed_agent(name="sub")])
    await metered_sampler(sampler).sample_and_score(agent)
    candidate = sampler.calls[0].candidate
    with root.bind():
        (copied,) = await ask(pickle.loads(pickle.dumps(candidate)).sub_agents[0].canonical_model)
        (changed,) = await ask(candidate.model.model_copy(update={"script": ["new"]}))
    assert [each.content.parts[0].text for each in (copied, changed)] == ["old", "new"]
    assert await by_stage(root) == {"agent": (2, 20)}


@each_driver
async def test_a_refusal_is_found_inside_groups_and_causes_even_in_a_cycle(kind):
    async def refused_deep_down(_):
        with (
            RootBudget(max_model_calls=0, name="tenant").bind(),
            pytest.raises(RootBudgetExceeded) as refusal,
        ):
            await ask(metered())
        wrapper, loop = RuntimeError(), KeyError()
        wrapper.__cause__, loop.__cause__ = refusal.value, loop
        raise ExceptionGroup("both", [loop, wrapper])

    with (
        RootBudget().bind(),
        pytest.raises(OptimizationBudgetExceeded, match=r"^root budget 'tenant'"),
    ):
        await optimize(kind, context(), sampler=ScriptedSampler(on_call=refused_deep_down))


@pytest.mark.parametrize(
    ("refused", "error", "raised"),
    [
        (False, KeyError, KeyError),
        (True, KeyError, RootBudgetExceeded),
        (True, KeyboardInterrupt, KeyboardInterrupt),
    ],
)
@both_backends
async def test_a_refusal_replaces_a_samplers_error_but_not_its_interruption(refused, error, raised):
    async def stumble(_):
        with suppress(RootBudgetExceeded):
            await ask(metered())
        raise error

    with RootBudget(max_model_calls=0 if refused else 1).bind(), pytest.raises(raised):
        await metered_sampler(ScriptedSampler(on_call=stumble)).sample_and_score(seed_agent())


@both_backends
async def test_a_sampler_call_and_a_binding_leave_the_callers_variables_as_they_were():
    before = dict(copy_context())
    await metered_sampler(ScriptedSampler()).sample_and_score(seed_agent())
    with RootBudget().bind():
        assert dict(copy_context()) != before
    assert dict(copy_context()) == before


@both_backends
async def test_an_admission_that_the_run_then_refuses_is_given_back():
    run, root = context(), RootBudget(max_model_calls=1)
    store = root_of(root).store
    admit = store.admit
    store.admit = lambda *args, **kwargs: (run.request_cancel(), admit(*args, **kwargs))[1]
    with root.bind():
        with pytest.raises(OptimizationCancelledError):
            await optimize("simple", run)
        await ask(metered())
    assert await by_stage(root) == {"agent": (1, 10)}


@pytest.mark.parametrize(
    ("limit", "wrap", "agents_model", "warnings"),
    [
        (3000, False, ScriptedModel, 1),
        (None, False, ScriptedModel, 0),
        (3000, True, ScriptedModel, 0),
        (3000, False, metered, 0),
    ],
)
@each_driver
async def test_a_limit_that_cannot_see_the_sampler_is_warned_about(
    kind, limit, wrap, agents_model, warnings, recwarn
):
    sampler = metered_sampler(SwallowingSampler()) if wrap else SwallowingSampler()
    with RootBudget(parent=RootBudget(max_total_tokens=limit)).bind():
        await optimize(kind, context(), sampler=sampler, agent=seed_agent(model=agents_model()))
    assert sum("pass metered_sampler" in str(each.message) for each in recwarn) == warnings
