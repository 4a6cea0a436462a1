"""The flags of `optimize`, `compare` and `eval`, in the sections that `--help` shows."""

from functools import partial
from pathlib import Path
from typing import Any, get_args

import click

from .._adk.optimizers import OptimizerName
from .._api.options import REQUIREMENTS, Command, budget_name, column, metric, passage
from .options import count, seconds
from .running import run_command

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_PROMPTS = click.Path(exists=True, path_type=Path)
_KINDS_OF_PROMPTS = "a text file for the root, a folder of NAME.txt files, or a job's folder."
_LOG_LEVELS = ["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"]
_EPILOG = (
    "Flags take hyphens or underscores. A limit N can be written 2_000_000, 500k or 2M.\n\n"
    "Exit status: 0 completed, 1 failed, 2 bad input (nothing spent), 3 budget exceeded, "
    "4 deadline or stop file, 5 a gate failed, 129 SIGHUP, 130 SIGINT, 143 SIGTERM."
)

Flag = tuple[str, click.Option]
"""An option, with the names of the commands that have it. `Options` has its default."""


def _flag(commands: str, names: str, help: str, **settings: Any) -> Flag:
    return commands, click.Option(names.split(), help=help, **settings)


optimize, compare, evaluate = (partial(_flag, each) for each in get_args(Command))
every = partial(_flag, "optimize compare eval")
two_sides, no_search = partial(_flag, "optimize compare"), partial(_flag, "compare eval")
_COUNT: dict[str, Any] = {"type": count, "metavar": "N"}
_POSITIVE: dict[str, Any] = {"type": click.IntRange(min=1), "metavar": "N"}
_SECONDS: dict[str, Any] = {"type": seconds, "metavar": "SECONDS"}
_NAMES: dict[str, Any] = {"multiple": True, "metavar": "NAME"}

