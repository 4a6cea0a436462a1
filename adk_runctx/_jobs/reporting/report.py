"""The one summary of a job, which the text, the page and the JSON all show."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct, convert, structs

from ..._core.errors import BadInput
from ..._core.values import RunStatus, UsageCoverage
from ..findings import Findings, findings_of
from ..receipt import COMPARE, EarlierRuns, Receipt, Savings
from ..record import Record, Title
from ..spend import SpendRow, total
from ..storage import formats
from ..storage.history import History
from ..storage.journal import read_journal
from ..storage.scores_file import read_record
from ..terminal import print_note, score_text, signed
from ..text_files import read_json
from .case_groups import ListedCase, case_groups
from .outlook import outlook

_NO_ENDING = (
    "no ending is recorded, so the search is unfinished: the run was killed or is still going, "
    "and its retries and saved judge calls are missing from the counts"
)


class Details(Findings, frozen=True, kw_only=True):
    """The findings, and what the record adds to them."""

    title: Title
    case_groups: dict[str, list[ListedCase]]
    outlook: tuple[str, ...]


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
    findings: Details | None
    """`None` if no score is recorded."""
    is_a_comparison: bool


def read_report(folder: Path) -> Report:
    return read_report_and_record(folder)[0]


def read_report_and_record(folder: Path) -> tuple[Report, Record | None]:
    record = _readable_record(folder)
    receipt, journal = folder / formats.RECEIPT, folder / formats.JOURNAL
    if receipt.exists():
        try:
            stored = formats.convert(read_json(receipt), Receipt, str(receipt))
            return report_of(stored, record), record
        except BadInput as problem:
            if isinstance(problem, formats.NewerFormat) or not journal.exists():
                raise
            print_note(f"warning: {problem}; reading the journal instead")
    if not journal.exists():
        raise BadInput(f"{folder} holds neither {formats.RECEIPT} nor {formats.JOURNAL}")
    return _from_journal(journal, record), record


def _readable_record(folder: Path) -> Record | None:
    """The spend can be reported without it."""
    try:
        return read_record(folder)
    except BadInput as problem:
        print_note(f"warning: {problem}")
        return None


def report_of(receipt: Receipt, record: Record | None) -> Report:
    findings = _details(convert(receipt, Findings, from_attributes=True), record)
    if findings.title == Title():  # an older folder
        started_at = min((event.start_time for event in receipt.run.events), default=None)
        findings = structs.replace(findings, title=Title(None, receipt.optimizer, started_at))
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
        findings=findings if receipt.cases or receipt.best_score is not None else None,
        is_a_comparison=receipt.optimizer == COMPARE,
    )


def _from_journal(path: Path, record: Record | None) -> Report:
    torn = f"warning: the last line of {path} is incomplete, and was left out"
    history = History(read_journal(path, on_torn_end=lambda: print_note(torn)))
    ending, rows = history.ending, history.spend.rows()
    status, why = (ending.run_status, ending.why) if ending else (None, _NO_ENDING)
    if status is RunStatus.COMPLETED and history.has_only_estimates:
        status, why = None, f"{why}, so the search is unfinished"
    return Report(
        source="journal",
        run_status=status,
        why=why,
        usage_coverage=history.spend.coverage(),
        spend=rows,
        total=total(rows),
        tokens_at_most=history.tokens_at_most if history.runs else None,  # as an older receipt has
        retries=history.retries,
        judge_calls_saved=history.savings,
        earlier_runs=history.earlier_runs,
        findings=None if record is None else _details(findings_of(record, history), record),
        is_a_comparison=record is not None and record.is_a_comparison,
    )


def _details(found: Findings, record: Record | None) -> Details:
    return Details(
        **structs.asdict(found),
        title=record.title if record else Title(),
        case_groups=case_groups(found.cases, record),
        outlook=tuple(outlook(found, record)) if record else (),
    )


def score_line(found: Findings | Receipt, arrow: str = "->") -> str:
    """From the seed's score to the best, and what they were measured on unless it is validation."""
    scores = f"{score_text(found.baseline_score)} {arrow} {score_text(found.best_score)}"
    if found.score_basis == "training_batch":
        return f"{score_text(found.validation_score)} on validation; {scores} on training batches"
    return f"{scores} on the training cases" if found.score_basis == "training" else scores


def verdict_line(found: Findings | Receipt) -> str:
    """Say how large the gain is, how far it could be off, and whether chance could explain it."""
    if (gain := found.gain) is None:
        if found.best_score is None or found.baseline_score is None:
            return "Verdict: none, as there are no two scores to compare."
        if found.best_score <= found.baseline_score:
            return "Verdict: no gain. No prompt scored higher than the seed."
        if not found.candidates:
            return "Verdict: none, as an older adk-runctx wrote this. The rise may be chance."
        return "Verdict: none. The rise was not tested on separate cases, and may be chance."
    cases = f"{gain.cases:,} case{'s' * (gain.cases > 1)}"
    chance = "could explain it" if gain.verdict == "unclear" else "is unlikely to explain it"
    return (
        f"Verdict: {gain.verdict}. The difference is {signed(gain.difference)} on {cases}, and the "
        f"true one could be from {signed(gain.low)} to {signed(gain.high)}. Chance {chance}."
    )


def sentences_on_the_spend(report: Report) -> Iterator[str]:
    earlier, saved = report.earlier_runs, report.judge_calls_saved
    if earlier.calls:
        yield f"Earlier runs: {earlier.calls:,} of these calls and {earlier.tokens:,} of the tokens"
    if saved.by_stopping_early or saved.by_reuse:
        yield (
            f"Judge calls saved: {saved.by_stopping_early:,} by stopping votes early, "
            f"{saved.by_reuse:,} by reusing verdicts"
        )
    if saved.metrics_skipped:
        yield f"Metrics skipped on cases that had failed: {saved.metrics_skipped:,}"
    if report.retries:
        yield f"Retries: {report.retries:,}"
    yield f"Coverage: {_coverage(report)}"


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
