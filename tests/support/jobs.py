"""A small job whose models never give the same answer twice, so a repeat changes its result."""

from collections import Counter

import pytest
from trio.testing import MockClock

from adk_runctx import Job
from adk_runctx.testing import ScriptedModel, ScriptedSampler, reply
from support.optimizers import ask, optimizer_for, scored, seed_agent

TRAIN = [f"t{number}" for number in range(6)]
CALLS = {"simple": 3 + 14, "gepa-prompt": 3 + 26, "gepa-root": 3 + 26}

# The GEPA optimizers share one driver. They differ only in how they propose, and in skills.
simple_and_gepa = pytest.mark.parametrize("kind", ["simple", "gepa-prompt"])


def failure(status):
    """An error as a model's client raises it."""
    error = RuntimeError("secret words")
    error.code = status
    return error


def on_a_jumping_clock():
    """Return an `anyio_backend` whose time passes only when every task waits, and then at once."""
    return "trio", {"clock": MockClock(autojump_threshold=0)}


class World:
    """The provider, over all the runs of one job. `in_call(n)` runs inside request number n."""

    def __init__(self, kind, folder=None, *, rounds=3):
        self.kind, self.folder, self.rounds = kind, folder, rounds
        self.requests = self.answers = self.drafts = 0
        self.times_scored = Counter()

    @property
    def calls_needed(self):
        """How many calls the whole job makes if nothing stops it."""
        return 5 + 4 * self.rounds if self.kind == "simple" else 2 + 9 * self.rounds

    async def in_call(self, number):
        pass

    async def answer(self, request):
        self.requests += 1
        self.last_model = request.model
        await self.in_call(self.requests)
        self.answers += 1
        if request.model == "agent":
            return "ok"
        self.drafts += 1
        return reply(f"Draft {self.drafts}")

    async def score(self, agent, case):
        """Like ADK's sampler, it scores a failed call as 0."""
        try:
            await ask(agent.canonical_model)
        except Exception:
            return 0
        self.times_scored[agent.instruction, case] += 1
        draft = int(agent.instruction.split()[1])
        return draft / 10 + self.times_scored[agent.instruction, case] / 1000

    def job(self, *, config=None, agent=None, sampler=None, **arguments):
        script = [self.answer] * 1000
        size = {"max_metric_calls": 2 + 8 * self.rounds}
        if self.kind == "simple":
            size = {"num_iterations": self.rounds}
        optimizer = optimizer_for(self.kind, ScriptedModel(script=script), **size | (config or {}))
        llm = ScriptedModel(model="agent", script=script)
        seed = seed_agent(**{"instruction": "Draft 0", "model": llm} | (agent or {}))
        cases = ScriptedSampler(self.score, **{"train": TRAIN} | (sampler or {}))
        return Job(optimizer, seed, cases, **{"folder": self.folder} | arguments)


def findings(done):
    receipt = done.receipt
    best = None if receipt.optimizer == "simple" else receipt.best_score  # Simple's draws differ.
    return scored(done.result), done.best_agent.instruction, best, receipt.cases


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
