"""Saved work serves only the job that made it, and survives what happens to folders."""

import json
import resource
import shutil
import signal
import sqlite3
import sys
from contextlib import closing, contextmanager
from fractions import Fraction
from pathlib import Path

import anyio
import pytest
from google.adk.agents import LlmAgent

from adk_runctx import Job, OptimizationCancelledError, OptimizationFailedError
from adk_runctx._folder.database import Database
from adk_runctx._folder.setup import Setup
from adk_runctx.testing import ScriptedModel, ScriptedSampler
from support import asyncio_only, context
from support.disk import Disk
from support.jobs import CALLS, World, files_in, findings, simple_and_gepa
from support.optimizers import Gate, optimizer_for, our_threads, seed_agent, skilled_agent
from support.tickets import healthy, ticket_job, ticket_sampler

pytestmark = pytest.mark.anyio

SAMPLES = Path(__file__).parents[1] / "samples"


@simple_and_gepa
@asyncio_only
async def test_a_finished_job_makes_no_call_even_after_its_folder_has_moved(kind, tmp_path):
    world = World(kind, tmp_path / "here")
    first = await world.job().run()
    world.folder = world.folder.rename(tmp_path / "there")
    again = await world.job(max_total_calls=CALLS[kind]).run()
    assert findings(again) == findings(first)
    assert world.requests == CALLS[kind]
    assert again.receipt.run.run_status == "completed"
    assert again.receipt.run.started_calls == 0
    assert again.receipt.spend == first.receipt.spend
    assert again.receipt.root.exhausted


