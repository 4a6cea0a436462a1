"""Turns a job's receipt and record into the `Summary` that the text, the page and the JSON show.

Every sentence of a result is worded here or in `notes`. The three outputs only lay them out.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct, convert, structs

from ..._core.candidates import Prompts, Purpose
from ..._core.errors import BadInput
from ..._core.values import RunStatus, UsageCoverage
from ..findings import Findings, findings_of
from ..legacy import files as legacy
from ..notes import Note, notes_on
from ..receipt import COMPARE, Cost, Receipt
from ..record import JobRecord, Title
from ..spend import SpendRow, total
from ..storage import formats
from ..storage.history import History, SpendTotals
from ..storage.journal import read_journal
from ..storage.scores_file import read_record
from ..terminal import print_note, score_text, signed
from ..text_files import read_json
from .case_groups import ListedCase, case_groups
from .diffs import DiffLine, diff_of

_NO_ENDING = (
    "no ending is recorded, so the search is unfinished: the run was killed or is still going, "
    "and its retries and saved judge calls are missing from the counts"
)
_SHORT_VERDICTS = {
    "better": "That is better, by more than chance is likely to explain.",
    "worse": "That is worse, by more than chance is likely to explain.",
    "unclear": "That is unclear: chance could explain it.",
}


class Totals(SpendTotals, frozen=True, kw_only=True):
    """How a job ended and what it spent. These are the top-level keys of `report --json`."""

    source: Literal["receipt", "journal"]
    run_status: RunStatus | None
    why: str
    total: SpendRow
    is_a_comparison: bool


class Summary(Struct, frozen=True, kw_only=True):
    """All that is shown of a job."""

    totals: Totals
    spend_lines: list[str]
    title: Title
    record: JobRecord | None
    """For the answers and the chart, which are looked up only if they are shown."""
    best_prompts: dict[str, str]
    """By the heading that each is shown under."""
    diff: list[DiffLine] | None
    """`None` if the seed's prompts are not recorded."""

    # The rest is empty if no score is recorded.
    findings: Findings | None = None
    score_line: str = "none -> none"
    short_verdict: list[str] = []
    verdict: str = ""
    notes: list[Note] = []
    case_groups: dict[str, list[ListedCase]] = {}
    outlook: list[str] = []
    """Facts on whether more budget would help, and on what the best prompt costs to run."""

    def has_note(self, code: str) -> bool:
        return any(note.code == code for note in self.notes)


def summarize(
    outcome: Receipt | History, record: JobRecord | None, folder: Path | None = None
) -> Summary:
    """Summarize a job from its receipt or, if it was killed, from its journal's history."""
    totals, title = _totals(outcome, record), Title()
    if isinstance(outcome, Receipt):
        title = legacy.title_from(outcome)
        has_scores = outcome.cases or outcome.best_score is not None
        found = convert(outcome, Findings, from_attributes=True) if has_scores else None
    else:
        found = findings_of(record, totals.spend) if record else None
    summary = Summary(
        totals=totals,
        spend_lines=list(_spend_lines(totals)),
        title=record.title if record and record.title != Title() else title,
        record=record,
        best_prompts=_best_prompts(record, folder),
        diff=_diff(record),
    )
    if found is None:
        return summary
    notes, groups = _coded_notes(found, record, totals), case_groups(found.cases, record)
    return structs.replace(
        summary,
        findings=found,
        score_line=_score_line(found),
        short_verdict=list(_short_verdict(found, notes, len(groups.get("worse", ())))),
        verdict=_verdict(found),
        notes=notes,
        case_groups=groups,
        outlook=list(_outlook(found, record)) if record else [],
    )


def read_summary(folder: Path) -> Summary:
    """Summarize a job's folder. A damaged file is skipped, with a warning, if another can serve."""
    try:
        record = read_record(folder)
    except BadInput as problem:
        print_note(f"warning: {problem}")
        record = None
    receipt, journal = folder / formats.RECEIPT, folder / formats.JOURNAL
    if receipt.exists():
        try:
            stored = formats.convert(read_json(receipt), Receipt, str(receipt))
            return summarize(stored, record, folder)
        except BadInput as problem:
            if isinstance(problem, formats.NewerFormat) or not journal.exists():
                raise
            print_note(f"warning: {problem}; reading the journal instead")
    if not journal.exists():
        raise BadInput(f"{folder} holds neither {formats.RECEIPT} nor {formats.JOURNAL}")
    torn = f"warning: the last line of {journal} is incomplete, and was left out"
    history = History(read_journal(journal, on_torn_end=lambda: print_note(torn)))
    if record is not None:
        record.killed_runs = history.killed_runs
    return summarize(history, record, folder)


