"""A provider outage is never a score. ADK's real clients, against the provider's own tally."""

import random
import re
import threading
import time

import pytest
from google.genai import types

from adk_runctx import (
    OptimizationFailedError,
    OptimizationProviderError,
    OptimizationStopped,
    govern,
)
from adk_runctx._calls import retries
from adk_runctx.testing import ScriptedModel, reply
from support import asyncio_only
from support.optimizers import ask, our_threads, scored
from support.provider import Answer
from support.provider_errors import BLOCKED, ERRORS
from support.tickets import (
    PREFIXES,
    healthy,
    role_of,
    router,
    ticket_job,
    ticket_of,
    ticket_optimizer,
    ticket_sampler,
)

pytestmark = pytest.mark.anyio

each_client = pytest.mark.parametrize("client", PREFIXES)
FOUND = [("Route.", 0), ("Route. RULE_b", 0.25), ("Route. RULE_a RULE_b", 0.5)]


def failing(should_fail, fault):
    return lambda exchange: fault if should_fail(exchange) else healthy(exchange)


def without_timings(exchanges):
    return {re.sub(r"\d+(\.\d+)?", "", exchange.text) for exchange in exchanges}


def failures(provider):
    return sum(exchange.failed for exchange in provider.exchanges)


@asyncio_only
@each_client
async def test_a_job_finds_what_stock_adk_finds_with_fewer_requests(provider, client):
    provider.answer = healthy
    stock = await ticket_optimizer(client).optimize(router(client), ticket_sampler(client))
    stocks = provider.exchanges.copy()
    provider.exchanges.clear()
    done = await ticket_job(client).run()
    assert scored(done.result) == scored(stock) == FOUND
    timed = {"best_outputs_valset": None}  # ADK's data for a case holds how long it took.
    assert done.result.gepa_result | timed == stock.gepa_result | timed
    assert without_timings(provider.exchanges) == without_timings(stocks)
    root, saved = done.receipt.root, done.receipt.judge_calls_saved
    requests, tokens = provider.tally()
    assert root.started_calls == requests
    assert root.charged_tokens == tokens
    assert root.started_calls + saved.by_stopping_early + saved.by_reuse == len(stocks)
    assert min(saved.by_stopping_early, saved.by_reuse) > 0


@each_client
async def test_one_request_in_five_failing_changes_nothing(provider, client):
    chance, faults = random.Random(1), [Answer(status=429), Answer(status=503), Answer(reset=True)]
    provider.answer = lambda e: chance.choice(faults) if chance.random() < 0.2 else healthy(e)
    done = await ticket_job(client, reuse_verdicts=False).run()
    receipt = done.receipt
    assert scored(done.result) == FOUND
    assert our_threads() == []
    assert receipt.retries == failures(provider) > 5
    requests, tokens = provider.tally()
    assert receipt.root.started_calls + receipt.retries == requests
    assert receipt.root.charged_tokens == tokens


@asyncio_only
async def test_a_provider_that_takes_six_at_once_refuses_few(provider, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 0.05)
    places = threading.Semaphore(6)

    def answer(exchange):
        if not places.acquire(blocking=False):
            return Answer(status=429)
        time.sleep(0.15)  # the model at work
        places.release()
        return healthy(exchange)

    provider.answer = answer
    sampler = ticket_sampler(queues="abcd" * 12)
    agent = router(instruction="Route. RULE_a")
    job = ticket_job(agent=agent, sampler=sampler, max_metric_calls=48, concurrency=32)
    receipt = (await job.run()).receipt
    assert receipt.baseline_score == 0.25
    assert receipt.errored_cases.baseline == 0
    assert 0 < failures(provider) < len(provider.exchanges) / 4


@asyncio_only
@pytest.mark.parametrize(
    ("client", "role", "fault"),
    [
        ("Gemini", "agent", Answer(status=503)),
        ("Gemini", "judge", Answer(status=500)),
        ("Gemini", "agent", Answer(status=429)),
        ("Gemini", "judge", Answer(reset=True)),
        ("Gemini", "reflect", Answer(status=503)),
        ("Gemini", "agent", Answer(status=401)),
        ("Gemini", "judge", ERRORS["invalid key"][0].answer),
        # Each role gets its client in another way, and LiteLlm has retries of its own to turn off.
        ("LiteLlm", "agent", Answer(status=429)),
        ("LiteLlm", "judge", Answer(reset=True)),
        ("LiteLlm", "reflect", Answer(status=503)),
        ("LiteLlm", "agent", Answer(status=401)),
    ],
    ids=lambda value: value if isinstance(value, str) else "reset" if value.reset else value.status,
)
async def test_an_outage_in_mid_run_fails_it_and_scores_no_zero(provider, client, role, fault):
    batches = []

    def is_down(exchange):
        return role_of(exchange) == role and len(batches) >= 4  # once the first draft is validated

    def observe(record):
        if type(record).__name__ == "BatchScored":
            batches.append(record)

    provider.answer = failing(is_down, fault)
    job = ticket_job(client, retries=2, reuse_verdicts=False, observers=[observe])
    expected = OptimizationProviderError if role == "reflect" else OptimizationFailedError
    with pytest.raises(expected) as stop:
        await job.run()
    done = stop.value.partial_result
    assert scored(done.result) == FOUND[:2]
    assert done.best_agent.instruction == FOUND[1][0]
    assert done.receipt.best_score == 0.25
    assert "secret" not in done.receipt.why
    assert len(batches) == (5 if role == "reflect" else 4)
    if fault.status in (400, 401):
        assert "API key" in str(stop.value)
        assert done.receipt.retries == 0
    else:  # Two attempts of two cases, and three controls. The client adds no retries.
        samples = 2 if role == "judge" else 1
        assert 3 <= failures(provider) <= (2 * 2 + 3) * samples * 3

    provider.answer = healthy
    assert scored((await job.run()).result) == FOUND


