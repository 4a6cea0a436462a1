"""A verdict allows for chance, and for the winner having been picked from many."""

import itertools
import math
import pickle
import random
import re
import statistics
from statistics import mean

import pytest

from adk_runctx import Job
from adk_runctx._record.gain import gain_of
from adk_runctx.testing import ScriptedModel, ScriptedSampler
from benchmarks.noisy_task import Noise
from support import asyncio_only
from support.optimizers import SEED, optimizer_for, seed_agent

pytestmark = pytest.mark.anyio

KINDS = list(itertools.product([False, True], repeat=2))


def simulated_lower_end(differences, tail=0.025):
    """Gaffke's bound by its definition: a quantile of the mean under random weights."""
    chance, values = random.Random(0), [*differences, -1]
    draws = ([chance.expovariate(1) for _ in values] for _ in range(20_000))
    return sorted(statistics.fmean(values, each) for each in draws)[int(20_000 * tail)]


@pytest.mark.parametrize("cases", [1, 5, 6, 30, 50_000])
@pytest.mark.parametrize("picked_from", [1, 1000])
def test_where_every_case_gains_the_lower_end_has_a_closed_form(cases, picked_from):
    gain = gain_of([(0, 1)] * cases, picked_from=picked_from)
    exact = 2 * (0.025 / picked_from) ** (1 / cases) - 1
    assert exact - 0.005 / cases <= gain.low <= exact + 1e-6
    assert gain.high == 1
    assert (gain.verdict == "better") is (0.5**cases < 0.025 / picked_from)


def test_the_interval_for_many_different_skewed_scores():
    chance = random.Random(1)
    scores = [chance.random() ** 6 for _ in range(80)]
    gain = gain_of([(0, each) for each in scores])
    assert gain.low == pytest.approx(simulated_lower_end(scores), abs=0.003)
    assert gain_of([(0, each) for each in reversed(scores)]).low == gain.low


@pytest.mark.parametrize("cases", [3, 5, 12, 30])
def test_each_end_misses_a_true_gain_at_most_1_time_in_40(cases):
    gains = [gain_of([(0, 1)] * won + [(0, 0)] * (cases - won)) for won in range(cases + 1)]
    for true in (percent / 100 for percent in range(1, 96)):
        odds = [math.comb(cases, n) * true**n * (1 - true) ** (cases - n) for n in range(cases + 1)]
        assert sum(p for p, gain in zip(odds, gains, strict=True) if gain.low > true) <= 0.025
        assert sum(p for p, gain in zip(odds, gains, strict=True) if gain.high < true) <= 0.025


def test_the_interval_for_passes_and_fails():
    pairs = [(0, 1)] * 13 + [(1, 0)] * 3 + [(1, 1)] * 24
    gain, differences = gain_of(pairs), [after - before for before, after in pairs]
    assert gain.low == pytest.approx(simulated_lower_end(differences), abs=0.005)
    assert gain.high == pytest.approx(-simulated_lower_end([-d for d in differences]), abs=0.005)
    assert gain.difference == 10 / 40
    assert gain.cases == 40
    assert gain.verdict == "better"
    of_ten = gain_of(pairs, picked_from=10)
    assert of_ten.low == pytest.approx(simulated_lower_end(differences, 0.0025), abs=0.015)
    assert of_ten.high == pytest.approx(gain.high, abs=1e-4)
    assert of_ten.verdict == "unclear"
    assert gain_of([pair[::-1] for pair in pairs]).verdict == "worse"


