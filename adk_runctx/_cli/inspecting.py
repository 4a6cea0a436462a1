"""The commands that read a job's folder. They make no call, and do not import ADK."""

from __future__ import annotations

import json
from pathlib import Path

import click
import msgspec

from .._core.errors import BadInput
from .._jobs.reporting.report import read_report_and_record
from . import report as reports
from .show import case_in, prompts_in

_FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


@click.command()
@click.argument("folder", metavar="DIR", type=_FOLDER)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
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
    summary, record = read_report_and_record(folder)
    if html is not None:
        reports.write_page(summary, record, folder, html, with_answers=answers)
    click.echo(_as_json(summary) if as_json else reports.render(summary))


@click.command()
@click.argument("folder", metavar="DIR", type=_FOLDER)
@click.argument("case", required=False)
@click.option(
    "--candidate",
    type=click.IntRange(min=0),
    metavar="N",
    help="Take this candidate in place of the best. `report` lists their numbers.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
def show(folder: Path, case: str | None, candidate: int | None, as_json: bool) -> None:
    """Print the best prompts in DIR, or how the seed and the best answered one CASE."""
    shown = prompts_in(folder, candidate) if case is None else case_in(folder, case, candidate)
    click.echo(_as_json(shown) if as_json else shown.text())


def _as_json(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value), indent=2)


COMMANDS = [report, show]
