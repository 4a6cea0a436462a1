"""The flags of `optimize` and `compare`, in the sections that `--help` shows."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, get_args

import click

from .._adk.optimizers import OptimizerName
from .options import column, count, metric, passage, seconds
from .shared_budgets import checked_name

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_PROMPTS = click.Path(exists=True, path_type=Path)
_KINDS_OF_PROMPTS = "a text file for the root, a folder of NAME.txt files, or a job's folder."
_LOG_LEVELS = ["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"]
_EPILOG = (
    "Flags take hyphens or underscores. A limit N can be written 2_000_000, 500k or 2M.\n\n"
    "Exit status: 0 completed, 1 failed, 2 bad input (nothing spent), 3 budget exceeded, "
    "4 deadline or stop file, 5 a gate failed, 129 SIGHUP, 130 SIGINT, 143 SIGTERM."
)

Flag = tuple[str | None, click.Option]
"""An option, with the one command that has it, or `None` if both do."""


def _flag(only: str | None, names: str, help: str, **settings: Any) -> Flag:
    return only, click.Option(names.split(), help=help, **settings)


both, optimize, compare = (partial(_flag, each) for each in (None, "optimize", "compare"))
_COUNT: dict[str, Any] = {"type": count, "metavar": "N"}
_POSITIVE: dict[str, Any] = {"type": click.IntRange(min=1), "metavar": "N"}
_SECONDS: dict[str, Any] = {"type": seconds, "metavar": "SECONDS"}
_NAMES: dict[str, Any] = {"multiple": True, "metavar": "NAME"}

SECTIONS = {
    "Start here": [
        both(
            "--cases",
            "A CSV, TSV, .xlsx, JSONL or JSON file, with one case in each row.",
            metavar="PATH",
        ),
        compare("--prompts", f"The candidate's prompts: {_KINDS_OF_PROMPTS}", type=_PROMPTS),
        compare("--model", "The candidate's model, for each --target.", metavar="NAME"),
        both(
            "--max-total-tokens", "Limit the tokens of all model calls; 10M by default.", **_COUNT
        ),
        both("--dry-run", "Check the input and print the plan. Call no model.", is_flag=True),
        both(
            "--output-dir",
            "Where the files go; by default a new folder.",
            type=click.Path(path_type=Path),
        ),
        both("--resume", "Resume the work in --output-dir, or start it there.", is_flag=True),
    ],
    "Cases and metrics": [
        both(
            "--column",
            "Name a role's column; repeatable. Several inputs are sent together, and several "
            "expected columns make one JSON object.",
            type=column,
            multiple=True,
            metavar="ROLE=NAME",
        ),
        both(
            "--metric",
            "Score by this metric, or by your own as FILE.py:FUNCTION[=THRESHOLD]; repeatable.",
            type=metric,
            multiple=True,
            metavar="NAME[=THRESHOLD]",
        ),
        both(
            "--rubric",
            "Say what every good answer does; repeatable.",
            multiple=True,
            metavar="TEXT",
        ),
        both("--judge-model", "The judges' model; by default the agent's.", metavar="NAME"),
        optimize("--split", "The shares of training, validation and test.", metavar="20/20/60"),
        optimize("--test-set", "Test the winner on this set of cases.", metavar="NAME"),
        compare("--eval-set", "The cases, in place of the validation set.", metavar="NAME"),
        compare("--repeats", "How often each side runs each case.", default=1, **_POSITIVE),
        both(
            "--sampler-config-file-path",
            "ADK's eval sets and criteria, in place of --cases.",
            type=click.Path(dir_okay=False, path_type=Path),
        ),
    ],
    "What is changed": [
        optimize("--target", "An agent to rewrite, or '*' for all; repeatable.", **_NAMES),
        optimize("--prompts", f"The seed: {_KINDS_OF_PROMPTS}", type=_PROMPTS),
        optimize(
            "--examples",
            "Quote up to this many training cases in the prompt, if that scores higher.",
            default="0",
            **_COUNT,
        ),
        optimize("--guidance", "Advice for the model that rewrites.", default="", metavar="TEXT"),
        optimize(
            "--max-prompt-chars",
            "Reject a longer prompt, and shorten a longer seed; by default 8,000, or twice the "
            "seed.",
            **_COUNT,
        ),
        optimize(
            "--keep",
            "Reject a prompt that lacks this passage; repeatable. With 'none', a rewrite may drop "
            "the seed's prohibitions.",
            type=passage,
            metavar="FILE|none",
            multiple=True,
        ),
        optimize(
            "--feedback/--no-feedback",
            "Tell the rewriter why cases failed. On with --cases or a rule above.",
            default=None,
        ),
        compare("--target", "An agent that gets --model, or '*' for all; repeatable.", **_NAMES),
        compare(
            "--baseline-prompts", "The baseline's, in place of the agent's own.", type=_PROMPTS
        ),
    ],
    "The search": [
        optimize("--rounds", "Stop after this many proposals; 10 with --cases.", **_COUNT),
        optimize(
            "--optimizer-model",
            "The model that rewrites; by default the agent's.",
            metavar="NAME",
        ),
        optimize(
            "--optimizer",
            "Which of ADK's optimizers; gepa-prompt by default.",
            type=click.Choice(get_args(OptimizerName)),
            default="gepa-prompt",
        ),
        optimize("--optimizer-config-file-path", "ADK's settings for the optimizer.", type=_FILE),
        optimize("--estimate", "Run at most five cases, and print the job's cost.", is_flag=True),
        optimize("--print-detailed-results", "Also print GEPA's result as JSON.", is_flag=True),
    ],
    "Gates for CI, which exit with 5 if they fail": [
        both(
            "--require", "The verdict that is needed.", type=click.Choice(["better", "not-worse"])
        ),
        both(
            "--max-loss",
            "The most points that may be lost, going by the interval's lower end.",
            type=float,
            metavar="POINTS",
        ),
        both("--max-worse-cases", "The most cases that may get worse.", **_COUNT),
    ],
    "Other limits": [
        both("--max-total-calls", "Limit the number of all model calls.", **_COUNT),
        both("--hard", "Make --max-total-tokens a ceiling that is never passed.", is_flag=True),
        both("--output-cap", "Under a hard limit, cap each answer that has no cap yet.", **_COUNT),
        both(
            "--budget", "Also charge this shared budget; repeatable.", type=checked_name, **_NAMES
        ),
        optimize("--max-model-calls", "Limit the optimizer's own calls.", **_COUNT),
        optimize("--max-provider-reported-tokens", "Limit the optimizer's own tokens.", **_COUNT),
        optimize(
            "--require-verified-usage",
            "Stop if a call of the optimizer's reports no tokens.",
            is_flag=True,
        ),
        both("--timeout", "Cancel the run after this long.", **_SECONDS),
        both("--case-timeout", "A case that runs for longer than this errors.", **_SECONDS),
        both(
            "--cancel-grace",
            "How long a case may go on after a cancel; 30 by default.",
            default="30",
            **_SECONDS,
        ),
    ],
    "Running": [
        both(
            "--concurrency",
            "Cases at once; by default the eval config's parallelism, or 4.",
            **_POSITIVE,
        ),
        both(
            "--allow-changed-code",
            "Resume after a fix to your code that changes no answer.",
            is_flag=True,
        ),
        both("--retries", "Retries after a transient error; 8 by default.", default="8", **_COUNT),
        both(
            "--no-reuse-verdicts reuse_verdicts",
            "Ask a judge again about an answer that it has seen.",
            is_flag=True,
            callback=lambda context, flag, is_given: not is_given,
        ),
        both(
            "--log-level",
            "For the log on stderr; warning by default.",
            type=click.Choice(_LOG_LEVELS, case_sensitive=False),
            default="WARNING",
        ),
    ],
}


class JobCommand(click.Command):
    """A command that takes `AGENT_DIR` and its share of the flags. `function` gives its name."""

    def __init__(self, function: Callable[..., int]) -> None:
        name = function.__name__
        self._sections = {
            title: [option for only, option in flags if only in (None, name)]
            for title, flags in SECTIONS.items()
        }
        folder = click.Argument(["agent_dir"], type=click.Path(exists=True, file_okay=False))
        params = [folder, *(option for each in self._sections.values() for option in each)]
        super().__init__(name, None, function, params, help=function.__doc__, epilog=_EPILOG)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, options in self._sections.items():
            if rows := [row for option in options if (row := option.get_help_record(ctx))]:
                with formatter.section(title):
                    formatter.write_dl(rows)
