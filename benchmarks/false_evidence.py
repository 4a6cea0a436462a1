"""How often a comparison with no true gain says "better", where its evidence is weak."""

import asyncio
import logging
import random

from google.adk.agents import LlmAgent
from google.adk.evaluation.eval_case import EvalCase
from google.adk.evaluation.in_memory_eval_sets_manager import InMemoryEvalSetsManager
from google.adk.optimization.data_types import UnstructuredSamplingResult
from google.adk.optimization.local_eval_sampler import LocalEvalSampler, LocalEvalSamplerConfig

from adk_runctx import Comparison
from adk_runctx.testing import ScriptedSampler

from .verdicts import says_better, share

TRIALS = 200
SIDES = [LlmAgent(name="agent", instruction=each) for each in ("baseline", "candidate")]


def rare_zeros(cases, trial):
    """The baseline always scores 90. The candidate scores 100 nine times in ten, and else 0."""
    chance = random.Random(f"{cases} {trial}")

    def score(agent, case):
        return 90 if agent.instruction == "baseline" else 100 * (chance.random() < 0.9)

    return ScriptedSampler(score, validation=[f"v{number}" for number in range(cases)])


class CopiedCases(LocalEvalSampler):
    """ADK's cases, in which each question stands nine times. A side has one luck for each."""

    def __init__(self, questions, trial):
        self.trial = trial
        sets = InMemoryEvalSetsManager()
        sets.create_eval_set("app", "cases")
        for number in range(questions * 9):
            turn = {"user_content": {"parts": [{"text": f"Question {number // 9}"}]}}
            sets.add_eval_case("app", "cases", EvalCase(eval_id=str(number), conversation=[turn]))
        criteria = {"criteria": {"response_match_score": 1}}
        config = LocalEvalSamplerConfig(
            app_name="app", train_eval_set="cases", eval_config=criteria
        )
        super().__init__(config, sets)

    async def sample_and_score(self, candidate, example_set, batch, capture_full_eval_data=False):
        def passes(case):
            return (
                random.Random(f"{self.trial}{candidate.instruction}{int(case) // 9}").random() < 0.5
            )

        return UnstructuredSamplingResult(scores={case: float(passes(case)) for case in batch})


async def falsely_better(name, samplers):
    receipts = [(await Comparison(*SIDES, each, concurrency=1).run()).receipt for each in samplers]
    return share(f"{name}: falsely better", list(map(says_better, receipts)), at_most=5)


def measure():
    logging.disable(logging.WARNING)
    for cases in (10, 40):
        samplers = (rare_zeros(cases, trial) for trial in range(TRIALS))
        yield asyncio.run(falsely_better(f"{cases} cases scored 0 to 100", samplers))
    for questions in (4, 10):
        samplers = (CopiedCases(questions, trial) for trial in range(TRIALS))
        yield asyncio.run(falsely_better(f"{questions} questions, 9 copies", samplers))
    logging.disable(logging.NOTSET)
