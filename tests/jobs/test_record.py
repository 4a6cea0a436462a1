"""Each score in a receipt was measured, for that very candidate and on those very cases."""

import json
import math
import pickle
import pickletools
import random
from collections import Counter, defaultdict
from statistics import mean

import pytest
from google.adk.agents import LlmAgent
from google.adk.optimization.data_types import AgentWithScores, OptimizerResult
from google.adk.optimization.sampler import Sampler
from msgspec import structs

from adk_runctx import Job, OptimizerCapabilities, govern, metered_model
from adk_runctx._core.candidates import Prompts, Purpose
from adk_runctx._folder.scores_file import record_as_data, record_from_data
from adk_runctx._record.record import Evaluation, JobRecord
from adk_runctx.testing import ScriptedModel, ScriptedSampler, reply
from support.command import json_report, report
from support.jobs import World, simple_and_gepa
from support.optimizers import SEED, ask, optimizer_for, scored, seed_agent
from support.provider import Answer
from support.tickets import healthy, role_of, router, ticket_job, ticket_sampler

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def job_of(kind, proposals, score, *, agent=None, folder=None, config=None, **cases):
    optimizer = optimizer_for(kind, ScriptedModel(script=proposals), **config or {})
    return Job(optimizer, agent or seed_agent(), ScriptedSampler(score, **cases), folder=folder)


def rows(receipt):
    return [(each.number, each.parent, each.score) for each in receipt.candidates]


@pytest.mark.parametrize("seed", ["Route.", "Route.\n", "Route.\r\nBe brief."])
async def test_a_lucky_copy_of_the_seed_is_the_seed(provider, seed, tmp_path):
    def answer(exchange):
        if role_of(exchange) == "reflect":
            return Answer(seed.replace("\r", "").strip())
        if role_of(exchange) == "agent":
            return Answer("QUEUE_a" if provider.tally("gemini-reflect")[0] else "QUEUE_z")
        return healthy(exchange)

    provider.answer, sampler = answer, ticket_sampler(queues="aaaa", samples=1)
    done = await ticket_job(agent=router(instruction=seed), sampler=sampler, folder=tmp_path).run()
    receipt = done.receipt
    assert [score for _, score in scored(done.result)] == [0, 1]
    assert receipt.baseline_score == 0.5
    assert receipt.best_score == 0.5
    assert rows(receipt) == [(0, None, 0.5)]
    assert done.best_agent.instruction == seed
    assert "finished" in receipt.why
    assert (tmp_path / "best_prompt.txt").read_bytes() == seed.encode()


@pytest.mark.parametrize("luck", range(5))
@simple_and_gepa
async def test_a_noisy_agents_scores_are_the_means_of_its_results(kind, luck, tmp_path):
    chance, results = random.Random(luck), defaultdict(list)

    def score(agent, case):
        results[agent.instruction.strip(), case[0]].append(value := chance.random())
        return value

    def job():
        config = {"num_iterations": 9} if kind == "simple" else {"max_metric_calls": 80}
        proposals = [chance.choice([SEED, "A", "A\n", " B", "B", "C"]) for _ in range(20)]
        return job_of(kind, proposals, score, folder=tmp_path, config=config)

    done = await job().run()
    compared_on = "t" if kind == "simple" else "v"
    means = {text: mean(each) for (text, on), each in results.items() if on == compared_on}
    receipt = done.receipt
    assert [each.score for each in receipt.candidates] == pytest.approx(list(means.values()))
    assert receipt.baseline_score == pytest.approx(means[SEED])
    assert means[done.best_agent.instruction.strip()] == max(means.values())
    assert receipt.best_score == pytest.approx(max(means.values()))
    again = (await job().run()).receipt
    assert again.candidates == receipt.candidates
    assert again.cases == receipt.cases


@simple_and_gepa
async def test_the_receipt_lists_the_candidates_with_their_parents_and_their_cost(kind):
    receipt = (await World(kind).job().run()).receipt
    assert [row[:2] for row in rows(receipt)] == [(0, None), (1, 0), (2, 1), (3, 2)]
    tokens = [30, 70, 110, 150] if kind == "simple" else [20, 110, 200, 290]
    assert [each.tokens for each in receipt.candidates] == tokens
    assert receipt.proposals == 3


async def test_proposals_that_lose_their_minibatch_were_still_tried(gepa_kind):
    receipt = (await job_of(gepa_kind, [], lambda *_: 0).run()).receipt
    assert receipt.proposals == 4
    assert rows(receipt) == [(0, None, 0)]


