"""The `report` command, which lays a job's `Summary` out as text, as JSON or as a page.

It makes no model call, and does not import ADK.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import click
from msgspec import structs

from .._core.errors import BadInput
from .._folder import formats
from .._folder.read_only import answers_in
from .._record.findings import Findings
from .._report.case_groups import NOTABLE, ListedCase
from .._report.summary import Summary, read_summary, some_ids
from .._runtime.files import LOCK_FILE, write_atomically
from .._runtime.terminal import one_line, print_note, score_text, table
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
        print_note(f"wrote {html}")
    if as_json:
        details = {name: getattr(summary, name) for name in ("title", "compared", "case_groups")}
        details["outlook"] = [f"{label}: {text}" for label, text in summary.outlook.items()]
        found = summary.findings
        findings = found and {"result": summary.result} | structs.asdict(found) | details
        echo_json({"findings": findings} | structs.asdict(summary.totals))
    else:
        click.echo(report_text(summary))


def _write_page(summary: Summary, folder: Path, file: Path, *, with_answers: bool) -> None:
    try:
        from .._report.page import whole_page
    except ImportError as error:
        raise BadInput("--html needs the 'cli' extra of adk-runctx; missing: jinja2") from error
    if file.resolve() in {folder / name for name in (*formats.JOB_FILES, LOCK_FILE)}:
        raise BadInput(f"--html would replace the job's own {file.name}: name another file")
    with answers_in(folder) if with_answers else nullcontext() as find:
        page = whole_page(summary, find)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, page.encode(), 0o600 if with_answers else 0o666)
    except OSError as error:
        raise BadInput(f"cannot write {file}: {error.strerror}") from error


def overview(summary: Summary) -> list[list[str]]:
    """Return the paragraphs that each result starts with: the verdict, the facts and the notes."""
    facts = summary.compared | summary.outlook | summary.ending
    rows = table([(label, one_line(text)) for label, text in facts.items()], "<<")
    return [
        list(summary.result.headline),
        [f"  {line}" for line in (summary.changes, *rows) if line],
        [f"Note: {one_line(note)}" for note in summary.shown_notes],
    ]


def as_text(paragraphs: list[list[str]]) -> str:
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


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
    groups = [(label, cases) for label, cases in summary.case_groups.items() if label in NOTABLE]
    cases = [line for label, cases in groups for line in _group(label, cases)]
    return as_text(
        [
            *overview(summary),
            ["Test cases" if summary.result.basis == "test" else "Cases", *cases] if cases else [],
            [] if found is None or totals.is_a_comparison else _candidates(found),
            table([("stage", "model", "calls", "tokens"), *spend], "<<>>"),
            summary.spend_lines,
        ]
    )


def _group(label: str, cases: list[ListedCase]) -> Iterator[str]:
    """List one group of cases. Those with the same reason share a line."""
    by_reason: dict[str, list[ListedCase]] = {}
    for case in cases:
        shows_scores = label == "worse" or " of " in case.outcomes[1]
        shows_scores &= case.outcomes != ("passed", "failed") or not case.why
        reason = "; ".join(filter(None, [" -> ".join(case.outcomes) * shows_scores, case.why]))
        by_reason.setdefault(reason and f" ({one_line(reason)})", []).append(case)
    lines = [f"{some_ids(same, _MAX_LISTED)}{reason}" for reason, same in by_reason.items()]
    if len(lines) == 1:
        yield f"  {len(cases):,} {label}: {lines[0]}"
        return
    yield f"  {len(cases):,} {label}:"
    yield from (f"    {line}" for line in lines[:_MAX_LISTED])
    if more := sum(map(len, list(by_reason.values())[_MAX_LISTED:])):
        yield f"    and {more:,} more"


def _candidates(found: Findings) -> list[str]:
    """Tabulate the candidates. For a long search, only the seed and the top scores are shown."""
    if len(candidates := found.candidates) < 2:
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
    basis = found.score_basis.removesuffix("_batch")
    heading = ("candidate", "rewrite of", f"{basis} score", "tokens by then")
    rest = [f"and {more:,} that scored no higher"] if more else []
    return table([heading, *rows], "<>>>") + rest
