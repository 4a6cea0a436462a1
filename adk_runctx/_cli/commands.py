"""The commands and their flags."""

import asyncio
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, get_args

import click

from .._adk.optimizers import OptimizerName
from .._core.errors import BadInput
from .._project.files import read_config, sampler_config_advice
from .._project.loading import Project, load_project
from . import signals
from .budget import budget
from .logs import set_up_logging
from .options import HARD_NEEDS_A_LIMIT, Options, count, seconds
from .report import report
from .shared_budgets import charging, checked_name
from .show import show

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_limit = partial(click.option, type=count, metavar="N")
_duration = partial(click.option, type=seconds, metavar="SECONDS")
_positive = partial(click.option, type=click.IntRange(min=1), metavar="N")
_switch = partial(click.option, is_flag=True)
_target = partial(click.option, "--target", multiple=True, metavar="NAME")
_prompts = partial(click.option, type=click.Path(exists=True, path_type=Path))
_KINDS_OF_PROMPTS = "a text file for the root, a folder of NAME.txt files, or a job's folder."
_LOG_LEVELS = ["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"]
_EPILOG = (
    "Flags take hyphens or underscores. A limit N can be written 2_000_000, 500k or 2M.\n\n"
    "Exit status: 0 completed, 1 failed, 2 bad input (nothing spent), 3 budget exceeded, "
    "4 deadline or stop file, 129 SIGHUP, 130 SIGINT, 143 SIGTERM."
)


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


def _job_command(function: Callable[..., int]) -> click.Command:
    """Make a command with the flags for the sampler, the limits and the folder."""
    flags = [
        click.argument("agent_dir", type=click.Path(exists=True, file_okay=False)),
        click.option(
            "--sampler-config-file-path",
            type=click.Path(dir_okay=False, path_type=Path),
            help="Eval sets and criteria. Required.",
        ),
        _limit("--max-total-calls", help="Limit all calls: optimizer, agent, judges and users."),
        _limit("--max-total-tokens", help="Limit the tokens of all calls."),
        _switch("--hard", help="Make --max-total-tokens a ceiling that is never passed."),
        click.option(
            "--budget",
            type=checked_name,
            multiple=True,
            metavar="NAME",
            help="Also charge this shared budget, made by `budget set`; repeatable.",
        ),
        _limit("--output-cap", help="Under a hard limit, cap each answer that has no cap yet."),
        _duration("--timeout", help="Cancel the run after this long."),
        _duration("--case-timeout", help="A case that runs for longer than this errors."),
        _duration(
            "--cancel-grace",
            default="30",
            help="How long a step may go on after a cancel; 30 by default.",
        ),
        click.option(
            "--output-dir",
            type=click.Path(path_type=Path),
            help="Where the receipt and the saved work go; a new folder by default.",
        ),
        _switch("--resume", help="Resume the work in --output-dir, or start it there."),
        _positive(
            "--concurrency",
            help="How many cases run at once; by default the eval config's parallelism, or 4.",
        ),
        _limit("--retries", default="8", help="Retries after a transient error; 8 by default."),
        _switch(
            "--no-reuse-verdicts",
            "reuse_verdicts",
            callback=lambda context, flag, is_given: not is_given,
            help="Ask a judge again about an answer that it has seen.",
        ),
        click.option(
            "--log-level",
            type=click.Choice(_LOG_LEVELS, case_sensitive=False),
            default="WARNING",
            help="For the log on stderr; warning by default.",
        ),
    ]
    for flag in reversed(flags):
        function = flag(function)
    return command.command(epilog=_EPILOG)(function)


