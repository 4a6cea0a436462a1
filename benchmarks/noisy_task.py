"""Simulated noisy agents whose true worth is known, for real jobs and comparisons."""

import random
from typing import NamedTuple

from google.adk.agents import LlmAgent
from google.adk.optimization import gepa_root_agent_prompt_optimizer as adk

from adk_runctx import Comparison, GEPARootAgentPromptOptimizer, Job
from adk_runctx.testing import ScriptedModel, ScriptedSampler

SEED = "Draft 0"


class Noise(NamedTuple):
    """Each case has a difficulty of its own, and each prompt but the seed is better by `gain`."""

    is_graded: bool = False
    is_fixed: bool = False
    """Whether a prompt has the same luck each time that it runs a case, as at temperature 0."""
    gain: float = 0

    def sampler(self, cases, trial):
        chance = random.Random(f"{self}{cases}{trial}")
        difficulty = {f"v{number}": chance.uniform(0.3, 0.7) for number in range(cases)}
        luck = {}

        def score(agent, case):
            if case == "t":  # Each later draft wins its minibatch, and so is validated.
                return 1 - 1 / (2 + int(agent.instruction.split()[1]))
            key = agent.instruction, case
            if not self.is_fixed or key not in luck:
                luck[key] = chance.random()
            expected = difficulty[case] + self.gain * (agent.instruction != SEED)
            if self.is_graded:  # as widely spread as the range from 0 to 1 allows
                return expected + (2 * luck[key] - 1) * min(expected, 1 - expected)
            return float(luck[key] < expected)

        return ScriptedSampler(score, train=["t"], validation=list(difficulty))

    async def search(self, cases, candidates, trial):
        config = adk.GEPARootAgentPromptOptimizerConfig(
            max_metric_calls=cases + candidates * (2 + cases), reflection_minibatch_size=1
        )
        optimizer = GEPARootAgentPromptOptimizer(config, model=ScriptedModel())
        job = Job(optimizer, _agent(SEED), self.sampler(cases, trial), concurrency=1)
        receipt = (await job.run()).receipt
        assert len(receipt.candidates) == 1 + candidates
        return receipt

    async def comparison(self, cases, repeats, trial):
        sides, sampler = (_agent(SEED), _agent("Draft 1")), self.sampler(cases, trial)
        return (await Comparison(*sides, sampler, repeats=repeats, concurrency=1).run()).receipt


def _agent(instruction):
    return LlmAgent(name="agent", instruction=instruction)
