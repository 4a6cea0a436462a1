"""The `report` command, which lays a job's `Summary` out as text, as JSON or as a page.

It makes no model call, and does not import ADK.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import click
from msgspec import structs

from .._core.errors import BadInput
from .._jobs.receipt import CandidateRow
from .._jobs.reporting import diffs
from .._jobs.reporting.case_groups import NOTABLE, ListedCase
from .._jobs.reporting.summary import Summary, read_summary
from .._jobs.storage import formats
from .._jobs.storage.saved_answers import answers_in
from .._jobs.terminal import escape_controls, one_line, score_text, table
from .._runtime.files import LOCK_FILE, write_atomically
from .options import JOB_FOLDER, JSON_FLAG, echo_json

_MAX_LISTED = 20


@click.command()
@JOB_FOLDER
@JSON_FLAG
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write a page to look at. It holds the prompts.",
)
@click.option("--answers", is_flag=True, help="Put the cases' inputs and answers on that page.")
def report(folder: Path, as_json: bool, html: Path | None, answers: bool) -> None:
    """Print what the job in DIR spent and found, and why it ended."""
    if answers and html is None:
        raise BadInput("--answers needs --html. To print a case's answers, use: show DIR CASE")
    summary = read_summary(folder)
    if html is not None:
        _write_page(summary, folder, html, with_answers=answers)
    if as_json:
        details = {name: getattr(summary, name) for name in ("title", "case_groups", "outlook")}
        findings = summary.findings and structs.asdict(summary.findings) | details
        echo_json(structs.asdict(summary.totals) | {"findings": findings})
    else:
        click.echo(report_text(summary))


def _write_page(summary: Summary, folder: Path, file: Path, *, with_answers: bool) -> None:
    try:
        from .._jobs.reporting.page import whole_page
    except ImportError as error:
        raise BadInput("--html needs the 'cli' extra of adk-runctx; missing: jinja2") from error
    if file.resolve() in {folder / name for name in (*formats.JOB_FILES, LOCK_FILE)}:
        raise BadInput(f"--html would replace the job's own {file.name}: name another file")
    with answers_in(folder) if with_answers else nullcontext() as find:
        page = whole_page(summary, find)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, page.encode())
    except OSError as error:
        raise BadInput(f"cannot write {file}: {error.strerror}") from error


def headline_text(summary: Summary) -> str:
    """Return what `optimize` and `compare` print above the report: the score and the diff."""
    unchanged = "the same prompts" if summary.totals.is_a_comparison else "no improvement"
    if summary.findings is None or summary.findings.best_score is None:
        unchanged += " (nothing was scored)"
    diff = escape_controls(diffs.as_text(summary.diff or []))
    lines = [f"Score: {summary.score_line}", *summary.short_verdict, "", diff or unchanged]
    return "\n".join(lines)


def report_text(summary: Summary) -> str:
    totals, found = summary.totals, summary.findings
    spend = [
        (
            one_line(row.stage),
            "?" if row.model is None else one_line(row.model),
            f"{row.started_calls:,}",
            f"{row.charged_tokens:,}",
        )
        for row in (*totals.spend, totals.total)
    ]
    paragraphs = [
        list(_findings(summary)),
        [] if found is None or totals.is_a_comparison else _candidates(found.candidates),
        summary.outlook,
        table([("stage", "model", "calls", "tokens"), *spend], "<<>>"),
        [*summary.spend_lines, f"Ended: {totals.run_status or 'unknown'} ({one_line(totals.why)})"],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _findings(summary: Summary) -> Iterator[str]:
    found = summary.findings
    if found and found.cases and found.best_score is not None:
        yield summary.verdict
        on_average = " on average" if found.score_basis == "validation" else ""
        yield f"Cases: {len(found.cases):,}, {summary.score_line}{on_average}"
    for label, cases in summary.case_groups.items():
        if label in NOTABLE:
            yield from _group(label, cases)
    for note in summary.notes:
        yield f"Note: {one_line(note.text)}"


def _group(label: str, cases: list[ListedCase]) -> Iterator[str]:
    """List one group of cases. Those with the same reason share a line."""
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
    yield from (f"    {line}" for line in lines[:_MAX_LISTED])
    if more := sum(map(len, list(by_reason.values())[_MAX_LISTED:])):
        yield f"    and {more:,} more"


def _some_of(ids: Sequence[str]) -> str:
    more = f", and {len(ids) - _MAX_LISTED:,} more" if len(ids) > _MAX_LISTED else ""
    return ", ".join(one_line(each, limit=100) for each in ids[:_MAX_LISTED]) + more


def _candidates(candidates: Sequence[CandidateRow]) -> list[str]:
    """Tabulate the candidates. For a long search, only the seed and the top scores are shown."""
    if len(candidates) < 2:
        return []
    top = sorted(candidates, key=lambda each: (each.number > 0, -each.score))[:_MAX_LISTED]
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
    rest = [f"and {more:,} that scored no higher"] if more else []
    return table([heading, *rows], "<>>>") + rest
