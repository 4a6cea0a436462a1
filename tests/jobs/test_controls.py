"""Control cases tell an error of one case from a provider outage, which is never scored."""

import asyncio
import gc
import logging
import math

import anyio
import pytest

from adk_runctx import Job, OptimizationFailedError, OptimizationProviderError, metered_model
from adk_runctx._adk.evaluation.case_scope import CaseError, CaseResult
from adk_runctx._folder.database import Database
from adk_runctx._job.batches import case_timer
from adk_runctx.testing import ScriptedModel, ScriptedSampler
from support import asyncio_only
from support.clients import client_for
from support.jobs import World, failure, findings, simple_and_gepa
from support.local_eval import local_sampler
from support.optimizers import ask, optimizer_for, scored, seed_agent
from support.provider import Answer
from support.provider_errors import ERRORS
from support.tickets import healthy, role_of, router, ticket_job, ticket_of, ticket_sampler

pytestmark = pytest.mark.anyio


class Cases:
    """Scores the seed on one case for each letter. `faults` has the status that a letter gets.

    A case reaches a second model if it is in `advised`, and then gets its fault there.
    """

    def __init__(self, ids, faults, advised="", **arguments):
        self.faults, self.advised, self.attempted, self.requests = faults, advised, "", 0
        optimizer = optimizer_for("gepa-prompt", ScriptedModel(), max_metric_calls=1)
        sampler = ScriptedSampler(lambda *each: self.score(*each), validation=ids)
        self.job = Job(
            optimizer, seed_agent(), sampler, **{"concurrency": 1, "retries": 1} | arguments
        )

    async def score(self, agent, case):
        def answer(_):
            self.requests += 1
            return failure(self.faults[case]) if case in self.faults else "ok"

        self.attempted += case
        name = "advisor" if case in self.advised else "agent"
        llm = metered_model(ScriptedModel(model=name, script=[answer] * 20), stage=name)
        await ask(llm)
        return 1

    async def errors(self):
        receipt = (await self.job.run()).receipt
        return {case.id: case.error for case in receipt.cases if case.error}


def errors_of(done):
    return [case.error for case in done.receipt.cases]


async def test_one_control_after_the_second_attempts_serves_all_of_a_batchs_errors():
    cases = Cases("abcde", {"a": 403, "b": 500, "d": None})
    errored = {"a": "call_failed", "b": "provider_fault", "d": "call_failed"}
    assert await cases.errors() == errored
    assert await cases.errors() == errored
    assert cases.attempted == "abcdeabde"


@asyncio_only
async def test_three_controls_are_tried_and_a_resume_tries_others():
    cases = Cases("abcdefg", {"g": 400})
    score = cases.score

    async def breaking(agent, case):
        if case == "g":
            cases.faults |= dict.fromkeys("def", 400)
        return await score(agent, case)

    cases.score = breaking
    with pytest.raises(OptimizationFailedError, match="worked before"):
        await cases.job.run()
    assert cases.attempted == "abcdefggfed"
    assert await cases.errors() == {"g": "call_failed"}


@pytest.mark.parametrize("status", [400, 413])
@asyncio_only
async def test_with_no_control_a_rejected_request_errors_its_case(status):
    assert await Cases("abc", {"b": status}, advised="b").errors() == {"b": "call_failed"}


@pytest.mark.parametrize(
    "faults", [{"b": 404}, {"b": 429}, {"b": 500}, {"b": None}, {"b": 400, "c": 400}], ids=str
)
@asyncio_only
async def test_with_no_control_any_other_error_fails_the_run(faults):
    cases = Cases("abc", dict(faults), advised=faults)
    with pytest.raises(OptimizationFailedError, match="model 'advisor'"):
        await cases.job.run()
    cases.faults.clear()
    assert await cases.errors() == {}


@pytest.mark.parametrize("healthy_cases", [0, 5])
async def test_an_outage_does_not_wait_for_every_cases_retries(healthy_cases):
    ids = [chr(ord("A") + number) for number in range(50)]
    cases = Cases(ids, dict.fromkeys(ids[healthy_cases:], 503), retries=5)
    score = cases.score

    async def going_down(agent, case):
        if case in cases.faults:
            cases.faults = dict.fromkeys(ids, 503)
        return await score(agent, case)

    cases.score = going_down
    with pytest.raises(OptimizationFailedError, match="may be down"):
        await cases.job.run()
    # One call uses all 5 retries. The five calls after it get 2 each.
    assert cases.requests == healthy_cases + 6 + (2 + 3) * 3


