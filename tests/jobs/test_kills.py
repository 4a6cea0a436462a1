"""A real `kill -9` at seeded moments, against the provider's own tally."""

import json
import random
import re
import signal
from pathlib import Path
from threading import Event

from support.jobs import CALLS, simple_and_gepa
from support.provider import Answer

KILLED_JOB = """
import asyncio, sys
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

done = asyncio.run(job().run())
sys.exit(0 if done.receipt.run.run_status == "completed" else 1)
"""


@simple_and_gepa
def test_killed_again_and_again_a_job_finishes_within_its_limit(
    kind, provider, tmp_path, warm, monkeypatch
):
    chance, victim = random.Random(kind), {}

    def answer(exchange):
        if exchange.number == victim["dies_at"]:
            victim["named"].wait()
            victim["process"].kill()
        return Answer(max(re.findall("ZZ+", exchange.text), key=len, default="") + "Z")

    provider.answer = answer
    monkeypatch.chdir(Path(__file__).parents[1])
    statuses, best_on_disk = [], []
    while not statuses or statuses[-1] == -signal.SIGKILL:
        victim.update(dies_at=len(provider.exchanges) + chance.randint(4, 9), named=Event())
        victim["process"] = warm.start("-c", KILLED_JOB, kind, tmp_path)
        victim["named"].set()
        statuses.append(victim["process"].wait())
        best_on_disk += [path.read_text() for path in tmp_path.glob("best_prompt.txt")]
    receipt = json.loads((tmp_path / "receipt.json").read_bytes())
    assert len(statuses) > 2
    assert statuses[-1] == 0
    assert best_on_disk[-1] == "ZZZZZ"
    assert best_on_disk == sorted(best_on_disk)
    assert best_on_disk[-2] > "ZZ"
    kills = len(statuses) - 1
    assert len(provider.exchanges) <= receipt["root"]["started_calls"] <= CALLS[kind] + 3 * kills
    assert receipt["earlier_runs"]["runs"] == kills
