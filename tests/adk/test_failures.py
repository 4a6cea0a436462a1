import sys
import threading

import anyio
import msgspec
import pytest
from google.adk.agents import LlmAgent
from google.adk.optimization import gepa_root_agent_optimizer as adk_root
from google.adk.optimization import gepa_root_agent_prompt_optimizer as adk_prompt

from adk_runctx import (
    ContextAlreadyAttachedError,
    OptimizationFailedError,
    OptimizationProviderError,
)
from adk_runctx.testing import ScriptedModel, ScriptedSampler, reply
from support import both_backends, context, each_driver, statuses
from support.optimizers import (
    SAMPLER_CALLS,
    SEED,
    STOCK,
    at_call,
    nothing_left_running,
    optimize,
    optimizer_for,
    prompts,
    raising,
    scored,
    seed_agent,
)

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    """Tests that depend on the backend are marked `both_backends`."""
    return "asyncio"


def error_with(**attributes):
    error = ConnectionError("secret words")
    vars(error).update(attributes)
    return error


async def fails(run, optimization, cause):
    async with nothing_left_running():
        with pytest.raises(OptimizationFailedError) as stop:
            await optimization
    snapshot = run.snapshot()
    assert stop.value.snapshot == snapshot
    assert snapshot.run_status == "failed"
    assert snapshot.started_calls == snapshot.settled_calls
    assert isinstance(stop.value.__cause__, cause)
    assert snapshot.terminal_error_type == type(stop.value.__cause__).__name__
    return stop.value


@pytest.mark.parametrize("mode", ["raise", "return_partial"])
@both_backends
async def test_a_provider_exception_ends_the_run_and_keeps_the_usage_seen(kind, mode):
    error = error_with(status_code=429)
    model = ScriptedModel(script=["Draft 1", [reply("Dra", tokens=7, partial=True), error]])
    run = context(on_budget_exceeded=mode)
    with pytest.raises(OptimizationProviderError) as stop:
        await optimize(kind, run, model)
    assert stop.value.error_code == "429"
    assert stop.value.__cause__ == error
    assert len(model.requests) == 2
    assert statuses(run) == ["completed", "provider_error"]
    assert run.snapshot().verified_total_tokens == 17
    assert prompts(stop.value.partial_result)[-1] == "Draft 1"
    visible = msgspec.json.encode(run.snapshot()).decode() + str(stop.value)
    assert [text for text in ("secret", "Draft", SEED) if text in visible] == []


@pytest.mark.parametrize(
    ("attributes", "code"),
    [
        ({}, None),
        ({"error_code": "QUOTA", "status_code": 429, "code": 8}, "QUOTA"),
        ({"error_code": "two\nlines", "code": 503}, "503"),
        ({"code": "x" * 9999}, "unrecognized"),
    ],
)
@each_driver
async def test_a_raised_errors_code_is_its_first_usable_one(kind, attributes, code):
    with pytest.raises(OptimizationProviderError) as stop:
        await optimize(kind, context(), ScriptedModel(script=[error_with(**attributes)]))
    assert stop.value.error_code == code


@each_driver
async def test_an_error_code_late_in_a_stream_outranks_its_overshoot(kind):
    chunks = ["Draft 1", reply(error_code="SAFETY", tokens=None), reply(tokens=500)]
    run = context(max_provider_reported_tokens=100, on_budget_exceeded="return_partial")
    with pytest.raises(OptimizationProviderError, match="SAFETY"):
        await optimize(kind, run, ScriptedModel(script=[chunks]))
    snapshot = run.snapshot()
    assert snapshot.verified_total_tokens == 500
    assert snapshot.token_budget_status == "exceeded"


@both_backends
async def test_a_sampler_error_in_any_call_fails_the_run(kind):
    for number in range(1, SAMPLER_CALLS[kind] + 1):
        run = context()
        sampler = ScriptedSampler(on_call=at_call(number, raising(KeyError("secret"))))
        stop = await fails(run, optimize(kind, run, sampler=sampler), KeyError)
        assert len(sampler.calls) == number
        assert "secret" not in str(stop)
    # The last call validates the third draft, which GEPA has therefore not committed.
    assert scored(stop.partial_result)[-1] == (
        ("Draft 3", None) if kind == "simple" else ("Draft 2", pytest.approx(2 / 3))
    )


@both_backends
@each_driver
async def test_a_samplers_task_group_error_arrives_bare(kind):
    async def broken():
        raise KeyError

    async def in_a_group():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(broken)

    run = context()
    await fails(
        run, optimize(kind, run, sampler=ScriptedSampler(on_call=at_call(2, in_a_group))), KeyError
    )


@both_backends
@each_driver
async def test_another_runs_stop_is_this_runs_failure(kind):
    inner = ScriptedSampler(on_call=lambda _: optimize("simple", context(max_model_calls=0)))
    run = context(on_budget_exceeded="return_partial")
    await fails(run, optimize(kind, run, sampler=inner), Exception)


@each_driver
async def test_broken_sampler_discovery_fails_the_run(kind):
    run, sampler = context(), ScriptedSampler()
    sampler.get_train_example_ids = raising(OSError())
    stop = await fails(run, optimize(kind, run, sampler=sampler), OSError)
    assert scored(stop.partial_result) == [(SEED, None)]


