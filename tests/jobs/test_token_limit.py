"""A job ends close to its ordinary token limit, whatever its concurrency and its provider."""

import json
import random
import shutil

import anyio
import pytest
from google.genai import types

from adk_runctx import Comparison, Job, metered_model
from adk_runctx._calls import retries
from adk_runctx.testing import ScriptedModel, ScriptedSampler, reply
from support import asyncio_only, both_backends
from support.agents import Wrapper
from support.jobs import World, failure, on_a_jumping_clock
from support.optimizers import ask, optimizer_for, request, seed_agent
from support.provider import Answer
from support.tickets import healthy, ticket_job

pytestmark = pytest.mark.anyio


class Cases:
    """One call for each size of input. Every call that can start does so before any answers."""

    def __init__(self, sizes, *, reports_usage=True):
        self.sizes, self.reports_usage = sizes, reports_usage
        self.bills, self.in_flight, self.most_in_flight = [], 0, 0
        self.llm = metered_model(ScriptedModel(script=[self.answer] * 1000), stage="agent")
        self._chance, self._all_are_waiting = random.Random(0), None

    async def answer(self, sent):
        text = "a" * self._chance.randint(200, 400)
        prompt, output = len(sent.contents[0].parts[0].text) // 4, len(text) // 4
        self.bills.append(prompt + output)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        await self.wait_for_the_others()
        self.in_flight -= 1
        usage = types.GenerateContentResponseUsageMetadata(
            prompt_token_count=prompt, total_token_count=prompt + output
        )
        return reply(text, usage_metadata=usage if self.reports_usage else None)

    async def wait_for_the_others(self):
        if self._all_are_waiting is None:
            self._all_are_waiting = anyio.Event()
            await anyio.wait_all_tasks_blocked()
            self._all_are_waiting.set()
            self._all_are_waiting = None
        else:
            await self._all_are_waiting.wait()

    async def score(self, agent, case):
        async for _ in self.llm.generate_content_async(request("q" * self.sizes[int(case)])):
            pass
        return 0.5

    async def run(self, **arguments):
        optimizer = optimizer_for("gepa-prompt", ScriptedModel(), max_metric_calls=1)
        sampler = ScriptedSampler(self.score, validation=list(map(str, range(len(self.sizes)))))
        job = Job(optimizer, seed_agent(), sampler, **{"concurrency": 64} | arguments)
        return (await job.run()).receipt


@both_backends
@pytest.mark.parametrize("reports_usage", [True, False])
@pytest.mark.parametrize(
    "sizes", [[40] * 10 + [8000] * 70, [100_000] * 8], ids=["short cases first", "long inputs"]
)
async def test_only_the_last_call_passes_the_limit(sizes, reports_usage):
    cases = Cases(sizes, reports_usage=reports_usage)
    receipt = await cases.run(max_total_tokens=30_000)
    assert receipt.run.run_status == "budget_exceeded"
    assert (
        sum(cases.bills[:-1]) < 30_000 <= receipt.root.charged_tokens + receipt.root.reserved_tokens
    )
    assert sum(cases.bills) > 29_000
    assert receipt.root.charged_tokens == (sum(cases.bills) if reports_usage else 0)


@both_backends
async def test_far_from_its_limit_a_job_starts_all_of_its_calls_at_once():
    cases = Cases([8000] * 64)
    assert (await cases.run(max_total_tokens=10_000_000)).run.run_status == "completed"
    assert cases.most_in_flight == 64


@both_backends
async def test_calls_that_wait_for_room_all_run_if_their_cost_fits():
    cases = Cases([8000] * 20)
    assert (await cases.run(max_total_tokens=43_000)).run.run_status == "completed"
    assert 1 < cases.most_in_flight < 20


@both_backends
async def test_few_calls_run_at_once_until_their_model_has_answered():
    class LongAnswers(Cases):
        async def answer(self, sent):
            await super().answer(sent)
            return reply(tokens=20_000)

    receipt = await LongAnswers([40] * 8).run(max_total_tokens=30_000)
    assert receipt.root.charged_tokens == 40_000


