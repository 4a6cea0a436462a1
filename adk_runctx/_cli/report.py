"""Reads back what a job spent and found, and prints it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct

from .._core.values import RunStatus, UsageCoverage
from .._jobs import formats
from .._jobs.accounts import History
from .._jobs.journal import read_journal
from .._jobs.reading import BadInput, read_json
from .._jobs.receipt import CaseRow, EarlierRuns, Receipt, Savings
from .._jobs.spend import SpendRow, total
from .._jobs.standing import Standing, read_standing, score_of
from .._jobs.terminal import note, one_line, score_text

_IDS_SHOWN = 20


class Findings(Struct, frozen=True, kw_only=True):
    baseline_score: float | None
    best_score: float | None
    score_basis: str
    cases: tuple[CaseRow, ...]
    notes: tuple[str, ...]


class Report(Struct, frozen=True, kw_only=True):
    source: Literal["receipt", "journal"]
    run_status: RunStatus | None
    why: str
    usage_coverage: UsageCoverage | None
    spend: tuple[SpendRow, ...]
    total: SpendRow
    tokens_at_most: int | None
    retries: int
    judge_calls_saved: Savings
    earlier_runs: EarlierRuns
    findings: Findings | None
    """`None` if the folder does not have the scores of single cases."""


def read_report(folder: Path) -> Report:
    receipt, journal = folder / formats.RECEIPT, folder / formats.JOURNAL
    if receipt.exists():
        try:
            return report_of(formats.convert(read_json(receipt), Receipt, str(receipt)))
        except BadInput as problem:
            if isinstance(problem, formats.NewerFormat) or not journal.exists():
                raise
            note(f"warning: {problem}; reading the journal instead")
    if not journal.exists():
        raise BadInput(f"{folder} holds neither {formats.RECEIPT} nor {formats.JOURNAL}")
    return _from_journal(journal, readable_standing(folder))


def readable_standing(folder: Path) -> Standing | None:
    """The spend can be reported without it."""
    try:
        return read_standing(folder)
    except BadInput as problem:
        note(f"warning: {problem}")
        return None


def report_of(receipt: Receipt) -> Report:
    findings = Findings(
        baseline_score=receipt.baseline_score,
        best_score=receipt.best_score,
        score_basis=receipt.score_basis,
        cases=receipt.cases,
        notes=receipt.notes,
    )
    return Report(
        source="receipt",
        run_status=receipt.run.run_status,
        why=receipt.why,
        usage_coverage=receipt.usage_coverage,
        spend=receipt.spend,
        total=total(receipt.spend),
        tokens_at_most=receipt.tokens_at_most,
        retries=receipt.retries,
        judge_calls_saved=receipt.judge_calls_saved,
        earlier_runs=receipt.earlier_runs,
        findings=findings if receipt.cases else None,
    )


def _from_journal(path: Path, standing: Standing | None) -> Report:
    torn = f"warning: the last line of {path} is incomplete, and was left out"
    history = History(read_journal(path, on_torn_end=lambda: note(torn)))
    ending, rows = history.ending, history.spend.rows()
    no_ending = "no ending is recorded, so the run was killed or is still going"
    return Report(
        source="journal",
        run_status=ending.run_status if ending else None,
        why=ending.why if ending else no_ending,
        usage_coverage=history.spend.coverage(),
        spend=rows,
        total=total(rows),
        tokens_at_most=history.tokens_at_most if history.runs else None,  # as an older receipt has
        retries=history.retries,
        judge_calls_saved=history.savings,
        earlier_runs=history.earlier_runs,
        findings=None if standing is None else _findings_in(standing),
    )


def _findings_in(standing: Standing) -> Findings:
    return Findings(
        baseline_score=score_of(standing.seed),
        best_score=score_of(standing.best),
        score_basis=standing.score_basis,
        cases=standing.case_rows(),
        notes=tuple(standing.notes()),
    )


def render(report: Report) -> str:
    table = [("stage", "model", "calls", "tokens")] + [
        (
            one_line(row.stage),
            "?" if row.model is None else one_line(row.model),
            f"{row.started_calls:,}",
            f"{row.charged_tokens:,}",
        )
        for row in (*report.spend, report.total)
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>>", widths, strict=True)
        )
        for row in table
    ]
    ending = f"Ended: {report.run_status or 'unknown'} ({one_line(report.why)})"
    found = [] if report.findings is None else list(_findings(report.findings))
    closing = [*_about_the_spend(report), f"Coverage: {_coverage(report)}", ending]
    return "\n\n".join("\n".join(part) for part in (found, lines, closing) if part)


def _findings(found: Findings) -> Iterator[str]:
    if found.best_score is not None:
        scores = f"{score_text(found.baseline_score)} -> {score_text(found.best_score)}"
        on = "on training batches" if found.score_basis == "training_batch" else "on average"
        yield f"Cases: {len(found.cases):,}, {scores} {on}"
    for label, ids in (
        ("better", [case.id for case in found.cases if case.change > 0]),
        ("worse", [case.id for case in found.cases if case.change < 0]),
        ("errored", [f"{case.id} ({case.error})" for case in found.cases if case.error]),
    ):
        if ids:
            yield f"  {len(ids):,} {label}: {_some_of(ids)}"
    for text in found.notes:
        yield f"Note: {one_line(text)}"


def _some_of(ids: Sequence[str]) -> str:
    more = f", and {len(ids) - _IDS_SHOWN:,} more" if len(ids) > _IDS_SHOWN else ""
    return ", ".join(one_line(each, limit=100) for each in ids[:_IDS_SHOWN]) + more


def _about_the_spend(report: Report) -> Iterator[str]:
    earlier, saved = report.earlier_runs, report.judge_calls_saved
    if earlier.calls:
        yield f"Earlier runs: {earlier.calls:,} of these calls and {earlier.tokens:,} of the tokens"
    if saved != Savings():
        yield (
            f"Judge calls saved: {saved.by_stopping_early:,} by stopping votes early, "
            f"{saved.by_reuse:,} by reusing verdicts"
        )
    if report.retries:
        yield f"Retries: {report.retries:,}"


def _coverage(report: Report) -> str:
    calls = report.total
    if report.usage_coverage is None:
        return "no calls"
    if report.usage_coverage is UsageCoverage.VERIFIED:
        return "verified (every call reported its total)"
    unknown = calls.unverified_calls + calls.started_calls - calls.settled_calls
    most = report.tokens_at_most
    return (
        f"{report.usage_coverage} ({unknown:,} of {calls.started_calls:,} calls "
        "gave no final total, so the true spend may be higher"
        + (")" if most is None else f", up to {most:,} tokens)")
    )
