"""What `report` prints, and the page that it writes."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

from .._core.errors import BadInput
from .._jobs.receipt import CandidateRow
from .._jobs.record import Record
from .._jobs.reporting.case_groups import WORTH_READING, ListedCase
from .._jobs.reporting.report import (
    Details,
    Report,
    score_line,
    sentences_on_the_spend,
    verdict_line,
)
from .._jobs.storage import formats
from .._jobs.storage.saved_answers import in_folder
from .._jobs.terminal import one_line, score_text, table
from .._jobs.text_files import read_text
from .._runtime.files import LOCK_FILE, write_atomically

_SHOWN = 20


def write_page(
    report: Report, record: Record | None, folder: Path, file: Path, *, with_answers: bool
) -> None:
    try:
        from .._jobs.reporting.page import whole_page
    except ImportError as error:
        raise BadInput("--html needs the 'cli' extra of adk-runctx; missing: jinja2") from error
    if file.resolve() in {folder / name for name in (*formats.JOB_FILES, LOCK_FILE)}:
        raise BadInput(f"--html would replace the job's own {file.name}: name another file")
    best_file = folder / formats.BEST_PROMPT
    best_prompt = read_text(best_file) if record is None and best_file.exists() else None
    with in_folder(folder) if with_answers else nullcontext() as find:
        page = whole_page(report, record, best_prompt, find)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, page.encode())
    except OSError as error:
        raise BadInput(f"cannot write {file}: {error.strerror}") from error


def render(report: Report) -> str:
    spend = [
        (
            one_line(row.stage),
            "?" if row.model is None else one_line(row.model),
            f"{row.started_calls:,}",
            f"{row.charged_tokens:,}",
        )
        for row in (*report.spend, report.total)
    ]
    ending = f"Ended: {report.run_status or 'unknown'} ({one_line(report.why)})"
    found = report.findings
    parts = [
        [] if found is None else list(_findings(found)),
        [] if found is None or report.is_a_comparison else _candidates(found.candidates),
        [] if found is None else found.outlook,
        table([("stage", "model", "calls", "tokens"), *spend], "<<>>"),
        [*sentences_on_the_spend(report), ending],
    ]
    return "\n\n".join("\n".join(part) for part in parts if part)


def _findings(found: Details) -> Iterator[str]:
    if found.cases and found.best_score is not None:
        yield verdict_line(found)
        on_average = " on average" if found.score_basis == "validation" else ""
        yield f"Cases: {len(found.cases):,}, {score_line(found)}{on_average}"
    for label, cases in found.case_groups.items():
        if label in WORTH_READING:
            yield from _group(label, cases)
    for text in found.notes:
        yield f"Note: {one_line(text)}"


def _group(label: str, cases: list[ListedCase]) -> Iterator[str]:
    """Cases that went the same way for the same reason share a line."""
    by_reason: dict[str, list[str]] = {}
    for case in cases:
        scores = f"{score_text(case.baseline)} -> {score_text(case.best)}"
        reason = ", ".join(filter(None, [scores if label == "worse" else "", case.why]))
        by_reason.setdefault(reason and f" ({one_line(reason)})", []).append(case.id)
    lines = [f"{_some_of(ids)}{reason}" for reason, ids in by_reason.items()]
    if len(lines) == 1:
        yield f"  {len(cases):,} {label}: {lines[0]}"
        return
    yield f"  {len(cases):,} {label}:"
    yield from (f"    {line}" for line in lines[:_SHOWN])
    if more := sum(map(len, list(by_reason.values())[_SHOWN:])):
        yield f"    and {more:,} more"


def _some_of(ids: Sequence[str]) -> str:
    more = f", and {len(ids) - _SHOWN:,} more" if len(ids) > _SHOWN else ""
    return ", ".join(one_line(each, limit=100) for each in ids[:_SHOWN]) + more


def _candidates(candidates: Sequence[CandidateRow]) -> list[str]:
    """Of a long search, the seed and the highest scores."""
    if len(candidates) < 2:
        return []
    top = sorted(candidates, key=lambda each: (each.number > 0, -each.score))[:_SHOWN]
    rows = [
        (
            str(each.number or "0 (seed)"),
            "" if each.parent is None else str(each.parent),
            score_text(each.score),
            "?" if each.tokens is None else f"{each.tokens:,}",
        )
        for each in sorted(top, key=lambda each: each.number)
    ]
    more = len(candidates) - len(top)
    heading = ("candidate", "rewrite of", "score", "tokens by then")
    return table([heading, *rows], "<>>>") + (
        [f"and {more:,} that scored no higher"] if more else []
    )
