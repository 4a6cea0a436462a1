"""Reads the rows of a CSV, TSV or JSONL file, and finds a table's header."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from .._core.errors import BadInput
from .._runtime.text_files import MAX_FILE_BYTES, MAX_VALUES, parse_json, read_text
from .columns import Columns, find_columns, matches

_HEADER_WITHIN_ROWS = 30
_HEADER_WITHIN_CHARACTERS = 2**18
_QUOTED_AFTER_A_SPACE = re.compile(r' +"(?:[^"]|"")*+"?\s*')
_IN_A_FENCE = re.compile(r"```\w*(\n.*\n)```\s*", re.DOTALL)  # as copied from a chat
_HOW_TO_QUOTE = 'Put double quotes around the whole cell, and write each quote inside it as ""'

Rows = dict[int, Any]
"""A file's rows by number, counted from 1 as an editor or a spreadsheet shows them."""


def read_table(path: Path, chosen: Columns) -> tuple[list[str], Rows]:
    """Return a table's header, and each row below it as a dict of texts."""
    text = _read_lines(path)
    field_limit = csv.field_size_limit(MAX_FILE_BYTES)  # The limit is global, and 128 KiB.
    try:
        top = text[:_HEADER_WITHIN_CHARACTERS]
        readings = {
            each: csv.reader(io.StringIO(top), delimiter=each, skipinitialspace=True)
            for each in ("\t,;" if path.suffix.lower() == ".tsv" else ",;\t")
        }
        delimiter, start, header = find_header(readings, chosen, path)
        return named_rows(header, _rows_below(start, len(header), text, delimiter, path))
    finally:
        csv.field_size_limit(field_limit)


def find_header(
    readings: Mapping[str, Iterable[Sequence[str]]], chosen: Columns, path: Path
) -> tuple[str, int, list[str]]:
    """Given each way to read a table, return the best one, and its header's row number and names.

    A title or a case may hold a word such as "question" too. So a header must name two roles, or be
    the first row to name the input and wider than all that is above it. If no row names the input,
    the first widest one is taken.
    """
    candidates = [((False, False, 0, 0), ("", 0, list[str]()))]
    for key, rows in readings.items():
        filled = ((number, row) for number, row in enumerate(rows, 1) if "".join(row).strip())
        widest, is_first = 0, True
        with suppress(csv.Error):
            for number, cells in islice(filled, _HEADER_WITHIN_ROWS):
                width, names = sum(bool(cell.strip()) for cell in cells), _names(cells)
                roles, found = matches(list(set(names)), chosen), (key, number, names)
                if "input" in roles and (len(roles) > 1 or (is_first and width > widest)):
                    is_first = False
                    candidates.append(((True, width > 1, -number, width), found))
                elif width > widest:
                    candidates.append(((False, True, min(width, 2), -number), found))
                widest = max(widest, width)
    _, best = max(candidates, key=lambda each: each[0])
    find_columns(best[2], chosen, path)  # Without a header, the rows' errors would mislead.
    return best


def named_rows(
    header: list[str], rows: Iterable[tuple[int, Sequence[str]]]
) -> tuple[list[str], Rows]:
    """Return the columns' names and the rows. A column with no name is called by its number."""
    names = [name or f"column {number}" for number, name in enumerate(header, 1)]
    cases = (row for row in rows if _names(row[1]) != header)  # Joined files repeat the header.
    return names, {number: dict(zip(names, cells, strict=False)) for number, cells in cases}


def _names(cells: Sequence[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _rows_below(
    start: int, width: int, text: str, delimiter: str, path: Path
) -> Iterator[tuple[int, list[str]]]:
    lines = io.StringIO(text)
    *_, header = islice(csv.reader(lines, delimiter=delimiter), start)
    is_spaced = any(cell.startswith(" ") for cell in header[1:])  # as in `input, expected`
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    number, end = start, lines.tell()
    try:
        for cells in reader:
            written, end = text[end : lines.tell()], lines.tell()
            if ' "' in written and _has_a_space_before_quotes(cells, written, delimiter):
                (cells,) = csv.reader([written], reader.dialect, skipinitialspace=True)
            number += 1
            if delimiter == "\t" and _joins_rows(cells, written, width):
                raise BadInput(
                    f"{path}: row {number} has a quote that is only closed on a later line. "
                    f"{_HOW_TO_QUOTE}. If those lines are one cell, save the table as CSV"
                )
            if "".join(cells[width:]).strip():
                raise BadInput(
                    f"{path}: row {number} has {len(cells)} cells, but the header names {width}. "
                    f"Put double quotes around a cell that holds {delimiter!r}, or name the column"
                )
            if number * width > MAX_VALUES:
                raise BadInput(f"{path} has more than the limit of {MAX_VALUES:,} cells")
            yield number, cells
    except csv.Error as error:
        problem = "has a quote that is not closed at the end of its cell"
        raise BadInput(f"{path}: row {number + 1} {problem}. {_HOW_TO_QUOTE}") from error


def _has_a_space_before_quotes(cells: list[str], written: str, delimiter: str) -> bool:
    """After a space, as in `"Who?", "Smith, Jo"`, the csv module takes quotes for text."""
    quoted = filter(_QUOTED_AFTER_A_SPACE.fullmatch, cells)
    return any(delimiter + cell in delimiter + written for cell in quoted)


def _joins_rows(cells: list[str], written: str, width: int) -> bool:
    """Whether each line of a TSV's row could be a row itself, since many TSVs quote nothing."""
    tabs = [line.count("\t") for line in written.split("\n") if line.strip()]
    if len(tabs) < 2 or width == 1:
        return len(tabs) > 1
    return all(tabs) and any("\t" in cell and "\n" in cell for cell in cells)


def read_json_lines(path: Path) -> Rows:
    text = _read_lines(path)
    if text.lstrip().startswith("["):  # a JSON list under the wrong suffix
        return objects(enumerate(parse_json(text, str(path), parse_constant=float), 1), path)
    if sum(map(text.count, ",[{")) > MAX_VALUES:
        raise BadInput(f"{path} has more than the limit of {MAX_VALUES:,} commas and brackets")
    # `splitlines` would also split at characters that a JSON string may hold, such as U+2028.
    lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    rows = ((n, parse_json(line, f"{path}: row {n}", parse_constant=float)) for n, line in lines)
    return objects(rows, path)


def objects(items: Iterable[tuple[int, object]], path: Path) -> Rows:
    rows = {}
    for number, item in items:
        if not isinstance(item, dict):
            raise BadInput(f'{path}: row {number} must be an object, such as {{"input": "Hello"}}')
        rows[number] = item
    return rows


def _read_lines(path: Path) -> str:
    if (text := read_text(path)).count("\n") > MAX_VALUES:
        raise BadInput(f"{path} has more than the limit of {MAX_VALUES:,} lines")
    return fenced[1] if (fenced := _IN_A_FENCE.fullmatch(text)) else text
