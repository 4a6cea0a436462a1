"""Writes the files in `tests/samples/RELEASE` with whichever adk-runctx is installed.

    PYTHONPATH=tests python -m support.write_samples FOLDER

The jobs are those of `saved_jobs` and `saved_commands`. Run this once for each release,
before anything changes.
"""

import asyncio
import contextlib
import json
import os
import pickle
import signal
import sys
import tempfile
from pathlib import Path

import adk_runctx
from adk_runctx.redis import RedisStore
from adk_runctx.testing import ScriptedModel, reply
from support import context, saved_commands, saved_jobs
from support.command import run_command
from support.optimizers import ask, optimize, scored
from support.provider import Provider
from support.redis_server import RedisServer


async def write_folders(folder):
    for name, make_job in saved_jobs.JOBS.items():
        limit = saved_jobs.CALLS_BEFORE_THE_STOP
        await make_job(folder / f"{name}-stopped", max_total_calls=limit, concurrency=1).run()
        done = await make_job(folder / f"{name}-finished", concurrency=1).run()
        if name != "comparison":
            (folder / f"{name}-result.json").write_text(json.dumps(scored(done.result)) + "\n")
    await optimize("gepa-prompt", context(), run_dir=str(folder / "run-dir"), max_metric_calls=10)


def write_folders_of_commands(folder, provider):
    """Run each command to its end. Also stop some, by a limit or by Ctrl-C."""

    def run(name, state, *flags):
        output = folder / f"{name}-{state}"
        run_command(*saved_commands.COMMANDS[name], "--output-dir", output, *flags)
        return json.loads((output / "receipt.json").read_bytes())["root"]["started_calls"]

    def answer_and_interrupt(exchange):
        if exchange.number == last_request:
            signal.raise_signal(signal.SIGINT)
        return saved_commands.answer(exchange)

    with tempfile.TemporaryDirectory() as project, contextlib.chdir(project):
        saved_commands.write_project(Path(project))
        provider.answer = saved_commands.answer
        calls = {name: run(name, "finished") for name in saved_commands.COMMANDS}
        run("config", "stopped", "--max-total-calls", calls["config"] // 2)
        provider.answer = answer_and_interrupt
        for phase, requests in (("search", calls["cases"] // 2), ("test", calls["cases"] - 20)):
            last_request = len(provider.exchanges) + requests
            run("cases", f"stopped-in-{phase}")


async def write_pickles(folder):
    job = saved_jobs.plain_job()
    values = {"Estimate": await job.estimate(), "JobResult": await job.run()}
    try:
        await saved_jobs.plain_job(max_total_calls=20).run(context())
    except adk_runctx.OptimizationBudgetExceeded as stop:
        values["OptimizationBudgetExceeded"] = stop
    values["BoundedCallResult"] = await adk_runctx.bounded_call(
        ScriptedModel(script=["Fine."]), system="Advise.", prompt="Help.", stage="advisor"
    )
    values["ComparisonResult"] = await saved_jobs.comparison(None).run()
    values["JobResult-tested"] = await saved_jobs.tested_job().run()
    for name, value in values.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))


async def write_redis_hash(folder):
    with RedisServer() as server:
        client = server.client()
        root = adk_runctx.RootBudget(
            name="team", max_total_tokens=100_000, hard=True, store=RedisStore(client)
        )
        llm = adk_runctx.metered_model(ScriptedModel(script=[reply("Hi")] * 2), stage="agent")
        with root.bind():
            await ask(llm)
            await root.set_limits(max_model_calls=50)
            await ask(llm)
        fields = await client.hgetall("adk_runctx:root:team")
        text = json.dumps(
            {name.decode(): value.decode() for name, value in fields.items()}, indent=2
        )
        (folder / "redis-root.json").write_text(text + "\n")
        await client.aclose()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    with Provider() as provider:
        provider.answer = saved_jobs.answer
        os.environ.update(GOOGLE_GEMINI_BASE_URL=provider.url, GOOGLE_API_KEY="dummy")
        for write in (write_folders, write_pickles, write_redis_hash):
            asyncio.run(write(Path(sys.argv[1])))
        os.environ.update(OPENAI_API_BASE=provider.url, OPENAI_API_KEY="dummy")
        write_folders_of_commands(Path(sys.argv[1]).absolute(), provider)
