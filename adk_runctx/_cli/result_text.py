"""What `optimize` and `compare` print of a result or an estimate."""

from __future__ import annotations

import shlex
import sys

from google.adk.workflow import BaseNode

from .._adk.prompts import prompts_of
from .._core.errors import RootBudgetExceeded
from .._core.values import RunStatus
from .._jobs.findings import MAY_BE_CHANCE
from .._jobs.receipt import COMPARE, Estimate, Receipt
from .._jobs.reporting.case_groups import case_groups
from .._jobs.reporting.diffs import as_text, diff_of
from .._jobs.reporting.outlook import cost_text
from .._jobs.reporting.report import score_line
from .._jobs.terminal import escape_controls, one_line
from .options import Options

_ROOM_FOR_A_RESERVATION = 40_000
_IN_A_FEW_WORDS = {
    "better": "That is better, by more than chance is likely to explain.",
    "worse": "That is worse, by more than chance is likely to explain.",
    "unclear": "That is unclear: chance could explain it.",
    None: "That is untested: it may be chance.",
}


def render(seed: BaseNode, best: BaseNode, receipt: Receipt) -> str:
    """The report that follows gives the verdict in full."""
    is_a_comparison = receipt.optimizer == COMPARE
    lines = [f"Score: {score_line(receipt)}"]
    if receipt.gain or MAY_BE_CHANCE in receipt.notes:
        lines.append(_IN_A_FEW_WORDS[receipt.gain.verdict if receipt.gain else None])
    if receipt.gain and receipt.gain.verdict == "better":
        worse = case_groups(receipt.cases, None).get("worse", ())
        lines += [f"Even so, {len(worse):,} of the cases got worse."] if worse else []
    diff = diff_of(prompts_of(seed), prompts_of(best), is_a_comparison=is_a_comparison)
    unchanged = "the same prompts" if is_a_comparison else "no improvement"
    unchanged += " (nothing was scored)" if receipt.best_score is None else ""
    return "\n".join([*lines, "", escape_controls(as_text(diff)) or unchanged])


def how_to_settle_it(receipt: Receipt, options: Options, folder: str) -> list[str]:
    """If the rise may be chance, return the command that would test it."""
    if MAY_BE_CHANCE not in receipt.notes:
        return []
    words = ["adk-runctx", "compare", options.agent_dir_as_given]
    words += ["--sampler-config-file-path", str(options.sampler_config_file_path)]
    words += [] if options.prompts is None else ["--baseline-prompts", str(options.prompts)]
    words += [word for name in dict.fromkeys(options.budget) for word in ("--budget", name)]
    words += ["--prompts", folder, "--eval-set", "NEW_CASES"]
    return [f"To test the gain: {escape_controls(shlex.join(words))}"]


def render_estimate(estimate: Estimate) -> str:
    return "\n".join(
        [
            "Estimated cost, if no verdict is reused:",
            f"  to score the seed:      {cost_text(estimate.seed)}",
            f"  for one more candidate: {cost_text(estimate.candidate)}",
            f"  for the whole search:   {cost_text(estimate.whole)}",
        ]
    )


def how_to_carry_on(
    receipt: Receipt, options: Options, folder: str, refusal: RootBudgetExceeded | None
) -> list[str]:
    """After any stop, return the lines that say how to go on."""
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
    command = shlex.join(["adk-runctx", *words, *([] if options.resume else ["--resume"])])
    return [*lines, f"To carry on: {escape_controls(command)}"]


def _how_to_raise(shared_budget: str, exceeded_limit: str | None) -> str:
    """It gives no figure, since what the other jobs will need is not known."""
    flag = "--max-total-calls" if exceeded_limit == "max_model_calls" else "--max-total-tokens"
    words = [shared_budget, flag, "N"]
    if shared_budget.startswith("-"):
        words = [flag, "N", "--", shared_budget]
    command = escape_controls(shlex.join(["adk-runctx", "budget", "set", *words])).replace(
        "\n", r"\n"
    )
    return f"To raise the shared budget: {command}"


def _higher_limits(receipt: Receipt) -> dict[str, str]:
    """The job's limits count all its runs, so the same ones would stop it again at once."""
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
    kept, words = [], iter(arguments)
    for word in words:
        name, has_value, _ = word.partition("=")
        if name.replace("_", "-") not in flags:
            kept.append(word)
        elif not has_value:
            next(words, None)
    return kept


def files_line(folder: str) -> str:
    return f"Files: {one_line(folder)}"
