"""What a job's command prints at the end of a run, with the commands that it suggests."""

import json
import os
import shlex
import sys
from collections.abc import Collection
from pathlib import Path

from .._api.options import Options
from .._api.running import Outcome
from .._cases.loading import metrics_file_of, plan_of
from .._core.candidates import normalized
from .._core.errors import (
    OptimizationBudgetExceeded,
    RootBudgetExceeded,
    causes,
    refusal_in,
)
from .._core.metric_failed import MetricFailed
from .._core.values import RunStatus
from .._folder import formats
from .._folder.best_files import BESIDE_AN_EDIT
from .._record.receipt import Estimate, Receipt
from .._record.verdict import has_lost_its_test
from .._report import diffs
from .._report.outlook import cost_text
from .._report.summary import Summary
from .._report.text import as_text, case_lines, overview
from .._runtime.terminal import escape_controls, one_line, table

_ROOM_FOR_A_RESERVATION = 40_000
_FLAGS_OF_CASES = ("--metric", "--rubric", "--column", "--judge-model")


def is_judged(outcome: Outcome) -> bool:
    """Whether the gates decide how the command ends."""
    has_ended_well = isinstance(outcome.stop, OptimizationBudgetExceeded | None)
    done = outcome.result
    return has_ended_well and bool(
        getattr(done, "passed", None) or getattr(done, "failed_gates", ())
    )


def outcome_lines(outcome: Outcome, options: Options, folder: str) -> list[str]:
    from .._job.results import summary_of

    plan, done, stop = outcome
    if options.dry_run:
        return plan.lines()
    errors = causes(stop) if stop else ()
    failed_metrics = [error for error in errors if isinstance(error, MetricFailed)]
    for error in failed_metrics:
        print(escape_controls(error.traceback), file=sys.stderr)
    if done is None:
        return [f"No estimate: {stop}"]
    if isinstance(done, Estimate):
        has_a_judge = bool(plan_of(plan.project).judge_models)
        with_the_test = ", with its test" if plan.project.test_sampler else ""
        return [
            "Estimated cost" + (", if no verdict is reused:" if has_a_judge else ":"),
            f"  to score the seed:      {cost_text(done.seed)}",
            f"  for one more candidate: {cost_text(done.candidate)}",
            f"  for the whole search:   {cost_text(done.whole)}{with_the_test}",
            f"Files: {one_line(folder)}",
        ]
    refusal = refusal_in(stop) if stop else None
    config = metrics_file_of(plan.project)
    summary = summary_of(done)
    resume = _how_to_resume(
        done.receipt, options, folder, refusal, needs_a_fix=bool(failed_metrics)
    )
    lines = _result_lines(summary, options, folder, config, resume)
    if options.print_detailed_results:
        details = getattr(getattr(done, "result", None), "gepa_result", None)
        lines += ["", json.dumps(details, indent=2, default=repr)]
    return lines + summary.gate_lines * is_judged(outcome)


def _result_lines(
    summary: Summary,
    options: Options,
    folder: str,
    metrics_file: Path | None,
    resume: dict[str, str],
) -> list[str]:
    """Return the overview, the diff, and then where to look and what to run next."""
    diff = [
        escape_controls(line) for line in diffs.as_text(summary.diff or {}, *summary.side_names)
    ]
    steps = {}
    if (record := summary.record) and record.has_a_result and not record.is_a_comparison:
        name = formats.BEST_PROMPT if record.target_spec.is_root_only else formats.BEST_PROMPTS
        name += BESIDE_AN_EDIT * (name in record.edited_files)
        steps["Prompt"] = escape_controls(str(Path(folder, name)))
        if has_lost_its_test(record):
            number = str(record.number_of(record.best))
            steps["Tested"] = _command_line(["show", folder, "--candidate", number])
    steps["Details"] = _command_line(["report", folder, "--html", "report.html", "--answers"])
    if summary.has_note("untested"):
        steps["To test"] = _how_to_test(options, folder)
        beside = f", and must be beside {metrics_file}" if metrics_file else ""
        steps[""] = escape_controls(f"(NEW_CASES stands for a file of new cases{beside})")
    steps |= resume
    failing = case_lines(summary) if summary.totals.is_an_eval else []
    failing = failing and ["Cases", *failing]
    return [as_text([*overview(summary), failing, diff, table(list(steps.items()), "<<")])]


