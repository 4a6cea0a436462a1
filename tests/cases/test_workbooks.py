"""Reading a workbook's cells as they are shown. Another library than the reader writes them."""

import zipfile
from datetime import date, datetime, time

import openpyxl
import pytest
import xlsxwriter

from adk_runctx._cases.workbooks import read_workbook


@pytest.fixture
def with_cell(tmp_path):
    def save(value, form="General", *result, column="expected"):
        with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
            sheet = book.add_worksheet()
            sheet.write_row("A1", ["Our cases"])
            sheet.write_row("A3", ["Input", column])
            sheet.write("A4", "Hi")
            sheet.write("B4", value, book.add_format({"num_format": form}), *result)
            book.add_worksheet().write("A1", "Notes")
        return tmp_path / "a.xlsx"

    return save


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        ((4.0,), "4"),
        ((0.1 + 0.2,), "0.3"),
        ((1e-7,), "0.0000001"),
        ((True,), "TRUE"),
        (("007",), "007"),
        (("a\r\nb",), "a\nb"),
        ((None, "0%"), ""),
        (("=2+2", "General", 4), "4"),
        (('="a"', "General", "a"), "a"),
        ((0.35, "0%"), "35%"),
        ((0.12345, "0.00%"), "12.35%"),
        ((2134, "00000"), "02134"),
        ((-2.5, "0"), "-3"),
        ((1234.5, "#,##0.00"), "1,234.50"),
        ((date(2026, 2, 1), "dd/mm/yyyy"), "2026-02-01"),
        ((datetime(2026, 2, 1, 9, 30), "m/d/yy h:mm"), "2026-02-01T09:30:00"),
        ((time(9, 30), "h:mm"), "09:30"),
        ((time(9, 30), "h:mm:ss"), "09:30:00"),
    ],
)
def test_a_cell_is_read_as_it_is_shown(with_cell, cell, text):
    _, rows, _ = read_workbook(with_cell(*cell), {})
    assert list(rows) == [4]
    assert rows[4].get("expected", "") == text


@pytest.mark.parametrize(
    "cell", [(5, '"$"0.00'), (5551234, "000-0000"), (1.5, "[h]:mm"), ("=1/0", "General", "#DIV/0!")]
)
def test_another_cell_is_refused_unless_its_column_is_ignored(with_cell, cell):
    with pytest.raises(ValueError, match=r"cell B4 .* as CSV"):
        read_workbook(with_cell(*cell), {})
    assert read_workbook(with_cell(*cell, column="note"), {})[0] == ["Input", "note"]


def test_a_formula_with_no_saved_result_is_refused(tmp_path):
    book = openpyxl.Workbook()
    for row in (["input", "expected"], ["Hi", "=2+2"]):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match="cell B2 has a formula with no saved result"):
        read_workbook(tmp_path / "a.xlsx", {})


def test_the_limit_on_size_holds_for_what_is_unpacked(with_cell):
    with zipfile.ZipFile(
        path := with_cell("a"), "a", zipfile.ZIP_DEFLATED, compresslevel=1
    ) as book:
        book.writestr("xl/large.xml", bytes(2**26))
    with pytest.raises(ValueError, match="unpacks to more than the limit of 64 MiB"):
        read_workbook(path, {})


def test_the_limit_on_size_holds_for_a_text_that_cells_share(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        book.add_worksheet().write_column("A1", ["input", *["x" * 32_000] * 2_200])
    with pytest.raises(ValueError, match="limit of 64 MiB"):
        read_workbook(tmp_path / "a.xlsx", {})
