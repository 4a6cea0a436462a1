"""Which cases train, validate and test."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adk_runctx._cases.split import DEFAULT_SHARES, parse_shares, split_cases
from adk_runctx._core.candidates import digest

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)
inputs = st.lists(st.integers(0, 150), min_size=15, max_size=90).filter(lambda n: len(set(n)) > 12)


def split(texts, marks=None, shares=DEFAULT_SHARES, capped=True):
    marks = marks or [None] * len(texts)
    return split_cases(list(map(digest, texts)), marks, shares, capped=capped)


def inputs_in(part, texts):
    return {texts[index] for index in part}


@quick
@given(texts=inputs, more=inputs, random=st.randoms())
def test_adding_and_reordering_rows_moves_no_case_into_or_out_of_the_test(texts, more, random):
    grown = random.sample(texts + more, len(texts + more))
    assert inputs_in(split(grown).test, grown) & set(texts) == inputs_in(split(texts).test, texts)


@quick
@given(texts=inputs, data=st.data())
def test_each_case_is_used_or_counted_and_no_test_input_is_seen(texts, data):
    mark = st.sampled_from([None, "train", "validation", "test"])
    marks = ["train", *(data.draw(mark) for _ in texts[1:])]
    parts = split(texts, marks)
    used = {*parts.train, *parts.validation, *parts.test}
    assert len(used) + sum(parts.left_out.values()) == len(texts)
    assert inputs_in(parts.test, texts).isdisjoint(inputs_in(parts.train + parts.validation, texts))


def test_the_parts_have_about_their_shares():
    parts = split(range(3000), shares=(50, 20, 30), capped=False)
    sizes = [len(parts.train), len(parts.validation), len(parts.test)]
    assert sizes == pytest.approx([1500, 600, 900], rel=0.1)


@pytest.mark.parametrize(("part", "cap"), [("validation", 100), ("test", 400)])
def test_a_cap_chooses_by_digest(part, cap):
    texts = list(range(2000))
    kept = inputs_in(getattr(split(texts), part), texts)
    assert len(kept) == cap
    assert inputs_in(getattr(split(texts[::-1]), part), texts[::-1]) == kept


def test_training_rows_are_halved_when_no_row_is_marked_as_validation():
    parts = split(range(50), ["train"] * 40 + ["test"] * 10)
    assert len(parts.train) == 20
    assert sorted(parts.train + parts.validation) == list(range(40))
    assert parts.test == list(range(40, 50))


@pytest.mark.parametrize(("size", "are_same"), [(23, True), (24, False)])
def test_few_cases_serve_for_both_training_and_validation(size, are_same):
    parts = split(range(size), shares=(50, 50, 0))
    assert (parts.train == parts.validation) == are_same
    assert bool(parts.notes) == are_same


def test_under_fifteen_cases_only_marked_rows_are_held_out():
    assert split(range(14), [None] * 13 + ["test"]).test == [13]
    assert len(split(range(15)).test) > 1


def test_a_test_share_of_zero_does_not_train_on_rows_marked_as_test():
    parts = split(range(30), [None] * 29 + ["test"], shares=(50, 50, 0))
    assert 29 not in parts.train + parts.validation + parts.test


def test_a_file_of_only_test_cases_is_refused():
    with pytest.raises(ValueError, match="every case is a test case"):
        split(range(20), ["test"] * 20)


@pytest.mark.parametrize(
    "text", ["30/30", "30/30/30", "a/b/c", "0/0/100", "110/-10/0", 5, "nan/1/1"]
)
def test_bad_shares_are_refused(text):
    with pytest.raises(ValueError, match="20/20/60"):
        parse_shares(text)
