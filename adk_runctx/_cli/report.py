"""The `report` command, which prints a job's `Summary` as text, Markdown or JSON, or as a page.

It makes no model call, and does not import ADK.
"""

from contextlib import nullcontext
from pathlib import Path

import click
from msgspec import structs

from .._core.errors import BadInput
from .._folder import formats
from .._folder.read_only import answers_in
from .._report.markdown import report_markdown
from .._report.summary import Summary, read_summary
from .._report.text import report_text
from .._runtime.files import LOCK_FILE, write_atomically
from .._runtime.terminal import print_note
from .options import JOB_FOLDER, JSON_FLAG, echo_json


@click.command()
@JOB_FOLDER
@JSON_FLAG
@click.option(
    "--markdown", is_flag=True, help="Print Markdown, for a pull request or a CI summary."
)
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write a page to look at. It holds the prompts.",
)
@click.option("--answers", is_flag=True, help="Put the cases' inputs and answers on that page.")
def report(folder: Path, as_json: bool, markdown: bool, html: Path | None, answers: bool) -> None:
    """Print what the job in DIR spent and found, and why it ended."""
    if answers and html is None:
        raise BadInput("--answers needs --html. To print a case's answers, use: show DIR CASE")
    if as_json and markdown:
        raise BadInput("give --json or --markdown, and not both")
    summary = read_summary(folder)
    if html is not None:
        _write_page(summary, folder, html, with_answers=answers)
        print_note(f"wrote {html}")
    if as_json:
        names = "title", "compared", "case_groups", "mistakes"
        details = {name: getattr(summary, name) for name in names}
        details["outlook"] = [f"{label}: {text}" for label, text in summary.outlook.items()]
        found = summary.findings
        findings = found and {"result": summary.result} | structs.asdict(found) | details
        echo_json({"findings": findings} | structs.asdict(summary.totals))
    else:
        click.echo(report_markdown(summary) if markdown else report_text(summary))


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
