"""What `optimize` and `compare` print at the end of a run, with the commands that they suggest."""

import shlex
import sys

from .._core.errors import RootBudgetExceeded
from .._core.values import RunStatus
from .._jobs.receipt import Receipt
from .._jobs.reporting.summary import Summary
from .._jobs.terminal import escape_controls, one_line
from .options import Options
from .report import headline_text, report_text

_ROOM_FOR_A_RESERVATION = 40_000


def result_lines(
    summary: Summary,
    receipt: Receipt,
    options: Options,
    folder: str,
    refusal: RootBudgetExceeded | None,
) -> list[str]:
    lines = [headline_text(summary), "", report_text(summary)]
    lines += how_to_resume(receipt, options, folder, refusal)
    if summary.has_note("untested"):
        lines.append(how_to_test(options, folder))
    return [*lines, f"Files: {one_line(folder)}"]


def how_to_test(options: Options, folder: str) -> str:
    """Return the line with the comparison that would test the winner on new cases."""
    words = ["compare", options.agent_dir_as_given]
    words += ["--sampler-config-file-path", str(options.sampler_config_file_path)]
    words += [] if options.prompts is None else ["--baseline-prompts", str(options.prompts)]
    words += [word for name in dict.fromkeys(options.budget) for word in ("--budget", name)]
    words += ["--prompts", folder, "--eval-set", "NEW_CASES"]
    return f"To test the gain: {_command_line(words)}"


def how_to_resume(
    receipt: Receipt, options: Options, folder: str, refusal: RootBudgetExceeded | None
) -> list[str]:
    """After a stop, return the lines with the command that resumes, under high enough limits."""
    run = receipt.run
    if run.run_status is RunStatus.COMPLETED:
        return []
    flags = {"--output-dir": folder} if options.output_dir is None else {}
    lines = []
    if refusal is not None and refusal.root_name in options.budget:
        lines.append(_how_to_raise(refusal.root_name, refusal.exceeded_limit))
    elif run.exceeded_limit == "root_budget":
        flags |= _higher_limits(receipt)
    words = [*_without(flags, sys.argv[1:]), *(word for pair in flags.items() for word in pair)]
    words += [] if options.resume else ["--resume"]
    return [*lines, f"To carry on: {_command_line(words)}"]


def _command_line(words: list[str]) -> str:
    return escape_controls(shlex.join(["adk-runctx", *words]))


def _how_to_raise(shared_budget: str, exceeded_limit: str | None) -> str:
    """Return the command that raises a shared budget. Other jobs' needs are unknown, hence `N`."""
    flag = "--max-total-calls" if exceeded_limit == "max_model_calls" else "--max-total-tokens"
    words = [shared_budget, flag, "N"]
    if shared_budget.startswith("-"):
        words = [flag, "N", "--", shared_budget]
    command = _command_line(["budget", "set", *words]).replace("\n", r"\n")
    return f"To raise the shared budget: {command}"


def _higher_limits(receipt: Receipt) -> dict[str, str]:
    """Return the flags that must be raised, since a job's limits count all of its runs."""
    limits, spent, need = receipt.root_limits, receipt.root, receipt.next_candidate
    higher = {}
    for flag, limit, used, more in (
        ("--max-total-calls", limits.max_total_calls, spent.started_calls, need and need.calls),
        ("--max-total-tokens", limits.max_total_tokens, spent.charged_tokens, need and need.tokens),
    ):
        enough = used + (more or used or 1)
        if limits.hard and flag == "--max-total-tokens":  # Its last request needs room too.
            enough = max(enough, limit or 0) + spent.reserved_tokens + _ROOM_FOR_A_RESERVATION
        if limit is not None and limit < enough:
            higher[flag] = str(enough)
    return higher


def _without(flags: dict[str, str], arguments: list[str]) -> list[str]:
    """Remove these flags and their values from a command line."""
    kept, words = [], iter(arguments)
    for word in words:
        name, has_value, _ = word.partition("=")
        if name.replace("_", "-") not in flags:
            kept.append(word)
        elif not has_value:
            next(words, None)
    return kept
