"""Jobs that shorten several texts. `tests/cli/test_cheaper.py` has those with one."""

import pytest
from google.adk.agents import LlmAgent

from adk_runctx import Job, OptimizationFailedError, RewriteRules
from adk_runctx._adk.prompts import prompts_of
from adk_runctx.testing import ScriptedModel, ScriptedSampler
from support.optimizers import optimizer_for, seed_agent, skilled_agent

pytestmark = pytest.mark.anyio

LONG = "Be kind and very thorough. " * 3


def job_of(kind, agent, max_chars, **options):
    def score(agent, case):
        """Each short text costs one validation case, so the seed stays the top scorer."""
        short = sum(text == "Cut." for text in prompts_of(agent).texts.values())
        return float(case not in [f"v{number}" for number in range(short)])

    optimizer = optimizer_for(kind, ScriptedModel(script=["Cut."] * 9), max_metric_calls=999)
    sampler = ScriptedSampler(score, validation=[f"v{number}" for number in range(9)])
    return Job(optimizer, agent, sampler, rewrite=RewriteRules(max_chars=max_chars), **options)


async def test_each_long_target_is_shortened_across_a_resume(tmp_path):
    helpers = [LlmAgent(name="long", instruction=LONG), LlmAgent(name="fine", instruction="Fine.")]
    agent = seed_agent(instruction=LONG, sub_agents=helpers)
    options = {"targets": "*", "rounds": 3, "folder": tmp_path}
    with pytest.raises(OptimizationFailedError, match="no proposal both fitted"):
        await job_of("gepa-prompt", agent, 20, **options | {"rounds": 1}).run()
    done = await job_of("gepa-prompt", agent, 20, **options).run()
    assert prompts_of(done.best_agent).texts == {"": "Cut.", "long": "Cut.", "fine": "Fine."}
    assert done.receipt.best_score < done.receipt.baseline_score


async def test_a_long_skill_counts_only_if_the_optimizer_rewrites_skills():
    agent = skilled_agent()
    agent.instruction = "Help."
    done = await job_of("gepa-prompt", agent, 8, rounds=1).run()
    assert done.best_agent.instruction == "Help."
    with pytest.raises(OptimizationFailedError, match="no proposal both fitted"):
        await job_of("gepa-root", agent, 8, rounds=0).run()
