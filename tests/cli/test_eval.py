"""`adk-runctx eval`, and the result as Markdown."""

import json
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from support.command import json_report, report, resume_arguments
from support.desk import keys, receipt_in, write_cases


@pytest.fixture
def evaluate(cli, desk_commands):
    def run(words, *flags, out="out", metric="exact_match"):
        if isinstance(words, list):
            Path("prompt.txt").write_text(" ".join(["Say.", *words]))
        prompts = "prompt.txt" if isinstance(words, list) else words
        common = "--cases", "cases.csv", "--metric", metric, "--output-dir", out
        return cli("eval", "desk", *common, "--prompts", prompts, *flags)

    return run


def test_it_gives_the_score_its_interval_and_the_failing_cases(evaluate, cli, page_of):
    done = evaluate(keys(24))
    assert done.status == 0
    # Clopper and Pearson's interval for 24 of 30 is 61.4% to 92.3%.
    assert done.out.startswith("The agent passed 80% of 30 cases (95% interval: 61% to 93%).\n")
    assert "6 failing: row_26, row_27" in done.out
    receipt = receipt_in()
    assert (receipt["optimizer"], receipt["best_score"], receipt["gain"]) == ("eval", 0.8, None)
    assert receipt["score_interval"] == pytest.approx([0.6143, 0.9229], abs=1e-3)
    assert receipt["root"]["started_calls"] == 30
    assert not list(Path("out").glob("best_*"))
    groups = json_report("out")["findings"]["case_groups"]
    assert {label: len(cases) for label, cases in groups.items()} == {"failing": 6, "passing": 24}
    assert "Agent: 0.000 (failed exact_match)" in cli("show", "out", "row_26").out
    assert "answer by desk: no" in cli("show", "out", "row_26").out
    page = page_of("out", "--answers").text
    assert "What fails most" in page
    assert not re.search("[Ss]eed|[Bb]aseline", page + done.out + report("out").out)


@pytest.mark.parametrize(("least", "status"), [(80, 0), (80.1, 5)])
def test_the_gate_counts_an_errored_case_as_failed(evaluate, least, status):
    done = evaluate(["ALL", *keys(6, prefix="CRASH")], "--min-score", least)
    assert done.status == status
    assert "6 of the cases errored, and count as failed" in done.out
    failure = "Gate failed: --min-score 80.1, but the score is 80% on the 30 cases\n"
    assert done.out.endswith(failure if status else "Gate passed.\n")
    assert report("out").out.endswith(failure if status else "Gate passed.\n")


@pytest.mark.parametrize("least", ["0.8", "-1", "101", "nan"])
def test_a_minimum_that_is_no_percentage_is_refused(evaluate, least):
    assert evaluate([], "--min-score", least).status == 2


def test_cases_that_a_search_saw_do_not_pass_the_gate(evaluate, desk_commands):
    desk_commands.optimize("--split", "80/0/20", "--rounds", 20, out="search")
    done = evaluate("search", "--min-score", 50)
    assert receipt_in()["best_score"] > 0.5
    assert done.status == 5
    assert "cases that its search never saw" in done.out


def test_a_score_on_seen_cases_alone_does_not_pass_the_gate(evaluate, desk_commands):
    desk_commands.optimize("--split", "100/0/0", "--rounds", 20, out="search")
    done = evaluate("search", "--min-score", 50)
    assert receipt_in()["best_score"] > 0.5
    assert done.status == 5
    assert "saw every case" in done.out


