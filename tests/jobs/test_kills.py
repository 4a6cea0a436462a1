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


# Forks a job that kills itself after its first write, then one that does so after its second, and
# so on. It resumes each. The folder "0" is that of a job that was never killed.
KILLED_AFTER_EACH_WRITE = """
import asyncio, itertools, os, signal, sys
from adk_runctx import Job
from adk_runctx._folder import database, journal, storage as folder
from adk_runctx.testing import ScriptedModel, ScriptedSampler
from support.optimizers import ask, optimizer_for, seed_agent

def dying_after(write):
    def counted_write(*arguments):
        write(*arguments)
        if next(writes) == step:
            os.kill(os.getpid(), signal.SIGKILL)
    return counted_write

async def score(agent, case):
    await ask(agent.canonical_model)
    return len(agent.instruction) / (10 + len(case))

def run(step):
    optimizer = optimizer_for("gepa-prompt", ScriptedModel(), reflection_minibatch_size=1)
    seed = seed_agent(model=ScriptedModel(model="agent"), instruction="Z")
    search = ScriptedSampler(score, train=["t"], validation=["v"])
    test = ScriptedSampler(score, validation=["x", "xx"])
    path = f"{sys.argv[1]}/{step}"
    asyncio.run(Job(optimizer, seed, search, test=test, rounds=1, folder=path, concurrency=1).run())

run(0)
for step in itertools.count(1):
    if (child := os.fork()) == 0:
        writes = itertools.count(1)
        for owner, name in [
            (journal.JournalWriter, "append"),
            (database.Database, "put"),
            (database.Database, "put_case"),
            (folder, "write_atomically"),
        ]:
            setattr(owner, name, dying_after(getattr(owner, name)))
        run(step)
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
        sys.exit(status)
    run(step)
"""


def test_killed_after_any_write_a_job_resumes_to_the_same_test(tmp_path, warm):
    def outcome(folder):
        receipt = json.loads((folder / "receipt.json").read_bytes())
        found = {key: receipt[key] for key in ("baseline_score", "best_score", "gain", "test")}
        found["prompt"] = (folder / "best_prompt.txt").read_text()
        return found, receipt["root"]["started_calls"]

    ended = warm.run("-c", KILLED_AFTER_EACH_WRITE, tmp_path, cwd=Path(__file__).parents[1])
    assert ended.returncode == 0, ended.stderr
    whole, calls_needed = outcome(tmp_path / "0")
    assert whole["test"]["complete"]
    folders = list(tmp_path.iterdir())
    assert len(folders) > 3 * calls_needed
    for resumed, calls in map(outcome, folders):
        assert resumed == whole
        assert calls <= calls_needed + 1