@pytest.mark.parametrize("reports_usage", [True, False])
async def test_the_agents_tokens_for_a_case_leave_out_the_judges(reports_usage):
    async def score(agent, case):
        await ask(agent.canonical_model)
        await ask(metered_model(ScriptedModel(), stage="judge"))
        sizes.append(len(agent.instruction))
        return float(agent.instruction != SEED) / 2

    def answer(_):
        return reply(tokens=(40 if len(sizes) < 5 else 70) if reports_usage else None)

    sizes, agent = [], seed_agent(model=ScriptedModel(script=[answer] * 99))
    job = job_of("gepa-prompt", [], score, agent=agent, config={"max_metric_calls": 10})
    tokens = (await job.run()).receipt.agent_tokens_per_case
    assert structs.astuple(tokens) == ((40, 70) if reports_usage else (None, None))


class CustomOptimizer:
    """A user's optimizer. It runs `batches` of the seed and of its winner, and claims a 1."""

    capabilities = OptimizerCapabilities(accepts_run_context=True)

    def __init__(self, rewrite, *batches):
        self.rewrite, self.batches = rewrite, batches

    async def optimize(self, seed, sampler, *, run_context=None):
        async def body(run):
            winner = self.rewrite(seed)
            await sampler.sample_and_score(seed)
            for batch in self.batches:
                await sampler.sample_and_score(winner, *batch)
            claim = AgentWithScores(optimized_agent=winner, overall_score=1)
            return OptimizerResult(optimized_agents=[claim])

        return await govern(run_context, body)


def renamed(seed):
    return seed.clone(update={"instruction": "New"})


def better_if_new(agent, case):
    texts = [
        agent.instruction,
        agent.static_instruction,
        *(a.instruction for a in agent.sub_agents),
    ]
    return 0.25 if "New" not in texts else 1 if case.startswith("t") else 0.5


@pytest.mark.parametrize(
    ("batches", "measured"),
    [
        ([("train",)], None),
        ([("validation", ["v1"])], None),
        ([("validation", ["v1"]), ("train",), ("validation", ["v2"])], 0.5),
    ],
)
async def test_what_another_optimizer_claims_is_not_believed(batches, measured, tmp_path):
    sampler = ScriptedSampler(better_if_new)
    done = await Job(
        CustomOptimizer(renamed, *batches), seed_agent(), sampler, folder=tmp_path
    ).run()
    receipt = done.receipt
    assert receipt.baseline_score == 0.25
    assert receipt.best_score == measured
    assert receipt.validation_score == measured
    assert receipt.proposals is None
    assert done.best_agent.instruction == (tmp_path / "best_prompt.txt").read_text() == "New"
    assert any("every validation case" in n for n in receipt.notes) == (not measured)


async def test_a_winner_that_scored_below_the_seed_is_not_the_best():
    sampler = ScriptedSampler(lambda agent, _: float(agent.instruction == SEED) / 2)
    done = await Job(CustomOptimizer(renamed, ()), seed_agent(), sampler).run()
    assert done.best_agent.instruction == SEED
    assert done.receipt.best_score == 0.5


@pytest.mark.parametrize("name", ["helper", "agent.static_instruction"])
async def test_another_optimizers_change_beyond_the_roots_prompt_is_saved_and_shown(name, tmp_path):
    def rewrite(seed):
        if name == "helper":
            return seed.clone(update={"sub_agents": [renamed(seed.sub_agents[0])]})
        return seed.clone(update={"static_instruction": "New"})

    seed = seed_agent(sub_agents=[LlmAgent(name=n, instruction="Old") for n in ["helper"]])
    done = await Job(
        CustomOptimizer(rewrite, ()), seed, ScriptedSampler(better_if_new), folder=tmp_path
    ).run()
    assert rows(done.receipt) == [(0, None, 0.25), (1, None, 0.5)]
    saved = {file.name: file.read_text() for file in (tmp_path / "best_prompts").iterdir()}
    assert saved == {f"{name}.txt": "New"}
    assert f"The prompt of {name}" in (page := done._repr_html_())
    assert "+New" in page


@simple_and_gepa
async def test_a_shorter_search_keeps_the_best_candidates_scores(kind, tmp_path):
    world = World(kind, tmp_path)
    first = (await world.job().run()).receipt
    shorter = {"num_iterations": 1} if kind == "simple" else {"max_metric_calls": 10}
    done = await world.job(config=shorter).run()
    assert done.best_agent.instruction == "Draft 3"
    assert done.receipt.validation_score == 0.301
    assert done.receipt.cases == first.cases
    assert done.receipt.candidates == first.candidates


