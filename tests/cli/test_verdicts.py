"""No default gives a false verdict, passes a gate on a loss, or hands over a worse prompt."""

import json
from pathlib import Path

import pytest

from support.desk import keys, receipt_in, write_cases

NOT_WORSE = "--require", "not-worse"


@pytest.fixture
def compare(desk_commands):
    return desk_commands.compare


@pytest.fixture
def optimize(desk_commands):
    return desk_commands.optimize


def gain(folder="compared"):
    return receipt_in(folder)["gain"]


@pytest.mark.parametrize("how", ["RAISES", "ANSWERS"])
def test_a_tool_that_is_down_for_the_baseline_is_no_gain(compare, cli, how):
    done = compare(["ALL", "LOOK", "OUTAGE", how], ["ALL", "LOOK"], "--require", "better")
    assert (gain()["difference"], gain()["verdict"], done.status) == (0.6, "unclear", 5)
    for text in (done.out, cli("report", "compared").out):
        assert "the baseline lost 18 cases to a failure that was not its prompt's" in text


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("raise RuntimeError", "raise ConnectionResetError"),
        ('raise RuntimeError("down")', 'return {"error": "HTTP 503"}'),
    ],
)
def test_an_error_that_tells_of_an_outage_needs_no_equal_call(compare, old, new):
    Path("desk/tools.py").write_text(Path("desk/tools.py").read_text().replace(old, new))
    baseline = ["ALL", "LOOK", "OUTAGE", "RAISES"]
    done = compare(baseline, ["ALL", *keys(3, 6, "NOT")], *NOT_WORSE)
    assert gain()["low"] > 0
    assert (gain()["verdict"], done.status) == ("unclear", 5)


@pytest.mark.parametrize(
    ("on_a_wrong_answer", "verdict"),
    [
        ("'is_the_agent_response_valid: invalid'", "better"),
        ("'I cannot say.'", "unclear"),
        ("1 / 0", "unclear"),
    ],
)
def test_cases_that_a_judge_failed_to_judge_are_no_gain(cli, compare, on_a_wrong_answer, verdict):
    judge = f"""
def rewrite(request):
    said = {on_a_wrong_answer} if "nonsense" in request else "is_the_agent_response_valid: valid"
    return '"' + said.replace(": ", '": "') + '",'
"""
    agent = Path("desk/agent.py")
    agent.write_text(agent.read_text().replace('"no")', '"nonsense")') + judge)
    Path("old.txt").write_text(" ".join(keys(12)))
    Path("new.txt").write_text("ALL")
    flags = (
        "--cases",
        "cases.csv",
        "--metric",
        "final_response_match_v2",
        "--output-dir",
        "compared",
    )
    cli("compare", "desk", *flags, "--baseline-prompts", "old.txt", "--prompts", "new.txt")
    assert (gain()["difference"], gain()["verdict"]) == (0.6, verdict)


def test_a_prompt_that_teaches_the_agent_to_call_its_tool_wins(compare):
    done = compare(["ALL", "LOOK", "SHOUT"], ["ALL", "LOOK"], "--require", "better")
    assert receipt_in("compared")["errored_cases"]["baseline"] == 30
    assert (gain()["verdict"], done.status) == ("better", 0)


def test_a_prompt_that_stops_a_loop_wins(compare, monkeypatch):
    monkeypatch.setenv("ADK_MAX_LLM_CALLS", "4")
    agent = Path("desk/agent.py")
    calls = '"LOOK" in words and not'
    agent.write_text(agent.read_text().replace(calls, f'"LOOP" in words or {calls}'))
    write_cases(keys(10))
    done = compare(["ALL", "LOOK", "LOOP"], ["ALL", "LOOK"], "--require", "better")
    assert receipt_in("compared")["errored_cases"]["baseline"] == 10
    assert (gain()["verdict"], done.status) == ("better", 0)


@pytest.mark.parametrize(("reply", "verdict"), [("</finished>", "better"), ("", "unclear")])
def test_cases_in_which_the_simulated_user_failed_are_no_gain(cli, desk_commands, reply, verdict):
    with Path("desk/agent.py").open("a") as file:
        file.write(f"""
def rewrite(request):
    return {reply!r} if "desk: no" in request else "</finished>"
""")
    Path("checks.py").write_text("def says_yes(answer):\n    return answer == 'yes'\n")
    scenarios = {each: {"starting_prompt": each, "conversation_plan": "End."} for each in keys(30)}
    cases = [{"eval_id": key, "conversation_scenario": each} for key, each in scenarios.items()]
    Path("talks.evalset.json").write_text(json.dumps({"eval_set_id": "talks", "eval_cases": cases}))
    Path("old.txt").write_text(" ".join(keys(12)))
    Path("new.txt").write_text("ALL")
    flags = "--cases", "talks.evalset.json", "--metric", "checks.py:says_yes"
    sides = "--baseline-prompts", "old.txt", "--prompts", "new.txt"
    cli("compare", "desk", *flags, *sides, "--output-dir", "compared")
    assert (gain()["difference"], gain()["verdict"]) == (0.6, verdict)