SECTIONS = {
    "Start here": [
        every(
            "--cases",
            "A CSV, TSV, .xlsx, JSONL or JSON file, with one case in each row.",
            metavar="PATH",
        ),
        compare("--prompts", f"The candidate's prompts: {_KINDS_OF_PROMPTS}", type=_PROMPTS),
        compare("--model", "The candidate's model, for each --target.", metavar="NAME"),
        every(
            "--max-total-tokens", "Limit the tokens of all model calls; 10M by default.", **_COUNT
        ),
        every("--dry-run", "Check the input and print the plan. Call no model.", is_flag=True),
        every(
            "--output-dir",
            "Where the files go; by default a new folder.",
            type=click.Path(path_type=Path),
        ),
        every("--resume", "Resume the work in --output-dir, or start it there.", is_flag=True),
    ],
    "Cases and metrics": [
        every(
            "--column",
            "Name a role's column; repeatable. Several inputs are sent together, and several "
            "expected columns make one JSON object.",
            type=column,
            multiple=True,
            metavar="ROLE=NAME",
        ),
        every(
            "--metric",
            "Score by this metric, or by your own as FILE.py:FUNCTION[=THRESHOLD]; repeatable.",
            type=metric,
            multiple=True,
            metavar="NAME[=THRESHOLD]",
        ),
        every(
            "--rubric",
            "Say what every good answer does; repeatable.",
            multiple=True,
            metavar="TEXT",
        ),
        every("--judge-model", "The judges' model; by default the agent's.", metavar="NAME"),
        optimize("--split", "The shares of training, validation and test.", metavar="20/20/60"),
        optimize("--test-set", "Test the winner on this set of cases.", metavar="NAME"),
        no_search("--eval-set", "The cases, in place of the validation set.", metavar="NAME"),
        no_search("--repeats", "How often each case runs; once by default.", **_POSITIVE),
        every(
            "--sampler-config-file-path",
            "ADK's eval sets and criteria, in place of --cases.",
            type=click.Path(dir_okay=False, path_type=Path),
        ),
    ],
    "What is changed": [
        evaluate("--prompts", f"Other prompts to score: {_KINDS_OF_PROMPTS}", type=_PROMPTS),
        evaluate("--model", "Another model to score, for each --target.", metavar="NAME"),
        optimize("--target", "An agent to rewrite, or '*' for all; repeatable.", **_NAMES),
        optimize("--prompts", f"The seed: {_KINDS_OF_PROMPTS}", type=_PROMPTS),
        optimize(
            "--examples",
            "Quote up to this many training cases in the prompt, if that scores higher.",
            **_COUNT,
        ),
        optimize("--guidance", "Advice for the model that rewrites.", metavar="TEXT"),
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
        no_search("--target", "An agent that gets --model, or '*' for all; repeatable.", **_NAMES),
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
        ),
        optimize("--optimizer-config-file-path", "ADK's settings for the optimizer.", type=_FILE),
        optimize("--estimate", "Run at most five cases, and print the job's cost.", is_flag=True),
        optimize("--print-detailed-results", "Also print GEPA's result as JSON.", is_flag=True),
    ],
    "Gates for CI, which exit with 5 if they fail": [
        evaluate("--min-score", "The lowest score that passes.", type=float, metavar="PERCENT"),
        two_sides("--require", "The verdict that is needed.", type=click.Choice(REQUIREMENTS)),
        two_sides(
            "--max-loss",
            "The most points that may be lost, going by the interval's lower end.",
            type=float,
            metavar="POINTS",
        ),
        two_sides("--max-worse-cases", "The most cases that may get worse.", **_COUNT),
    ],
    "Other limits": [
        every("--max-total-calls", "Limit the number of all model calls.", **_COUNT),
        every("--hard", "Make --max-total-tokens a ceiling that is never passed.", is_flag=True),
        every("--output-cap", "Under a hard limit, cap each answer that has no cap yet.", **_COUNT),
        every(
            "--budget", "Also charge this shared budget; repeatable.", type=budget_name, **_NAMES
        ),
        optimize("--max-model-calls", "Limit the optimizer's own calls.", **_COUNT),
        optimize("--max-provider-reported-tokens", "Limit the optimizer's own tokens.", **_COUNT),
        optimize(
            "--require-verified-usage",
            "Stop if a call of the optimizer's reports no tokens.",
            is_flag=True,
        ),
        every("--timeout", "Cancel the run after this long.", **_SECONDS),
        every("--case-timeout", "A case that runs for longer than this errors.", **_SECONDS),
        every(
            "--cancel-grace",
            "How long a case may go on after a cancel; 30 by default.",
            **_SECONDS,
        ),
    ],
    "Running": [
        every(
            "--concurrency",
            "Cases at once; by default the eval config's parallelism, or 4.",
            **_POSITIVE,
        ),
        every(
            "--allow-changed-code",
            "Resume after a fix to your code that changes no answer.",
            is_flag=True,
        ),
        every("--retries", "Retries after a transient error; 8 by default.", **_COUNT),
        every(
            "--no-reuse-verdicts reuse_verdicts",
            "Ask a judge again about an answer that it has seen.",
            is_flag=True,
            callback=lambda context, flag, is_given: not is_given,
        ),
        every(
            "--log-level",
            "For the log on stderr; warning by default.",
            type=click.Choice(_LOG_LEVELS, case_sensitive=False),
        ),
    ],
}


class JobCommand(click.Command):
    """A command that takes `AGENT_DIR` and its share of the flags."""

    def __init__(self, name: Command, help: str) -> None:
        self._sections = {
            title: [option for commands, option in flags if name in commands.split()]
            for title, flags in SECTIONS.items()
        }
        folder = click.Argument(
            ["agent"], metavar="AGENT_DIR", type=click.Path(exists=True, file_okay=False)
        )
        params = [folder, *(option for each in self._sections.values() for option in each)]
        super().__init__(
            name, None, partial(run_command, command=name), params, help, epilog=_EPILOG
        )

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, options in self._sections.items():
            if rows := [row for option in options if (row := option.get_help_record(ctx))]:
                with formatter.section(title):
                    formatter.write_dl(rows)