@asyncio_only
@pytest.mark.parametrize(("status", "error"), [(500, "provider_fault"), (400, "call_failed")])
async def test_a_case_that_always_fails_beside_healthy_ones_is_errored(provider, status, error):
    def is_poison(exchange):
        return role_of(exchange) == "agent" and ticket_of(exchange) == "v0"

    provider.answer = failing(is_poison, Answer(status=status))
    agent = router(instruction="Route. RULE_a RULE_b")
    receipt = (await ticket_job(agent=agent, retries=1, max_metric_calls=4).run()).receipt
    assert [(case.baseline, case.error) for case in receipt.cases[:2]] == [(0, error), (1, None)]
    assert failures(provider) == (4 if status == 500 else 2)
    (note,) = receipt.notes
    assert "errored" in note
    assert re.findall(r"\d+", note) == [
        "1",
        "0",
        "1",
        "1",
    ]  # in all, their score, and each side's count


@asyncio_only
async def test_cases_whose_first_calls_fail_get_their_true_score(provider):
    provider.answer = failing(lambda exchange: exchange.number <= 4, Answer(status=400))
    agent, sampler = router(instruction="Route. RULE_a"), ticket_sampler(queues="aaaaab")
    receipt = (await ticket_job(agent=agent, sampler=sampler, max_metric_calls=6).run()).receipt
    assert round(receipt.baseline_score, 3) == 0.833
    assert receipt.notes == ()
    agents = [ticket_of(each) for each in provider.exchanges if role_of(each) == "agent"]
    assert sorted(agents[6:]) == ["v0", "v1", "v2", "v3"]  # after the rest of their batch


async def seed_after(provider, *first_answers):
    """Score a seed that passes its one case, where the agent's first requests get these answers."""
    answers = list(first_answers)
    provider.answer = lambda e: answers.pop(0) if answers else healthy(e)
    agent, sampler = router(instruction="RULE_a"), ticket_sampler(queues="a", samples=1)
    return (await ticket_job(agent=agent, sampler=sampler, max_metric_calls=1).run()).receipt


@asyncio_only
async def test_an_empty_200_is_not_scored(provider):
    assert (await seed_after(provider, Answer(body={}))).baseline_score == 1


@asyncio_only
async def test_a_500_before_an_answer_leaves_the_agents_tokens_known(provider):
    receipt = await seed_after(provider, Answer(status=500))
    assert receipt.agent_tokens_per_case.baseline == provider.tally("gemini-agent")[1]


@asyncio_only
async def test_the_part_of_an_answer_before_a_failed_continuation_is_charged(provider):
    receipt = await seed_after(provider, Answer("QUE", continuation=True), Answer(status=503))
    assert receipt.baseline_score == 1
    assert receipt.root.charged_tokens == provider.tally()[1]


@asyncio_only
async def test_an_agents_custom_model_that_raises_is_named(provider):
    agent = router(model=ScriptedModel(script=[KeyError("secret")] * 9))
    with pytest.raises(OptimizationFailedError, match=r"KeyError.*your model class"):
        await ticket_job(agent=agent, sampler=ticket_sampler(queues="a")).run()


async def test_an_optimizers_custom_model_that_raises_is_not_blamed_on_a_provider():
    model = ScriptedModel(script=[KeyError("secret")])
    with pytest.raises(OptimizationProviderError, match="KeyError") as stop:
        await govern(None, lambda run: ask(run.model(model, stage="reflection")))
    assert "provider" not in str(stop.value)


@asyncio_only
async def test_a_judge_that_turns_to_prose_fails_the_run_and_none_of_it_is_kept(provider):
    def has_turned(exchange):
        return role_of(exchange) == "judge" and provider.tally("gemini-judge")[0] > 6

    provider.answer = failing(has_turned, Answer("Looks fine to me."))
    sampler, agent = ticket_sampler(queues="a" * 18, samples=1), router(instruction="RULE_a")
    job = ticket_job(agent=agent, sampler=sampler, concurrency=1)
    with pytest.raises(OptimizationFailedError, match=r"no usable verdict.* worked before"):
        await job.run()
    provider.answer = healthy
    assert (await job.run()).receipt.baseline_score == 1