@pytest.mark.parametrize(
    ("cases", "baseline", "candidate", "rule"),
    [
        (4, ["ALL"], [], "scored 0 on every one"),
        (10, ["ALL"], keys(6), "40.0 points lower"),
        (40, keys(35), keys(30), "12.5 points lower"),
        (20, [], ["Please."], "scored 0 on every one"),
        (20, keys(5), [*keys(5), *keys(5, 5, "CRASH")], "5 of the 20 cases errored"),
        (20, ["ALL", *keys(3, 0, "CRASH")], keys(17), "no error of the baseline's"),
        (30, ["ALL"], keys(10), "the verdict is worse"),
    ],
)
def test_not_worse_fails_and_names_its_rule(compare, cases, baseline, candidate, rule):
    write_cases(keys(cases))
    done = compare(baseline, candidate, *NOT_WORSE)
    assert done.status == 5
    assert rule in done.out.splitlines()[-1]
    assert "--repeats" in done.out.splitlines()[-1]


def test_not_worse_goes_by_new_runs_of_the_cases_that_differ(compare):
    sides = ["ALL"], ["ALL", *keys(3, 0, "ONCE")]
    assert compare(*sides, *NOT_WORSE).status == 0
    receipt = receipt_in("compared")
    assert receipt["root"]["started_calls"] == 2 * 30 + 2 * 3 * 3
    assert receipt["best_score"] == 0.9
    assert compare(*sides, *NOT_WORSE, "--resume").status == 0
    assert receipt_in("compared")["root"] == receipt["root"]
    assert compare(*sides, *NOT_WORSE, "--max-total-calls", 62, out="limited").status == 5
    compare(*sides, out="no gate")
    assert receipt_in("no gate")["root"]["started_calls"] == 60


def test_not_worse_allows_a_loss_of_five_points(compare):
    write_cases(keys(20))
    assert compare(["ALL"], keys(19), *NOT_WORSE).status == 0


def test_not_worse_fails_a_test_that_a_limit_cut_to_under_half(optimize, monkeypatch):
    monkeypatch.setenv("DESK_REWRITE", "ALL")
    Path("new.csv").write_text("input,expected\n" + "".join(f"{k},yes\n" for k in keys(60, 500)))
    write_cases(keys(2))
    done = optimize("--test-set", "new.csv", "--max-total-calls", 24, *NOT_WORSE)
    assert done.status == 5
    assert "cut the test to 4 of its 60 cases" in done.out


@pytest.mark.parametrize("form", ["{0}", "{0} order {1}"])
def test_memorized_near_copies_are_no_gain(optimize, form):
    spellings = str, str.upper, "{}?".format, " {} !".format
    rows = [
        form.format(spell(key), 1000 + 7 * n)
        for n, spell in enumerate(spellings)
        for key in keys(30)
    ]
    write_cases(rows)
    done = optimize("--split", "60/0/40")
    test = receipt_in()["test"]
    assert "Near-copies  90" in done.err
    assert (test["best_score"], test["gain"]["verdict"]) == (0, "unclear")
    assert test["gain"]["cases"] * 4 == len(test["cases"])


def test_digits_matter_where_they_change_what_is_expected(optimize):
    rows = "".join(f"status of order {1000 + n},{n % 2}\n" for n in range(40))
    Path("cases.csv").write_text(f"input,expected\n{rows}")
    plan = optimize("--dry-run").out
    assert "Near-copies" not in plan
    assert "There is no test" not in plan


def test_punctuation_matters_where_it_changes_what_is_expected(compare):
    Path("cases.csv").write_text("input,expected\n6-3,3\n6/3,2\n6*3,18\n6 * 3,18\n")
    compare([], ["ALL"])
    assert gain()["cases"] == 3


def test_a_named_test_loses_its_near_copies_of_the_search(optimize):
    Path("new.csv").write_text("input,expected\nQ1!,yes\nq2 ,yes\nq100,yes\n")
    assert "1 test" in optimize("--test-set", "new.csv", "--dry-run").out


def test_a_copied_prompt_is_no_gain_on_the_cases_that_it_was_made_from(optimize, compare):
    write_cases(keys(60))
    optimize("--split", "60/0/40", "--rounds", 20)
    Path("copied.txt").write_text(Path("out/best_prompt.txt").read_text())
    done = compare([], "copied.txt", "--require", "better")
    assert gain()["low"] > 0
    assert (gain()["verdict"], done.status) == ("unclear", 5)
    assert "hold out" in done.out
    assert compare([], ["ALL"], "--require", "better", out="general").status == 0


