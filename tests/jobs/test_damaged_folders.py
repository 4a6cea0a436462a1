"""A folder that has lost part of a file never lets a job pass its limit, and resumes if it can."""

import pytest

from adk_runctx import Comparison
from adk_runctx._runtime import text_files
from adk_runctx.testing import ScriptedSampler
from support import asyncio_only
from support.jobs import World, files_in, findings
from support.optimizers import seed_agent

pytestmark = [pytest.mark.anyio, asyncio_only]


def keep_journal_lines(folder, end):
    journal = folder / "calls.jsonl"
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:end]))


@pytest.mark.parametrize("lines_kept", [0, 20])
@pytest.mark.parametrize("also_lost", [[], ["receipt.json"], ["receipt.json", "scores.json"]])
async def test_an_emptied_or_halved_journal_is_refused(lines_kept, also_lost, tmp_path):
    world = World("gepa-prompt", tmp_path)
    await world.job(max_total_calls=20).run()
    keep_journal_lines(tmp_path, lines_kept)
    for name in also_lost:
        (tmp_path / name).unlink()
    before = files_in(tmp_path)
    with pytest.raises(ValueError, match="spend is unknown"):
        await world.job(max_total_calls=20).run()
    assert world.requests == 20
    assert files_in(tmp_path) == before


async def test_the_calls_of_lost_last_lines_still_count_against_the_limit(tmp_path):
    world = World("gepa-prompt", tmp_path)
    await world.job(max_total_calls=20, concurrency=1).run()
    keep_journal_lines(tmp_path, -5)
    for _ in range(2):
        receipt = (await world.job(max_total_calls=24).run()).receipt
        assert receipt.root.started_calls == world.requests == 24
        assert receipt.root.charged_tokens == 240
        assert receipt.usage_coverage == "partial"
        assert any("power cut" in note for note in receipt.notes)


async def test_a_torn_last_line_that_ends_in_a_newline_resumes_twice(tmp_path):
    world = World("gepa-prompt", tmp_path)
    await world.job(max_total_calls=10).run()
    with (tmp_path / "calls.jsonl").open("ab") as journal:
        journal.write(b'{"type":"call_sta\n')
    await world.job(max_total_calls=20).run()
    assert (await world.job().run()).receipt.run.run_status == "completed"


@pytest.mark.parametrize("problem", ["damaged", "too large"])
async def test_an_unreadable_record_is_rebuilt_by_the_replay(problem, tmp_path, monkeypatch):
    world = World("gepa-prompt", tmp_path)
    first = await world.job().run()
    if problem == "damaged":
        (tmp_path / "scores.json").write_text('{"format_version": 1, "evalu')
    else:
        monkeypatch.setattr(text_files, "MAX_FILE_BYTES", 100)
    again = await world.job().run()
    assert findings(again) == findings(first)
    assert again.receipt.gain == first.receipt.gain
    assert world.requests == world.calls_needed
    assert {each.tokens for each in again.receipt.candidates} == {None}


async def test_a_long_search_writes_each_better_prompt_but_not_each_record(tmp_path):
    world, records, stale_prompts = World("gepa-prompt", tmp_path, rounds=45), set(), []

    async def look(number):
        if world.last_model != "agent" and world.drafts:
            records.add((tmp_path / "scores.json").stat().st_size)
            if (tmp_path / "best_prompt.txt").read_text() != f"Draft {world.drafts}":
                stale_prompts.append(world.drafts)

    async def score(agent, case):
        return 1 - 1 / (2 + int(agent.instruction.split()[1]))

    world.in_call, world.score = look, score
    await world.job().run()
    assert world.drafts == 45
    assert stale_prompts == []
    assert len(records) < 40


async def test_a_comparison_resumes_after_only_the_training_cases_changed(tmp_path):
    for train in (["t1"], ["t2"]):
        sampler = ScriptedSampler(train=train)
        await Comparison(seed_agent(), seed_agent(), sampler, folder=tmp_path).run()
    assert sampler.calls == []


async def test_a_seed_that_changed_is_refused_with_the_way_to_pin_it(tmp_path):
    world = World("gepa-prompt", tmp_path)
    await world.job(max_total_calls=3).run()
    with pytest.raises(ValueError, match="--prompts FILE"):
        await world.job(agent={"instruction": "Draft 0 on Tuesday"}).run()
