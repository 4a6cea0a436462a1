"""Interleaved rounds, and figures with their spread."""

import gc
import statistics
import time
from dataclasses import dataclass
from types import SimpleNamespace

from adk_runctx import OptimizationBudgets, OptimizationRunContext

COUNTS = {
    "prompt_token_count": 1200,
    "candidates_token_count": 300,
    "thoughts_token_count": 400,
    "cached_content_token_count": None,
    "tool_use_prompt_token_count": None,
    "total_token_count": 1900,
}


@dataclass
class Figure:
    """The median of the rounds, with their range: all of it, or the middle 80% of many."""

    name: str
    unit: str
    value: float
    low: float
    high: float
    at_most: float | None = None
    at_least: float | None = None

    @property
    def met(self):
        too_high = self.at_most is not None and self.value > self.at_most
        return not (too_high or (self.at_least is not None and self.value < self.at_least))


def figure(name, unit, samples, **threshold):
    samples = sorted(samples)
    tail = len(samples) // 10
    return Figure(
        name, unit, statistics.median(samples), samples[tail], samples[-1 - tail], **threshold
    )


def worst(name, unit, samples, **threshold):
    samples = list(samples)
    return Figure(name, unit, max(samples), min(samples), max(samples), **threshold)


def ratio(name, these, those, **threshold):
    """Compare within each round, so that the machine's drift cancels out."""
    return figure(name, "x", (a / b for a, b in zip(these, those, strict=True)), **threshold)


def interleaved(rounds, trials):
    """Run every trial once in each round, starting from a different one each time."""
    names, results = list(trials), {name: [] for name in trials}
    for start in range(rounds):
        gc.collect()
        for offset in range(len(names)):
            name = names[(start + offset) % len(names)]
            results[name].append(trials[name]())
    return results


def seconds_each(action, times):
    start = time.perf_counter()
    for _ in range(times):
        action()
    return (time.perf_counter() - start) / times


def limited_context(calls, timeout=None):
    """Both limits are set, so that every check runs. Call this in an event loop."""
    budgets = OptimizationBudgets(max_model_calls=calls, max_provider_reported_tokens=10**15)
    run = OptimizationRunContext(budgets, timeout=timeout)
    run.attach()
    return run


def real_usage(**counts):
    from google.genai import types

    return types.GenerateContentResponseUsageMetadata(**COUNTS | counts)


def plain_usage():
    """For interpreters on which ADK is not installed."""
    return SimpleNamespace(**COUNTS)
