"""A vote that stops early has the verdict of the full vote, and a reused one costs nothing."""

import itertools
import json
import re
from collections import Counter
from types import SimpleNamespace

import anyio
import pytest
from google.adk.evaluation.eval_case import Invocation
from google.adk.evaluation.eval_config import EvalConfig, get_eval_metrics_from_config
from google.adk.evaluation.metric_evaluator_registry import DEFAULT_METRIC_EVALUATOR_REGISTRY

from adk_runctx import Job, load_project
from adk_runctx._adk.evaluation.votes import Votes
from adk_runctx._runtime.saved import SavedWork
from adk_runctx.testing import ScriptedModel
from support import asyncio_only
from support.local_eval import said
from support.provider import Answer
from support.tickets import (
    healthy,
    role_of,
    ticket_job,
    ticket_of,
    ticket_optimizer,
    ticket_sampler,
)

pytestmark = [pytest.mark.anyio, asyncio_only]

TURN = Invocation(user_content=said("Hi"), final_response=said("Hello"))
MATCH, RUBRICS = "final_response_match_v2", "rubric_based_final_response_quality_v1"
MATCH_SAMPLES = [json.dumps({"is_the_agent_response_valid": v}) for v in ("valid", "invalid")]


def rubric_sample(*verdicts):
    return "\n\n".join(
        f"ID: {name}\nProperty: Is {name}\nRationale: So.\nVerdict: {verdict}"
        for name, verdict in zip("ab", verdicts, strict=True)
    )


RUBRIC_SAMPLES = [rubric_sample(*pair) for pair in itertools.product(["yes", "no"], repeat=2)]


async def judge(name, script, *, early, **options):
    """Hold one vote with these simulated samples: ours if `early`, or else ADK's full vote."""
    criterion = {"threshold": 0.5, "judge_model_options": {"num_samples": len(script), **options}}
    if name == RUBRICS:
        criterion["rubrics"] = [
            {"rubric_id": each, "rubric_content": {"text_property": f"Is {each}"}} for each in "ab"
        ]
    (metric,) = (
        each
        for each in get_eval_metrics_from_config(EvalConfig(criteria={name: criterion}))
        if each.metric_name == name
    )
    evaluator = DEFAULT_METRIC_EVALUATOR_REGISTRY.get_evaluator(metric)
    evaluator._judge_model = llm = ScriptedModel(script=list(script))
    if early:
        Votes(SavedWork()).attach_to(evaluator, metric)
    result = await evaluator.evaluate_invocations([TURN], [TURN])
    rubrics = {each.rubric_id: each.score for each in result.overall_rubric_scores or ()}
    return SimpleNamespace(
        score=result.overall_score,
        verdict=(result.overall_score, result.overall_eval_status, rubrics),
        samples_taken=len(llm.requests),
    )


@pytest.mark.parametrize(
    ("name", "samples", "sizes"),
    [(MATCH, MATCH_SAMPLES, (1, 2, 3, 4, 5)), (RUBRICS, RUBRIC_SAMPLES, (2, 3, 4))],
    ids=["match", "rubrics"],
)
async def test_stopping_early_gives_the_full_votes_verdict_for_every_order_of_samples(
    name, samples, sizes
):
    scores_seen = set()
    for size in sizes:
        for script in itertools.product([*samples, "unreadable"], repeat=size):
            full = await judge(name, script, early=False)
            early = await judge(name, script, early=True)
            assert early.verdict == full.verdict, script
            scores_seen.add(full.score)
    assert scores_seen == ({None, 0, 1} if name == MATCH else {None, 0, 0.5, 1})


@pytest.mark.parametrize(
    ("votes", "asked"), [("yyynn", 3), ("nnnyy", 3), ("ynyyn", 4), ("nnyy", 2)]
)
async def test_no_sample_is_taken_once_the_majority_is_certain(votes, asked):
    script = [MATCH_SAMPLES[vote == "n"] for vote in votes]
    assert (await judge(MATCH, script, early=True)).samples_taken == asked


@pytest.mark.parametrize(("options", "together"), [({}, 3), ({"parallelism_limit": 1}, 1)])
async def test_needed_samples_are_sent_together_unless_the_user_set_a_limit(options, together):
    in_flight, most = [], []

    async def sample(_):
        in_flight.append(1)
        if together == 1:
            await anyio.wait_all_tasks_blocked()
        else:
            await anyio.lowlevel.checkpoint()
        most.append(len(in_flight))
        in_flight.pop()
        return MATCH_SAMPLES[0]

    await judge(MATCH, [sample] * 5, early=True, **options)
    assert max(most) == together


def judge_requests(provider):
    return [exchange.raw for exchange in provider.exchanges if role_of(exchange) == "judge"]


@pytest.mark.parametrize(
    ("samples", "reuse", "repeats_of_a_request"),
    [(3, True, {2}), (3, False, {2, 4}), (1, True, {1, 2})],
)
async def test_only_votes_of_several_samples_are_reused_and_the_agent_is_always_run(
    provider, samples, reuse, repeats_of_a_request
):
    provider.answer = healthy
    sampler = ticket_sampler(samples=samples)
    await ticket_job(sampler=sampler, reuse_verdicts=reuse, max_metric_calls=12).run()
    asked = judge_requests(provider)
    assert {asked.count(each) for each in asked} == repeats_of_a_request
    assert provider.tally("gemini-agent")[0] == 12


