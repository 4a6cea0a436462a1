"""Reading the rows of a table or a JSONL file, and finding their columns."""

import csv
import io
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from adk_runctx._cases.columns import find_columns
from adk_runctx._cases.tables import read_json_lines, read_table

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
cells = st.text(st.sampled_from("ab07 ,;\t\n\"'é\u2028"), max_size=8)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def save(text, name="cases.csv", encoding="utf-8"):
        (folder / name).write_bytes(text.encode(encoding))
        return folder / name

    return save


@quick
@given(
    rows=st.lists(st.tuples(cells, cells), max_size=6),
    delimiter=st.sampled_from(",;\t"),
    title=st.sampled_from([[], [["Question"]], [["Our cases, May"], []]]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_a_spreadsheet_writes_is_read_back(saved, rows, delimiter, title, line_end, encoding):
    # In a TSV, such a cell cannot be told from rows that a stray quote has joined.
    assume(delimiter != "\t" or not any({"\t", "\n"} <= set(c) for row in rows for c in row))
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=line_end)
    writer.writerows([*title, ["Input", "Expected"], *rows])
    _, read = read_table(saved(text.getvalue(), encoding=encoding), {})
    assert {n: tuple(row.values()) for n, row in read.items()} == dict(
        enumerate(rows, len(title) + 2)
    )


@quick
@given(st.lists(cells | st.sampled_from(["input", "\0", "\r"])).map("".join))
def test_any_text_is_read_or_refused_as_bad_input(saved, text):
    with suppress(ValueError):
        header, _ = read_table(saved(text), {})
        assert "input" in header


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('input,expected\na,b\n"c,d\ne,f\n', "row 3 has a quote"),
        ('input,expected\n"a,b\nc,"d"\n', "row 2 has a quote"),
        ("input,expected\n\nHello, you,hi\n", "row 3 has 3 cells"),
        ("input,expected,,\nHello, you,hi,\n", "row 2 has 4 cells"),
        ('input,expected\nWho?, "Smith,\nJo"\n', "row 2 has a quote"),
        ('input\texpected\n"Hi\ta\nA 5"\tb\n', "row 2 has a quote"),
        ('input\texpected\na\tb\nc\t"d\ne\tf\ng\t5"\n', "row 3 has a quote"),
        pytest.param("a," * 4_000_000, "limit of 16,384 columns", id="wide"),
        pytest.param("input\n" + "a\n" * 3_000_000, "limit of 3,000,000 lines", id="long"),
        ("input,answer,ground_truths\n", "--column expected=answer or --column any_of=ground_t"),
        ("input,ideal,target\n", "2 columns for 'any_of'"),
        ("input,Expected answer,label\n", "--column 'expected=Expected answer'"),
        ("Title\nutterance,intent\nWhy?,question\n", "'utterance', 'intent'.*--column input=NAME"),
        ("input,answer,Label\n", "2 columns for 'expected'.*--column expected=answer"),
        ("input,input\n", "its own name"),
        ("", "no column for 'input'"),
    ],
)
def test_a_bad_table_is_refused_with_its_row_or_columns(saved, text, problem):
    with pytest.raises(ValueError, match=problem):
        read_table(saved(text), {})


def test_a_cell_may_be_longer_than_the_csv_modules_limit(saved):
    limit = csv.field_size_limit()
    _, rows = read_table(saved(f"input\n{'x' * (limit + 1)}\n"), {})
    assert len(rows[2]["input"]) == limit + 1
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ('input, expected\nHi, "Yes, you"\n', ["Hi", "Yes, you"]),
        ('input,expected\n"Who?", "Smith, Jo"\n', ["Who?", "Smith, Jo"]),
        ('input,expected,note\n"Who?",  "Smith"\n', ["Who?", "Smith"]),
        ('input,expected\n a," ""b"""\n', [" a", ' "b"']),
        ('input,expected\na, "b" he said\n', ["a", ' "b" he said']),
        ('id\tinput\tlabel\n1\t"a\nb"\tc\n', ["1", "a\nb", "c"]),
        ('input\tlabel\n"if a:\n\tb"\tc\n', ["if a:\n\tb", "c"]),
    ],
)
def test_quotes_enclose_a_cell_where_they_were_meant_to(saved, text, cells):
    _, rows = read_table(saved(text), {})
    assert list(rows[2].values()) == cells


@pytest.mark.parametrize(
    ("names", "chosen", "expected"),
    [
        ([" Question", "Ground-Truth"], {}, {"input": " Question", "expected": "Ground-Truth"}),
        (["query", "text"], {"expected": ["TEXT"]}, {"input": "query", "expected": "text"}),
        (["input", "state"], {"state": []}, {"input": "input"}),
        (["input", "expected", "target"], {}, {"input": "input", "expected": "expected"}),
        (["input", "label", "ideal"], {"any_of": ["ideal"]}, {"input": "input", "any_of": "ideal"}),
        (
            ["text", "label", "ideal"],
            {"expected": ["label"]},
            {"input": "text", "expected": "label"},
        ),
    ],
)
def test_columns_are_found_by_name_or_chosen(names, chosen, expected):
    found = find_columns(names, chosen, Path("cases.csv"))
    assert found == {role: [name] for role, name in expected.items()}


def test_a_chosen_column_must_exist():
    with pytest.raises(ValueError, match="no column named 'gold'"):
        find_columns(["input"], {"expected": ["gold"]}, Path("cases.csv"))


def test_json_lines_are_numbered_as_in_an_editor(saved):
    path = saved('{"input": "a\u2028b"}\n\n{"input": "c"}\n', "cases.jsonl")
    assert read_json_lines(path) == {1: {"input": "a\u2028b"}, 3: {"input": "c"}}
    with pytest.raises(ValueError, match="row 2 is not valid JSON"):
        read_json_lines(saved("{}\n{\n", "cases.jsonl"))
