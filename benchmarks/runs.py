"""Whole GEPA runs beside stock ADK's, on a simulated model and sampler that only wait."""

import asyncio
import io
import random
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from functools import partial

from google.adk.agents import LlmAgent
from google.adk.models.registry import LLMRegistry
from google.adk.optimization import gepa_root_agent_prompt_optimizer as stock

import adk_runctx
from adk_runctx.testing import ScriptedModel, ScriptedSampler

from .harness import figure, interleaved, ratio, worst


class World:
    """What every simulated call does, and how many have started."""

    calls = 0
    wait = None

    @classmethod
    async def call(cls, *_):
        cls.calls += 1
        await cls.wait()


class WaitingModel(ScriptedModel):
    @classmethod
    def supported_models(cls):
        return ["waiting"]

    async def generate_content_async(self, llm_request, stream=False):
        await World.call()
        async for response in super().generate_content_async(llm_request, stream):
            yield response


LLMRegistry.register(WaitingModel)


def optimization(governed, run=None, on_call=World.call):
    """A run of 3 model calls and 10 sampler calls."""
    config = stock.GEPARootAgentPromptOptimizerConfig(
        optimizer_model="waiting", max_metric_calls=26
    )
    arguments = LlmAgent(name="agent", instruction="Help."), ScriptedSampler(on_call=on_call)
    if not governed:
        return stock.GEPARootAgentPromptOptimizer(config).optimize(*arguments)
    run = run or adk_runctx.OptimizationRunContext()
    return adk_runctx.GEPARootAgentPromptOptimizer(config).optimize(*arguments, run_context=run)


def quietly(main, *arguments):
    with redirect_stdout(io.StringIO()):  # stock GEPA prints its log
        return asyncio.run(main(*arguments))


async def concurrently(governed, runs, delay):
    # Stock ADK runs as many at once as this pool has threads. Six is the default on two cores.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(6))
    World.wait = partial(asyncio.sleep, delay)
    start = time.perf_counter()
    await asyncio.gather(*(optimization(governed) for _ in range(runs)))
    return time.perf_counter() - start


def side_by_side(rounds, *arguments):
    trials = {g: partial(quietly, concurrently, g, *arguments) for g in (True, False)}
    return interleaved(rounds, trials).values()


async def calls_after_a_cancel(governed):
    World.wait = partial(asyncio.sleep, 0.02)

    async def cancel_in_the_second_call(number):
        await World.call()
        if number == 2:
            task.cancel()
            World.calls = 0

    task = asyncio.create_task(optimization(governed, on_call=cancel_in_the_second_call))
    await asyncio.wait([task])
    await asyncio.get_running_loop().shutdown_default_executor()  # where stock GEPA runs on
    return World.calls


async def crowd(size=1000):
    World.wait = partial(asyncio.to_thread, time.sleep, 0.001)
    chance, lags = random.Random(0), []
    runs = [adk_runctx.OptimizationRunContext() for _ in range(size)]

    async def one(index, last_call=None):
        async def on_call(number):
            if number == last_call:
                (runs[index].request_cancel if index % 4 else tasks[index].cancel)()
            await World.call()

        with suppress(adk_runctx.OptimizationCancelledError):
            await optimization(True, runs[index], on_call)

    async def watch_the_loop():
        while True:
            start = time.perf_counter()
            await asyncio.sleep(0.01)
            lags.append(time.perf_counter() - start - 0.01)

    watcher = asyncio.create_task(watch_the_loop())
    before, start = peak_memory(), time.perf_counter()
    doomed = set(chance.sample(range(size), size // 2))
    tasks = [
        asyncio.create_task(one(index, chance.randint(1, 10) if index in doomed else None))
        for index in range(size)
    ]
    await asyncio.wait(tasks)
    elapsed = time.perf_counter() - start
    left = len(asyncio.all_tasks()) - 2  # this task and the watcher
    left += sum(thread.name.startswith("adk-runctx") for thread in threading.enumerate())
    watcher.cancel()
    expected = ["cancelled" if index in doomed else "completed" for index in range(size)]
    wrong = sum(r.snapshot().run_status != e for r, e in zip(runs, expected, strict=True))
    return wrong, left, elapsed, peak_memory() - before, sorted(lags)


async def cpu_for_a_large_search(governed, candidates=100, cases=300):
    """Each proposal is accepted and validated. The model and the sampler cost next to nothing."""
    World.wait = partial(asyncio.sleep, 0)
    config = stock.GEPARootAgentPromptOptimizerConfig(
        optimizer_model="waiting", max_metric_calls=cases + (candidates - 1) * (3 + 3 + cases)
    )

    def score(agent, _):
        return int(agent.instruction.split()[1]) / candidates

    sampler = ScriptedSampler(score, validation=[f"v{number}" for number in range(cases)])
    optimizer = (adk_runctx if governed else stock).GEPARootAgentPromptOptimizer(config)
    context = {"run_context": adk_runctx.OptimizationRunContext()} if governed else {}
    start = time.process_time()
    result = await optimizer.optimize(LlmAgent(name="a", instruction="Draft 0"), sampler, **context)
    assert len(result.optimized_agents) == candidates
    return time.process_time() - start


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # MiB, on Linux


def measure():
    quietly(concurrently, True, 1, 0)  # pays for the imports
    wrong, left, elapsed, memory, lags = quietly(crowd)
    yield figure("1,000 runs: wrong or no ending", "runs", [wrong], at_most=0)
    yield figure("1,000 runs: threads and tasks left", "", [left], at_most=0)
    yield figure("1,000 runs: time", "s", [elapsed])
    yield figure("1,000 runs: growth of peak memory", "MiB", [memory])
    yield figure("1,000 runs: median event-loop lag", "ms", [lags[len(lags) // 2] * 1e3])
    yield figure("1,000 runs: worst event-loop lag", "ms", [lags[-1] * 1e3])
    ours, theirs = side_by_side(9, 1, 0.02)
    yield ratio("one run at 20 ms: governed / stock", ours, theirs, at_most=1.1)
    trials = {g: partial(quietly, cpu_for_a_large_search, g) for g in (True, False)}
    ours, theirs = interleaved(15, trials).values()
    yield ratio("100 candidates, 300 cases: governed / stock CPU", ours, theirs, at_most=1.5)
    ours, theirs = side_by_side(2, 120, 0.1)
    yield ratio("120 runs at 100 ms: stock / governed", theirs, ours, at_least=10)
    for name, governed, threshold in (("governed", True, {"at_most": 0}), ("stock", False, {})):
        counts = (quietly(calls_after_a_cancel, governed) for _ in range(3))
        yield worst(f"calls started after a cancel: {name}", "calls", counts, **threshold)