@simple_and_gepa
@asyncio_only
async def test_with_no_folder_nothing_is_written_and_the_job_still_resumes(
    kind, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    job = (world := World(kind)).job()
    await job.run(context(max_model_calls=1, on_budget_exceeded="return_partial"))
    assert (await job.run()).receipt.root.started_calls == world.requests == CALLS[kind]
    assert files_in(tmp_path) == {}


@simple_and_gepa
@asyncio_only
async def test_the_search_can_be_made_longer(kind, tmp_path):
    world = World(kind, tmp_path)
    shorter = {"num_iterations": 1} if kind == "simple" else {"max_metric_calls": 10}
    assert (await world.job(config=shorter).run()).best_agent.instruction == "Draft 1"
    assert findings(await world.job().run()) == findings(await World(kind).job().run())
    assert world.requests == CALLS[kind] + (2 if kind == "simple" else 0)  # its first validation


async def test_a_stop_before_the_replay_is_over_keeps_the_best(kind, tmp_path):
    def job():
        optimizer = optimizer_for(kind, ScriptedModel())
        return Job(optimizer, skilled_agent(), ScriptedSampler(by_any_draft), folder=tmp_path)

    def by_any_draft(agent, _):
        return repr([agent.instruction, agent.tools[0].skills]).count("Draft")

    first, before = await job().run(), files_in(tmp_path)
    with pytest.raises(OptimizationCancelledError) as stop:
        await job().run(context(timeout=0))
    done = stop.value.partial_result
    assert by_any_draft(done.best_agent, None) == first.receipt.best_score > 0
    assert done.receipt.best_score == first.receipt.best_score
    assert done.receipt.cases == first.receipt.cases
    for name in ("best_prompt.txt", "best_skills.json"):
        assert files_in(tmp_path)[name] == before[name]


def a_tool():
    """Does nothing."""


CHANGES = {
    "the seed prompt": {"agent": {"instruction": "Draft 00"}},
    "the agent's models": {"agent": {"model": ScriptedModel(model="other")}},
    "the agent's tools": {"agent": {"tools": [a_tool]}},
    "the agent's settings": {"agent": {"generate_content_config": {"temperature": 0}}},
    "the agent's settings ": {"agent": {"include_contents": "none"}},
    "the sub-agents": {"agent": {"sub_agents": [LlmAgent(name="sub")]}},
    "the training cases": {"sampler": {"train": ["t1", "t2", "t3"]}},
    "the validation cases": {"sampler": {"validation": ["v1", "v3"]}},
    "the optimizer's settings": {"config": {"model_configuration": {"temperature": 0}}},
}


@asyncio_only
@pytest.mark.parametrize("changed", [*CHANGES, "the optimizer"])
async def test_a_change_is_refused_by_name_with_nothing_spent_or_changed(kind, changed, tmp_path):
    world, run = World(kind, tmp_path), context()
    await world.job(max_total_calls=7).run()
    before = files_in(tmp_path)
    if changed == "the optimizer":
        world.kind = "gepa-root" if kind == "gepa-prompt" else "gepa-prompt"
    if changed == "the sub-agents":
        CHANGES[changed]["agent"]["sub_agents"] = [LlmAgent(name="sub")]  # It has one parent.
    with pytest.raises(ValueError, match=f"^{changed.strip()}( and .*)? changed"):
        await world.job(**CHANGES.get(changed, {})).run(run)
    assert world.requests == 7
    assert files_in(tmp_path) == before
    assert our_threads() == []
    assert run.snapshot().run_status is None


@asyncio_only
@pytest.mark.parametrize(
    ("changed", "sampler"),
    [
        ("the training cases and the validation cases", {"queues": "abcc"}),
        ("the criteria", {"samples": 5}),
    ],
)
async def test_a_local_evals_answers_and_criteria_are_seen(provider, changed, sampler, tmp_path):
    provider.answer = healthy
    await ticket_job(folder=tmp_path, max_total_calls=1).run()
    with pytest.raises(ValueError, match=f"^{changed} changed"):
        await ticket_job(folder=tmp_path, sampler=ticket_sampler(**sampler)).run()
    assert len(provider.exchanges) == 1


@asyncio_only
async def test_saved_data_and_verdicts_give_the_same_requests(provider, tmp_path):
    def reflections():
        texts = (each.text for each in provider.exchanges if each.model == "gemini-reflect")
        return [text.translate(dict.fromkeys(b"0123456789.")) for text in texts]  # timings

    provider.answer = healthy
    await ticket_job().run()
    unstopped, tally = reflections(), len(provider.exchanges)
    provider.exchanges.clear()
    for allowed in (0, 1, 0, None):
        run = context(max_model_calls=allowed, on_budget_exceeded="return_partial")
        await ticket_job(folder=tmp_path).run(run)
    assert reflections() == unstopped
    assert len(provider.exchanges) == tally


@asyncio_only
async def test_a_value_that_json_cannot_hold_is_saved_as_its_printed_text(tmp_path):
    endless = []
    endless.append(endless)
    with closing(Database(tmp_path / "db")) as database:
        database.create({"part": "digest"}, Setup())
        database.put("key", {1: (Path("a"), float("inf"), "\ud800"), "endless": endless})
    with closing(Database(tmp_path / "db")) as database:
        assert database.values["key"]["1"] == ["a", float("inf"), "\ud800"]


async def test_a_folder_in_use_is_refused_at_once_here_and_in_another_process(tmp_path):
    world, gate = World("simple", tmp_path), Gate()
    world.in_call = gate
    other = f"from adk_runctx._folder.database import *; Database(Path({str(tmp_path)!r}, 'saved_work.sqlite'))"  # noqa: E501
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(world.job().run)
        await gate.reached.wait()
        with pytest.raises(ValueError, match="in use"):
            await World("simple", tmp_path).job().run()
        refused = await anyio.run_process([sys.executable, "-c", other], check=False)
        assert b"in use" in refused.stderr
        private = [path for path in tmp_path.iterdir() if path.name.startswith("saved_work")]
        assert {path.stat().st_mode & 0o777 for path in private} == {0o600}
        gate.opened.set()
    assert (await world.job().run()).receipt.root.started_calls == CALLS["simple"]


def set_version(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 2")


DAMAGE = {
    "has format_version 2": set_version,
    "is damaged .file is not": lambda path: path.write_bytes(b"words " * 1000),
    "is damaged .database disk": lambda path: path.write_bytes(path.read_bytes()[:9000]),
    "is damaged .an entry": lambda p: p.write_bytes(p.read_bytes().replace(b"0.001", b"0.901")),
    "no saved work": Path.unlink,
    "no saved work to": lambda path: path.write_bytes(b""),
    "is missing, so the spend": lambda path: path.with_name("calls.jsonl").unlink(),
}


@asyncio_only
@pytest.mark.parametrize("message", DAMAGE)
async def test_a_folder_that_cannot_be_trusted_is_refused_and_left_as_it_is(message, tmp_path):
    world = World("gepa-prompt", tmp_path)
    await world.job(max_total_calls=7).run()
    DAMAGE[message](tmp_path / "saved_work.sqlite")
    before = files_in(tmp_path)
    with pytest.raises(ValueError, match=message):
        await world.job().run()
    assert files_in(tmp_path) == before
    assert world.requests == 7


@asyncio_only
async def test_version_1_of_the_saved_work_resumes(tmp_path):
    world = World("gepa-prompt", shutil.copytree(SAMPLES / "job-v1", tmp_path / "job"))
    world.drafts = 2
    done = await world.job().run()
    assert done.best_agent.instruction == "Draft 3"
    assert world.requests == CALLS[world.kind] - 16
    assert done.receipt.root.started_calls == CALLS[world.kind]


@asyncio_only
@pytest.mark.parametrize("saved_as", ["torn", "utf-8-sig", "utf-16"])
async def test_a_journal_that_was_torn_or_edited_is_resumed(saved_as, tmp_path):
    world, journal = World("simple", tmp_path), tmp_path / "calls.jsonl"
    await world.job(max_total_calls=5).run()
    text = journal.read_text()
    edited = text.replace("\n", "\r\n\r\n")
    journal.write_bytes(text[:-20].encode() if saved_as == "torn" else edited.encode(saved_as))
    await world.job().run()
    lines = map(json.loads, journal.read_bytes().splitlines())
    numbers = [line["call"]["sequence"] for line in lines if line["type"] == "call_started"]
    assert numbers == list(range(1, CALLS["simple"] + 1))


@asyncio_only
@simple_and_gepa
async def test_a_disk_that_fills_at_any_write_stops_the_spending(kind, tmp_path, monkeypatch):
    disk = Disk(monkeypatch, room=1000)
    best = (await World(kind, tmp_path / "whole", rounds=2).job().run()).best_agent.instruction
    for room in range(disk.writes):
        world, requests_in_time = World(kind, tmp_path / str(room), rounds=2), []
        disk.room, disk.writes = room, 0

        async def in_call(number, room=room, in_time=requests_in_time):
            in_time.append(disk.writes <= room)

        world.in_call = in_call
        with pytest.raises(OptimizationFailedError, match=r"cannot write .*No space") as stop:
            await world.job(concurrency=1).run()
        receipt = stop.value.partial_result.receipt
        assert all(requests_in_time)
        assert receipt.root.started_calls == world.requests
        validated = [p for (p, case) in world.times_scored if case == "v2" and kind != "simple"]
        assert stop.value.partial_result.best_agent.instruction >= max(validated[:-1], default="")

        disk.room = 10_000
        done = await world.job().run()
        assert done.best_agent.instruction >= best
        assert done.receipt.root.started_calls == world.requests <= world.calls_needed + 1


@contextmanager
def file_size_limit(size):
    handler, limits = (
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@asyncio_only
async def test_a_real_limit_on_file_size_leaves_a_journal_that_reads_whole(tmp_path):
    world = World("gepa-prompt", tmp_path)
    await world.job(max_total_calls=20).run()
    room = (tmp_path / "calls.jsonl").stat().st_size + 200  # for a run's start, and half a call's
    with file_size_limit(room), pytest.raises(OptimizationFailedError, match="File too large"):
        await world.job().run()
    assert world.requests == 20
    assert (await world.job().run()).receipt.root.started_calls == CALLS["gepa-prompt"]


@asyncio_only
async def test_a_run_dir_gets_a_checkpoint_only_until_there_is_saved_work(gepa_kind, tmp_path):
    world, config = World(gepa_kind, tmp_path / "job"), {"run_dir": str(tmp_path / "gepa")}
    await world.job(config=config, max_total_calls=12).run()
    checkpoint = (tmp_path / "gepa" / "gepa_state.bin").read_bytes()
    done = await world.job(config=config).run()
    assert findings(done) == findings(await World(gepa_kind).job().run())
    assert world.requests == 29
    assert (tmp_path / "gepa" / "gepa_state.bin").read_bytes() == checkpoint

    world.folder = tmp_path / "a new job"
    done = await world.job(config=config, max_total_calls=0).run()
    assert done.best_agent.instruction == "Draft 1"
    assert done.receipt.best_score == 0.101


@asyncio_only
async def test_a_minibatch_of_all_the_cases_is_not_taken_for_a_validation(tmp_path):
    def score(agent, case):
        if len(sampler.calls) == 10:  # the first case of the draft's validation
            on_disk.append((tmp_path / "best_prompt.txt").read_text())
        return (
            0.5 if agent.instruction == "Be helpful." else 0.9 if len(sampler.calls) < 10 else 0.2
        )

    sampler, on_disk = ScriptedSampler(score, train="abc", validation="abc"), []
    optimizer = optimizer_for("gepa-prompt", ScriptedModel(), max_metric_calls=12)
    done = await Job(optimizer, seed_agent(), sampler, folder=tmp_path, concurrency=1).run()
    assert on_disk == ["Be helpful."]
    assert done.receipt.best_score == 0.5


@asyncio_only
async def test_a_baseline_whose_cases_were_run_again_is_the_new_one(tmp_path):
    class Rejected(Exception):
        code = 400

    async def in_call(number):
        if number > 1 and world.last_model == "agent":
            raise Rejected

    world = World("simple", tmp_path)
    world.in_call = in_call
    with pytest.raises(OptimizationFailedError, match="worked before"):
        await world.job(concurrency=1).run()
    world.in_call = World("simple").in_call
    receipt = (await world.job().run()).receipt
    assert receipt.baseline_score == pytest.approx(0.001)
    assert receipt.errored_cases.baseline == 0


@asyncio_only
async def test_a_score_of_another_numeric_type_is_saved(tmp_path):
    class Exact(ScriptedSampler):
        async def sample_and_score(self, *arguments):
            result = await super().sample_and_score(*arguments)
            result.scores = dict.fromkeys(result.scores, Fraction(1, 2))
            return result

    job = Job(optimizer_for("simple", ScriptedModel()), seed_agent(), Exact(), folder=tmp_path)
    assert [(await job.run()).receipt.best_score for _ in range(2)] == [0.5, 0.5]