@pytest.mark.parametrize("candidates", [1, 5, 20])
@pytest.mark.parametrize("cases", [8, 12, 30, 60, 100])
@pytest.mark.parametrize("steady", [0.8, 0.9, 0.95])
def test_small_gains_that_hide_a_rare_loss_are_seldom_called_better(steady, cases, candidates):
    """The seed always scores `steady`. A candidate scores 1 that often, and else 0."""
    of_one = sum(
        math.comb(cases, lost) * (1 - steady) ** lost * steady ** (cases - lost)
        for lost in range(cases // 4)
        for pairs in [[(steady, 0)] * lost + [(steady, 1)] * (cases - lost)]
        if gain_of(pairs, picked_from=candidates).verdict == "better"
    )
    assert 1 - (1 - of_one) ** candidates <= 0.05


@pytest.mark.parametrize("scale", [5, 5000, 1e300])
def test_scores_of_another_range_give_the_same_verdict(scale):
    pairs = [(0, 1)] * 9 + [(0.5, 0.25)] * 3
    gain, scaled = gain_of(pairs), gain_of([(a * scale, b * scale) for a, b in pairs])
    assert scaled.low / scale == pytest.approx(gain.low)
    assert scaled.verdict == gain.verdict


@pytest.mark.parametrize("rate", [0.05, 0.5, 0.9])
@pytest.mark.parametrize(("cases", "candidates"), [(3, 1), (8, 20), (30, 1), (30, 10), (100, 3)])
def test_the_best_of_equals_is_seldom_called_better(cases, candidates, rate):
    chance = random.Random(0)

    def is_called_better():
        seed, *others = (
            [chance.random() < rate for _ in range(cases)] for _ in range(candidates + 1)
        )
        pairs = list(zip(seed, max(others, key=sum), strict=True))
        return gain_of(pairs, picked_from=candidates).verdict == "better"

    assert mean(is_called_better() for _ in range(400)) <= 0.05


@asyncio_only
async def test_a_search_on_a_noisy_agent_that_cannot_be_improved_says_so():
    receipts = [await Noise(*kind).search(12, 4, trial) for kind in KINDS for trial in range(10)]
    rose = [each for each in receipts if each.best_score > each.baseline_score]
    unclear = [each for each in rose if each.gain.verdict == "unclear"]
    assert len(rose) > 20
    assert len(rose) - len(unclear) <= 2
    assert all("chance" in each.notes[0] for each in unclear)
    assert all(each.gain is None for each in receipts if each not in rose)


@asyncio_only
async def test_a_comparisons_interval_holds_the_true_gain_and_a_large_one_is_found():
    noises = [Noise(*kind, gain) for kind in KINDS for gain in (0, 0.3)]
    gains = [
        (n.gain, (await n.comparison(12, 2, trial)).gain) for n in noises for trial in range(10)
    ]
    assert mean(gain.low <= true <= gain.high for true, gain in gains) >= 0.93
    receipt = await Noise(gain=0.3).search(100, 2, 0)
    assert receipt.gain.verdict == "better"
    assert not any("chance" in note for note in receipt.notes)
    assert pickle.loads(pickle.dumps(receipt.gain)) == receipt.gain


def search(kind, score, folder=None, **cases):
    optimizer = optimizer_for(kind, ScriptedModel())
    return Job(optimizer, seed_agent(), ScriptedSampler(score, **cases), folder=folder).run()


def drafts_win(agent, case):
    return 0 if agent.instruction == SEED else 1 - 0.1 / int(agent.instruction.split()[1])


@asyncio_only
async def test_a_searchs_gain_allows_for_each_validated_candidate(tmp_path):
    for _ in ("the first run", "its replay"):
        receipt = (await search("gepa-prompt", drafts_win, tmp_path)).receipt
        assert receipt.gain == gain_of([(0, 1 - 0.1 / 3)] * 2, picked_from=3)


@asyncio_only
async def test_a_case_that_errored_for_the_seed_is_left_out():
    def score(agent, case):
        return math.nan if (agent.instruction, case) == (SEED, "v1") else drafts_win(agent, case)

    assert (await search("gepa-prompt", score)).receipt.gain.cases == 1


@asyncio_only
@pytest.mark.parametrize("why", ["the seed is best", "training cases", "simple"])
async def test_there_is_no_gain_where_none_was_measured(why):
    score = (lambda *_: 0.5) if why == "the seed is best" else drafts_win
    cases = {"validation": ["t1", "t2"]} if why == "training cases" else {}
    done = await search("simple" if why == "simple" else "gepa-prompt", score, **cases)
    may_be_chance = any("chance" in note for note in done.receipt.notes)
    assert done.receipt.gain is None
    assert may_be_chance == (why != "the seed is best")
    assert ("Untested:" if may_be_chance else "No gain:") in done._repr_html_()


@asyncio_only
async def test_simples_validation_score_leads_and_its_batches_are_said_to_differ():
    def score(agent, case):
        return 0.1 if case.startswith("v") else 0.75 * (agent.instruction != SEED)

    random.seed(0)
    done = await search("simple", score, train=[f"t{number}" for number in range(30)])
    page = done._repr_html_()
    assert "Untested: the new prompt scored 0.100 on" in page
    assert re.search(r"0.750 on \d+ cases in its training batches", page)
    assert "different training batches" in done.receipt.notes[1]


@asyncio_only
async def test_validation_cases_that_it_trained_on_are_left_out():
    cases = {"train": list("abcd"), "validation": list("abcdef")}
    receipt = (await search("gepa-prompt", drafts_win, **cases)).receipt
    assert receipt.gain.cases == 2
    assert any(re.search("4 of .*6 .*training", note) for note in receipt.notes)
