"""Reads back what a run spent, and prints it."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct

from .._core.values import RunStatus, UsageCoverage
from . import formats
from .inputs.reading import BadInput, open_text, parse_json, read_json
from .spend import Spend, SpendRow, total
from .terminal import note, one_line

MAX_LINE_CHARACTERS = 65_536


class Report(Struct, frozen=True, kw_only=True):
    source: Literal["receipt", "journal"]
    run_status: RunStatus | None
    why: str
    usage_coverage: UsageCoverage | None
    spend: tuple[SpendRow, ...]
    total: SpendRow


def read_report(folder: Path) -> Report:
    receipt, journal = folder / formats.RECEIPT, folder / formats.JOURNAL
    if receipt.exists():
        try:
            return report_of(formats.convert(read_json(receipt), formats.Receipt, str(receipt)))
        except BadInput as problem:
            if isinstance(problem, formats.NewerFormat) or not journal.exists():
                raise
            note(f"warning: {problem}; reading the journal instead")
    if not journal.exists():
        raise BadInput(f"{folder} holds neither {formats.RECEIPT} nor {formats.JOURNAL}")
    return _from_journal(journal)


def report_of(receipt: formats.Receipt) -> Report:
    return Report(
        source="receipt",
        run_status=receipt.run.run_status,
        why=receipt.why,
        usage_coverage=receipt.usage_coverage,
        spend=receipt.spend,
        total=total(receipt.spend),
    )


def _from_journal(path: Path) -> Report:
    spend = Spend()
    status, why = None, "no ending is recorded, so the run was killed or is still going"
    for line in _journal_lines(path):
        if isinstance(line, formats.RunEndedLine):
            status, why = line.run_status, line.why
        else:
            spend.add(line.record())
    rows = spend.rows()
    return Report(
        source="journal",
        run_status=status,
        why=why,
        usage_coverage=spend.coverage(),
        spend=rows,
        total=total(rows),
    )


def _journal_lines(path: Path) -> Iterator[formats.JournalLine]:
    torn: BadInput | None = None
    with open_text(path, errors="replace") as file:  # a tear can split a character
        for number in itertools.count(1):
            text, source = file.readline(MAX_LINE_CHARACTERS + 1), f"{path} line {number}"
            if not text:
                break
            if len(text) > MAX_LINE_CHARACTERS:
                raise BadInput(f"{source} is over the limit of {MAX_LINE_CHARACTERS} characters")
            if not text.strip():
                continue
            if torn is not None:  # only the last line can have been cut short
                raise torn
            try:
                data = parse_json(text, source)
            except BadInput as problem:
                torn = problem
            else:
                yield formats.convert(data, formats.JournalLine, source)
    if torn is not None:
        note(f"warning: the last line of {path} is incomplete, and was left out")


def render(report: Report) -> str:
    table = [("stage", "model", "calls", "tokens")] + [
        (
            one_line(row.stage),
            "?" if row.model is None else one_line(row.model),
            f"{row.started_calls:,}",
            f"{row.charged_tokens:,}",
        )
        for row in (*report.spend, report.total)
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>>", widths, strict=True)
        )
        for row in table
    ]
    ending = f"Ended: {report.run_status or 'unknown'} ({one_line(report.why)})"
    return "\n".join([*lines, "", f"Coverage: {_coverage(report)}", ending])


def _coverage(report: Report) -> str:
    calls = report.total
    if report.usage_coverage is None:
        return "no calls"
    if report.usage_coverage is UsageCoverage.VERIFIED:
        return "verified (every call reported its total)"
    unknown = calls.unverified_calls + calls.started_calls - calls.settled_calls
    return (
        f"{report.usage_coverage} ({unknown:,} of {calls.started_calls:,} calls "
        "gave no final total, so the true spend may be higher)"
    )
