"""The commands and their flags."""

from __future__ import annotations

import asyncio
import json
import sys
from contextlib import closing, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, get_args

import click
import msgspec

from .._adk.optimizers import OptimizerName
from .._jobs.reading import BadInput
from .._jobs.reporting.report import read_report
from .._project.files import advice_on_a_sampler_config, read_config
from .._project.loading import load_project
from . import report as reports
from . import signals
from .logs import set_up_logging
from .options import Options, count, seconds

_FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_limit = partial(click.option, type=count, metavar="N")
_duration = partial(click.option, type=seconds, metavar="SECONDS")


@click.group(
    invoke_without_command=True,
    context_settings={
        "token_normalize_func": lambda name: name.replace("_", "-"),
        "help_option_names": ["-h", "--help"],
    },
)
@click.version_option(package_name="adk-runctx")
@click.pass_context
def command(context: click.Context) -> None:
    """Run ADK's optimizers under a budget, and keep a receipt."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@command.command(
    epilog="Exit status: 0 completed, 1 failed, 2 bad input (nothing spent), 3 budget exceeded, "
    "4 deadline or stop file, 129 SIGHUP, 130 SIGINT, 143 SIGTERM."
)
@click.argument("agent_dir", type=_FOLDER)
@click.option(
    "--sampler-config-file-path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Eval sets and criteria. Required.",
)
@click.option(
    "--optimizer-config-file-path", type=_FILE, help="The optimizer's model and settings."
)
@click.option(
    "--optimizer",
    type=click.Choice(get_args(OptimizerName)),
    default="gepa-prompt",
    help="Which of ADK's optimizers; gepa-prompt by default.",
)
@click.option(
    "--target",
    multiple=True,
    metavar="NAME",
    help="An agent to rewrite, or '*' for all; repeatable. By default the root.",
)
@click.option(
    "--prompts",
    type=click.Path(exists=True, path_type=Path),
    help="The seed: a text file for the root, a folder of NAME.txt files, or a job's folder.",
)
@_limit("--max-model-calls", help="Limit the optimizer's own calls.")
@_limit("--max-provider-reported-tokens", help="Limit the tokens of the optimizer's own calls.")
@click.option(
    "--require-verified-usage",
    is_flag=True,
    help="Stop if one of the optimizer's own calls reports no token total.",
)
@_limit("--max-total-calls", help="Limit all calls: optimizer, agent, judges, simulated users.")
@_limit("--max-total-tokens", help="Limit the tokens of all calls.")
@click.option(
    "--hard", is_flag=True, help="Make --max-total-tokens a ceiling that is never passed."
)
@_limit("--output-cap", help="Under a hard limit, cap each answer that has no cap of its own.")
@_duration("--case-timeout", help="A case that runs for longer than this errors.")
@_duration("--timeout", help="Cancel the run after this long.")
@_duration(
    "--cancel-grace", default="30", help="How long a step may go on after a cancel; 30 by default."
)
@click.option(
    "--output-dir",
    type=click.Path(path_type=Path),
    help="Where the receipt, journal and best prompt go; a new folder by default.",
)
@click.option(
    "--resume", is_flag=True, help="Carry on with the job in --output-dir, or start it there."
)
@click.option(
    "--estimate", is_flag=True, help="Run at most five cases, and print what the job will cost."
)
@click.option(
    "--concurrency",
    type=click.IntRange(min=1),
    metavar="N",
    help="How many cases run at once; by default the eval config's parallelism, or 4.",
)
@_limit("--retries", default="8", help="Retries of a call after a passing fault; 8 by default.")
@click.option(
    "--no-reuse-verdicts", is_flag=True, help="Ask a judge again about an answer that it has seen."
)
@click.option("--print-detailed-results", is_flag=True, help="Also print GEPA's result as JSON.")
@click.option(
    "--log-level",
    type=click.Choice(["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"], case_sensitive=False),
    default="WARNING",
    help="For the log on stderr; warning by default.",
)
def optimize(**arguments: Any) -> int:
    """Optimize the agent in AGENT_DIR as `adk optimize` does, under limits.

    Flags take hyphens or underscores. A limit N can be written 2_000_000, 500k or 2M.
    """
    if arguments["sampler_config_file_path"] is None:
        advice = advice_on_a_sampler_config(arguments["agent_dir"])
        raise BadInput(f"--sampler-config-file-path is required. {advice}")
    options = Options(**arguments)
    if options.resume and options.output_dir is None:
        raise BadInput("--resume needs --output-dir, which names the job's folder")
    if options.hard and options.max_total_tokens is None:
        raise BadInput("--hard needs --max-total-tokens, which it makes a ceiling")
    if 0 in (options.output_cap, options.case_timeout):
        raise BadInput("--output-cap and --case-timeout must be above 0")
    signals.exit_on_signal()
    set_up_logging(options.log_level)
    path, stdout = options.optimizer_config_file_path, sys.stdout
    optimizer_config = read_config(path) if path else {}
    # The agent's code and some model clients print, and their text is not the result.
    # `asyncio.Runner` would end by waiting for threads that may be stuck.
    with redirect_stdout(sys.stderr), closing(asyncio.new_event_loop()) as loop:
        try:
            loading = load_project(options.agent_dir, options.sampler_config_file_path)
            project = loop.run_until_complete(loading)
            from .optimize import optimize as run
        except ImportError as error:
            missing = error.name or error.__cause__ or error
            raise BadInput(
                f"optimize needs the 'cli' extra of adk-runctx; missing: {missing}"
            ) from error
        return run(options, project, optimizer_config, loop, stdout)


@command.command()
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