async def test_cases_that_need_the_same_vote_at_once_hold_it_once(provider):
    provider.answer, sampler = healthy, ticket_sampler(queues="aaaa")
    cases = sampler._eval_sets_manager.get_eval_set("app", "validation").eval_cases
    for case in cases:
        case.conversation = cases[0].conversation
    await ticket_job(sampler=sampler, max_metric_calls=4).run()
    assert len(judge_requests(provider)) == 2


async def test_a_vote_with_no_verdict_is_held_again(provider):
    def answer(exchange):
        is_first_vote = role_of(exchange) == "judge" and len(judge_requests(provider)) <= 3
        return Answer("Hmm") if is_first_vote else healthy(exchange)

    provider.answer = answer
    receipt = (await ticket_job(max_metric_calls=4, concurrency=1).run()).receipt
    assert receipt.errored_cases.baseline == 0
    # Three unreadable samples, and then two samples for each of the four cases.
    assert len(judge_requests(provider)) == 3 + 4 * 2


class NoisyJudge:
    """Counts its samples by ticket and by the prompt's rules. The first is wrong for `slips`."""

    def __init__(self, provider, slips=(), answers_repeat=False):
        self.samples, self.slips, self.answers_repeat = Counter(), slips, answers_repeat
        self.lock, provider.answer = provider.lock, self.answer

    def answer(self, exchange):
        text = healthy(exchange).text
        if role_of(exchange) == "agent":
            rules = exchange.text.count("RULE_")
            return Answer(f"To {text}, knowing {min(rules, 1) if self.answers_repeat else rules}")
        if role_of(exchange) == "judge":
            asked = ticket_of(exchange), int(re.search(r"knowing (\d)", exchange.text)[1])
            with self.lock:
                self.samples[asked] += 1
                if asked in self.slips and self.samples[asked] == 1:
                    return Answer(MATCH_SAMPLES[text == MATCH_SAMPLES[0]])
        return Answer(text)


@pytest.fixture
def search(tmp_path):
    """Search on tickets for the queues that the letters name, with no metric named."""

    async def run(train, validation, test, max_metric_calls, has_a_test=True, metrics=(), **limits):
        parts = {"t": ("train", train), "v": ("validation", validation), "x": ("test", test)}
        rows = [
            f"TICKET_{prefix}{number}_{queue},QUEUE_{queue},{part}"
            for prefix, (part, queues) in parts.items()
            for number, queue in enumerate(queues)
        ]
        (cases := tmp_path / "cases.csv").write_text("\n".join(["input,expected,split", *rows]))
        (folder := tmp_path / "voted").mkdir()
        (folder / "agent.py").write_text("from support.tickets import *\nroot_agent = router()")
        project = await load_project(
            folder, cases=cases, judge_model="gemini-judge", metrics=metrics
        )
        optimizer = ticket_optimizer(max_metric_calls=max_metric_calls)
        held_out = project.test_sampler if has_a_test else None
        job = Job(optimizer, project.agent, project.sampler, test=held_out, **limits)
        return (await job.run()).receipt

    return run


@pytest.mark.parametrize("has_a_test", [True, False])
async def test_a_tested_search_counts_the_parents_verdict_as_a_sample(provider, search, has_a_test):
    samples = NoisyJudge(provider, slips=[("v0", 0)]).samples
    receipt = await search("a" * 22, "ab", "a", 4, has_a_test)
    validation = [samples[case, rules] for rules in (0, 1) for case in ("v0", "v1")]
    assert validation == ([4, 2, 3, 1] if has_a_test else [3, 2, 2, 2])
    assert (samples["x0", 0], samples["x0", 1]) == (2 * has_a_test, 2 * has_a_test)
    assert (receipt.baseline_score, receipt.best_score) == (0, 0.5)
    assert receipt.judge_calls_saved.by_stopping_early == 3 * len(samples) - samples.total()


async def test_a_verdict_of_one_sample_is_not_reused(provider, search):
    NoisyJudge(provider, slips=[("v0", 1), ("v1", 1)], answers_repeat=True)
    receipt = await search("abc" * 8, "aabbcc", "a", 60)
    assert receipt.best_score == 1


@pytest.mark.parametrize("limit", [{"max_total_calls": 400}, {"max_total_tokens": 330_000}])
async def test_cheap_votes_in_the_search_leave_enough_for_the_test(provider, search, limit):
    NoisyJudge(provider)
    receipt = await search("abcd" * 6, "abcdqyxw" * 4, "abcd" * 10, 900, **limit)
    assert receipt.test.complete


async def test_a_failure_by_another_metric_gives_no_head_start(provider, search):
    def knows_a_rule(answer):
        return "knowing 0" not in answer

    NoisyJudge(provider, slips=[("v0", 1)])
    receipt = await search("a" * 22, "aa", "a", 4, metrics=[MATCH, knows_a_rule])
    assert receipt.best_score == 1
