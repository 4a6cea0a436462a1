"""The commands. `flags` has the flags of the three that run cases."""

import click

from .budget import budget
from .flags import JobCommand
from .report import report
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


_EVAL = """Score the agent in AGENT_DIR on all the cases, and list what fails.

\b
Example:
  adk-runctx eval support_agent --cases cases.csv --min-score 80
"""
_OPTIMIZE = """Find a better prompt for the agent in AGENT_DIR, and test it on unseen cases.

\b
Example:
  adk-runctx optimize support_agent --cases cases.csv --max-total-tokens 2M
"""
_COMPARE = """Run the agent in AGENT_DIR and a changed copy on the same cases, and give a verdict.

With no change it compares the agent with itself, which shows the noise. The exit status depends on
the verdict only if you set a gate.
"""

_JOBS = (
    JobCommand("eval", _EVAL),
    JobCommand("optimize", _OPTIMIZE),
    JobCommand("compare", _COMPARE),
)
for each in (*_JOBS, report, show, budget):
    command.add_command(each)
