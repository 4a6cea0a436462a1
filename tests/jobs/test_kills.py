"""A real `kill -9` at seeded moments, against the provider's own tally."""

import json
import os
import random
import re
import signal
import subprocess
import sys
from pathlib import Path
from threading import Event

from support.jobs import CALLS
from support.provider import Answer

KILLED_JOB = """
import asyncio, os, sys
from adk_runctx import Job
from adk_runctx.testing import ScriptedSampler
from google.adk.models.google_llm import Gemini
from support.optimizers import ask, optimizer_for, scored, seed_agent

async def score(agent, case):
    await ask(agent.canonical_model)
    return len(agent.instruction) / 10

def job():
    optimizer = optimizer_for(sys.argv[1], Gemini(model="gemini-reflect"))
    agent = seed_agent(model="gemini-agent", instruction="ZZ")
    return Job(optimizer, agent, ScriptedSampler(score), folder=sys.argv[2], max_total_calls=60)

import gepa.api, aiohttp  # Each child is spared the imports.
for _ in sys.stdin:
    if not (child := os.fork()):
        print(os.getpid(), flush=True)
        done = asyncio.run(job().run())
        os._exit(0 if done.receipt.run.run_status == "completed" else 1)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def test_killed_again_and_again_a_job_finishes_within_its_limit(kind, provider, tmp_path):
    chance, victim = random.Random(kind), {}

    def answer(exchange):
        if exchange.number == victim["dies_at"]:
            victim["named"].wait()
            os.kill(victim["pid"], signal.SIGKILL)
        return Answer(max(re.findall("ZZ+", exchange.text), key=len, default="") + "Z")

    provider.answer = answer
    command = [sys.executable, "-W", "ignore", "-c", KILLED_JOB, kind, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    statuses, best_on_disk = [], []
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], **pipes) as parent:
        while not statuses or statuses[-1] == -signal.SIGKILL:
            victim.update(dies_at=len(provider.exchanges) + chance.randint(4, 9), named=Event())
            parent.stdin.write("run\n")
            victim["pid"] = int(parent.stdout.readline())
            victim["named"].set()
            statuses.append(int(parent.stdout.readline()))
            best_on_disk += [path.read_text() for path in tmp_path.glob("best_prompt.txt")]
    receipt = json.loads((tmp_path / "receipt.json").read_bytes())
    assert (len(statuses) > 2, statuses[-1], best_on_disk[-1]) == (True, 0, "ZZZZZ")
    assert best_on_disk == sorted(best_on_disk)
    assert best_on_disk[-2] > "ZZ"
    kills = len(statuses) - 1
    assert len(provider.exchanges) <= receipt["root"]["started_calls"] <= CALLS[kind] + 3 * kills
    assert receipt["earlier_runs"]["runs"] == kills
