"""What `report` prints, and the page that it writes."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from .._jobs.findings import Findings
from .._jobs.reading import BadInput, read_text
from .._jobs.reporting.report import (
    Report,
    cases_by_change,
    readable_record,
    score_line,
    sentences_on_the_spend,
    verdict_line,
)
from .._jobs.storage import formats
from .._jobs.terminal import one_line
from .._runtime.files import LOCK_FILE, write_whole

_IDS_SHOWN = 20


def write_page(report: Report, folder: Path, file: Path) -> None:
    try:
        from .._jobs.reporting.page import whole_page
    except ImportError as error:
        raise BadInput("--html needs the 'cli' extra of adk-runctx; missing: jinja2") from error
    if file.resolve() in {folder / name for name in (*formats.JOB_FILES, LOCK_FILE)}:
        raise BadInput(f"--html would replace the job's own {file.name}: name another file")
    record, best_file = readable_record(folder), folder / formats.BEST_PROMPT
    best_prompt = read_text(best_file) if record is None and best_file.exists() else None
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_whole(file, whole_page(report, record, best_prompt).encode())
    except OSError as error:
        raise BadInput(f"cannot write {file}: {error.strerror}") from error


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
    found = [] if report.findings is None else list(_findings(report.findings))
    closing = [*sentences_on_the_spend(report), ending]
    return "\n\n".join("\n".join(part) for part in (found, lines, closing) if part)


def _findings(found: Findings) -> Iterator[str]:
    if found.cases and found.best_score is not None:
        yield verdict_line(found)
        on_average = " on average" if found.score_basis == "validation" else ""
        yield f"Cases: {len(found.cases):,}, {score_line(found)}{on_average}"
    groups = cases_by_change(found.cases)
    for label in ("better", "worse", "errored"):
        if cases := groups.get(label):
            ids = [f"{case.id} ({case.error})" if label == "errored" else case.id for case in cases]
            yield f"  {len(ids):,} {label}: {_some_of(ids)}"
    for text in found.notes:
        yield f"Note: {one_line(text)}"


def _some_of(ids: Sequence[str]) -> str:
    more = f", and {len(ids) - _IDS_SHOWN:,} more" if len(ids) > _IDS_SHOWN else ""
    return ", ".join(one_line(each, limit=100) for each in ids[:_IDS_SHOWN]) + more