@both_backends
async def test_one_prompts_short_answers_do_not_vouch_for_another_prompt():
    async def score(agent, case):
        if agent.instruction == "Explain.":
            await has_answered.wait()
        answer = reply(tokens=16_000 if agent.instruction == "Explain." else 10)
        steps = [lambda _: cases.wait_for_the_others(), answer]
        await ask(metered_model(ScriptedModel(script=[steps]), stage="agent"))
        has_answered.set()
        return 0.5

    cases, has_answered = Cases([]), anyio.Event()
    sampler = ScriptedSampler(score, validation=list("abcdefgh"))
    sides = seed_agent(), seed_agent(instruction="Explain.")
    done = await Comparison(*sides, sampler, max_total_tokens=10_000, concurrency=16).run()
    assert 16_000 < done.receipt.root.charged_tokens < 17_000


@pytest.mark.parametrize("anyio_backend", [on_a_jumping_clock()])
@pytest.mark.parametrize("where", ["in a wrapper", "while a stream is open"])
async def test_a_call_never_waits_for_one_that_waits_for_it(where):
    class Nested(Cases):
        async def score(self, agent, case):
            outer = ScriptedModel(script=[[reply("a", partial=True), "a"]])
            if where == "in a wrapper":
                outer = Wrapper(inner=metered_model(outer, stage="agent"))
            with anyio.fail_after(5):
                async for _ in metered_model(outer, stage="agent").generate_content_async(
                    request(), True
                ):
                    await anext(helper.generate_content_async(request()))
            return 0.5

    helper = metered_model(ScriptedModel(), stage="helper")
    receipt = await Nested([0]).run(max_total_tokens=1000)
    assert (receipt.run.run_status, receipt.baseline_score) == ("completed", 0.5)


@both_backends
@pytest.mark.parametrize(("status", "requests", "reserved"), [(502, 3, 3012), (503, 7, 0)])
async def test_retries_stop_at_the_limit_if_they_may_be_billed(
    status, requests, reserved, monkeypatch
):
    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 0)
    cases, llm = Cases([4000]), ScriptedModel(script=[failure(status) for _ in range(6)])
    cases.llm = metered_model(llm, stage="agent")
    receipt = await cases.run(max_total_tokens=2500)
    assert (len(llm.requests), receipt.root.reserved_tokens) == (requests, reserved)
    assert receipt.run.run_status == ("budget_exceeded" if reserved else "completed")


@asyncio_only
async def test_a_provider_without_usage_is_limited_over_all_runs(provider, tmp_path):
    provider.answer = lambda exchange: Answer(healthy(exchange).text, report_usage=False)
    billed = []
    for limit in (5000, 5000, 10_000):
        receipt = (await ticket_job(folder=tmp_path, max_total_tokens=limit).run()).receipt
        assert receipt.run.run_status == "budget_exceeded"
        assert (receipt.root.charged_tokens, receipt.tokens_at_most) == (0, None)
        billed.append(provider.tally()[1])
        assert limit <= receipt.root.reserved_tokens <= billed[-1] < limit + 2500
    assert billed[0] == billed[1]


@asyncio_only
@pytest.mark.parametrize("hard", [False, True])
async def test_a_call_that_a_kill_left_unsettled_keeps_its_estimate(hard, tmp_path):
    world = World("simple", tmp_path / "job")

    async def in_call(number):
        if number == 2:
            shutil.copytree(world.folder, tmp_path / "killed")

    world.in_call = in_call
    await world.job(concurrency=1).run()
    world.folder = tmp_path / "killed"
    receipt = (await world.job(max_total_tokens=10**6, hard=hard).run()).receipt
    assert (receipt.root.reserved_tokens, receipt.tokens_at_most) == (6, None)


@asyncio_only
async def test_a_journal_with_no_estimates_resumes_without_paying_again(tmp_path):
    cases = Cases([400] * 3, reports_usage=False)
    await cases.run(folder=tmp_path)
    journal = tmp_path / "calls.jsonl"
    lines = [json.loads(line) for line in journal.read_text().splitlines()]
    assert sum(line.pop("estimated_tokens", 0) > 0 for line in lines) == 6
    journal.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    receipt = await cases.run(folder=tmp_path, max_total_tokens=100)
    assert (receipt.run.run_status, len(cases.bills)) == ("completed", 3)
    assert (receipt.root.unverified_calls, receipt.root.reserved_tokens) == (3, 0)
