"""Jobs with a test, on simulated agents: their verdicts and their limits."""

import asyncio
import logging
import random
import re
from typing import NamedTuple

from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.optimization.gepa_root_agent_prompt_optimizer import (
    GEPARootAgentPromptOptimizerConfig,
)

from adk_runctx import GEPARootAgentPromptOptimizer, Job
from adk_runctx.testing import ScriptedModel, ScriptedSampler, reply

from .harness import figure
from .verdicts import says_better, share

JOBS_FOR_A_VERDICT = 60
JOBS_FOR_A_LIMIT = 40
SEED = "Draft 0"
TRAIN, VALIDATION, TEST = (
    [f"{name}{number}" for number in range(size)]
    for name, size in (("t", 45), ("v", 45), ("x", 60))
)


def job_of(score, *, train=TRAIN, validation=VALIDATION, test=TEST, model="", **arguments):
    """Each proposal is its parent's text and a new number, so a prompt lists its ancestors."""

    def propose(request):
        parent = re.search(r"Draft[ \d]*\d", request.contents[-1].parts[0].text)[0]
        return reply(f"{parent} {len(proposer.requests)}", tokens=2000)

    proposer = ScriptedModel(script=[propose] * 1000)
    config = GEPARootAgentPromptOptimizerConfig(
        max_metric_calls=100_000, reflection_minibatch_size=min(3, len(train))
    )
    return Job(
        GEPARootAgentPromptOptimizer(config, model=proposer),
        LlmAgent(name="agent", instruction=SEED, model=model),
        ScriptedSampler(score, train=train, validation=validation),
        test=ScriptedSampler(score, validation=test),
        **arguments,
    )


def receipts_of(jobs):
    return [asyncio.run(job.run()).receipt for job in jobs]


class NoisyAgent:
    """Passes each case with a chance of 30% to 70%, plus `gain` for each prompt but the seed.

    A prompt has its parent's luck on the share `inherited` of the cases. The first `broken_for`
    cases of the job fail with no sign of an error. On the case "always", each proposal beats its
    parent, so a search that trains on it validates every proposal.
    """

    def __init__(self, trial, *, gain=0, inherited=0, broken_for=0):
        self.chance = random.Random(f"{trial} {gain} {inherited} {broken_for}")
        self.gain, self.inherited, self.broken_for = gain, inherited, broken_for
        self.ease = {case: self.chance.uniform(0.3, 0.7) for case in TRAIN + VALIDATION + TEST}
        self.lucks = {}

    def luck(self, prompt, case):
        if not self.inherited:
            return self.chance.random()
        if (prompt, case) not in self.lucks:
            inherits = prompt != SEED and self.chance.random() < self.inherited
            parent = prompt.rpartition(" ")[0]
            self.lucks[prompt, case] = self.luck(parent, case) if inherits else self.chance.random()
        return self.lucks[prompt, case]

    def __call__(self, agent, case):
        prompt = agent.instruction
        if case == "always":
            return 1 - 1 / len(prompt)
        self.broken_for -= 1
        chance = self.ease[case] + self.gain * (prompt != SEED)
        return float(self.broken_for < 0 and self.luck(prompt, case) < chance)


def tested_better(receipt):
    return receipt.test is not None and says_better(receipt.test)


def verdicts():
    trials = range(JOBS_FOR_A_VERDICT)
    long_search = {"rounds": 25, "train": ["always"], "validation": VALIDATION[:20]}
    for name, agent, search in (
        ("no gain", {}, {"rounds": 10}),
        ("inherited luck", {"inherited": 0.7}, long_search),
        ("broken at first", {"broken_for": len(VALIDATION)}, {"rounds": 10}),
    ):
        jobs = (job_of(NoisyAgent(n, **agent), concurrency=1, **search) for n in trials)
        receipts = receipts_of(jobs)
        yield share(f"{name}: jobs with a test", [each.test is not None for each in receipts])
        yield share(f"{name}: the search says better", list(map(says_better, receipts)))
        yield share(f"{name}: the test says better", list(map(tested_better, receipts)), at_most=5)
    jobs = (job_of(NoisyAgent(n, gain=0.3), rounds=10, concurrency=1) for n in trials)
    found = list(map(tested_better, receipts_of(jobs)))
    yield share("30 points on 150 cases: the test says better", found, at_least=80)


class BilledModel(BaseLlm):
    """Bills as many tokens as the request's `max_output_tokens`."""

    async def generate_content_async(self, llm_request, stream=False):
        yield reply("ok", tokens=llm_request.config.max_output_tokens)


class Costs(NamedTuple):
    """A case costs 500 tokens on average, in one call or several."""

    unit: str
    growth: float = 1
    """How much more a call costs with a prompt that has been rewritten three times."""
    varies: bool = False
    """Whether each case has a size of its own: the 95th percentile is five times the 5th."""

    def job(self, trial):
        """The limit is drawn, so that it stops the search at any point of a round."""
        chance, agent = random.Random(f"{self}{trial}"), NoisyAgent(trial, gain=0.2)
        sizes = {case: chance.lognormvariate(-0.125, 0.5) for case in agent.ease}

        async def score(candidate, case):
            size = sizes[case] if self.varies else 1
            rewrites = min(candidate.instruction.count(" ") - 1, 3)
            tokens = 500 * size * self.growth ** (rewrites / 3)
            calls = max(round(1.5 * size), 1) if self.unit == "calls" else 1
            request = LlmRequest(config={"max_output_tokens": round(tokens / calls)})
            for _ in range(calls):
                async for _ in candidate.canonical_model.generate_content_async(request):
                    pass
            return (agent(candidate, case) + 0.1 * rewrites) / 2  # Longer prompts tend to win.

        cases = chance.uniform(170, 330) * self.growth**0.75
        limit = {f"max_total_{self.unit}": round(cases * (1.5 if self.unit == "calls" else 500))}
        sets = {"train": TRAIN[:30], "validation": VALIDATION[:30], "test": TEST[:40]}
        return job_of(score, model=BilledModel(model="agent"), **sets, **limit)


def share_used(receipt):
    limits, used = receipt.root_limits, receipt.root
    if limits.max_total_calls:
        return 100 * used.started_calls / limits.max_total_calls
    return 100 * used.charged_tokens / limits.max_total_tokens


def limits():
    all_complete = []
    for name, costs in (
        ("calls, costs vary", Costs("calls", varies=True)),
        ("tokens, prompts grow", Costs("tokens", growth=4)),
        ("tokens, both", Costs("tokens", growth=4, varies=True)),
    ):
        receipts = receipts_of(map(costs.job, range(JOBS_FOR_A_LIMIT)))
        assert all(each.run.run_status == "budget_exceeded" for each in receipts)
        won = [each for each in receipts if each.best_score > each.baseline_score]
        complete = [each.test is not None and each.test.complete for each in won]
        used = list(map(share_used, won))
        all_complete += complete
        yield share(f"{name}: the test completes", complete)
        sizes = [len(each.test.cases) for each in won if each.test]
        yield figure(f"{name}: test cases, of 40", "", sizes)
        yield figure(f"{name}: fewest test cases", "", [min(sizes)])
        yield figure(f"{name}: limit used", "%", used)
        yield figure(f"{name}: least of the limit used", "%", [min(used)], at_least=80)
    yield share("under any limit: the test completes", all_complete, at_least=95)


def measure():
    logging.disable(logging.WARNING)
    for part in (verdicts, limits):
        yield from part()
    logging.disable(logging.NOTSET)