@asyncio_only
@each_client
async def test_an_answer_that_was_cut_off_is_scored_as_adk_scores_it(provider, client):
    provider.answer = failing(lambda e: role_of(e) == "agent", Answer("QUEUE_a", cut_off=True))
    stock = await ticket_sampler(client).sample_and_score(router(client))
    receipt = (await ticket_job(client, max_metric_calls=4).run()).receipt
    assert {case.id: case.baseline for case in receipt.cases} == stock.scores
    assert receipt.errored_cases.baseline == 0


@asyncio_only
async def test_the_users_own_retry_options_replace_ours(provider):
    options = types.HttpRetryOptions(attempts=2, initial_delay=0.001, max_delay=0.001, jitter=0.001)
    config = types.GenerateContentConfig(http_options=types.HttpOptions(retry_options=options))
    provider.answer = lambda _: Answer(status=429)
    with pytest.raises(OptimizationStopped) as stop:
        await ticket_job(agent=router(generate_content_config=config), concurrency=1).run()
    assert len(provider.exchanges) == 2 * stop.value.partial_result.receipt.root.started_calls


@asyncio_only
@each_client
async def test_the_providers_advice_sets_the_wait(provider, client, monkeypatch):
    waits = []

    async def note_wait(seconds, run):
        waits.append(seconds)

    monkeypatch.setattr(retries, "sleep_unless_stopped", note_wait)
    advice = {1: "7", 2: "600"}
    provider.answer = lambda e: (
        Answer(status=429, retry_after=advice[e.number]) if e.number in advice else healthy(e)
    )
    sampler = ticket_sampler(client, queues="a", samples=1)
    await ticket_job(client, sampler=sampler, max_metric_calls=1).run()
    assert 7 <= waits[0] <= 8.75
    assert waits[1:] == [60]


def test_waits_double_from_a_second_to_a_minute_with_jitter(monkeypatch):
    monkeypatch.undo()
    for number, middle in enumerate([1, 2, 4, 8, 16, 32, 60, 60], start=1):
        waits = {retries.seconds_before_retry(number, None) for _ in range(50)}
        assert 0.75 * middle <= min(waits) < max(waits) <= min(1.25 * middle, 60)


@asyncio_only
async def test_cases_that_never_reach_the_model_do_not_hide_an_outage(provider):
    def canned(callback_context, llm_request):
        if llm_request.contents[0].parts[0].text.endswith("b"):
            return reply("QUEUE_b")
        return None

    provider.answer = failing(lambda e: role_of(e) == "agent", Answer(status=503))
    agent = router(instruction="RULE_a", before_model_callback=canned)
    job = ticket_job(agent=agent, sampler=ticket_sampler(queues="baab"), retries=1)
    with pytest.raises(OptimizationFailedError, match="retries"):
        await job.run()
    provider.answer = healthy
    assert (await job.run()).receipt.baseline_score == 1


@asyncio_only
async def test_no_proposal_is_made_from_a_judges_outage(provider):
    def answer(exchange):
        if role_of(exchange) == "reflect":
            return Answer(f"Junk {exchange.number}")
        is_prose = role_of(exchange) == "judge" and provider.tally("gemini-agent")[0] > 4
        return Answer("Fine.") if is_prose else healthy(exchange)

    provider.answer, job = answer, ticket_job(max_metric_calls=20)
    with pytest.raises(OptimizationFailedError, match="no usable verdict"):
        await job.run()
    assert provider.tally("gemini-reflect")[0] == 0
    provider.answer = healthy
    assert scored((await job.run()).result) == FOUND


@asyncio_only
@pytest.mark.parametrize("fault", ["echo", "minute's quota", "blocked"])
async def test_a_reflection_that_always_fails_loses_its_round_on_the_next_resume(provider, fault):
    rejected = []

    def is_too_long(exchange):
        tickets = re.findall(r"TICKET_\w+", exchange.text)
        if role_of(exchange) == "reflect" and not rejected:
            rejected.append(tickets)
        return role_of(exchange) == "reflect" and tickets in rejected

    answer = BLOCKED.answer if fault == "blocked" else ERRORS[fault][0].answer
    provider.answer, job = (
        failing(is_too_long, answer),
        ticket_job(sampler=ticket_sampler(samples=1), retries=0),
    )
    with pytest.raises(OptimizationProviderError):
        await job.run()
    receipt = (await job.run()).receipt
    assert receipt.best_score > 0
    assert failures(provider) == 2
    assert [call.status for call in receipt.run.events[:2]] == ["provider_error", "completed"]
    assert (await job.run()).receipt.root.started_calls == receipt.root.started_calls
