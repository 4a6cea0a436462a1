"""Two agents on the same cases, with all that a job does about budgets, faults and stops."""

import json
import math
import pickle

import anyio
import pytest

from adk_runctx import (
    Comparison,
    ContextAlreadyAttachedError,
    OptimizationCancelledError,
    RootBudget,
)
from adk_runctx.testing import ScriptedModel, ScriptedSampler
from support import asyncio_only, attached, context
from support.command import json_report
from support.jobs import World, files_in
from support.optimizers import ask, nothing_left_running, seed_agent
from support.provider import Answer
from support.tickets import healthy, router, ticket_sampler

pytestmark = pytest.mark.anyio

CASES = list("abcdef")


class Bench:
    """Each run of a case is one call. It scores the next of the figures in the agent's prompt."""

    cases = CASES

    def __init__(self, folder=None, sides=("0.75", "0.25")):
        self.folder, self.sides = folder, sides
        self.ran, self.llm = [], ScriptedModel()

    async def score(self, agent, case):
        await ask(agent.canonical_model)
        figures = agent.instruction.split()
        self.ran.append(run := (agent.name, case))
        return float(figures[(self.ran.count(run) - 1) % len(figures)])

    def comparison(self, **arguments):
        named = zip(("old", "new"), self.sides, strict=True)
        agents = [seed_agent(name=name, instruction=text, model=self.llm) for name, text in named]
        sampler = ScriptedSampler(self.score, validation=self.cases)
        return Comparison(*agents, sampler, folder=self.folder, **arguments)


async def test_the_candidates_figures_are_under_best_even_if_it_is_worse(tmp_path):
    async with nothing_left_running():
        with RootBudget().bind() as parent:
            done = await Bench(tmp_path, ("1", "0")).comparison().run()
    receipt = done.receipt
    assert receipt.optimizer == "compare"
    assert receipt.run.run_status == "completed"
    assert receipt.baseline_score == 1
    assert receipt.best_score == 0
    assert receipt.validation_score == 0
    assert receipt.gain.difference == -1
    assert receipt.gain.cases == 6
    assert receipt.gain.verdict == "worse"
    assert receipt.root == await parent.usage()
    assert receipt.proposals is None
    assert receipt.notes == ()
    assert receipt.agent_tokens_per_case.best == 10
    assert pickle.loads(pickle.dumps(done)) == done
    assert sorted(files_in(tmp_path)) == [
        "calls.jsonl",
        "receipt.json",
        "saved_work.sqlite",
        "scores.json",
    ]
    page = done._repr_html_()
    assert "Worse:" in page
    assert "Change to the prompt" in page
    assert "seed" not in page
    from_receipt = json_report(tmp_path)
    (tmp_path / "receipt.json").unlink()
    assert json_report(tmp_path)["findings"] == from_receipt["findings"]


@asyncio_only
async def test_the_sides_alternate_and_a_cases_repeats_are_averaged():
    bench = Bench(sides=("0 1", "1 1"))
    receipt = (await bench.comparison(repeats=2, concurrency=1).run()).receipt
    assert bench.ran == [(side, case) for case in CASES for side in ("old", "new")] * 2
    assert {(case.baseline, case.best) for case in receipt.cases} == {(0.5, 1)}
    assert receipt.gain.difference == 0.5
    assert receipt.gain.cases == 6


@asyncio_only
async def test_equal_texts_are_never_pooled(tmp_path):
    luck = iter([0, 1] * 6)
    for _ in ("the first run", "its replay"):
        sampler = ScriptedSampler(lambda *_: next(luck), validation=CASES)
        comparison = Comparison(seed_agent(), seed_agent(), sampler, folder=tmp_path, concurrency=1)
        receipt = (await comparison.run()).receipt
        assert receipt.baseline_score == 0
        assert receipt.best_score == 1


@pytest.mark.parametrize("sides", [("nan nan -1", "-2"), ("-2", "nan nan -1")])
@asyncio_only
async def test_errors_count_alike_on_both_sides(sides):
    receipt = (await Bench(sides=sides).comparison(repeats=2).run()).receipt
    assert sorted([receipt.baseline_score, receipt.best_score]) == [-2, -1.5]
    assert abs(receipt.gain.difference) == 0.5
    assert receipt.gain.cases == 6
    assert "baseline" in receipt.notes[0]


