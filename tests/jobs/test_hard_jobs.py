"""A job's hard limit holds over all of its runs."""

import json
import re
import shutil

import pytest
from google.genai import types

from adk_runctx import OptimizationFailedError, RootBudget
from support import asyncio_only
from support.jobs import World
from support.provider import Answer
from support.tickets import healthy, role_of, router, ticket_job, ticket_of, ticket_sampler

pytestmark = pytest.mark.anyio


def billing_the_most(exchange):
    answer = healthy(exchange)
    answer.bills_the_most, answer.report_usage = True, exchange.number % 5 != 0
    return Answer(status=502, bills_the_most=True) if exchange.number % 7 == 0 else answer


async def test_each_run_stops_less_than_one_reservation_short_of_the_limit(provider, tmp_path):
    provider.answer = billing_the_most
    for limit in (100_000, 100_000, 250_000):
        job = ticket_job(folder=tmp_path, max_total_tokens=limit, hard=True, concurrency=32)
        receipt = (await job.run()).receipt
        assert receipt.run.run_status == "budget_exceeded"
        assert receipt.usage_coverage == "partial"
        assert receipt.root.charged_tokens < provider.tally()[1] <= receipt.tokens_at_most <= limit
        assert receipt.tokens_at_most == receipt.root.charged_tokens + receipt.root.reserved_tokens
        assert limit - receipt.tokens_at_most < int(re.search(r"reserve (\d+)", receipt.why)[1])


@asyncio_only
async def test_a_killed_runs_reservations_stay_held(tmp_path):
    world = World("simple", tmp_path / "job")

    async def in_call(number):
        if number == 2:
            shutil.copytree(world.folder, tmp_path / "killed")

    world.in_call = in_call
    await world.job(max_total_tokens=10**6, hard=True, concurrency=1).run()
    world.folder = tmp_path / "killed"
    receipt = (await world.job(max_total_tokens=10**6, hard=True).run()).receipt
    assert receipt.root.reserved_tokens == 9229
    assert receipt.tokens_at_most == receipt.root.charged_tokens + 9229


@asyncio_only
async def test_without_a_hard_limit_partial_coverage_has_no_upper_bound(provider, tmp_path):
    provider.answer = billing_the_most
    await ticket_job(folder=tmp_path, max_metric_calls=4).run()
    assert json.loads((tmp_path / "receipt.json").read_bytes())["tokens_at_most"] is None


@asyncio_only
@pytest.mark.parametrize("role", ["agent", "judge"])
async def test_an_answer_that_the_output_cap_cut_off_errors_its_case(provider, role):
    def answer(exchange):
        answer = healthy(exchange)
        answer.cut_off = role_of(exchange) == role and ticket_of(exchange) == "v1"
        return answer

    provider.answer = answer
    receipt = (
        await ticket_job(max_metric_calls=4, max_total_tokens=10**6, hard=True).run()
    ).receipt
    assert [case.error for case in receipt.cases] == [None, "cut_off_by_cap", None, None]


def with_an_image():
    sampler = ticket_sampler()
    case = sampler._eval_sets_manager.get_eval_set("app", "train").eval_cases[2]
    image = types.Part.from_bytes(data=b"png", mime_type="image/png")
    case.conversation[0].user_content.parts.append(image)
    return sampler


@pytest.mark.parametrize("whose", ["own", "parent's"])
@asyncio_only
async def test_a_case_with_an_image_is_bad_input_and_leaves_no_folder(provider, whose, tmp_path):
    hard = {"max_total_tokens": 10**6, "hard": True}
    own, parents = (hard, {}) if whose == "own" else ({}, hard)
    job = ticket_job(sampler=with_an_image(), folder=tmp_path / "job", **own)
    with RootBudget(**parents).bind(), pytest.raises(ValueError, match=r"'t2'.*media"):
        await job.run()
    assert provider.exchanges == []
    assert list(tmp_path.iterdir()) == []


@asyncio_only
async def test_an_agent_whose_callback_may_take_the_image_out_is_not_refused(provider):
    provider.answer, agent = healthy, router(before_model_callback=lambda **_: None)
    hard = {"max_total_tokens": 10**6, "hard": True}
    await ticket_job(agent=agent, sampler=with_an_image(), max_metric_calls=1, **hard).run()


@asyncio_only
async def test_refused_connections_are_an_outage_and_hold_no_tokens(provider):
    provider.shutdown()
    provider.socket.close()
    with pytest.raises(OptimizationFailedError, match="network") as stop:
        await ticket_job(max_total_tokens=200_000, hard=True, retries=1).run()
    receipt = stop.value.partial_result.receipt
    assert receipt.root.reserved_tokens == 0
    assert receipt.run.exceeded_limit is None