def _how_to_test(options: Options, folder: str) -> str:
    """Return the comparison that would test the winner on new cases."""
    words = ["compare", options.agent]
    if options.cases is None:
        words += ["--sampler-config-file-path", str(options.sampler_config_file_path)]
    words += ["--eval-set" if options.cases is None else "--cases", "NEW_CASES"]
    words += ["--prompts", folder, *_partition(_FLAGS_OF_CASES)[0]]
    words += [] if options.prompts is None else ["--baseline-prompts", str(options.prompts)]
    words += [word for name in dict.fromkeys(options.budget) for word in ("--budget", name)]
    return _command_line(words)


def _how_to_resume(
    receipt: Receipt,
    options: Options,
    folder: str,
    refusal: RootBudgetExceeded | None,
    *,
    needs_a_fix: bool,
) -> dict[str, str]:
    """After a stop, return the commands that resume under high enough limits, by label."""
    run = receipt.run
    if run.run_status is RunStatus.COMPLETED:
        return {}
    flags = {"--output-dir": folder} if options.output_dir is None else {}
    steps = {}
    if refusal is not None and refusal.root_name in options.budget:
        steps["To raise the budget"] = _how_to_raise(refusal.root_name, refusal.exceeded_limit)
    elif run.exceeded_limit == "root_budget":
        flags |= _higher_limits(receipt)
    if "\r" in options.guidance:  # Its line ends make no difference, and these are easier to read.
        flags["--guidance"] = normalized(options.guidance)
    words = [*_partition(flags)[1], *(word for pair in flags.items() for word in pair)]
    words += [] if options.resume else ["--resume"]
    if needs_a_fix and "--allow-changed-code" not in words:
        words.append("--allow-changed-code")
    return steps | {"To resume": _command_line(words)}


def _command_line(words: list[str]) -> str:
    """Quote the words for a POSIX shell, which `printf` lets us do with no control character."""

    def printable(character: str) -> str:
        if escape_controls(character) == character:
            return character
        octal = "".join(f"\\{byte:03o}" for byte in os.fsencode(character))
        return f"'\"$(printf '{octal}')\"'"

    return "".join(map(printable, shlex.join(["adk-runctx", *words])))


def _how_to_raise(shared_budget: str, exceeded_limit: str | None) -> str:
    """Return the command that raises a shared budget. Other jobs' needs are unknown, hence `N`."""
    flag = "--max-total-calls" if exceeded_limit == "max_model_calls" else "--max-total-tokens"
    words = [shared_budget, flag, "N"]
    if shared_budget.startswith("-"):
        words = [flag, "N", "--", shared_budget]
    return _command_line(["budget", "set", *words]).replace("\n", r"\n")


def _higher_limits(receipt: Receipt) -> dict[str, str]:
    """Return the flags that must be raised, since a job's limits count all of its runs."""
    limits, spent, need = receipt.root_limits, receipt.root, receipt.next_candidate
    higher, tokens = {}, spent.charged_tokens + spent.reserved_tokens
    for flag, limit, used, more in (
        ("--max-total-calls", limits.max_total_calls, spent.started_calls, need and need.calls),
        ("--max-total-tokens", limits.max_total_tokens, tokens, need and need.tokens),
    ):
        enough = used + (more or used or 1)
        if limits.hard and flag == "--max-total-tokens":  # Its last request needs room too.
            enough = max(enough, (limit or 0) + spent.reserved_tokens) + _ROOM_FOR_A_RESERVATION
        if limit is not None and limit < enough:
            higher[flag] = str(enough)
    return higher


def _partition(flags: Collection[str]) -> tuple[list[str], list[str]]:
    """Split this run's arguments into these flags with their values, and all the others."""
    chosen, others, words = [], [], iter(sys.argv[1:])
    for word in words:
        name, has_value, _ = word.partition("=")
        if name.replace("_", "-") in flags:
            chosen += [word] if has_value else [word, next(words, "")]
        else:
            others.append(word)
    return chosen, others