def _totals(outcome: Receipt | History, record: JobRecord | None) -> Totals:
    if isinstance(outcome, Receipt):
        spent = convert(outcome, SpendTotals, from_attributes=True)
        status, why = outcome.run.run_status, outcome.why
        is_a_comparison = outcome.optimizer == COMPARE
    else:
        spent, ending = outcome.totals(), outcome.ending
        status, why = (ending.run_status, ending.why) if ending else (None, _NO_ENDING)
        if status is RunStatus.COMPLETED and outcome.has_only_estimates:
            status, why = None, f"{why}, so the search is unfinished"
        if not outcome.runs:
            spent = structs.replace(spent, tokens_at_most=None)
        is_a_comparison = record is not None and record.is_a_comparison
    return Totals(
        source="receipt" if isinstance(outcome, Receipt) else "journal",
        run_status=status,
        why=why,
        total=total(spent.spend),
        is_a_comparison=is_a_comparison,
        **structs.asdict(spent),
    )


def _coded_notes(found: Findings, record: JobRecord | None, totals: Totals) -> list[Note]:
    """A receipt stores only the text of its notes, so look their codes up in the record."""
    known = notes_on(record, found.gain, totals.spend) if record else ()
    codes = {note.text: note.code for note in known}
    return [Note(codes.get(text, "other"), text) for text in found.notes]


def _diff(record: JobRecord | None) -> list[DiffLine] | None:
    if record is None or not record.has_a_result:
        return None
    return diff_of(record.seed_prompts, record.best_prompts, is_a_comparison=record.is_a_comparison)


def _best_prompts(record: JobRecord | None, folder: Path | None) -> dict[str, str]:
    if record is None:
        prompt = legacy.best_prompt_in(folder) if folder else None
        return {} if prompt is None else {"The best prompt": prompt}
    if record.is_a_comparison or not record.has_a_result:
        return {}
    if record.target_spec.is_root_only:
        return {"The best prompt": record.best_prompts.prompt}
    return {f"The best prompt of {name}": text for name, text in record.best_instructions().items()}


def _score_line(found: Findings) -> str:
    """Give the seed's score and the best, and name the cases unless they are for validation."""
    scores = f"{score_text(found.baseline_score)} -> {score_text(found.best_score)}"
    if found.score_basis == "training_batch":
        return f"{score_text(found.validation_score)} on validation; {scores} on training batches"
    return f"{scores} on the training cases" if found.score_basis == "training" else scores


def _short_verdict(found: Findings, notes: list[Note], worse_cases: int) -> Iterator[str]:
    if found.gain:
        yield _SHORT_VERDICTS[found.gain.verdict]
        if found.gain.verdict == "better" and worse_cases:
            yield f"Even so, {worse_cases:,} of the cases got worse."
    elif any(note.code == "untested" for note in notes):
        yield "That is untested: it may be chance."


def _verdict(found: Findings) -> str:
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


def _outlook(found: Findings, record: JobRecord) -> Iterator[str]:
    scores = record.best.validated.cases.values()
    is_perfect = found.validation_score == 1 and all(score == 1 for score in scores)
    if not (is_perfect or record.is_a_comparison):
        yield from _on_the_proposals(found.proposals, record)
        if record.next_candidate is not None:
            yield f"The next candidate needs about {cost_text(record.next_candidate)} more."
    if record.best is record.seed:
        return
    before, after = found.agent_tokens_per_case.baseline, found.agent_tokens_per_case.best
    if before and after:
        change = f"{before:,.0f} to {after:,.0f} ({after / before - 1:+z,.0%})"
        yield f"The agent's tokens for each case went from {change}."
    old, new = _length_of(record.seed_prompts), _length_of(record.best_prompts)
    if old != new:
        yield f"The instructions went from {old:,} to {new:,} characters."


def _on_the_proposals(proposals: int | None, record: JobRecord) -> Iterator[str]:
    if record.was_cut_short:
        yield "The stop cut a proposal short, before it had its score."
    if proposals == 0:
        yield "No proposal has been tried."
    if not proposals:
        return
    tried = "1 proposal was tried" if proposals == 1 else f"{proposals:,} proposals were tried"
    if record.best is record.seed:
        yield f"{tried}, and none {'has beaten' if record.was_cut_short else 'beat'} the seed."
        return
    trials = [e.prompts for e in record.evaluations if e.purpose is Purpose.TRIAL and e.prompts]
    best = record.best_prompts.candidate
    up_to_the_best = next((n for n, each in enumerate(trials, 1) if each.candidate == best), 0)
    yield f"{tried}, {len(trials) - up_to_the_best:,} since the last gain."


def cost_text(cost: Cost) -> str:
    return f"{cost.calls:,} calls and {cost.tokens:,} tokens"


def _length_of(prompts: Prompts) -> int:
    return sum(map(len, [prompts.prompt, *prompts.skills.values(), *prompts.agents.values()]))


def _spend_lines(totals: Totals) -> Iterator[str]:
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
        f"{totals.usage_coverage} ({unknown:,} of {calls.started_calls:,} calls "
        "gave no final total, so the true spend may be higher"
        + (")" if most is None else f", up to {most:,} tokens)")
    )
