"""Reads the first sheet of an Excel workbook as a table of texts."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from datetime import date, datetime, time
from decimal import ROUND_HALF_UP, Decimal, localcontext
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.styles.numbers import is_datetime
from openpyxl.utils.escape import unescape

from .._core.errors import BadInput
from .._runtime.text_files import MAX_FILE_BYTES, MAX_VALUES
from .columns import Columns, find_columns
from .tables import Rows, find_header, named_rows

_DIGITS = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")  # as in 00000, #,##0.00 and 0%

_Problems = dict[tuple[int, int], str]
"""Why a cell cannot be read, by the numbers of its row and its column."""


def read_workbook(path: Path, chosen: Columns) -> tuple[list[str], Rows, str]:
    """Return what `read_table` does, and the first problem in a column with no role, if any.

    A cell that cannot be read is refused in a column that has a role.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # They are about saving the workbook again.
            texts, problems = _read_cells(path)
    except BadInput:
        raise
    except Exception as error:  # A damaged file can make openpyxl raise nearly anything.
        raise BadInput(
            f"{path} cannot be read as a workbook ({error}): save it as .xlsx with no password, "
            "or as CSV"
        ) from error
    try:
        _, start, header = find_header({"": texts}, chosen, path)
    except BadInput as error:
        raise BadInput(f"{error}. Only the first sheet is read") from error
    used = {name for each in find_columns(header, chosen, path).values() for name in each}
    header += [""] * (max(map(len, texts)) - len(header))
    unreadable = ""
    for (row, column), problem in problems.items():
        if row > start and any(name := header[column - 1 : column]):
            if used.intersection(name):
                raise BadInput(f"{path}: cell {problem}")
            unreadable = unreadable or f"{path}: cell {problem}"
    return *named_rows(header, enumerate(texts[start:], start + 1)), unreadable


def _read_cells(path: Path) -> tuple[list[list[str]], _Problems]:
    too_big = BadInput(f"{path} unpacks to more than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    with zipfile.ZipFile(path) as archive:
        if sum(each.file_size for each in archive.infolist()) > MAX_FILE_BYTES:
            raise too_big
    texts, problems, empty, size = [], {}, set(), 0
    for cells in _rows_of(path, formulas=False):
        row = [_text_of(cell) for cell in cells]
        for index, cell in enumerate(cells):
            if problem := _problem_with(cell):
                problems[cell.row, index + 1] = f"{cell.coordinate} {problem}"
            elif cell.value is None and cell.data_type == "n" and hasattr(cell, "row"):
                empty.add((cell.row, index + 1))
        while row and not row[-1]:
            row.pop()
        texts.append(row)
        if (size := size + sum(map(len, row))) > MAX_FILE_BYTES:  # Cells can share one text.
            raise too_big
    # A formula with no saved result looks like an empty cell, until the sheet is read again.
    for cells in _rows_of(path, formulas=True) if empty else ():
        for cell in cells:
            if cell.data_type == "f" and (cell.row, cell.column) in empty:
                problems[cell.row, cell.column] = (
                    f"{cell.coordinate} has a formula with no saved result: open the workbook in "
                    "a spreadsheet program, and save it again or as CSV"
                )
    return texts, problems


def _rows_of(path: Path, *, formulas: bool) -> Iterator[tuple[Any, ...]]:
    book = openpyxl.load_workbook(path, read_only=True, data_only=not formulas, keep_links=False)
    with closing(book):
        sheet: Any = min(book.worksheets, key=lambda each: each.sheet_state != "visible")
        sheet.reset_dimensions()  # Some programs write a wrong size, which would hide rows.
        count = 0
        for cells in sheet.iter_rows():
            if (count := count + (len(cells) or 1)) > MAX_VALUES:
                raise BadInput(f"{path} has more than the limit of {MAX_VALUES:,} cells")
            yield cells


def _problem_with(cell: Any) -> str | None:
    if cell.data_type == "e":
        return f"holds the error {cell.value}: correct it, or save the sheet as CSV"
    if cell.value is None or isinstance(cell.value, str | bool | date | time):
        return None
    if (form := cell.number_format).lower() in ("general", "@") or _DIGITS.fullmatch(form):
        return None
    return f"is shown in the format {form!r}: save the sheet as CSV, which holds what is shown"


def _text_of(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case str():
            return re.sub(r"\r\n?", "\n", unescape(value))  # the line ends of any other file
        case bool():
            return str(value).upper()
        case int() | float():
            return _number_as_shown(value, cell.number_format)
        case datetime() if value.time() == time() and is_datetime(cell.number_format) == "date":
            return value.date().isoformat()
        case time(second=0, microsecond=0) if "s" not in cell.number_format.lower():
            return value.isoformat("minutes")
        case date() | time():
            return value.isoformat()
    return str(value)


def _number_as_shown(value: float, form: str) -> str:
    """Excel keeps 15 digits, so it shows 0.1 + 0.2 as 0.3. It rounds a half away from zero."""
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    if not (match := _DIGITS.fullmatch(form)):
        return f"{number:f}"
    groups, zeros, decimals, percent = match.groups("")
    width = len(zeros) + len(decimals) + bool(decimals) + len(percent) + (number < 0)
    with localcontext(rounding=ROUND_HALF_UP):
        return f"{number:z0{width}{',' * bool(groups)}.{len(decimals)}{percent or 'f'}}"
