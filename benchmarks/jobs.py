"""Jobs beside stock ADK on the judged task: tokens, time, resuming, estimates and scale."""

import asyncio
import gc
import io
import logging
import sys
import time
from contextlib import redirect_stdout
from functools import partial
from statistics import mean
from tempfile import TemporaryDirectory
from typing import NamedTuple

from adk_runctx import GEPARootAgentPromptOptimizer, Job
from adk_runctx.testing import ScriptedSampler

from . import judged_task as task
from .harness import figure, interleaved, ratio
from .judged_task import World


class Spent(NamedTuple):
    calls: int
    tokens: int
    seconds: float
    cpu: float
    outcome: object


def spend(work, **world):
    World.reset(**world)
    start, cpu = time.perf_counter(), time.process_time()
    with redirect_stdout(io.StringIO()):  # stock GEPA prints its log
        outcome = asyncio.run(work)
    elapsed = time.perf_counter() - start, time.process_time() - cpu
    return Spent(World.calls, World.tokens, *elapsed, outcome)


def beside_stock(free_text):
    """The thresholds are for the task with one-word answers, which flatters us."""
    label = "free text" if free_text else "one word"
    stock = spend(task.on_stock_adk(), free_text=free_text)
    runs = {
        name: [spend(task.job(**arguments).run(), free_text=free_text) for _ in range(rounds)]
        for name, rounds, arguments in (
            ("no reuse", 1, {"reuse_verdicts": False, "concurrency": 32}),
            ("default", 1, {}),
            ("32 at once", 3, {"concurrency": 32}),
        )
    }

    def row(name, unit, values, **threshold):
        return figure(f"{label}: {name}", unit, values, **{} if free_text else threshold)

    found = [task.candidates(run.outcome.result) for each in runs.values() for run in each]
    differing = sum(each != task.candidates(stock.outcome) for each in found)
    yield figure(f"{label}: jobs whose result differs from stock's", "", [differing], at_most=0)
    yield row("stock's calls", "calls", [stock.calls])
    yield row("stock's time", "s", [stock.seconds])
    for name, most in (("no reuse", 0.62), ("default", 0.25)):
        yield row(
            f"tokens / stock's, {name}", "x", [runs[name][0].tokens / stock.tokens], at_most=most
        )
    for name, least in (("default", 2.5), ("32 at once", 7)):
        speed_ups = [stock.seconds / run.seconds for run in runs[name]]
        yield row(f"stock's time / ours, {name}", "x", speed_ups, at_least=least)


def with_two_metrics():
    world = {"free_text": True, "latency": 0}
    stock = spend(task.on_stock_adk(with_a_free_metric=True), **world)
    ours = spend(task.job(with_a_free_metric=True).run(), **world)
    differs = task.candidates(ours.outcome.result) != task.candidates(stock.outcome)
    yield figure("two metrics: jobs whose result differs from stock's", "", [differs], at_most=0)
    yield figure("two metrics: tokens / stock's", "x", [ours.tokens / stock.tokens], at_most=0.4)


async def night_after_night(folder, calls_a_night):
    for night in range(1, 100):
        job = task.job(folder=folder, reuse_verdicts=False, max_total_calls=night * calls_a_night)
        done = await job.run()
        if done.receipt.run.run_status == "completed":
            break
    return done


def resuming():
    unstopped = spend(task.job(reuse_verdicts=False).run(), latency=0.01)
    with TemporaryDirectory() as folder:
        nights = spend(night_after_night(folder, 250), latency=0.01)
        again = spend(task.job(folder=folder).run())
    results = [task.candidates(run.outcome.result) for run in (unstopped, nights, again)]
    yield figure("resumed results that differ", "", [3 - results.count(results[0])], at_most=0)
    more = nights.calls / unstopped.calls
    yield figure("calls, stopped every 250 / unstopped", "x", [more], at_most=1.05)
    yield figure("calls of a finished job, run again", "calls", [again.calls], at_most=0)

    estimate = spend(task.job(reuse_verdicts=False).estimate(), latency=0).outcome
    seed = spend(task.job(reuse_verdicts=False, max_metric_calls=30).run(), latency=0)
    for name, expected, real in (
        ("seed", estimate.seed, seed),
        ("whole", estimate.whole, unstopped),
    ):
        share = [expected.tokens / real.tokens]
        yield figure(f"estimated / real tokens: {name}", "x", share, at_least=0.75, at_most=1.25)


def saving():
    def seconds(saves):
        with TemporaryDirectory() as folder:
            return spend(task.job(folder=folder if saves else None).run()).seconds

    times = interleaved(3, {saves: partial(seconds, saves) for saves in (True, False)})
    yield ratio("time with a folder / without", *times.values(), at_most=1.05)


def scale():
    def cost_of_each(size):
        """CPU, and the blocks of memory that the job still holds afterwards."""
        job = task.job(size=size, max_metric_calls=size, concurrency=32)
        gc.collect()
        before = sys.getallocatedblocks()
        spent = spend(job.run(), latency=0)
        gc.collect()
        return spent.cpu / size, (sys.getallocatedblocks() - before) / size

    def one_round():
        """The machine's speed drifts, so small jobs run on both sides of the large one."""
        small = [cost_of_each(30) for _ in range(15)]
        cpu, held = cost_of_each(3000)
        small += [cost_of_each(30) for _ in range(15)]
        small_cpu, small_held = map(mean, zip(*small, strict=True))
        return small_cpu * 1e3, cpu / small_cpu, held / small_held

    milliseconds, cpu_growth, memory_growth = zip(*(one_round() for _ in range(3)), strict=True)
    yield figure("CPU for each of 30 cases", "ms", milliseconds)
    yield figure("CPU for each case, 3,000 / 30", "x", cpu_growth, at_most=2.1)
    yield figure("memory for each case, 3,000 / 30", "x", memory_growth, at_most=1)


def replaying():
    """The cases are scored by a scripted sampler, to spare the minutes that ADK would take."""

    def cases_a_second(size):
        optimizer = GEPARootAgentPromptOptimizer(task.config(size))
        sampler = ScriptedSampler(validation=[f"v{number}" for number in range(size)])
        with TemporaryDirectory() as folder:
            job = Job(optimizer, task.seed(), sampler, folder=folder, concurrency=32)
            spend(job.run())
            times = [spend(job.run()).seconds for _ in range(5)]
        assert len(sampler.calls) == size
        return [size / seconds for seconds in times]

    yield figure("replaying 1,000 cases", "a second", cases_a_second(1000))
    yield figure("replaying 10,000 cases", "a second", cases_a_second(10_000), at_least=5000)


def measure():
    logging.getLogger("adk_runctx").setLevel(logging.ERROR)  # Low limits are the point here.
    spend(task.job(max_metric_calls=1).run(), latency=0)  # pays for the imports
    yield from beside_stock(free_text=False)
    yield from beside_stock(free_text=True)
    for part in (with_two_metrics, resuming, saving, scale, replaying):
        yield from part()
