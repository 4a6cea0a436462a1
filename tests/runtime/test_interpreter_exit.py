"""Real signals and real exits, each in a process of its own."""

import signal

import pytest

PROGRAM = """
import sys, threading, anyio
from google.adk.agents import LlmAgent
from google.adk.optimization import gepa_root_agent_prompt_optimizer as gepa
from google.adk.optimization import simple_prompt_optimizer as simple
import adk_runctx as lib
from adk_runctx.testing import ScriptedModel, ScriptedSampler, reply

async def stall(_):
    print("stalled", flush=True)
    await anyio.sleep_forever()

run = lib.OptimizationRunContext(cancel_grace=0)
model = ScriptedModel(script=["Draft 1", [reply(tokens=7), stall]])
config = gepa.GEPARootAgentPromptOptimizerConfig()
optimizer = {
    "simple": lib.SimplePromptOptimizer(simple.SimplePromptOptimizerConfig(), model=model),
    "gepa": lib.GEPARootAgentPromptOptimizer(config, model=model),
}[sys.argv[1]]

def optimize(sampler=ScriptedSampler()):
    return optimizer.optimize(LlmAgent(name="a", instruction="x"), sampler, run_context=run)
"""

CTRL_C = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a test runner may have it ignored
try:
    anyio.run(optimize, backend=sys.argv[2])
except KeyboardInterrupt:
    s = run.snapshot()
    print(s.run_status, s.cancel_reason, *[e.status for e in s.events], s.verified_total_tokens)
    print([t.name for t in threading.enumerate()])
"""

ABANDON = """
import asyncio
stuck = threading.Event()

class Blocking:
    def __str__(self):
        stuck.set()
        threading.Event().wait()

class Sampler(ScriptedSampler):
    async def sample_and_score(self, *args, **kwargs):
        result = await super().sample_and_score(*args, **kwargs)
        result.data = {example: {"note": Blocking()} for example in result.scores}
        return result

async def main():
    task = asyncio.create_task(optimize(Sampler()))
    await asyncio.to_thread(stuck.wait)
    task.cancel()
    _, pending = await asyncio.wait([task], timeout=0.01)
    print(len(pending), run.snapshot().cancel_reason)

if sys.argv[2] == "run":
    asyncio.run(main())
else:
    asyncio.new_event_loop().run_until_complete(main())
"""


@pytest.mark.parametrize("optimizer", ["simple", "gepa"])
def test_ctrl_c_ends_the_run_and_leaves_no_thread(optimizer, anyio_backend, warm):
    command = ["-c", PROGRAM + CTRL_C, optimizer, anyio_backend]
    with warm.start(*command, capture=["stdout"]) as process:
        assert process.stdout.readline() == "stalled\n"
        process.send_signal(signal.SIGINT)
        lines = process.stdout.read().splitlines()
    assert lines == ["cancelled native completed cancelled 17", "['MainThread']"]


@pytest.mark.parametrize("way", ["run", "run_until_complete"])
def test_a_worker_that_blocks_forever_does_not_block_the_exit(way, warm):
    done = warm.run("-c", PROGRAM + ABANDON, "gepa", way)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "1 native\n"
