"""Words what a job has spent, and why it ended."""

from collections.abc import Iterator
from typing import Literal

from msgspec import convert, structs

from .._core.values import RunStatus, UsageCoverage
from .._folder.history import History, SpendTotals
from .._record.receipt import COMPARE, EVAL, Receipt, RootLimits
from .._record.record import JobRecord
from .._record.spend import SpendRow, total
from .._runtime.terminal import counted

_NO_ENDING = "the run was killed, or is still going"
_ENDINGS = {None: "unfinished", RunStatus.BUDGET_EXCEEDED: "stopped at a limit"}


class Totals(SpendTotals, frozen=True, kw_only=True):
    """How a job ended and what it spent. These are the top-level keys of `report --json`."""

    source: Literal["receipt", "journal"]
    run_status: RunStatus | None
    why: str
    total: SpendRow
    is_a_comparison: bool
    is_an_eval: bool


def totals_of(outcome: Receipt | History, record: JobRecord | None) -> Totals:
    if isinstance(outcome, Receipt):
        spent = convert(outcome, SpendTotals, from_attributes=True)
        status, why = outcome.run.run_status, outcome.why
        kind: str | None = outcome.optimizer
    else:
        spent, ending = outcome.totals(), outcome.ending
        status, why = (ending.run_status, ending.why) if ending else (None, _NO_ENDING)
        if status is RunStatus.COMPLETED and outcome.has_only_estimates:
            status, why = None, f"{why}, so the search is unfinished"
        if not outcome.runs:
            spent = structs.replace(spent, tokens_at_most=None)
        kind = (
            (EVAL if record.is_an_eval else COMPARE) if record and record.is_a_comparison else None
        )
    return Totals(
        source="receipt" if isinstance(outcome, Receipt) else "journal",
        run_status=status,
        why=why,
        total=total(spent.spend),
        is_a_comparison=kind == COMPARE,
        is_an_eval=kind == EVAL,
        **structs.asdict(spent),
    )


def ending_of(totals: Totals, limits: RootLimits | None, estimated: int) -> dict[str, str]:
    def of(used: int, limit: int | None, unit: str) -> str:
        return counted(used, unit) if limit is None else f"{used:,} of {counted(limit, unit)}"

    calls = of(totals.total.started_calls, limits.max_total_calls if limits else None, "call")
    tokens = of(totals.total.charged_tokens, limits.max_total_tokens if limits else None, "token")
    spent = f"{calls}, {tokens}"
    if estimated:
        spent += f", and about {estimated:,} that were not reported"
    if totals.usage_coverage not in (None, UsageCoverage.VERIFIED):
        spent += f"; coverage is {_coverage(totals)}"
    status = _ENDINGS.get(totals.run_status, totals.run_status)
    return {"Spent": spent, "Ended": f"{status} ({totals.why})"}


def spend_lines_of(totals: Totals) -> Iterator[str]:
    earlier, saved = totals.earlier_runs, totals.judge_calls_saved
    if earlier.calls:
        yield f"Earlier runs: {earlier.calls:,} of these calls and {earlier.tokens:,} of the tokens"
    if saved.by_stopping_early or saved.by_reuse:
        yield (
            f"Judge calls saved: {saved.by_stopping_early:,} by stopping votes early, "
            f"{saved.by_reuse:,} by reusing verdicts"
        )
    if saved.metrics_skipped:
        yield f"Metrics skipped on cases that had failed: {saved.metrics_skipped:,}"
    if totals.retries:
        yield f"Retries: {totals.retries:,}"
    if totals.why == _NO_ENDING:
        yield "The unfinished run's retries and saved judge calls are not counted."
    yield f"Coverage: {_coverage(totals)}"


def _coverage(totals: Totals) -> str:
    calls = totals.total
    if totals.usage_coverage is None:
        return "no calls"
    if totals.usage_coverage is UsageCoverage.VERIFIED:
        return "verified (every call reported its total)"
    unknown = calls.unverified_calls + calls.started_calls - calls.settled_calls
    most = totals.tokens_at_most
    return (
        f"{totals.usage_coverage} ({unknown:,} of {counted(calls.started_calls, 'call')} "
        "gave no final total, so the true spend may be higher"
        + (")" if most is None else f", up to {most:,} tokens)")
    )
