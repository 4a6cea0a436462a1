"""Side by side with stock ADK."""

import asyncio
import random
import ssl
import threading
from contextvars import ContextVar, copy_context
from functools import partial

import anyio
import pytest
from google.adk.models.registry import LLMRegistry
from google.genai import types

from adk_runctx.testing import ScriptedModel, ScriptedSampler, reply
from support import asyncio_only, context, each_driver
from support.optimizers import (
    STOCK,
    config_for,
    nothing_left_running,
    optimize,
    optimizer_for,
    scored,
    seed_agent,
    skilled_agent,
)

pytestmark = pytest.mark.anyio


class LoggingSampler(ScriptedSampler):
    def __init__(self):
        super().__init__(train=[f"t{n}" for n in range(7)])
        self.log = []

    def get_train_example_ids(self):
        self.log.append("train ids")
        return super().get_train_example_ids()

    def get_validation_example_ids(self):
        self.log.append("validation ids")
        return super().get_validation_example_ids()

    async def sample_and_score(self, candidate, *args, **kwargs):
        skills = [skill.instructions for tools in candidate.tools for skill in tools.skills]
        self.log.append((candidate.instruction, skills, args, kwargs))
        result = await super().sample_and_score(candidate, *args, **kwargs)
        result.scores.pop("t3", None)
        return result


async def transcript(build, kind, script, name, monkeypatch, **keywords):
    model = ScriptedModel(script=script)
    monkeypatch.setattr(LLMRegistry, "resolve", staticmethod(lambda _: lambda **_: model))
    config = config_for(kind, optimizer_model=name, max_metric_calls=60, batch_size=4)
    sampler = LoggingSampler()
    random.seed(0)
    result = await build(config).optimize(skilled_agent(), sampler, **keywords)
    requests = [each.model_dump() for each in model.requests]
    return requests, sampler.log, type(result), scored(result), getattr(result, "gepa_result", None)


def stock_transcript(kind, *arguments):
    return anyio.to_thread.run_sync(asyncio.run, transcript(STOCK[kind], kind, *arguments))


def awkward_script():
    thought = types.Part(text="Draft 99", thought=True)
    thinking = reply(content=types.Content(parts=[thought, types.Part(text="```\nDraft 1\n```")]))
    return [thinking, ["Draft ", "7"], reply(content=None), "worse"]


@pytest.mark.parametrize("name", ["gemini-2.5-flash", "gemini-4-pro"])
async def test_an_unlimited_run_is_adks_run(kind, name, monkeypatch):
    arguments = (awkward_script(), name, monkeypatch)
    stock = await stock_transcript(kind, *arguments)
    ours = await transcript(
        lambda config: optimizer_for(kind, config=config), kind, *arguments, run_context=context()
    )
    assert ours == stock
    assert len(stock[0]) >= 3


@asyncio_only
async def test_with_no_context_even_an_error_code_is_left_to_adk(kind, monkeypatch):
    script = [[reply("Draft 1", error_code="SAFETY"), "0"], *awkward_script()]
    arguments = (script, "gemini-2.5-flash", monkeypatch)
    ours = await transcript(lambda config: optimizer_for(kind, config=config), kind, *arguments)
    assert ours == await stock_transcript(kind, *arguments)


@asyncio_only
async def test_with_no_context_exceptions_are_adks(kind):
    with pytest.raises(ZeroDivisionError):
        await optimize(kind, None, sampler=ScriptedSampler(lambda *_: 1 / 0))


@asyncio_only
async def test_a_given_model_is_used_with_no_context_and_names_the_request(kind):
    model = ScriptedModel()
    await optimize(kind, None, model, optimizer_model="in-no-registry")
    assert [each.model for each in model.requests] == ["scripted"] * 3


@asyncio_only
async def test_a_run_changes_nothing_that_it_does_not_own(kind):
    def scribble(request):
        request.config.http_options.headers["added"] = "by the client"
        request.config.stop_sequences.append("too")

    options = types.HttpOptions(
        headers={}, client_args={"verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}
    )
    generation = types.GenerateContentConfig(http_options=options, stop_sequences=[])
    config = config_for(kind, batch_size=99, model_configuration=generation)
    optimizer = optimizer_for(kind, ScriptedModel(script=[[scribble, "Draft 1"]]), config)
    agent = skilled_agent()

    def state():
        return {
            "config": repr(config),
            "optimizer's config": repr(vars(optimizer)["_config"]),
            "optimizer": dict(vars(optimizer)),
            "agent": dict(vars(agent)),
        }

    before = state()
    await optimizer.optimize(agent, ScriptedSampler(), run_context=context())
    assert state() == before


@each_driver
async def test_one_optimizer_serves_many_runs_each_in_its_callers_context(kind):
    tenant = ContextVar("tenant")
    seen = {number: [] for number in range(45)}  # more than anyio's 40 worker threads
    everyone_in = anyio.Event()

    async def note(_):
        seen[tenant.get()].append(await anyio.to_thread.run_sync(tenant.get))
        if all(seen.values()):
            everyone_in.set()
        await everyone_in.wait()

    optimizer = optimizer_for(kind, ScriptedModel(script=[[note, "no better"]] * 999))

    async def one(number):
        tenant.set(number)
        run = context(max_model_calls=1, on_budget_exceeded="return_partial")
        sampler = ScriptedSampler(on_call=note)
        await optimizer.optimize(seed_agent(), sampler, run_context=run)
        assert seen[number] == [number] * (len(sampler.calls) + 1)
        assert run.snapshot().started_calls == 1

    async with nothing_left_running(), anyio.create_task_group() as tasks:
        for number in seen:
            tasks.start_soon(one, number)


@each_driver
async def test_a_sampler_can_start_a_loop_of_its_own_in_a_thread(kind):
    ran = []

    def in_a_thread(_):
        work = partial(copy_context().run, lambda: ran.append(anyio.run(anyio.sleep, 0)))
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    sampler = ScriptedSampler(on_call=in_a_thread)
    await optimize(kind, context(), sampler=sampler)
    assert len(ran) == len(sampler.calls)


@asyncio_only
async def test_a_model_gets_the_arguments_that_adk_passes(kind):
    class Narrow(ScriptedModel):
        def generate_content_async(self, llm_request):
            return super().generate_content_async(llm_request)

    assert scored(await optimize(kind, context(), Narrow()))[-1] == ("Draft 3", 0.75)