@asyncio_only
async def test_a_first_batch_that_begins_with_its_bad_cases_is_no_outage():
    cases = Cases("abcdefgh", dict.fromkeys("abcde", 500))
    assert list(await cases.errors()) == list("abcde")


@pytest.mark.parametrize("ids", ["a", "abc"])
@asyncio_only
async def test_a_first_batch_that_only_errors_fails_the_run_and_is_not_saved(ids):
    cases = Cases(ids, dict.fromkeys(ids, 400))
    for start in (cases.job.estimate, cases.job.run):
        with pytest.raises(OptimizationFailedError, match=r"none of the first.* 400"):
            await start()
    cases.faults.clear()
    assert await cases.errors() == {}


@asyncio_only
async def test_simple_draws_anew_if_its_seeds_batch_only_errors(monkeypatch):
    draws = iter([["t1"], ["t2"], ["t3"]])
    monkeypatch.setattr("random.sample", lambda *_: next(draws))
    optimizer = optimizer_for("simple", ScriptedModel(), batch_size=1, num_iterations=1)
    sampler = ScriptedSampler(lambda agent, case: math.nan if case == "t1" else 0.5)
    job = Job(optimizer, seed_agent(), sampler)
    with pytest.raises(OptimizationFailedError, match="none of the first"):
        await job.run()
    assert (await job.run()).receipt.baseline_score == 0.5


@asyncio_only
async def test_an_older_folder_that_holds_only_errors_runs_them_again(tmp_path):
    cases = Cases("ab", {}, folder=tmp_path)
    await cases.job.estimate()
    (tmp_path / "scores.json").unlink(missing_ok=True)
    database = Database(tmp_path / "saved_work.sqlite")
    for key in [key for key in database.values if key.startswith("case:")]:
        database.put(key, CaseResult(error=CaseError.AGENT_RAISED).as_saved())
    database.close()
    assert await cases.errors() == {}
    assert cases.attempted == "abab"


@pytest.mark.parametrize("error", [400, 500, "no score"])
@simple_and_gepa
@asyncio_only
async def test_a_candidate_that_errors_on_every_case_loses(kind, error):
    async def score(agent, case):
        is_bad = agent.instruction == "Draft 1"
        if error != "no score":
            script = [failure(error)] * is_bad
            await ask(metered_model(ScriptedModel(script=script), stage="agent"))
        return math.nan if is_bad else 0.9 if "Draft" in agent.instruction else 0.5

    job = Job(optimizer_for(kind, ScriptedModel()), seed_agent(), ScriptedSampler(score), retries=0)
    assert (await job.run()).best_agent.instruction == "Draft 2"


@asyncio_only
async def test_a_proposal_that_fails_with_its_control_loses_no_round(kind):
    async def in_call(number):
        if world.last_model != "agent":
            raise failure(400)

    world = World(kind)
    world.in_call, job = in_call, world.job()
    for _ in range(3):
        with pytest.raises(OptimizationProviderError):
            await job.run()
    world.in_call = World(kind).in_call
    assert findings(await job.run()) == findings(await World(kind).job().run())


@asyncio_only
async def test_a_request_that_simple_repeats_costs_one_resume():
    def answer(request):
        return "OK" if len(request.contents[0].parts[0].text) < 50 else failure(400)

    optimizer = optimizer_for("simple", ScriptedModel(script=[answer] * 20))
    job = Job(optimizer, seed_agent(), ScriptedSampler())
    with pytest.raises(OptimizationProviderError):
        await job.run()
    assert (await job.run()).receipt.run.run_status == "completed"


@pytest.mark.parametrize(("failed_runs", "drafts"), [(1, 3), (2, 2)])
@asyncio_only
async def test_an_older_folders_count_of_rejections_holds(failed_runs, drafts, tmp_path):
    async def in_call(number):
        if world.last_model != "agent":
            raise failure(400)

    world = World("simple", tmp_path)
    world.in_call = in_call
    with pytest.raises(OptimizationProviderError):
        await world.job().run()
    database = Database(tmp_path / "saved_work.sqlite")
    (key,) = (key for key in database.values if key.startswith("rejected:proposal:"))
    database.put(key, failed_runs)
    database.close()
    world.in_call = World("simple").in_call
    assert (await world.job().run()).best_agent.instruction == f"Draft {drafts}"


# The rest go through ADK's real clients and its `LocalEvalSampler`.