async def test_a_missing_gepa_fails_the_run(gepa_kind, monkeypatch):
    monkeypatch.setitem(sys.modules, "gepa.api", None)
    run = context()
    await fails(run, optimize(gepa_kind, run), ImportError)


async def test_a_model_that_cannot_be_built_fails_the_run(gepa_kind, monkeypatch):
    from google.adk.models.google_llm import Gemini

    run, optimizer = context(), optimizer_for(gepa_kind)
    monkeypatch.setattr(Gemini, "__init__", raising(PermissionError()))
    optimization = optimizer.optimize(seed_agent(), ScriptedSampler(), run_context=run)
    await fails(run, optimization, PermissionError)


async def test_an_instruction_that_is_not_text_fails_the_run(gepa_kind):
    run = context()
    await fails(
        run, optimize(gepa_kind, run, agent=seed_agent(instruction=lambda _: "x")), ValueError
    )


async def test_a_run_dir_that_cannot_be_made_fails_the_run(tmp_path):
    (tmp_path / "file").touch()
    run = context()
    await fails(run, optimize("gepa-prompt", run, run_dir=str(tmp_path / "file")), OSError)


@both_backends
async def test_a_thread_that_cannot_start_fails_the_run(monkeypatch):
    run = context()
    monkeypatch.setattr(threading.Thread, "start", raising(RuntimeError("can't start new thread")))
    await fails(run, optimize("gepa-prompt", run), RuntimeError)


async def test_a_result_that_cannot_be_built_fails_the_run(gepa_kind, monkeypatch):
    def break_cloning():
        monkeypatch.setattr(LlmAgent, "clone", raising(MemoryError()))

    run, sampler = context(), ScriptedSampler(on_call=at_call(10, break_cloning))
    stop = await fails(run, optimize(gepa_kind, run, sampler=sampler), MemoryError)
    assert scored(stop.partial_result) == [(SEED, None)]


async def test_a_request_that_cannot_be_sent_is_aborted(kind):
    class Unsendable(ScriptedModel):
        def generate_content_async(self, llm_request, stream=False):
            raise TypeError

    run = context()
    await fails(run, optimize(kind, run, Unsendable()), TypeError)
    assert statuses(run) == ["aborted"]


async def test_an_answer_that_adk_cannot_read_is_not_swallowed(gepa_kind):
    run, model = context(), ScriptedModel(script=[object()])
    await fails(run, optimize(gepa_kind, run, model), AttributeError)
    assert len(model.requests) == 1


async def test_feedback_that_cannot_be_rendered_is_not_swallowed(gepa_kind):
    class Unprintable:
        __str__ = __repr__ = raising(UnicodeError())

    class Sampler(ScriptedSampler):
        async def sample_and_score(self, *args, **kwargs):
            result = await super().sample_and_score(*args, **kwargs)
            result.data = {example: {"note": Unprintable()} for example in result.scores}
            return result

    run, sampler = context(), Sampler()
    stop = await fails(run, optimize(gepa_kind, run, sampler=sampler), UnicodeError)
    assert len(sampler.calls) == 2
    assert scored(stop.partial_result) == [(SEED, 0.0)]


async def test_a_reply_that_gepa_cannot_parse_is_not_swallowed(gepa_kind, monkeypatch):
    from gepa.strategies.instruction_proposal import InstructionProposalSignature

    monkeypatch.setattr(InstructionProposalSignature, "output_extractor", raising(IndexError()))
    run = context()
    await fails(run, optimize(gepa_kind, run), IndexError)
    assert statuses(run) == ["completed"]


@both_backends
async def test_an_exit_is_raised_as_itself_and_still_ends_the_run(kind):
    class Exit(BaseException):
        pass

    run = context()
    async with nothing_left_running():
        with pytest.raises(Exit):
            await optimize(kind, run, sampler=ScriptedSampler(on_call=at_call(2, raising(Exit()))))
    assert run.snapshot().run_status == "failed"
    assert run.snapshot().terminal_error_type == "Exit"


@pytest.mark.parametrize(
    ("kind", "owner", "name"),
    [
        ("simple", STOCK["simple"], "_run_final_validation"),
        ("gepa-prompt", adk_prompt, "_create_agent_gepa_adapter_class"),
        ("gepa-root", adk_root, "_create_agent_from_candidate"),
    ],
)
async def test_a_missing_private_name_is_reported_before_any_spend(kind, owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    run, sampler = context(), ScriptedSampler()
    stop = await fails(run, optimize(kind, run, sampler=sampler), Exception)
    assert name in str(stop)
    assert "google-adk" in str(stop)
    assert sampler.calls == []
    assert statuses(run) == []


@each_driver
async def test_a_used_context_is_refused_and_keeps_its_snapshot(kind):
    run = context()
    await optimize(kind, run)
    before = run.snapshot()
    with pytest.raises(ContextAlreadyAttachedError):
        await optimize(kind, run)
    assert run.snapshot() == before


async def test_wrong_argument_types_are_named(kind):
    with pytest.raises(TypeError, match="optimizer_model"):
        optimizer_for(kind, "gemini-2.5-flash")
    with pytest.raises(TypeError, match="run_context must be"):
        await optimize(kind, context().snapshot().budgets)
