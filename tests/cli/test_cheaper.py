"""Shorter prompts, examples at a shell, and the gate on the most that may be lost."""

import json
import re
from pathlib import Path

import pytest

from support.command import json_report, report
from support.desk import keys, receipt_in, write_cases

PADDED = "Say. ALL " + "Be kind and very thorough. " * 15


@pytest.fixture
def shorten(desk_commands, monkeypatch):
    def run(rewrite, *flags, seed=PADDED, cases=150):
        write_cases(keys(cases))
        Path("seed.txt").write_text(seed)
        monkeypatch.setenv("DESK_REWRITE", rewrite)
        return desk_commands.optimize("--prompts", "seed.txt", "--max-prompt-chars", 400, *flags)

    return run


def best_prompt():
    return Path("out/best_prompt.txt").read_text()


def test_the_default_split_tests_on_three_fifths(desk_commands):
    write_cases(keys(400))
    sizes = re.search(
        r"(\d+) training, (\d+) validation, (\d+) test", desk_commands.optimize("--dry-run").out
    )
    assert [round(int(each) / 80) for each in sizes.groups()] == [1, 1, 3]


@pytest.mark.parametrize("optimizer", ["gepa-prompt", "gepa-root", "simple"])
def test_a_long_seed_that_passes_every_case_is_shortened(shorten, optimizer):
    done = shorten("Say. ALL", "--max-loss", 10, "--optimizer", optimizer)
    assert done.status == 0, done.err
    assert "shorten the seed to at most 400 characters" in done.err
    lead = (
        r"Shorter: the new prompt saves 98% of the characters.*, and loses at most [34]\.\d points"
    )
    assert re.match(rf"{lead}\.\nThe new prompt passed 100%", done.out)
    assert done.out.endswith("Gate passed.\n")
    assert best_prompt() == "Say. ALL"
    assert receipt_in()["test"]["best_score"] == 1
    assert report("out").out.splitlines()[0] == done.out.splitlines()[0]
    if optimizer != "simple":
        assert receipt_in()["proposals"] == 1


def test_the_best_that_fits_wins_over_a_seed_that_scores_higher(shorten, desk_commands):
    shorten("Say. ALL", "--output-dir", "first")
    loses = [f"NOT{key}" for key in ids_to_keys(receipt_in("first")["cases"])[:2]]
    done = shorten(" ".join(["ALL", *loses]), "--rounds", 2)
    assert receipt_in()["best_score"] < receipt_in()["baseline_score"] == 1
    assert (done.status, best_prompt().split()) == (0, ["ALL", *loses])


def ids_to_keys(rows):
    return [f"q{int(row['id'].removeprefix('row_')) - 2}" for row in rows]


@pytest.mark.parametrize(("lost", "verdict"), [(5, "unclear"), (30, "worse")])
def test_a_shorter_prompt_that_loses_fails_the_gate(shorten, lost, verdict):
    shorten("Say. ALL", "--output-dir", "first")
    loses = [f"NOT{key}" for key in ids_to_keys(receipt_in("first")["test"]["cases"])[:lost]]
    done = shorten(" ".join(["ALL", *loses]), "--max-loss", 10)
    assert done.status == 5
    assert "Gate failed: --max-loss 10, but the loss may be as much as" in done.out
    assert json_report("out")["findings"]["result"]["verdict"] == verdict
    assert (best_prompt() == PADDED.strip()) == (verdict == "worse")
    assert done.out.startswith("Worse" if verdict == "worse" else "Shorter")


def test_with_no_candidate_that_fits_the_run_fails_and_can_resume(shorten, monkeypatch):
    done = shorten("Say.", "--rounds", 2, "--max-loss", 10)
    assert done.status == 1
    assert done.out.startswith("Not shortened: there is no candidate of at most 400 characters")
    assert "no proposal both fitted in 400 characters and did as well" in done.out
    assert "Gate" not in done.out
    assert receipt_in()["run"]["terminal_error_type"] == "NothingFits"
    assert shorten("ALL", "--rounds", 3, "--max-loss", 10, "--resume").status == 0
    assert best_prompt() == "ALL"


def test_a_limit_that_comes_before_a_short_prompt_passes_no_gate(shorten):
    done = shorten("Say.", "--max-total-calls", 70, "--max-loss", 10, "--require", "not-worse")
    assert (done.status, done.out[:13]) == (3, "Not shortened")


def test_a_seed_within_the_limit_wins_a_tie(shorten):
    done = shorten("ALL", "--max-loss", 1, seed="Say. ALL please")
    assert (done.status, best_prompt()) == (0, "Say. ALL please")


def test_the_gate_goes_by_the_interval_and_the_plan_says_how_many_cases_it_takes(desk_commands):
    for cases, status in ((35, 5), (36, 0)):
        write_cases(keys(cases))
        done = desk_commands.compare(["ALL"], ["ALL"], "--max-loss", 10, out=f"out{cases}")
        assert done.status == status
        warning = (
            "cannot pass on 35 unseen cases, even with identical answers: that takes at least 36."
        )
        assert (warning in done.err) == bool(status)


