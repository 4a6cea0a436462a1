"""What `optimize` prints of a job's result or estimate."""

from __future__ import annotations

import shlex
import sys

from google.adk.workflow import BaseNode

from .._adk.prompts import prompts_of
from .._core.values import RunStatus
from .._jobs.receipt import Cost, Estimate, Receipt
from .._jobs.reporting.diffs import diff_of
from .._jobs.reporting.report import score_line
from .._jobs.terminal import inert, one_line
from .options import Options

_ROOM_FOR_A_RESERVATION = 40_000


def render(seed: BaseNode, best: BaseNode, receipt: Receipt) -> str:
    scores = f"Score: {score_line(receipt)}"
    diff = diff_of(prompts_of(seed), prompts_of(best))
    unchanged = "no improvement" + (" (nothing was scored)" if receipt.best_score is None else "")
    return f"{scores}\n\n" + (inert("\n".join(line.text for line in diff)) or unchanged)


def render_estimate(estimate: Estimate) -> str:
    return "\n".join(
        [
            "Estimated cost, if no verdict is reused:",
            f"  to score the seed:      {_cost(estimate.seed)}",
            f"  for one more candidate: {_cost(estimate.candidate)}",
            f"  for the whole search:   {_cost(estimate.whole)}",
        ]
    )


def _cost(cost: Cost) -> str:
    return f"{cost.calls:,} calls and {cost.tokens:,} tokens"


def how_to_carry_on(receipt: Receipt, options: Options, folder: str) -> list[str]:
    """After any stop, return the lines that say how to go on."""
    run, need = receipt.run, receipt.next_candidate
    if run.run_status is RunStatus.COMPLETED:
        return []
    flags = {"--output-dir": folder} if options.output_dir is None else {}
    if run.exceeded_limit == "root_budget":
        flags |= _higher_limits(receipt)
    words = [*_without(flags, sys.argv[1:]), *(word for pair in flags.items() for word in pair)]
    command = shlex.join(["adk-runctx", *words, *([] if options.resume else ["--resume"])])
    needs = [] if need is None else [f"The next candidate needs about {_cost(need)} more."]
    return [*needs, f"To carry on: {inert(command)}"]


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
