"""The same work on one ledger, split among more and more threads or tasks."""

import importlib.util
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from time import perf_counter

import anyio

from adk_runctx import OptimizationBudgetExceeded, RootBudget

from .harness import figure, interleaved, limited_context, plain_usage, ratio, real_usage, worst

THREADS = (1, 8, 64)
TASKS = (1, 100, 10_000)
THREAD_CYCLES = 128_000
TASK_CYCLES = 20_000
READING = {False: "no reader", True: "with a reader"}


def new_usage():
    return real_usage() if find_spec("google") and find_spec("google.genai") else plain_usage()


@contextmanager
def reader(run, wanted):
    """A thread that takes a snapshot every 10 ms."""
    done = threading.Event()

    def read():
        while wanted and not done.wait(0.01):
            run.snapshot()

    thread = threading.Thread(target=read)
    thread.start()
    yield
    done.set()
    thread.join()


def in_threads(count, work):
    start = threading.Barrier(count)

    def share(_):
        start.wait()
        began = perf_counter()
        work()
        return began, perf_counter()

    with ThreadPoolExecutor(count) as pool:
        beginnings, ends = zip(*pool.map(share, range(count)), strict=True)
    return max(ends) - min(beginnings)


def new_context(calls):
    async def build():
        return limited_context(calls)

    return anyio.run(build)


def thread_trial(count, reading, waits=None):
    """Timing each admission costs as much as making it, so waits get a trial of their own."""
    run, usage = new_context(THREAD_CYCLES), new_usage()

    def untimed():
        for _ in range(THREAD_CYCLES // count):
            run.end_model_call(run.begin_model_call("reflection", "gemini"), usage_metadata=usage)

    def timed():
        for _ in range(THREAD_CYCLES // count):
            asked = perf_counter()
            handle = run.begin_model_call("reflection", "gemini")
            waits.append(perf_counter() - asked)
            run.end_model_call(handle, usage_metadata=usage)

    with reader(run, reading):
        return in_threads(count, untimed if waits is None else timed)


async def task_trial(count, reading, waits):
    run, usage = limited_context(TASK_CYCLES), new_usage()

    async def work():
        for _ in range(TASK_CYCLES // count):
            asked = perf_counter()
            handle = run.begin_model_call("reflection", "gemini")
            waits.append(perf_counter() - asked)
            await anyio.lowlevel.checkpoint()
            run.end_model_call(handle, usage_metadata=usage)

    with reader(run, reading):
        async with anyio.create_task_group() as tasks:
            for _ in range(count):
                tasks.start_soon(work)


def wait_figures(label, trials):
    for name, trial in trials.items():
        rounds = []
        for _ in range(3):
            rounds.append(waits := [])
            trial(waits)
            waits.sort()
        for title, place in (("p50", 0.5), ("p99", 0.99), ("worst", 1)):
            picks = (waits[int(place * (len(waits) - 1))] * 1e6 for waits in rounds)
            yield (worst if title == "worst" else figure)(
                f"{name}, {label}: {title} wait", "µs", picks
            )


@contextmanager
def switching_every(seconds):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(seconds)
    yield
    sys.setswitchinterval(interval)


def overshoots(reading, limit=5000):
    """Ask for more calls than the limit, from threads and then from each backend's tasks."""

    def grab(run):
        with suppress(OptimizationBudgetExceeded):
            admitted.append(run.begin_model_call("reflection"))
            return True

    async def in_tasks(run):
        async def work():
            while grab(run):
                await anyio.lowlevel.checkpoint()

        async with anyio.create_task_group() as tasks:
            for _ in range(100):
                tasks.start_soon(work)

    for backend in (None, "asyncio", "trio"):
        run, admitted = new_context(limit), []
        with reader(run, reading), switching_every(1e-6):
            if backend is None:
                in_threads(64, lambda run=run: list(iter(partial(grab, run), None)))
            else:
                anyio.run(in_tasks, run, backend=backend)
        yield abs(len(admitted) - limit)


async def waiting_for_room(callers, calls=2000):
    """Seconds for each call, under a hard limit that has room for four reservations."""
    from adk_runctx import bounded_call
    from adk_runctx.testing import ScriptedModel

    llm = ScriptedModel(script=[[lambda _: anyio.lowlevel.checkpoint(), "ok"]] * calls)

    async def caller():
        for _ in range(calls // callers):
            await bounded_call(llm, system="", prompt="", stage="s", max_output_tokens=10**6)

    start = time.perf_counter()
    with RootBudget(max_total_tokens=4_500_000, hard=True).bind():
        async with anyio.create_task_group() as tasks:
            for _ in range(callers):
                tasks.start_soon(caller)
    return (time.perf_counter() - start) / calls


def measure():
    # Without the GIL, threads on several cores really do queue for the lock.
    threshold = {"at_most": 2.5} if getattr(sys, "_is_gil_enabled", lambda: True)() else {}
    for reading, label in READING.items():
        trials = {count: partial(thread_trial, count, reading) for count in THREADS}
        times = interleaved(5, trials)
        for count in THREADS[1:]:
            yield ratio(f"{count} threads / 1 thread, {label}", times[count], times[1], **threshold)
        yield from wait_figures(label, {f"{n} threads": trial for n, trial in trials.items()})
        for backend in ("asyncio", "trio"):
            run = partial(anyio.run, task_trial, backend=backend)
            yield from wait_figures(
                label, {f"{n} {backend} tasks": partial(run, n, reading) for n in TASKS}
            )
    # By default a thread does its whole share in a turn or two, and rarely finds the lock busy.
    with switching_every(5e-5):
        trials = {count: partial(thread_trial, count, False) for count in (1, 64)}
        times = interleaved(5, trials)
        yield ratio("64 threads / 1 thread, switching at 50 µs", times[64], times[1])
        yield from wait_figures("switching at 50 µs", {"64 threads": trials[64]})
    excess = (each for reading in [*READING] * 3 for each in overshoots(reading))
    yield worst("overshoot", "calls", excess, at_most=0)
    if importlib.util.find_spec("google"):  # The session without the GIL has no ADK.
        trials = {callers: partial(anyio.run, waiting_for_room, callers) for callers in (4, 1000)}
        no_wait, crowded = interleaved(5, trials).values()
        yield ratio("a call, 1,000 waiting for room / none waiting", crowded, no_wait)
