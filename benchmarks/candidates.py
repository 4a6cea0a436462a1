"""How a job's CPU time and its writes grow with the number of candidates."""

import asyncio
import logging
import tempfile
import time
from pathlib import Path

from google.adk.agents import LlmAgent
from google.adk.optimization import gepa_root_agent_prompt_optimizer as adk

from adk_runctx import GEPARootAgentPromptOptimizer, Job
from adk_runctx.testing import ScriptedModel, ScriptedSampler

from .harness import figure

CASES = [f"v{number}" for number in range(20)]
PADDING = "A line of a long prompt.\n" * 40


def bytes_written():
    """All that this process has passed to `write`, as Linux counts it."""
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


async def cost_of_a_search(candidates):
    """Return the CPU seconds and the bytes written. Each candidate beats the one before."""
    config = adk.GEPARootAgentPromptOptimizerConfig(
        max_metric_calls=len(CASES) + candidates * (2 + len(CASES)), reflection_minibatch_size=1
    )
    model = ScriptedModel(script=[f"Draft {n + 1}\n{PADDING}" for n in range(candidates)])
    optimizer = GEPARootAgentPromptOptimizer(config, model=model)
    seed, sampler = LlmAgent(name="agent", instruction="Seed"), ScriptedSampler(validation=CASES)
    with tempfile.TemporaryDirectory() as folder:
        seconds, written = time.process_time(), bytes_written()
        done = await Job(optimizer, seed, sampler, folder=folder).run()
        assert len(done.receipt.candidates) == 1 + candidates
        return time.process_time() - seconds, bytes_written() - written


def measure():
    logging.disable(logging.WARNING)
    _, few, many = (asyncio.run(cost_of_a_search(each)) for each in (2, 60, 600))
    logging.disable(logging.NOTSET)
    for size, (seconds, written) in ((60, few), (600, many)):
        yield figure(f"{size} candidates: CPU", "s", [seconds])
        yield figure(f"{size} candidates: written", "MB", [written / 1e6])
    yield figure("ten times the candidates: CPU", "x", [many[0] / few[0]], at_most=15)
    yield figure("ten times the candidates: written", "x", [many[1] / few[1]], at_most=15)
