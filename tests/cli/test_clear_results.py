"""A result claims no more than was measured, and its figures agree with each other."""

import random
import re
from pathlib import Path

import pytest

from adk_runctx import Comparison, Job
from adk_runctx._job import progress
from adk_runctx.testing import ScriptedModel, ScriptedSampler
from support import asyncio_only
from support.command import json_report, report
from support.desk import keys, receipt_in, write_cases
from support.optimizers import SEED, optimizer_for, seed_agent
from support.provider import Answer

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("cli")]


async def compared(before, after, cases, **settings):
    def score(agent, case):
        return (before if agent.instruction == SEED else after)(int(case))

    sampler = ScriptedSampler(score, validation=[str(number) for number in range(cases)])
    sides = seed_agent(), seed_agent(instruction="New.")
    await Comparison(*sides, sampler, folder="out", **settings).run()
    return report("out").out


def test_a_search_that_stopped_before_a_candidate_is_unfinished(desk_commands):
    done = desk_commands.optimize("--split", "50/50/0", "--max-total-calls", 20)
    assert done.out.startswith(
        "Unfinished: the search stopped before it had validated a new prompt"
    )
    assert "--max-total-calls" in re.search("To search more.*", done.out)[0]
    Path("out/receipt.json").unlink()  # as after a kill
    assert json_report("out")["findings"]["result"]["verdict"] == "unfinished"


def test_simple_gives_the_number_of_cases_behind_each_score(desk_commands, monkeypatch):
    monkeypatch.setenv("DESK_REWRITE", "ALL")
    done = desk_commands.optimize("--optimizer", "simple", "--split", "50/50/0", "--rounds", 1)
    batches = "5 cases in its training batches"
    assert f"It passed 100% of {batches}, and the seed 0% of {batches}." in done.out
    assert list(json_report("out")["findings"]["case_groups"]) == ["passing"]


@pytest.mark.parametrize("limit", [(), ("--max-model-calls", 3)])
def test_if_every_proposal_was_rejected_the_advice_names_the_reason(
    desk_commands, monkeypatch, limit
):
    monkeypatch.setenv("DESK_REWRITE", "Far too long.")
    done = desk_commands.optimize("--max-prompt-chars", 5, "--rounds", 2, *limit)
    assert re.match(r"No gain: every proposal was rejected \(\d too long\)", done.out)
    assert "raise max_chars (--max-prompt-chars)" in done.out
    assert "To search more" not in done.out


def test_the_chart_leaves_out_what_the_tests_cost(desk_commands, monkeypatch, page_of):
    write_cases(keys(150))
    for rounds, rewrite in (1, " ".join(keys(100))), (8, "ALL"):
        monkeypatch.setenv("DESK_REWRITE", rewrite)
        done = desk_commands.optimize("--rounds", rounds, "--resume")
    receipt = receipt_in()
    assert "tested 2 winners" in done.out
    tokens_a_call = receipt["root"]["charged_tokens"] // receipt["root"]["started_calls"]
    of_the_search = (
        receipt["root"]["charged_tokens"] - 4 * len(receipt["test"]["cases"]) * tokens_a_call
    )
    page = page_of("out").text
    assert f"0 {of_the_search:,} tokens" in page
    assert "The last gain came after 100% of the search's spend." in page


def test_errors_have_one_count(desk_commands):
    done = desk_commands.compare(["ALL", "CRASHq0", "CRASHq1"], ["ALL", "CRASHq1", "CRASHq2"])
    assert "1 got worse: row_4. In all, 3 errored" in done.out
    assert "3 of the cases errored" in done.out
    assert "3 errored:" in report("compared").out


def test_a_rejected_request_shows_its_cause_and_no_empty_answer(cli, provider, page_of):
    provider.answer = lambda exchange: Answer("yes", status=400 if '"q3"' in exchange.text else 200)
    Path("agent").mkdir()
    Path("agent/agent.py").write_text(
        "from google.adk.agents import LlmAgent\n"
        "root_agent = LlmAgent(name='agent', model='gemini-2.5-flash', instruction='Say.')"
    )
    write_cases(keys(8))
    assert cli("eval", "agent", "--cases", "cases.csv", "--output-dir", "out").status == 0
    for text in cli("show", "out", "row_5").out, page_of("out", "--answers").text:
        assert "a call of the agent failed with ClientError 400" in text
        assert not re.search(r"\(empty\)|empty answer", text)


@asyncio_only
async def test_a_score_of_1_on_an_unknown_scale_is_no_pass():
    assert "scored 1.000 on 9 cases" in await compared(lambda _: 1, lambda _: 1, 9)


@asyncio_only
@pytest.mark.parametrize(
    ("before", "after", "cases", "figures"),
    [(10, 20, 30, ["67%", "33%", "+34"]), (100, 101, 200, ["50.5%", "50.0%", "+0.5"])],
)
async def test_the_printed_figures_add_up(before, after, cases, figures):
    text = await compared(lambda n: n < before, lambda n: n < after, cases)
    assert re.findall(r"[\d.]+%|\+[\d.]+", text)[:3] == figures


def test_the_page_explains_its_words_and_shows_the_rules(desk_commands, page_of, monkeypatch):
    monkeypatch.setenv("DESK_REWRITE", "ALL")
    Path("seed.txt").write_text("Say. Never <b>swear</b>.")
    desk_commands.optimize("--prompts", "seed.txt", "--guidance", "Be brief.")
    page = page_of("out").text
    for words in (
        *("the original prompt, the seed", "The interval is where the true difference lies"),
        *("At most 8,000 characters.", "Guidance: Be brief.", "Kept: Never <b>swear</b>."),
    ):
        assert words in page


@asyncio_only
@pytest.mark.parametrize("concurrency", [1, 8])
async def test_the_time_left_is_within_a_factor_of_two(monkeypatch, capfd, concurrency):
    now, chance = [0.0], random.Random(0)
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    monkeypatch.setattr(
        progress.Progress, "_write_line", lambda self, _: print(now[0], self._share_done())
    )

    def slowly(*_):
        now[0] += chance.lognormvariate(0, 0.5) + 60 * (now[0] == 0)  # The first call warms up.
        return 0

    sides = seed_agent(), seed_agent(instruction="New.")
    sampler = ScriptedSampler(slowly, validation=[str(number) for number in range(60)])
    await Comparison(*sides, sampler, concurrency=concurrency).run()
    shown = re.findall(r"(\S+) .* 0:(\d+):(\d+) left", capfd.readouterr().out)
    assert len(shown) > 30
    assert all(0.5 < (60 * int(m) + int(s)) / (now[0] - float(at)) < 2 for at, m, s in shown)
    search = ScriptedSampler(slowly, validation=[str(number) for number in range(60)])
    await Job(optimizer_for("gepa-prompt", ScriptedModel()), seed_agent(), search).run()
    assert not re.search("left|%", capfd.readouterr().out)  # A search's length is not known.
