"""The commands that read a job's folder. They make no call, and do not import ADK."""

from __future__ import annotations

import json
from pathlib import Path

import click
import msgspec

from .._jobs.reporting.report import read_report
from . import report as reports

_FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


@click.command()
@click.argument("folder", metavar="DIR", type=_FOLDER)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write a page to look at. It holds the prompts.",
)
def report(folder: Path, as_json: bool, html: Path | None) -> None:
    """Print what the job in DIR spent and found, and why it ended."""
    summary = read_report(folder)
    if html is not None:
        reports.write_page(summary, folder, html)
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(summary), indent=2))
    else:
        click.echo(reports.render(summary))


COMMANDS = [report]