def test_an_outage_of_the_baseline_does_not_hide_a_loss(desk_commands):
    write_cases(keys(100))
    loses = [f"NOTq{number}" for number in range(100) if number % 10 > 7]
    done = desk_commands.compare(
        ["ALL", "LOOK", "OUTAGE"], ["ALL", "LOOK", *loses], "--max-loss", 10
    )
    assert receipt_in("compared")["gain"]["low"] > 0
    assert done.status == 5


def test_cases_that_a_search_saw_cannot_pass_the_gate(desk_commands, monkeypatch):
    write_cases(keys(60))
    monkeypatch.setenv("DESK_REWRITE", "ALL")
    assert desk_commands.optimize("--split", "50/50/0").status == 0
    done = desk_commands.compare(["ALL"], "out", "--max-loss", 10)
    assert done.status == 5
    assert "no case can show that: each was seen by a search" in done.out


def test_memorized_rows_of_a_plain_file_do_not_hide_a_loss_on_the_others(desk_commands):
    write_cases(keys(200))
    desk_commands.compare([], ["q0"], out="first")
    held_out = json.loads(Path("first/scores.json").read_bytes())["held_out"]
    held_out = ids_to_keys({"id": each} for each in held_out)
    others = [key for key in keys(200) if key not in held_out]
    done = desk_commands.compare(held_out[:30], others, "--max-loss", 10)
    assert receipt_in("compared")["gain"]["low"] > 0
    assert done.status == 5


@pytest.mark.parametrize("points", ["-1", "101", "nan", "ten"])
def test_a_loss_that_is_no_number_of_points_is_refused(desk_commands, points):
    done = desk_commands.optimize("--max-loss", points)
    assert done.status == 2
    assert "--max-loss" in done.err


def test_the_plan_mentions_examples_only_where_cases_can_be_quoted(desk_commands):
    write_cases(keys(150))
    assert "--examples 15 would quote cases" in desk_commands.optimize("--dry-run").out
    plan = desk_commands.optimize("--dry-run", "--examples", 4).out
    assert re.search(r"Examples +4, taken out of the training cases, in \d+ characters", plan)
    assert "would quote" not in plan
    write_cases(f"{key} a@b.org" for key in keys(150))
    assert "--examples" not in desk_commands.optimize("--dry-run").out
    assert desk_commands.optimize("--dry-run", "--examples", 4).status == 2


def test_the_result_says_what_came_of_the_examples(desk_commands):
    done = desk_commands.optimize("--examples", 4, "--rounds", 0)
    assert done.out.startswith("No gain: no prompt beat the seed")
    assert re.search("Examples +4 training cases, left out, as they gave no gain", done.out)


def test_an_outage_on_both_sides_is_no_evidence(desk_commands):
    write_cases(keys(60))
    sides = ["ALL", "LOOK", "OUTAGE"], ["ALL", "LOOK", "OUTAGE", "Short."]
    assert desk_commands.compare(*sides, "--max-loss", 10).status == 5
    assert receipt_in("compared")["gain"]["low"] > -0.1
    assert desk_commands.compare([], ["Short."], "--max-loss", 10, out="zeros").status == 5


def test_a_gain_on_rows_that_may_be_memorized_leaves_the_bound_to_the_others(desk_commands):
    write_cases(keys(200))
    desk_commands.compare([], ["q0"], out="first")
    held_out = json.loads(Path("first/scores.json").read_bytes())["held_out"]
    held_out = ids_to_keys({"id": each} for each in held_out)
    learned = [f"NOT{key}" for key in keys(200) if key not in held_out][:15]
    lost = [f"NOT{key}" for key in held_out[: len(held_out) // 11]]
    assert desk_commands.compare(["ALL", *learned], ["ALL", *lost], "--max-loss", 10).status == 5
    assert receipt_in("compared")["gain"]["low"] > -0.1


def test_the_plan_counts_only_unseen_cases_for_the_gate(desk_commands):
    write_cases(keys(50))
    desk_commands.optimize("--rounds", 0)
    plan = desk_commands.compare([], "out", "--max-loss", 10, "--dry-run").out
    assert int(re.search(r"cannot pass on (\d+) unseen cases", plan)[1]) < 36


def test_a_search_that_compared_nothing_passes_no_gate(desk_commands):
    done = desk_commands.optimize("--max-total-calls", 24, "--require", "not-worse")
    assert (done.status, done.out[:10]) == (3, "Unfinished")
    assert "Gate passed" not in done.out


def test_a_loss_that_is_allowed_but_keeps_the_long_seed_fails_the_gate(shorten):
    shorten("Say. ALL", "--output-dir", "first")
    loses = [f"NOT{key}" for key in ids_to_keys(receipt_in("first")["test"]["cases"])[:9]]
    done = shorten(" ".join(["ALL", *loses]), "--max-loss", 30)
    assert (done.status, best_prompt()) == (5, PADDED.strip())
    assert "the verdict is worse, so the long seed stays" in done.out
