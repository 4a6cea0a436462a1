import re

from hypothesis import given, settings
from hypothesis import strategies as st

from adk_runctx._core.candidates import Prompts
from adk_runctx._record.record import TargetSpec
from adk_runctx._report.diffs import as_text, diff_of

LINES = st.lists(st.sampled_from(["", "a", "b", "- c", "+ d", "@@"]), min_size=1, max_size=30)


def text_of(seed, best, spec=None):
    return list(as_text(diff_of(seed, best, spec or TargetSpec()), "seed", "best"))


def texts_of(before, after):
    """Return the lines of the diff, without its heading."""
    return text_of(Prompts("\n".join(before)), Prompts("\n".join(after)))[1:]


@settings(derandomize=True, deadline=None)
@given(LINES, LINES, LINES, LINES)
def test_the_diff_turns_the_seed_into_the_best(start, old, new, end):
    before, after = [*start, *old, *end, "last"], [*start, *new, *end, "last"]
    patched, read = [], 0
    for line in texts_of(before, after):
        if header := re.fullmatch(r"@@ -(\d+),\d+ \+(\d+),\d+ @@", line):
            patched += before[read : int(header[1]) - 1]
            read = int(header[1]) - 1
            assert len(patched) == int(header[2]) - 1
            continue
        if line[0] != "+":
            assert before[read] == line[1:]
            read += 1
        if line[0] != "-":
            patched.append(line[1:])
    assert patched + before[read:] == after


def test_a_small_change_in_a_huge_prompt_is_found():
    half = ["a", "b"] * 125_000
    assert texts_of(half + half, [*half, "new", *half]) == [
        *("@@ -249998,6 +249998,7 @@", " b", " a", " b", "+new", " a", " b", " a")
    ]


def test_a_huge_change_is_summed_up():
    assert texts_of(["a", "b"] * 250_000, ["b", "a"] * 250_000) == [
        "(too long to compare: 500,000 lines became 500,000, from line 1)"
    ]


def test_two_distant_changes_in_a_long_prompt_are_shown():
    before = [f"Rule {number}" for number in range(1100)]
    lines = texts_of(before, ["First", *before[1:-1], "Last"])
    assert [line for line in lines if line[0] == "+"] == ["+First", "+Last"]


def test_only_the_skills_that_changed_are_listed():
    lines = text_of(Prompts("p", {"a": "1", "b": "2"}), Prompts("p", {"a": "1", "b": "3"}))
    assert lines == ["--- seed skill b\n+++ best skill b", "@@ -1,1 +1,1 @@", "-2", "+3"]


def test_the_targets_that_did_not_change_share_one_line():
    seed, best = (Prompts(text, agents={"billing": "b", "sales": "s"}) for text in ("old", "new"))
    lines = text_of(seed, best, TargetSpec(["front", "billing", "sales"], "front"))
    assert "best prompt of front" in lines[0]
    assert lines[4:] == ["=== unchanged: billing, sales"]


def test_line_ends_are_no_difference():
    assert text_of(Prompts("a\r\nb\r\nc\r\n"), Prompts("a\nb\nd"))[2:] == [" a", " b", "-c", "+d"]


def test_the_word_that_changed_in_a_long_line_is_marked():
    line = "Always tell the customer that a refund takes {} days, and never promise more than that."
    seed, best = Prompts(line.format("three")), Prompts(line.format("ten"))
    marked = [
        piece for each in diff_of(seed, best, TargetSpec())["prompt"] for piece in each.marked
    ]
    assert [each for each in marked if each[0] != "same"] == [
        ("removed", "three"),
        ("added", "ten"),
    ]


def test_a_long_paragraph_with_one_new_word_is_printed_once():
    line = "Be kind. " * 40 + "A refund takes {} days. " + "Be brief and clear. " * 40
    _, text = texts_of([line.format("three")], [line.format("ten")])
    assert "A refund takes [-three-]{+ten+} days." in text
    assert text.count("[...]") == 2


@settings(derandomize=True, deadline=None)
@given(
    *[st.lists(st.sampled_from(["a", "bc", " ", "  ", "\t", "字"]), max_size=9).map("".join)] * 2
)
def test_a_merged_line_loses_nothing_of_either_side(old, new):
    before, after = (" ".join(map(str, range(60))) + each for each in (old, new + "!"))
    _, line = diff_of(Prompts(before), Prompts(after), TargetSpec())["prompt"]
    for text, hidden in (before, "added"), (after, "removed"):
        assert "".join(piece for kind, piece in line.marked if kind != hidden) == f"~{text}"