@asyncio_only
async def test_a_resume_with_no_key_saves_nothing(provider, monkeypatch, tmp_path, caplog):
    def job(**limit):
        agent = router(instruction="RULE_a RULE_d")
        return ticket_job(agent=agent, folder=tmp_path, max_metric_calls=4, **limit)

    provider.answer = healthy
    await job(max_total_calls=6, concurrency=1).run()
    with monkeypatch.context() as without:
        without.delenv("GOOGLE_API_KEY")
        # A client that found no key fails again as it is collected, so none may outlive this block.
        without.setattr("google.genai._api_client.BaseApiClient.__del__", lambda _: None)
        without.setattr("google.genai.client.Client.__del__", lambda _: None)
        caplog.set_level(logging.CRITICAL)
        with pytest.raises(OptimizationFailedError, match="API key"):
            await job().run()
        gc.collect()
    assert (await job().run()).receipt.baseline_score == 0.5


@asyncio_only
@pytest.mark.parametrize(
    ("client", "error", "cause", "requests"),
    [
        ("AnthropicLlm", "usage limits", "usage limit", 2 * 2 + 2),
        ("LiteLlm", "no quota", "credit", 1),
        ("Gemini", "day's quota", "quota for the day", 1),
    ],
)
async def test_an_account_that_runs_out_in_mid_batch(provider, client, error, cause, requests):
    def answer(exchange):
        if role_of(exchange) == "judge":
            return healthy(exchange)
        is_out = has_run_out and provider.tally(exchange.model)[0] > 2
        return ERRORS[error][0].answer if is_out else Answer("QUEUE_d")

    provider.answer, has_run_out = answer, True
    agent = router(model=client_for(client, provider.url))
    job = ticket_job(agent=agent, max_metric_calls=4, concurrency=1)
    with pytest.raises(OptimizationFailedError, match=cause):
        await job.run()
    assert sum(exchange.failed for exchange in provider.exchanges) == requests
    has_run_out = False
    assert scored((await job.run()).result) == [("Route.", 0.25)]


@asyncio_only
@pytest.mark.parametrize(
    ("error", "code"),
    [
        ("request too large", "provider_fault"),
        ("flagged input", "call_failed"),
        ("echo", "call_failed"),
    ],
)
async def test_an_error_about_one_request_errors_its_case(provider, error, code):
    def answer(exchange):
        is_it = role_of(exchange) == "agent" and ticket_of(exchange) == "v1"
        return ERRORS[error][0].answer if is_it else healthy(exchange)

    provider.answer = answer
    done = await ticket_job("LiteLlm", max_metric_calls=4, retries=1).run()
    assert errors_of(done) == [None, code, None, None]


@asyncio_only
async def test_a_judges_failure_in_one_turn_errors_a_case_of_two_turns(provider):
    def answer(exchange):
        is_it = role_of(exchange) == "judge" and ticket_of(exchange) == "v1"
        return Answer(status=500) if is_it else healthy(exchange)

    provider.answer, sampler = answer, ticket_sampler(queues="ab", samples=1)
    for case in sampler._eval_sets_manager.get_eval_set("app", "validation").eval_cases:
        case.conversation *= 2
    done = await ticket_job(sampler=sampler, max_metric_calls=2, retries=0).run()
    assert errors_of(done) == [None, "provider_fault"]


@asyncio_only
@pytest.mark.parametrize(("silent", "error"), [({1}, None), ({1, 3}, "simulated_user_failed")])
async def test_a_simulated_user_that_says_nothing_is_named(provider, silent, error):
    def answer(exchange):
        is_user = exchange.model == "gemini-user"
        return Answer(
            "" if is_user and provider.tally("gemini-user")[0] in silent else "</finished>"
        )

    options = {"judge_model": "gemini-judge", "num_samples": 1}
    sampler = local_sampler(
        2,
        {"conversation_scenario": {"starting_prompt": "Hi", "conversation_plan": "Say more."}},
        criteria={
            "per_turn_user_simulator_quality_v1": {"threshold": 1, "judge_model_options": options}
        },
        user_simulator_config={"model": "gemini-user"},
    )
    provider.answer = lambda e: Answer('{"is_valid": true}') if "judge" in e.model else answer(e)
    done = await ticket_job(sampler=sampler, max_metric_calls=1, concurrency=1).run()
    assert errors_of(done) == [error, None]


async def await_a_cancelled_task():
    task = asyncio.create_task(anyio.sleep_forever())
    task.cancel()
    await task


