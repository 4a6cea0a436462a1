import re

from hypothesis import given, settings
from hypothesis import strategies as st

from adk_runctx._core.candidates import Prompts
from adk_runctx._jobs.reporting.diffs import diff_of

LINES = st.lists(st.sampled_from(["", "a", "b", "- c", "+ d", "@@"]), min_size=1, max_size=30)


def texts_of(before, after):
    return [line.text for line in diff_of(Prompts("\n".join(before)), Prompts("\n".join(after)))]


@settings(derandomize=True, deadline=None)
@given(LINES, LINES, LINES, LINES)
def test_the_diff_turns_the_seed_into_the_best(start, old, new, end):
    before, after = start + old + end, start + new + end
    patched, read = [], 0
    for line in texts_of(before, after)[2:]:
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
    assert texts_of(half + half, [*half, "new", *half])[2:] == [
        *("@@ -249998,6 +249998,7 @@", " b", " a", " b", "+new", " a", " b", " a")
    ]


def test_a_huge_change_is_summed_up():
    assert texts_of(["a", "b"] * 250_000, ["b", "a"] * 250_000)[2:] == [
        "(too long to compare: 500,000 lines became 500,000, from line 1)"
    ]


def test_only_the_skills_that_changed_are_listed():
    diff = diff_of(Prompts("p", {"a": "1", "b": "2"}), Prompts("p", {"a": "1", "b": "3"}))
    assert [line.text for line in diff] == [
        *("--- seed skill b", "+++ best skill b", "@@ -1,1 +1,1 @@", "-2", "+3")
    ]


def test_line_ends_are_no_difference():
    diff = diff_of(Prompts("a\r\nb\r\nc"), Prompts("a\nb\nd"))
    assert [line.text for line in diff[3:]] == [" a", " b", "-c", "+d"]


def test_the_word_that_changed_in_a_long_line_is_marked():
    line = "Always tell the customer that a refund takes {} days, and never promise more than that."
    diff = diff_of(Prompts(line.format("three")), Prompts(line.format("ten")))
    assert [text for each in diff for text, changed in each.pieces() if changed] == ["three", "ten"]
