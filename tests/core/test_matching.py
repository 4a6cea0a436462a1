"""Equal values match however they are written, and different values never do."""

import json
import random
import unicodedata
from decimal import Decimal

import pytest

from adk_runctx._core.matching import has_other_words, is_equal, labels_among, verdict_by_value

WORDS = "café straße 東京 élan a id _id a* 6' 6\" 007 c++ 1,00 x.y".split()  # noqa: SIM905


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        *[("4.0", "4"), ("2.50", "2.5"), ("1,000", "1000"), ("+.5", "0.5"), ("**-3**.", "\u22123")],
        *[("cafe\u0301", "CAFÉ"), ("a\u00a0b", "a b"), ("はい。", "はい"), ("हाँ", "हाँ।")],
        *[(' **"Refund"**.\n', "refund"), ("**A***", "A*"), ("`_id`", "_id"), ("*", "*")],
        ('```json\n{"b":"X.","a":[1.0]}\n```', '{"a": [1], "b": "x"}'),
        ('```{"a": 1e3}```', '```json\n{"a": 1000}\n```'),
    ],
)
def test_these_are_equal(answer, expected):
    assert is_equal(answer, expected)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        *[("A*", "A"), ("6'", '6"'), ("_id", "id"), ("yes!", "yes"), ("wait...", "wait")],
        *[("007", "7"), ("1,00", "100"), ("0,123", "123"), ("1.2.0", "1.2"), ("1e3", "1000")],
        *[("9007199254740993", "9007199254740992"), ("0.10000000000000001", "0.1"), ("", ".")],
        *[("[true]", "[1]"), ("[1, 2]", "[2, 1]"), ('{"A": 1}', '{"a": 1}'), ('["4"]', "[4]")],
        *[('{"a": null}', "{}"), ('{"a": 2, "a": 1}', '{"a": 1}'), ("[" * 100_000, "[]")],
        *[("[1e99999999999999999999]", "[1]"), ("***", "*"), ("x²", "x2")],
    ],
    ids=lambda text: text[:20],
)
def test_these_differ_both_ways(one, other):
    assert not is_equal(one, other)
    assert not is_equal(other, one)


@pytest.mark.parametrize("expected", ["__init__", '"yes"', "*4*"])
def test_the_expected_answers_own_marks_are_required(expected):
    assert is_equal(f"`{expected}`", expected)
    assert not is_equal(expected.strip('_"*'), expected)


def test_only_a_cell_equals_the_number_or_bool_that_it_spells():
    answer, expected = '{"n": 1000, "ok": true}', '{"n": "1,000", "ok": "TRUE"}'
    assert is_equal(answer, expected, cells=["n", "ok"])
    assert not is_equal(answer, expected, cells=["n"])
    assert not is_equal('{"ok": 1}', '{"ok": "true"}', cells=["ok"])


def value(luck, depth=2):
    """Return a tagged value. Two of them mean the same only if they are equal."""
    kind = luck.choice(["number", "text", "constant", *["list", "object"] * bool(depth)])
    if kind == "number":
        return kind, Decimal(luck.choice([0, 1, -1, 25, 1000, 1234567])) / luck.choice([1, 10, 100])
    if kind == "text":
        return kind, " ".join(luck.choices(WORDS, k=luck.randint(1, 2)))
    if kind == "constant":
        return kind, luck.choice(["true", "false", "null"])
    items = [value(luck, depth - 1) for _ in range(luck.randrange(4))]
    return kind, items if kind == "list" else dict(zip(luck.sample("aAb", 3), items, strict=False))


def changed(luck, tagged):
    """Replace one part of a value, which may leave it as it was."""
    kind, data = tagged
    if kind not in ("list", "object") or not data or luck.random() < 0.2:
        return value(luck, 1)
    data, key = data.copy(), luck.choice(list(data) if kind == "object" else range(len(data)))
    data[key] = changed(luck, data[key])
    return kind, data


def written(luck, tagged, *, in_json=False):
    (kind, data), gap = tagged, luck.choice(["", " ", "\n  "])
    if kind == "number":
        text = format(data, luck.choice(["f", ",f"][: 1 if in_json else 2]))
        return text + luck.choice(["", "00" if "." in text else ".0"])
    if kind == "text":
        text = luck.choice([str.upper, str.title, str])(data).replace(" ", luck.choice(" \xa0"))
        text = unicodedata.normalize(luck.choice(["NFC", "NFD"]), text) + luck.choice(["", *".。"])
        return json.dumps(text, ensure_ascii=luck.random() < 0.5) if in_json else text
    if kind == "list":
        return f"[{gap}{f',{gap}'.join(written(luck, each, in_json=True) for each in data)}]"
    if kind == "object":
        keys = luck.sample(list(data), len(data))
        fields = (f'"{key}":{gap}{written(luck, data[key], in_json=True)}' for key in keys)
        return f"{{{gap}{','.join(fields)}{gap}}}"
    return data


def test_two_values_match_exactly_when_they_are_the_same():
    luck, outcomes = random.Random(0), []
    for _ in range(4000):
        one = value(luck)
        other = luck.choice([one, changed(luck, one)])
        around = luck.choice(["{}", " {}\n", "**{}**", "“{}”.", "```json\n{}\n```", "`{}`"])
        answer, expected = around.format(written(luck, one)), written(luck, other)
        assert is_equal(answer, expected) == (one == other), (answer, expected)
        outcomes.append(one == other)
    assert 0.4 < sum(outcomes) / len(outcomes) < 0.6


@pytest.mark.parametrize(
    ("answers", "count"),
    [
        (["a", "A.", "b", "b", "c"], 3),
        (["a", "a", "b", "c"], 0),
        ([f"label {n}" for n in range(20)] * 2, 20),
        ([f"label {n}" for n in range(21)] * 2, 0),
        (["no", "We will send it to you by post."] * 2, 0),
    ],
)
def test_labels_are_few_short_and_repeated(answers, count):
    assert len(labels_among(answers)) == count


@pytest.mark.parametrize(
    ("answer", "expected", "verdict"),
    [
        *[("**Red**", ["red"], True), ("blue.", ["red"], False), ("crimson", ["red"], None)],
        *[("blue", ["red", "blue"], True), ("11", ["10"], False), ("3.15", ["3.14159"], False)],
        *[("3.14", ["3.14159"], None), ("2.5", ["3"], None), ("1,200", ["1234"], None)],
        *[("5 apples", ["4"], None), ("5", ["4", "four"], None), ("4.0", ["4.3"], False)],
    ],
)
def test_a_judge_is_left_only_what_the_values_do_not_decide(answer, expected, verdict):
    assert verdict_by_value(answer, expected, ["red", "blue"]) is verdict


@pytest.mark.parametrize(
    ("answer", "expected", "has_them"),
    [
        ("Answer: **Cards**", "cards", True),
        ("It is top_up_failed.", "top_up_failed", True),
        ("Thank you for writing, I will look into it", "cards", True),
        ("payments", "cards", False),
        ("New York City", "Paris", False),
        ("my postcards", "cards", False),
        ("4.5", "4", False),
        ("non-refundable", "refundable", False),
        ("", "", False),
    ],
)
def test_other_words_are_told_from_another_answer(answer, expected, has_them):
    assert has_other_words(answer, expected) is has_them