def with_a_tool(provider, on_v1, **arguments):
    async def look_up(ticket: str) -> str:
        """Looks the rules up."""
        if ticket == "v1":
            await on_v1()
        return "RULE_a"

    def answer(exchange):
        if role_of(exchange) != "agent" or "RULE" in exchange.text:
            return healthy(exchange)
        return Answer(tool="look_up", arguments={"ticket": ticket_of(exchange)})

    provider.answer, sampler = answer, ticket_sampler(queues="ab", samples=1)
    return ticket_job(
        agent=router(tools=[look_up]), sampler=sampler, max_metric_calls=2, **arguments
    )


async def test_a_tool_that_awaits_a_cancelled_task_errors_its_case(provider):
    done = await with_a_tool(provider, await_a_cancelled_task).run()
    assert errors_of(done) == [None, "agent_raised"]


@asyncio_only
async def test_a_sampler_that_awaits_a_cancelled_task_errors_its_case():
    async def score(agent, case):
        return await await_a_cancelled_task() if case == "v2" else 0.5

    optimizer = optimizer_for("gepa-prompt", ScriptedModel(), max_metric_calls=1)
    done = await Job(optimizer, seed_agent(), ScriptedSampler(score)).run()
    assert errors_of(done) == [None, "agent_raised"]


@asyncio_only
async def test_a_tool_that_hangs_times_out(provider, monkeypatch):
    hung = []

    async def tick(seconds):
        """Time passes only while the tool hangs."""
        await (anyio.lowlevel.checkpoint() if hung else asyncio.shield(hangs))

    async def hang():
        nonlocal hangs
        hung.append(hangs.set_result(None))
        try:
            await anyio.sleep_forever()
        finally:
            hangs = asyncio.Future()
            hung.clear()

    hangs = asyncio.Future()
    monkeypatch.setattr(case_timer, "sleep", tick)
    done = await with_a_tool(provider, hang, case_timeout=5, concurrency=1).run()
    assert errors_of(done) == [None, "timed_out"]


@asyncio_only
async def test_a_judge_that_fails_the_controls_too_is_down_though_it_had_skipped_them(provider):
    def answer(exchange):
        is_spent = sum(role_of(each) == "judge" for each in provider.exchanges) > 1
        return (
            Answer(status=400) if role_of(exchange) == "judge" and is_spent else healthy(exchange)
        )

    provider.answer = answer
    options = {"judge_model": "gemini-judge", "num_samples": 3}
    judge = {"threshold": 0.5, "judge_model_options": options}
    criteria = {"response_match_score": 0.9, "final_response_match_v2": judge}
    sampler = ticket_sampler(queues="bbaaab", eval_config={"criteria": criteria})
    job = ticket_job(
        agent=router(instruction="RULE_a"), sampler=sampler, max_metric_calls=6, concurrency=1
    )
    with pytest.raises(OptimizationFailedError):
        await job.run()
    provider.answer = healthy
    assert (await job.run()).receipt.baseline_score == 0.5


@asyncio_only
async def test_an_outage_that_ends_between_two_controls_is_no_score():
    class Brief(Cases):
        async def score(self, agent, case):
            self.faults = {case: 400} if 3 <= self.requests < 3 + 6 + 2 else {}
            return await super().score(agent, case)

    assert await Brief("abcdef", {}).errors() == {}


@asyncio_only
async def test_a_control_is_sought_among_cases_that_were_not_drawn(monkeypatch):
    cases = Cases("v", {"c": 403}, advised="cdef")
    monkeypatch.setattr("random.sample", lambda *_: list("abc"))
    sampler = ScriptedSampler(cases.score, train=list("abcdef"), validation=["v"])
    optimizer = optimizer_for("simple", ScriptedModel(), num_iterations=0)
    assert (await Job(optimizer, seed_agent(), sampler).run()).receipt.baseline_score == 2 / 3


@asyncio_only
@pytest.mark.parametrize(
    "body",
    [
        {"error": {"code": 502, "message": "upstream"}},
        {"choices": [{"finish_reason": "error", "message": {"role": "assistant", "content": ""}}]},
    ],
)
async def test_a_failure_inside_a_chat_completion_is_retried(provider, body):
    provider.answer = lambda each: Answer(body=body) if each.number == 1 else Answer("QUEUE_a")
    sampler = ticket_sampler(queues="a", eval_config={"criteria": {"response_match_score": 1}})
    agent = router(model=client_for("OpenAILlm", provider.url))
    receipt = (await ticket_job(agent=agent, sampler=sampler, max_metric_calls=1).run()).receipt
    assert receipt.baseline_score == 1
    assert receipt.retries == 1
