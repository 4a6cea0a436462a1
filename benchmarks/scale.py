"""What a long run costs: memory for each call, and time as the ledger grows."""

import tracemalloc
from functools import partial

import anyio

from .harness import figure, interleaved, limited_context, ratio, real_usage, seconds_each


async def bytes_for_each_call(calls):
    """Each call brings its own usage object and strings, as a parsed reply does."""
    run = limited_context(calls)
    real_usage()  # the first one imports its module
    tracemalloc.start()
    for number in range(calls):
        counts = ("prompt", "candidates", "thoughts", "total")
        run.end_model_call(
            run.begin_model_call("reflection", "gemini"),
            usage_metadata=real_usage(**{f"{name}_token_count": 1000 + number for name in counts}),
            returned_model_version=b"gemini-001".decode(),
            finish_reason=b"STOP".decode(),
        )
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return held / calls


def ledger_of(calls):
    """Return a context that holds this many calls, and a function that adds one."""
    run, usage = limited_context(10**9), real_usage()

    def cycle():
        run.end_model_call(run.begin_model_call("reflection", "gemini"), usage_metadata=usage)

    seconds_each(cycle, calls)
    return run, cycle


async def growth():
    ledgers = {calls: ledger_of(calls) for calls in (10**4, 10**6)}
    figures = []
    for calls, (run, _) in ledgers.items():
        trials = {"snapshot": run.snapshot, "copy": partial(tuple, list(run.snapshot().events))}
        repeats = 3 * 10**6 // calls
        times = interleaved(
            21, {k: partial(seconds_each, each, repeats) for k, each in trials.items()}
        )
        # A snapshot also has a fixed cost of a few microseconds, which a small ledger shows.
        threshold = {"at_most": 1.25} if calls == 10**6 else {}
        figures.append(
            ratio(f"snapshot / copying {calls:,} references", *times.values(), **threshold)
        )
    adding = {calls: partial(seconds_each, cycle, 500) for calls, (_, cycle) in ledgers.items()}
    small, large = interleaved(21, adding).values()
    return [*figures, ratio("a call after 1,000,000 / after 10,000", large, small, at_most=1.25)]


def measure():
    held = (anyio.run(bytes_for_each_call, calls) for calls in (10_000, 20_000, 50_000))
    yield figure("memory for each recorded call", "bytes", held, at_most=400)
    yield from anyio.run(growth)
