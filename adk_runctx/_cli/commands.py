"""The commands. `flags` has the flags of the two that run cases."""

import asyncio
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import click

from .._cases.files import read_config, sampler_config_advice
from .._cases.loading import load_project
from .._cases.split import NO_SPLIT
from .._core.errors import BadInput
from . import signals
from .budget import budget
from .flags import JobCommand
from .logs import set_up_logging
from .options import HARD_NEEDS_A_LIMIT, Options
from .report import report
from .shared_budgets import charging
from .show import show

_ONLY_WITH_CASES = ("metric", "rubric", "judge_model", "split")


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
    """Improve and test the prompts of a Google ADK agent, under a budget."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def optimize(**arguments: Any) -> int:
    """Find a better prompt for the agent in AGENT_DIR, and test it on unseen cases.

    \b
    Example:
      adk-runctx optimize support_agent --cases cases.csv --max-total-tokens 2M
    """
    options = _start(**arguments)
    path = options.optimizer_config_file_path
    config = read_config(path) if path else {}
    with _loaded(options, options.split) as execute:
        from .optimize import OptimizeCommand

        return execute(partial(OptimizeCommand, optimizer_config=config))


def compare(**arguments: Any) -> int:
    """Run the agent in AGENT_DIR and a changed copy on the same cases, and give a verdict.

    With no change it compares the agent with itself, which shows the noise. The exit status
    depends on the verdict only if you set a gate.
    """
    options = _start(**arguments)
    with _loaded(options, NO_SPLIT if options.cases else None) as execute:
        from .compare import CompareCommand

        return execute(CompareCommand)


def _start(agent_dir: str, **arguments: Any) -> Options:
    """Check the flags, and set up signals and logging."""
    folder = Path(agent_dir).resolve()
    options = Options.from_flags(agent_dir=folder, agent_dir_as_given=agent_dir, **arguments)
    _check_the_source_of_cases(options)
    if options.resume and options.output_dir is None:
        raise BadInput("--resume needs --output-dir, which names the job's folder")
    if arguments["hard"] and arguments["max_total_tokens"] is None:
        raise BadInput(HARD_NEEDS_A_LIMIT)
    if 0 in (arguments["output_cap"], arguments["case_timeout"]):
        raise BadInput("--output-cap and --case-timeout must be above 0")
    signals.exit_on_signal()
    set_up_logging(options.log_level)
    return options


def _check_the_source_of_cases(options: Options) -> None:
    if options.sampler_config_file_path is None:
        if options.cases is None:
            advice = sampler_config_advice(options.agent_dir)
            raise BadInput(f"give --cases FILE, or else --sampler-config-file-path. {advice}")
    elif options.cases is not None:
        raise BadInput("give --cases or --sampler-config-file-path, and not both")
    elif name := next((n for n in _ONLY_WITH_CASES if getattr(options, n)), None):
        flag = f"--{name.replace('_', '-')}"
        raise BadInput(f"{flag} needs --cases: a sampler config has its own sets and criteria")


@contextmanager
def _loaded(options: Options, split: Any) -> Iterator[Callable[[Any], int]]:
    """Load the project. Yield a function that executes a kind of `Command` on it."""
    stdout = sys.stdout
    # The agent's code and some model clients print, and their text is not the result.
    # `asyncio.Runner` would end by waiting for threads that may be stuck.
    with redirect_stdout(sys.stderr), closing(asyncio.new_event_loop()) as loop:
        try:
            loading = load_project(
                options.agent_dir,
                options.sampler_config_file_path,
                validation_eval_set=options.eval_set,
                test_eval_set=options.test_set,
                cases=options.cases,
                columns=dict(options.column),
                metrics=dict(options.metric),
                rubrics=options.rubric,
                judge_model=options.judge_model,
                split=split,
            )
            project = loop.run_until_complete(loading)
            from .running import chosen_folder
        except ImportError as error:
            missing = error.name or error.__cause__ or error
            raise BadInput(
                f"this command needs the 'cli' extra of adk-runctx; missing: {missing}"
            ) from error
        with charging(options.budget, loop) as shared, chosen_folder(options) as folder:
            yield lambda kind: kind(options, project, folder).execute(loop, stdout, shared)


for each in (JobCommand(optimize), JobCommand(compare), report, show, budget):
    command.add_command(each)