def test_held_out_rows_must_gain_more_than_their_noise(optimize, compare):
    write_cases(keys(60))
    optimize("--split", "40/0/60", "--rounds", 0)
    seen = [f"q{int(each['id'][4:]) - 2}" for each in receipt_in()["cases"]]
    held_out = [each for each in keys(60) if each not in seen]
    # The held-out rows gain 7 in all, which is over half of the mean gain.
    compare(held_out[:6], [*seen[:12], *held_out[6:19]])
    assert gain()["low"] > 0
    assert 7 / len(held_out) > gain()["difference"] / 2
    assert gain()["verdict"] == "unclear"


def test_seen_cases_count_against_a_prompt(optimize, compare):
    write_cases(keys(12))
    optimize("--rounds", 0)  # The search saw all 12, and its prompt fails them.
    write_cases(keys(13))
    done = compare(keys(12), "out", *NOT_WORSE)
    assert (gain()["verdict"], gain()["cases"], done.status) == ("worse", 13, 5)


def test_a_job_seeded_from_one_that_saw_its_test_says_only_that(optimize, monkeypatch):
    optimize("--split", "50/50/0", "--rounds", 1, out="first")
    monkeypatch.setenv("DESK_REWRITE", "ALL")
    done = optimize("--prompts", "first")
    assert done.out.startswith("Unclear")
    assert "the search behind the seed ('first') has seen all" in done.out
    assert "on cases that the search never saw" not in done.out


def test_each_raise_of_the_repeats_widens_the_interval(compare):
    lows = []
    for repeats in (1, 1, 2, 2, 3):
        compare([], keys(15, 5), "--repeats", repeats, "--resume")
        lows.append(gain()["low"])
    assert lows[0] == lows[1] > lows[2] == lows[3] > lows[4]


def test_the_plan_says_how_many_cases_a_verdict_takes(compare):
    write_cases(keys(5))
    assert "at least 6" in compare([], ["ALL"], "--dry-run").out
    assert compare([], ["ALL"], "--require", "better").status == 5
    write_cases(keys(6))
    assert compare([], ["ALL"], "--require", "better", out="six").status == 0


def test_after_a_worse_test_the_best_prompt_is_the_seed(optimize, cli, compare):
    seed = " ".join(["Say.", *keys(10, 100)])
    Path("seed.txt").write_text(seed)
    Path("new.csv").write_text("input,expected\n" + "".join(f"{k},yes\n" for k in keys(10, 100)))
    write_cases(keys(3))
    Path("desk/agent.py").write_text(
        Path("desk/agent.py").read_text().replace('r"\\bq\\d+"', 'r"\\bq\\d\\b"')
    )
    for _ in range(2):
        done = optimize("--prompts", "seed.txt", "--test-set", "new.csv", "--resume", *NOT_WORSE)
        assert (done.status, done.out[:5]) == (5, "Worse")
        assert Path("out/best_prompt.txt").read_text() == seed
    assert cli("show", "out").out == f"{seed}\n"
    assert "show out --candidate 1" in done.out
    assert cli("show", "out", "--candidate", 1).out == "Say. q0 q1 q2\n"
    compare([], "out")
    assert json.loads(Path("compared/scores.json").read_bytes())["chosen"]["prompt"] == seed


def test_a_gain_on_seen_cases_hides_no_loss_on_the_others(optimize, compare):
    write_cases(keys(12))
    optimize("--rounds", 0)
    Path("out/best_prompt.txt").write_text(" ".join(["Say.", *keys(18)]))
    write_cases(keys(20))
    done = compare(keys(8, 12), "out", *NOT_WORSE)
    assert done.status == 5
    assert "25.0 points lower on the 8 cases that its search never saw" in done.out


@pytest.mark.parametrize(("how", "status"), [("ONCE", 0), ("NOT", 5)])
def test_not_worse_runs_a_tests_differing_cases_again(optimize, monkeypatch, how, status):
    monkeypatch.setenv("DESK_REWRITE", " ".join(["ALL", *keys(3, 500, how)]))
    Path("seed.txt").write_text(" ".join(["Say.", *keys(30, 500)]))
    Path("new.csv").write_text("input,expected\n" + "".join(f"{k},yes\n" for k in keys(30, 500)))
    done = optimize("--prompts", "seed.txt", "--test-set", "new.csv", *NOT_WORSE)
    assert (receipt_in()["test"]["best_score"], done.status) == (0.9, status)
    assert "the 3 cases that differed ran 3 more times" in done.out


def test_a_note_names_only_the_search_of_its_own_side(optimize, compare):
    for name in ("first", "second"):
        optimize("--rounds", 0, out=name)
    assert "the candidate's search ('second') has seen" in compare("first", "second").out