@_job_command
@click.option(
    "--optimizer-config-file-path", type=_FILE, help="The optimizer's model and settings."
)
@click.option(
    "--optimizer",
    type=click.Choice(get_args(OptimizerName)),
    default="gepa-prompt",
    help="Which of ADK's optimizers; gepa-prompt by default.",
)
@_target(help="An agent to rewrite, or '*' for all; repeatable. By default the root.")
@_prompts("--prompts", help=f"The seed: {_KINDS_OF_PROMPTS}")
@_limit("--max-model-calls", help="Limit the optimizer's own calls.")
@_limit("--max-provider-reported-tokens", help="Limit the tokens of the optimizer's own calls.")
@_switch(
    "--require-verified-usage",
    help="Stop if one of the optimizer's own calls reports no token total.",
)
@_switch("--estimate", help="Run at most five cases, and print what the job will cost.")
@_switch("--print-detailed-results", help="Also print GEPA's result as JSON.")
def optimize(**arguments: Any) -> int:
    """Optimize the agent in AGENT_DIR as `adk optimize` does, under limits."""
    options = _start(**arguments)
    path = options.optimizer_config_file_path
    config = read_config(path) if path else {}
    with _loaded(options) as (project, execute):
        from .optimize import OptimizeCommand

        return execute(OptimizeCommand(options, project, config))


@_job_command
@_prompts("--prompts", help=f"The candidate's prompts: {_KINDS_OF_PROMPTS}")
@click.option("--model", metavar="NAME", help="The candidate's model, for each --target.")
@_target(help="An agent that gets --model, or '*' for all; repeatable. By default the root.")
@_prompts("--baseline-prompts", help="The baseline's prompts, in place of the agent's own.")
@click.option("--eval-set", metavar="NAME", help="The cases, in place of the validation set.")
@_positive("--repeats", default=1, help="How often each side runs each case; once by default.")
def compare(**arguments: Any) -> int:
    """Run the agent in AGENT_DIR and a changed copy on the same cases, and give a verdict.

    With no change it compares the agent with itself, which shows the noise. The exit status does
    not depend on the verdict.
    """
    options = _start(**arguments)
    with _loaded(options) as (project, execute):
        from .compare import CompareCommand

        return execute(CompareCommand(options, project))


def _start(agent_dir: str, **arguments: Any) -> Options:
    """Check the flags, and set up signals and logging."""
    folder = Path(agent_dir).resolve()
    if arguments["sampler_config_file_path"] is None:
        advice = sampler_config_advice(folder)
        raise BadInput(f"--sampler-config-file-path is required. {advice}")
    options = Options.from_flags(agent_dir=folder, agent_dir_as_given=agent_dir, **arguments)
    if options.resume and options.output_dir is None:
        raise BadInput("--resume needs --output-dir, which names the job's folder")
    if arguments["hard"] and arguments["max_total_tokens"] is None:
        raise BadInput(HARD_NEEDS_A_LIMIT)
    if 0 in (arguments["output_cap"], arguments["case_timeout"]):
        raise BadInput("--output-cap and --case-timeout must be above 0")
    signals.exit_on_signal()
    set_up_logging(options.log_level)
    return options


@contextmanager
def _loaded(options: Options) -> Iterator[tuple[Project, Callable[[Any], int]]]:
    """Yield the project, and a function that executes a `Command` and returns its exit status."""
    stdout = sys.stdout
    # The agent's code and some model clients print, and their text is not the result.
    # `asyncio.Runner` would end by waiting for threads that may be stuck.
    with redirect_stdout(sys.stderr), closing(asyncio.new_event_loop()) as loop:
        try:
            paths: Any = options.agent_dir, options.sampler_config_file_path
            loading = load_project(*paths, validation_eval_set=options.eval_set)
            project = loop.run_until_complete(loading)
            from .running import Command
        except ImportError as error:
            missing = error.name or error.__cause__ or error
            raise BadInput(
                f"this command needs the 'cli' extra of adk-runctx; missing: {missing}"
            ) from error
        with charging(options.budget, loop) as shared:
            yield project, partial(Command.execute, loop=loop, stdout=stdout, shared=shared)


for each in (report, show, budget):
    command.add_command(each)
