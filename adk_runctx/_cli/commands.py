"""The commands. `flags` has the flags of the two that run cases."""

from typing import Any

import click

from .._api import compare as compare_prompts
from .._api import optimize as optimize_prompts
from .budget import budget
from .flags import JobCommand
from .report import report
from .running import run_command
from .show import show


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


def optimize(**flags: Any) -> int:
    """Find a better prompt for the agent in AGENT_DIR, and test it on unseen cases.

    \b
    Example:
      adk-runctx optimize support_agent --cases cases.csv --max-total-tokens 2M
    """
    return run_command(optimize_prompts, **flags)


def compare(**flags: Any) -> int:
    """Run the agent in AGENT_DIR and a changed copy on the same cases, and give a verdict.

    With no change it compares the agent with itself, which shows the noise. The exit status
    depends on the verdict only if you set a gate.
    """
    return run_command(compare_prompts, **flags)


for each in (JobCommand(optimize), JobCommand(compare), report, show, budget):
    command.add_command(each)
