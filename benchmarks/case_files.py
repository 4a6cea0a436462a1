"""How long a large file of cases takes to be ready to run, and how much memory it holds."""

import asyncio
import gc
import logging
import time
import tracemalloc
from pathlib import Path
from tempfile import TemporaryDirectory

from google.adk.optimization.gepa_root_agent_prompt_optimizer import (
    GEPARootAgentPromptOptimizerConfig,
)

from adk_runctx import GEPARootAgentPromptOptimizer, Job, load_project

from .harness import figure

AGENT = """
from google.adk.agents import LlmAgent
from adk_runctx.testing import ScriptedModel
root_agent = LlmAgent(name="root", model=ScriptedModel(), instruction="Help.")
"""
ROW = '"Order {0} came late and the box was damaged, so what can you do for me now?",queue {0}\n'


async def start_a_job(folder, rows):
    """Load the file, and run a job that stops after its first model call."""
    project = await load_project(folder / "bench_agent", cases=folder / f"{rows}.csv")
    optimizer = GEPARootAgentPromptOptimizer(GEPARootAgentPromptOptimizerConfig())
    await Job(optimizer, project.agent, project.sampler, max_total_calls=1).run()
    assert len(project.agent.model.requests) == 1


def seconds(folder, rows):
    gc.collect()
    start = time.process_time()
    asyncio.run(start_a_job(folder, rows))
    return time.process_time() - start


def peak_bytes(folder, rows):
    gc.collect()
    tracemalloc.start()
    asyncio.run(start_a_job(folder, rows))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def measure():
    logging.getLogger("adk_runctx").setLevel(logging.ERROR)
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "bench_agent").mkdir()
        (folder / "bench_agent" / "agent.py").write_text(AGENT)
        for rows in (100, 25_000, 50_000):
            text = "input,expected\n" + "".join(map(ROW.format, range(rows)))
            (folder / f"{rows}.csv").write_text(text)
        seconds(folder, 100)  # pays for the imports
        extra = seconds(folder, 50_000) - seconds(folder, 100)
        yield figure("CPU time to start on 50,000 rows, beyond 100", "s", [extra], at_most=10)
        small, large = (peak_bytes(folder, rows) / rows for rows in (25_000, 50_000))
        yield figure("peak memory for each of 50,000 rows", "kB", [large / 1000])
        yield figure("the same / for each of 25,000 rows", "x", [large / small], at_most=1.1)