@asyncio_only
async def test_after_a_stop_at_any_call_it_rests_on_what_both_finished_and_resumes(tmp_path):
    sides = "0 0.5", "1 0.75"
    whole = (await Bench(sides=sides).comparison(repeats=2).run()).receipt
    for calls in range(24):
        bench = Bench(tmp_path / str(calls), sides)
        stopped = bench.comparison(repeats=2, concurrency=1, max_total_calls=calls)
        receipt = (await stopped.run()).receipt
        once, twice = min(calls // 2, 6), max(calls // 2 - 6, 0)
        rows = [(0.25, 0.875)] * twice + [(0, 1)] * (once - twice) + [(None, None)] * (6 - once)
        assert [(case.baseline, case.best) for case in receipt.cases] == rows
        assert receipt.run.run_status == "budget_exceeded"
        assert (receipt.gain and receipt.gain.cases) == (once or None)
        assert any(f"{once} of 6 cases" in note for note in receipt.notes) == (0 < once < 6)
        resumed = (await bench.comparison(repeats=2).run()).receipt
        assert resumed.gain == whole.gain
        assert resumed.cases == whole.cases
        assert len(bench.llm.requests) == 24


async def test_a_cancel_is_raised_with_the_result_and_a_native_one_leaves_the_receipt(tmp_path):
    bench, run = Bench(tmp_path), context()
    bench.llm.script = ["ok"] * 4 + [lambda _: run.request_cancel() or "ok"]
    with pytest.raises(OptimizationCancelledError) as stop:
        await bench.comparison(concurrency=1).run(run)
    assert stop.value.partial_result.receipt.gain.cases == 2
    with anyio.CancelScope() as scope:
        bench.llm.script += ["ok", "ok", "ok", lambda _: scope.cancel() or anyio.sleep_forever()]
        await bench.comparison(concurrency=1).run()
    report = json_report(tmp_path)
    assert report["run_status"] == "cancelled"
    assert report["findings"]["gain"]["cases"] == 4


@asyncio_only
async def test_repeats_may_be_raised_and_only_the_new_ones_are_paid_for(tmp_path):
    bench = Bench(tmp_path, ("0 0 0", "0 1 0.5"))
    scores = [(await bench.comparison(repeats=n).run()).receipt.best_score for n in (1, 3, 3)]
    assert scores == [0, 0.5, 0.5]
    assert len(bench.ran) == 36


@asyncio_only
async def test_a_folder_of_another_comparison_or_of_a_search_is_refused(tmp_path):
    await Bench(tmp_path / "a").comparison().run()
    with pytest.raises(ValueError, match=r"^the candidate changed"):
        await Bench(tmp_path / "a", ("0.75", "0.5")).comparison().run()
    await World("simple", tmp_path / "b").job().run()
    with pytest.raises(ValueError, match="the optimizer"):
        await Bench(tmp_path / "b").comparison().run()


async def test_judged_cases_survive_transient_errors_under_a_hard_limit(provider):
    provider.answer = lambda e: Answer(status=503) if e.number % 5 == 0 else healthy(e)
    sides = router(instruction="RULE_a"), router(instruction="RULE_a RULE_b RULE_c")
    comparison = Comparison(*sides, ticket_sampler(), max_total_tokens=10**6, hard=True)
    receipt = (await comparison.run()).receipt
    assert receipt.baseline_score == 0.25
    assert receipt.best_score == 0.75
    assert receipt.gain.verdict == "unclear"
    requests, tokens = provider.tally()
    assert receipt.root.started_calls + receipt.retries == requests
    assert receipt.root.charged_tokens == tokens


@asyncio_only
async def test_a_mistake_of_the_callers_is_named():
    agent, sampler = seed_agent(), ScriptedSampler()
    with pytest.raises(ValueError, match="repeats must be"):
        Comparison(agent, agent, sampler, repeats=math.inf)
    with pytest.raises(TypeError, match="candidate must be an agent"):
        Comparison(agent, "a prompt", sampler)
    with pytest.raises(ValueError, match="no validation case"):
        await Comparison(agent, agent, ScriptedSampler(validation=[])).run()
    with pytest.raises(ContextAlreadyAttachedError):
        await Comparison(agent, agent, sampler).run(attached())


@asyncio_only
async def test_a_stop_never_leaves_just_the_cases_that_did_not_error():
    class Failing(Bench):
        async def score(self, agent, case):
            score = await super().score(agent, case)
            return float("nan") if agent.name == "new" and case in "def" else score

    stopped = await Failing(sides=("0", "1")).comparison(max_total_calls=12, concurrency=1).run()
    assert [case.id for case in stopped.receipt.cases if case.best is not None] == list("abc")
    bench = Failing(sides=("0", "1"))
    bench.cases = CASES[::-1]
    assert (await bench.comparison(max_total_calls=12, concurrency=1).run()).receipt.gain is None


@asyncio_only
async def test_a_resume_counts_no_repeat_twice_where_the_trees_differ(tmp_path):
    below = [seed_agent(name="helper", instruction="Help")]
    sides = seed_agent(sub_agents=below), seed_agent()
    sampler = ScriptedSampler(lambda agent, case: 0.5, validation=CASES)
    for repeats in (1, 2, 1):
        done = await Comparison(*sides, sampler, folder=tmp_path, repeats=repeats).run()
    assert len(json.loads((tmp_path / "scores.json").read_bytes())["evaluations"]) == 2 * 2
    assert any("2 repeats" in note for note in done.receipt.notes)


@asyncio_only
async def test_a_provider_that_fails_only_the_baseline_is_no_gain(provider):
    def answer(exchange):
        is_down = exchange.model == "gemini-agent" and "OLD" in exchange.text
        return (
            Answer(status=400)
            if is_down and "TICKET_v0_" not in exchange.text
            else healthy(exchange)
        )

    provider.answer = answer
    sides = router(instruction="OLD RULE_a"), router(instruction="RULE_a")
    receipt = (await Comparison(*sides, ticket_sampler(queues="a" * 12)).run()).receipt
    assert receipt.gain.low > 0
    assert receipt.gain.verdict == "unclear"