async def test_an_error_is_worth_no_more_than_the_lowest_score(tmp_path):
    def score(agent, case):
        if agent.instruction == SEED:
            return -3
        return -2 if case.startswith("t") else -4 if case == "w" else math.nan

    for _ in ("the first run", "its replay"):
        config = {"max_metric_calls": 14}
        job = job_of("gepa-prompt", [], score, folder=tmp_path, config=config, validation="xyzw")
        done = await job.run()
        assert scored(done.result) == [(SEED, -3), ("Draft 1", -4)]
        assert done.best_agent.instruction == SEED
        assert done.receipt.best_score == -3


@pytest.mark.parametrize(("score", "is_noted"), [(2, True), (1, False)])
@simple_and_gepa
async def test_scores_above_1_that_make_gepa_skip_its_rounds_are_noted(kind, score, is_noted):
    notes = (await job_of(kind, [], lambda *_: score).run()).receipt.notes
    assert any("skipped 8" in n for n in notes) == (is_noted and kind != "simple")


async def test_the_order_of_a_sum_is_no_gain():
    def score(agent, case):
        if case.startswith("t"):
            return float(agent.instruction != SEED)
        return int(case) / 10 if agent.instruction != SEED else (4 - int(case)) / 10

    job = job_of("gepa-prompt", [], score, config={"max_metric_calls": 12}, validation="123")
    assert (await job.run()).best_agent.instruction == SEED


@pytest.mark.parametrize("is_a_subclass", [False, True])
async def test_each_attempt_of_a_case_starts_from_a_fresh_copy(provider, is_a_subclass):
    def append(callback_context):
        callback_context.user_content.parts[0].text += " APPENDED"

    provider.answer, sampler = healthy, ticket_sampler(samples=1)
    if is_a_subclass:

        class OwnWay(type(sampler)):
            async def _evaluate_agent(self, *arguments):
                return await super()._evaluate_agent(*arguments)

        sampler.__class__ = OwnWay
    await ticket_job(agent=router(before_agent_callback=append), sampler=sampler).run()
    asked = [each.text for each in provider.exchanges if role_of(each) == "agent"]
    assert Counter(text.count("APPENDED") for text in asked) == {1: 20}


class OwnTree(Sampler):
    """Puts the candidate's instruction into a tree of its own."""

    def __init__(self, build):
        self.inner, self.build = ticket_sampler(), build

    def get_train_example_ids(self):
        return self.inner.get_train_example_ids()

    def get_validation_example_ids(self):
        return self.inner.get_validation_example_ids()

    async def sample_and_score(self, candidate, *arguments):
        return await self.inner.sample_and_score(self.build(candidate), *arguments)


OWN_TREES = {
    "a new agent": lambda candidate: router(instruction=candidate.instruction),
    "a clone with a new sub-agent": lambda candidate: candidate.clone(
        update={"instruction": "Hand over.", "sub_agents": [router(name="own")]}
    ),
}


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("tree", OWN_TREES)
async def test_an_agent_that_a_sampler_builds_for_a_local_eval_is_counted(provider, tree):
    def answer(exchange):
        if "Hand over." in exchange.text:
            return Answer(tool="transfer_to_agent", arguments={"agent_name": "own"})
        return healthy(exchange)

    provider.answer = answer
    receipt = (await ticket_job(sampler=OwnTree(OWN_TREES[tree]), max_metric_calls=4).run()).receipt
    requests, tokens = provider.tally()
    assert receipt.root.started_calls == requests
    assert receipt.root.charged_tokens == tokens
    assert receipt.notes == ()


async def test_an_agent_that_cannot_be_counted_gets_a_note_and_a_warning(caplog):
    async def score(agent, case):
        await ask(ScriptedModel())
        await ask(metered_model(ScriptedModel(), stage="judge"))
        return 0

    (note,) = (await job_of("simple", [], score).run()).receipt.notes
    assert "no call" in note
    assert caplog.text.count("no call") == 1


async def test_a_pickle_names_no_private_module_of_ours():
    job = World("gepa-prompt").job(max_total_calls=12)
    values = [await job.estimate(), (await job.run()).receipt]
    pickled = pickle.dumps(values)
    names = {word for _, word, _ in pickletools.genops(pickled) if str(word).startswith("adk_r")}
    assert names == {"adk_runctx"}
    assert pickle.loads(pickled) == values


