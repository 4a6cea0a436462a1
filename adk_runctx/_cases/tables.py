"""Reads the rows of a CSV, TSV or JSONL file, and finds columns by name. It does not import ADK."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from .._core.errors import BadInput
from .._runtime.text_files import MAX_FILE_BYTES, MAX_VALUES, parse_json, read_text

ROLES = {
    "input": ("input", "prompt", "question", "query", "text"),
    "expected": (
        *("expected", "expected_answer", "expected_response", "expected_output"),
        *("reference", "reference_answer", "ground_truth", "answer", "label"),
    ),
    "tools": ("expected_tool_use", "reference_trajectory"),
    "rubric": ("rubric", "rubrics"),
    "state": ("state",),
    "id": ("id", "eval_id", "eval_case_id"),
    "split": ("split",),
}
"""The names by which the column of each role is found."""
_HEADER_WITHIN_ROWS = 30

Rows = dict[int, Any]
"""A file's rows by number, counted from 1 as an editor or a spreadsheet shows them."""


def find_columns(names: Sequence[str], chosen: Mapping[str, str], path: Path) -> dict[str, str]:
    """Return the column of each role that has one. `chosen` overrides, and "" there means none."""
    columns = {}
    for role in ROLES:
        found = _matches(role, names, chosen)
        if len(found) == 1:
            columns[role] = found[0]
        elif found or role == "input" or chosen.get(role):
            problem = f"{len(found)} columns" if found else "no column"
            named = f" named {chosen[role]!r}" if chosen.get(role) else ""
            raise BadInput(
                f"{path} has {problem}{named} for {role!r}. Its columns are: "
                f"{', '.join(repr(name[:60]) for name in names[:40] if name) or 'none'}. "
                f"Choose one with --column {role}={found[0] if found else 'NAME'}"
                + (", after giving each its own name" if len(set(found)) < len(found) else "")
            )
    return columns


def _matches(role: str, names: Sequence[str], chosen: Mapping[str, str]) -> list[str]:
    if role in chosen:
        similar = [name for name in names if name and _plain(name) == _plain(chosen[role])]
        return [name for name in similar if name == chosen[role]] or similar
    usual = set(ROLES[role]).difference(map(_plain, chosen.values()))
    return [name for name in names if _plain(name) in usual]


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def read_table(path: Path, chosen: Mapping[str, str]) -> tuple[list[str], Rows]:
    """Return a table's header, and each row below it as a dict of texts."""
    text = read_text(path)
    field_limit = csv.field_size_limit(MAX_FILE_BYTES)  # The limit is global, and 128 KiB.
    try:
        delimiters = "\t,;" if path.suffix.lower() == ".tsv" else ",;\t"
        delimiter, start, header = _find_header(text, delimiters, chosen)
        find_columns(header, chosen, path)  # Without a header, the rows' errors would mislead.
        return header, dict(_rows_below(header, start, text, delimiter, path))
    finally:
        csv.field_size_limit(field_limit)


def _find_header(
    text: str, delimiters: str, chosen: Mapping[str, str]
) -> tuple[str, int, list[str]]:
    """Return the delimiter, and the header's row number and cells.

    A title or a case may hold a word such as "question" too. So a header must name two roles, or be
    the first row to name the input and wider than all that is above it. If no row names the input,
    the first widest one is taken.
    """
    candidates = [((False, False, 0, 0), (delimiters[0], 0, list[str]()))]
    for delimiter in delimiters:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        filled = ((number, row) for number, row in enumerate(reader, 1) if "".join(row).strip())
        widest, is_first = 0, True
        with suppress(csv.Error):
            for number, cells in islice(filled, _HEADER_WITHIN_ROWS):
                width = sum(bool(cell.strip()) for cell in cells)
                roles = [role for role in ROLES if _matches(role, cells, chosen)]
                found = delimiter, number, [cell.strip() for cell in cells]
                if "input" in roles and (len(roles) > 1 or (is_first and width > widest)):
                    is_first = False
                    candidates.append(((True, width > 1, -number, width), found))
                elif width > widest:
                    candidates.append(((False, True, min(width, 2), -number), found))
                widest = max(widest, width)
    return max(candidates, key=lambda each: each[0])[1]


def _rows_below(
    header: list[str], start: int, text: str, delimiter: str, path: Path
) -> Iterator[tuple[int, dict[str, str]]]:
    lines = io.StringIO(text)
    *_, written = islice(csv.reader(lines, delimiter=delimiter), start)
    is_spaced = any(cell.startswith(" ") for cell in written[1:])  # as in `input, expected`
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    number = start
    try:
        for number, cells in enumerate(reader, start + 1):
            if "".join(cells[len(header) :]).strip():
                raise BadInput(
                    f"{path}: row {number} has {len(cells)} cells, but the header has "
                    f"{len(header)}. Put double quotes around a cell that holds {delimiter!r}"
                )
            if number * len(header) > MAX_VALUES:
                raise BadInput(f"{path} has more than the limit of {MAX_VALUES:,} cells")
            if [cell.strip() for cell in cells] != header:  # Joined files repeat the header.
                yield number, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise BadInput(
            f"{path}: row {number + 1} has a quote that is not closed at the end of its cell. "
            'Put double quotes around the whole cell, and write each quote inside it as ""'
        ) from error


def read_json_lines(path: Path) -> Rows:
    text = read_text(path)
    if text.lstrip().startswith("["):  # a JSON list under the wrong suffix
        return dict(enumerate(parse_json(text, str(path), parse_constant=float), 1))
    if sum(map(text.count, ",[{")) > MAX_VALUES:
        raise BadInput(f"{path} has more than the limit of {MAX_VALUES:,} commas and brackets")
    # `splitlines` would also split at characters that a JSON string may hold, such as U+2028.
    lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    return {n: parse_json(line, f"{path}: row {n}", parse_constant=float) for n, line in lines}