def test_it_names_the_commonest_confusions_and_no_free_text(evaluate):
    rows = zip(keys(30), ["yes"] * 10 + ["no"] * 10 + ["maybe"] * 10, strict=True)
    Path("cases.csv").write_text("input,expected\n" + "".join(f"{a},{b}\n" for a, b in rows))
    done = evaluate([*keys(7), *keys(2, 10)])
    mistakes = json_report("out")["findings"]["mistakes"]
    assert list(mistakes.items()) == [
        ("expected 'maybe', and got 'no'", 10),
        ("expected 'yes', and got 'no'", 3),
        ("expected 'no', and got 'yes'", 2),
    ]
    assert "What fails most\n  10  expected 'maybe', and got 'no'\n" in done.out
    write_cases(keys(30))
    evaluate([], out="other")
    assert json_report("other")["findings"]["mistakes"] == {
        "expected 'yes', and got something else": 30
    }


def test_it_names_the_fields_that_are_wrong_most_often(evaluate):
    agent = Path("desk/agent.py")
    agent.write_text(agent.read_text().replace('reply("yes" if', """reply('{"a": 1, "b": 2}' if"""))
    rows = [{"input": f"q{n}", "expected": {"a": n % 2, "b": n % 3}} for n in range(12)]
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, rows)))
    done = evaluate(["ALL", "NOTq0"], "--cases", "cases.jsonl", metric="field_match")
    assert done.out.startswith("The agent scored 42% on 12 cases")
    assert json_report("out")["findings"]["mistakes"] == {
        "the field 'b' is wrong": 7,
        "the field 'a' is wrong": 5,
        "the answer is not a JSON object": 1,
    }


def test_a_limit_leaves_it_unfinished_and_a_resume_pays_once(evaluate, cli, desk_commands):
    done = evaluate(["ALL"], "--max-total-calls", 20, "--min-score", 50)
    assert done.status == 3
    assert done.out.startswith("Unfinished: the agent passed 100% of the cases finished so far (20")
    assert "Gate not passed" in report("out", "--markdown").out
    assert cli(*resume_arguments(done.out)).status == 0
    assert receipt_in()["root"]["started_calls"] == 30
    assert desk_commands.compare(["ALL"], ["ALL"], "--resume", out="out").status == 2


def tokens_in(markdown):
    tokens = MarkdownIt().parse(markdown)
    return [each for token in tokens for each in (token, *(token.children or ()))]


def test_markdown_has_the_verdict_the_gate_the_worse_cases_and_the_diff(desk_commands):
    desk_commands.compare(["ALL"], ["ALL", *keys(9, prefix="NOT")], "--require", "not-worse")
    text = report("compared", "--markdown").out
    assert text.startswith(
        "### Worse: the candidate passed 70% of 30 cases, and the baseline 100%."
    )
    assert "**Gate failed: --require not-worse, but the verdict is worse." in text
    assert "9 worse: row_2, row_3" in text
    assert "```diff\n--- baseline prompt\n+++ candidate prompt\n@@" in text
    assert report("compared", "--markdown", "--json").status == 2


@pytest.mark.parametrize("size", [1, 3000])
def test_text_stays_text_in_markdown_of_any_size(desk_commands, size):
    hostile = "@someone ![x](https://example.org/x.png) <img src=x> www.example.org #1 é😀"
    rows = (f'q{n},yes,"{hostile} {"`" * n} {n}"\n' for n in range(60))
    Path("cases.csv").write_text("input,expected,id\n" + "".join(rows), encoding="utf-8")
    lines = "\n```\n````\n~~~\n" + "`" * size + "".join(f"\n{hostile} {n}" for n in range(size))
    Path("old.txt").write_text("ALL\n```\n````\nkept")
    Path("new.txt").write_text(f"Say.{lines}\nkept", encoding="utf-8")
    desk_commands.compare("old.txt", "new.txt")
    text = report("compared", "--markdown").out
    assert len(text.encode()) <= 65_536
    tokens = tokens_in(text)
    assert [each.info for each in tokens if each.type == "fence"] == [*["text"] * 3, "diff"]
    assert any(hostile in each.content for each in tokens if each.info == "diff")
    assert not any(re.search("someone|example", t.content) for t in tokens if t.type != "fence")
    assert ("more lines)" in text) == (size > 1)


