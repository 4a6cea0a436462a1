"""Simulated noisy agents whose true worth is known, for real jobs and comparisons."""

import random
from typing import NamedTuple

from google.adk.agents import LlmAgent
from google.adk.optimization import gepa_root_agent_prompt_optimizer as adk

from adk_runctx import Comparison, GEPARootAgentPromptOptimizer, Job
from adk_runctx._record.gain import gain_of
from adk_runctx.testing import ScriptedModel, ScriptedSampler

SEED = "Draft 0"


class Noise(NamedTuple):
    """Each case has a difficulty of its own, and each prompt but the seed is better by `gain`."""

    is_graded: bool = False
    is_fixed: bool = False
    """Whether a prompt has the same luck each time that it runs a case, as at temperature 0."""
    gain: float = 0

    def scorer(self, cases, trial):
        """Return the cases' ids, and a function from a prompt and an id to a score."""
        chance = random.Random(f"{self}{cases}{trial}")
        difficulty = {f"v{number}": chance.uniform(0.3, 0.7) for number in range(cases)}
        luck = {}

        def score(prompt, case):
            if case == "t":  # Each later draft wins its minibatch, and so is validated.
                return 1 - 1 / (2 + int(prompt.split()[1]))
            if not self.is_fixed or (prompt, case) not in luck:
                luck[prompt, case] = chance.random()
            expected = difficulty[case] + self.gain * (prompt != SEED)
            if self.is_graded:  # as widely spread as the range from 0 to 1 allows
                return expected + (2 * luck[prompt, case] - 1) * min(expected, 1 - expected)
            return float(luck[prompt, case] < expected)

        return list(difficulty), score

    def sampler(self, cases, trial):
        ids, score = self.scorer(cases, trial)
        return ScriptedSampler(
            lambda agent, case: score(agent.instruction, case), train=["t"], validation=ids
        )

    def gain_without_a_job(self, cases, candidates, trial):
        """This is fast enough for thousands of trials."""
        ids, score = self.scorer(cases, trial)
        seed, *others = ([score(f"Draft {n}", each) for each in ids] for n in range(1 + candidates))
        return gain_of([*zip(seed, max(others, key=sum), strict=True)], picked_from=candidates)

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
