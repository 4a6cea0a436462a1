"""A case that no reflection will read is judged only until one metric has failed it."""

import re

import pytest
from google.adk.optimization.local_eval_sampler import LocalEvalSampler

from adk_runctx import Job
from support import asyncio_only
from support.optimizers import optimizer_for, scored
from support.tickets import (
    healthy,
    role_of,
    router,
    ticket_job,
    ticket_of,
    ticket_optimizer,
    ticket_sampler,
)

pytestmark = [pytest.mark.anyio, asyncio_only]

JUDGE = {"threshold": 0.5, "judge_model_options": {"judge_model": "gemini-judge", "num_samples": 1}}


def two_metrics(**options):
    criteria = {"final_response_match_v2": JUDGE, "response_match_score": 1}
    return ticket_sampler(eval_config={"criteria": criteria}, **options)


def judged(provider):
    return [ticket_of(each) for each in provider.exchanges if role_of(each) == "judge"]


def reflections(provider):
    texts = (each.text for each in provider.exchanges if role_of(each) == "reflect")
    return [re.sub(r"\d+(\.\d+)?", "", text) for text in texts]  # without timings


async def test_the_scores_and_the_reflections_are_stocks_for_fewer_verdicts(provider, tmp_path):
    provider.answer = healthy
    stock = await ticket_optimizer().optimize(router(), two_metrics())
    stocks_verdicts, stocks_reflections = len(judged(provider)), reflections(provider)
    provider.exchanges.clear()
    done = await ticket_job(sampler=two_metrics(), folder=tmp_path).run()
    assert scored(done.result) == scored(stock)
    assert reflections(provider) == stocks_reflections
    assert sorted(each for each in judged(provider) if each.startswith("v")) == ["v0", "v1", "v1"]
    skipped = done.receipt.judge_calls_saved.metrics_skipped
    assert skipped == stocks_verdicts - len(judged(provider)) > 9
    assert done.receipt.cases_lacking_a_verdict.baseline == 0
    (note,) = done.receipt.notes
    assert "chance" in note
    again = await ticket_job(sampler=two_metrics(), folder=tmp_path).run()
    assert again.receipt.judge_calls_saved.metrics_skipped == skipped


async def test_simple_reads_no_case(provider):
    provider.answer = healthy
    optimizer = optimizer_for("simple", optimizer_model="gemini-reflect", num_iterations=0)
    receipt = (await Job(optimizer, router(), two_metrics()).run()).receipt
    assert judged(provider) == []
    assert receipt.judge_calls_saved.metrics_skipped == 3 + 4


@pytest.mark.parametrize("has_run", [False, True])
async def test_an_estimate_takes_every_metric_to_be_judged(provider, has_run):
    provider.answer, job = healthy, ticket_job(sampler=two_metrics(), max_metric_calls=4)
    if has_run:
        await job.run()
    assert (await job.estimate()).seed.calls == 4 * 2


async def test_a_sampler_that_makes_its_own_scores_gets_every_metric(provider):
    class PartialCredit(LocalEvalSampler):
        async def sample_and_score(self, *arguments):
            return await super().sample_and_score(*arguments)

    provider.answer, sampler = healthy, two_metrics()
    sampler.__class__ = PartialCredit
    await ticket_job(sampler=sampler, max_metric_calls=4).run()
    assert len(judged(provider)) == 4