def test_columns_make_the_fields_that_the_user_spelled_and_a_check_is_counted(cli, desk_commands):
    agent = Path("desk/agent.py")
    answer = """reply('{"city": "Oslo", "people": 2}' if"""
    agent.write_text(agent.read_text().replace('reply("yes" if', answer).replace("Say.", "ALL"))
    Path("cases.csv").write_text("Input,City,People\nq1,Oslo,2\nq2,Oslo,3\nq3,Oslo,2\n")
    Path("checks.py").write_text("def is_early(input):\n    return input < 'q3'")
    flags = "eval", "desk", "--cases", "cases.csv", "--output-dir", "out", "--min-score", 5
    flags += "--column", "expected=city", "--column", "expected=people"
    flags += "--metric", "field_match", "--metric", "checks.py:is_early"
    assert re.search(r'A case +q1\nIt expects +{"city": "Oslo"', cli(*flags, "--dry-run").out)
    assert "Oslo" not in cli(*flags).err
    mistakes = json_report("out")["findings"]["mistakes"]
    assert mistakes == {"the field 'people' is wrong": 1, "failed is_early": 1}
    assert "**Gate passed.**\n\nThe gate: `--min-score 5`" in report("out", "--markdown").out


def test_an_answer_in_a_sentence_is_a_mistake_of_form(evaluate, cli, desk_commands):
    agent = Path("desk/agent.py")
    source = agent.read_text().replace('else "no")', 'else "I would say yes.")')
    agent.write_text(
        source.replace("    keys = ", "    open('asked', 'a').write(request)\n    keys = ")
    )
    reason = "the reply must be the answer alone, with no other words"
    assert f"What fails most\n  6  {reason}\n" in evaluate(keys(24)).out
    assert f"reason: {reason}" in cli("show", "out", "row_26").out
    desk_commands.optimize("--rounds", 1, out="search")
    assert f'Reason: "{reason}"' in Path("asked").read_text()


def test_a_comparison_names_what_fails_in_the_worse_cases(desk_commands):
    rows = zip(keys(30), ["yes"] * 10 + ["no"] * 10 + ["maybe"] * 10, strict=True)
    Path("cases.csv").write_text("input,expected\n" + "".join(f"{a},{b}\n" for a, b in rows))
    done = desk_commands.compare(keys(8), [*keys(5), "q10"])
    mistakes = "  3  expected 'yes', and got 'no'\n  1  expected 'no', and got 'yes'\n\n"
    assert f"What fails in the worse cases\n{mistakes}" in done.out
    assert "#### What fails in the worse cases" in report("compared", "--markdown").out
    assert "What fails" not in desk_commands.compare(keys(5), keys(8), out="better").out


@pytest.mark.parametrize("command", ["eval", "compare"])
@pytest.mark.parametrize("rows", [20, 40])
def test_a_resume_is_refused_after_rows_are_added_or_removed(cli, desk_commands, command, rows):
    words = command, "desk", "--cases", "cases.csv", "--output-dir", "out", "--resume"
    words += "--metric", "exact_match"
    assert cli(*words).status == 0
    write_cases(keys(rows))
    done = cli(*words)
    assert done.status == 2
    assert "the validation cases changed" in done.err


@pytest.mark.parametrize("label", ["ann@example.org", "4111 1111 1111 1111", "sesame-open"])
def test_a_label_with_personal_details_is_not_published(evaluate, page_of, monkeypatch, label):
    monkeypatch.setenv("SHOP_TOKEN", "sesame-open")
    rows = (f"{key},{label if n % 2 else 'yes'}\n" for n, key in enumerate(keys(10)))
    Path("cases.csv").write_text("".join(["input,expected\n", *rows]))
    texts = evaluate([]).out, report("out", "--markdown").out, page_of("out").text
    assert all("expected 'yes'" in each and label not in each for each in texts)
