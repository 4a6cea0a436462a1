"""What the report says of more budget, of the prompt's cost, and of small differences."""

import re

import pytest

from adk_runctx import Comparison, Job
from adk_runctx.testing import ScriptedModel, ScriptedSampler
from support import asyncio_only
from support.jobs import World
from support.optimizers import SEED, optimizer_for, seed_agent

pytestmark = pytest.mark.anyio


@pytest.fixture
def searched(cli, page_of):
    async def run(score, script, **config):
        optimizer = optimizer_for("gepa-prompt", ScriptedModel(script=script), **config)
        done = await Job(optimizer, seed_agent(), ScriptedSampler(score), folder="job").run()
        return done.receipt, cli("report", "job").out, page_of("job").text

    return run


@asyncio_only
async def test_proposals_that_all_lost_are_counted(searched):
    drafts = [f"Draft {number}" for number in range(99)]
    receipt, *texts = await searched(lambda *_: 0.5, drafts, max_metric_calls=100)
    assert receipt.proposals > 10
    for text in texts:
        assert re.search(f"{receipt.proposals} proposals.*none", text)
        assert "proposal short" not in text
        assert "raise max_metric_calls" in text
        assert "next candidate" not in text


@asyncio_only
async def test_a_perfect_score_gets_no_advice_but_a_longer_prompt_is_pointed_out(searched):
    _, *texts = await searched(lambda agent, _: float(agent.instruction != SEED), ["x" * 7_644])
    for text in texts:
        assert re.search(rf"{len(SEED)}\D+7,644 characters", text)
        assert "To search more" not in text
        assert "next candidate" not in text


@asyncio_only
async def test_a_stop_in_the_first_validation_is_no_defeat(cli, page_of):
    await World("gepa-prompt", "job").job(max_total_calls=10, concurrency=1).run()
    for text in cli("report", "job").out, page_of("job").text:
        assert "proposal short" in text
        assert re.search("1 proposal.*none", text)
        assert "next candidate" in text


def test_the_page_names_its_job_and_the_agents_cost(finished_project, page_of):
    text, tokens = (
        page_of(finished_project.out).text,
        finished_project.receipt()["agent_tokens_per_case"],
    )
    for words in ("ticket_router", "gepa-", " UTC", "last gain"):
        assert words in text
    assert re.search(rf"case\D+{tokens['baseline']:.0f}\D+{tokens['best']:.0f}", text)


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (0.1 + 0.2, 0.3, "still failing"),
        (-2e-5, -1e-5, "Baseline -2e-05 Candidate -1e-05"),
        (4990.0, 5000.0, "Baseline 4990.000 Candidate 5000.000"),
        (999_000.0, 999_900.0, "Baseline 999,000 Candidate 999,900"),
    ],
)
@asyncio_only
async def test_scores_of_any_size_are_legible(page_of, cli, before, after, words):
    sampler = ScriptedSampler(lambda agent, _: before if agent.instruction == SEED else after)
    await Comparison(seed_agent(), seed_agent(instruction="New"), sampler, folder="job").run()
    text = page_of("job").text
    assert words in text
    assert "1 worse" not in text
    assert "got worse:" not in text