async def test_a_journal_line_of_an_unknown_type_is_skipped_and_kept(tmp_path):
    world, journal = World("simple", tmp_path), tmp_path / "calls.jsonl"
    await world.job(max_total_calls=5).run()
    strange = json.dumps({"type": "from_the_future", "format_version": 1})
    journal.write_text(f"{strange}\n{journal.read_text()}{{torn")
    assert (await world.job().run()).receipt.root.started_calls == world.requests
    assert journal.read_text().startswith(strange)


async def test_the_counts_that_a_killed_run_took_with_it_are_said_to_be_missing(tmp_path):
    world, journal = World("simple", tmp_path), tmp_path / "calls.jsonl"
    assert (await world.job(max_total_calls=5).run()).receipt.notes == ()
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:-1]))
    *_, note = (await world.job().run()).receipt.notes
    assert "retries" in note
    assert "missing" in note


async def test_simple_says_so_when_its_winner_is_not_the_best_over_all_its_batches():
    luck = {SEED: [0], "A": [0.9, 0.1], "B": [0.8]}
    cases = {"train": ["t"], "validation": ["v"]}

    def score(agent, case):
        return luck[agent.instruction].pop(0) if case == "t" else 1

    done = await job_of("simple", ["A", "A", "B"], score, **cases).run()
    assert done.best_agent.instruction == "B"
    assert done.receipt.validation_score is None
    assert "another prompt" in done.receipt.notes[0]


async def test_a_candidate_that_drops_an_agent_is_read_back_as_a_separate_candidate(tmp_path):
    seed = seed_agent(sub_agents=[LlmAgent(name="helper", instruction="Old")])
    sampler = ScriptedSampler(lambda agent, _: float(not agent.sub_agents))
    optimizer = CustomOptimizer(lambda seed: seed.clone(update={"sub_agents": []}), ())
    receipt = (await Job(optimizer, seed, sampler, folder=tmp_path).run()).receipt
    (tmp_path / "receipt.json").unlink()
    reported = json_report(tmp_path)["findings"]["candidates"]
    assert reported == [structs.asdict(row) for row in receipt.candidates]
    assert rows(receipt) == [(0, None, 0), (1, None, 1)]


async def write_killed_job(folder, scores):
    """Leave a folder with no receipt, and with these fields in its scores.json."""
    await World("gepa-prompt", folder).job(max_total_calls=0).run()
    (folder / "receipt.json").unlink()
    file = folder / "scores.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | scores))


async def test_an_evaluation_with_no_scores_is_damage(tmp_path):
    empty = {"evaluations": [[0, {"purpose": "validation"}]]}
    await write_killed_job(tmp_path, empty)
    assert json_report(tmp_path)["findings"] is None
    assert "scores.json is damaged" in report(tmp_path).err


async def test_an_older_folders_errors_lose_their_advantage(tmp_path):
    seed = {"texts": {"prompt": "a"}, "score": -2, "cases": {"v1": -1, "v2": -3}}
    best = {"texts": {"prompt": "b"}, "score": -1, "cases": {"v1": -2, "v2": 0}}
    older = {"texts": [], "seed": seed, "best": best | {"errors": {"v2": "bad_score"}}}
    await write_killed_job(tmp_path, older)
    found = json_report(tmp_path)["findings"]
    assert [each["score"] for each in found["candidates"]] == [-2, -2.5]
    assert found["best_score"] == -2


@pytest.mark.parametrize(
    ("scores", "winner"),
    [
        ({"the seed": 0, "a long one": 1, "short": 1, "other": 1, "x": 0.5}, "short"),
        ({"the seed": 1, "short": 1}, "the seed"),
    ],
)
def test_the_seed_wins_a_tie_and_then_the_shortest(scores, winner):
    evaluations = [
        Evaluation(prompts=Prompts(text), purpose=Purpose.VALIDATION, scores={"v": score})
        for text, score in scores.items()
    ]
    fields = {"score_basis": "validation", "validation_ids": ["v"], "evaluations": evaluations}
    record = JobRecord(seed_prompts=Prompts("the seed"), **fields)
    assert record.best_prompts.prompt == winner
    # A stored record that knows nothing of lengths keeps the winner that it may have tested.
    stored = {key: each for key, each in record_as_data(record).items() if key != "prefers_shorter"}
    resumed = record.continuing(record_from_data(stored, "a folder"))
    assert resumed.best_prompts.prompt == max(scores, key=scores.get)
