"""Turns a job's receipt and record into the `Summary` that the text, the page and the JSON show.

Every sentence of a result is worded here or in `notes`. The three outputs only lay them out.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct, convert, structs

from .._core.candidates import Prompts, Purpose
from .._core.errors import BadInput
from .._core.values import RunStatus, UsageCoverage
from .._folder import formats, migration
from .._folder.history import History, SpendTotals
from .._folder.journal import read_journal
from .._folder.scores_file import read_record
from .._record.findings import Findings, findings_of
from .._record.gain import Gain, gain_of
from .._record.notes import Note, notes_on
from .._record.receipt import COMPARE, CaseRow, Cost, Receipt, RootLimits
from .._record.record import JobRecord, TargetSpec, Title
from .._record.spend import SpendRow, total
from .._record.verdict import Reason, cases_lost_to_an_outage, has_lost_its_test, judge
from .._runtime.terminal import counted, one_line, print_note, score_text
from .case_groups import ListedCase, case_groups
from .diffs import DiffLine, diff_of

_NO_ENDING = "the run was killed, or is still going"
_ENDINGS = {None: "unfinished", RunStatus.BUDGET_EXCEEDED: "stopped at a limit"}
_BASES = {"test": "test case", "validation": "validation case", "training": "training case"}
_NOTES_IN_THE_HEADLINE = ("untested", "unfinished_cases")
_FEW_CASES = 30
_MOST_CASES_TO_SUGGEST = 10_000

Verdict = Literal["better", "worse", "unclear", "untested", "unfinished", "no_gain", "no_result"]


class Result(Struct, frozen=True, kw_only=True):
    """The scores that lead: those of the test, if the best prompt has one."""

    verdict: Verdict = "no_result"
    headline: tuple[str, ...] = ("No result: no score is recorded.",)
    """The verdict with the two scores, then the interval, and then what to make of it."""
    basis: str = "validation"
    """`test`, `comparison`, or the search's `score_basis`."""
    baseline_score: float | None = None
    best_score: float | None = None
    gain: Gain | None = None
    is_pass_or_fail: bool = False

    def score(self, score: float | None) -> str:
        if score is None or not self.is_pass_or_fail:
            return score_text(score)
        return f"{score:.1%}" if 0 < min(score, 1 - score) < 0.01 else f"{score:.0%}"

    def difference(self, value: float) -> str:
        """Format a difference of scores. One of shares is in percentage points."""
        if self.is_pass_or_fail:
            return f"{100 * value:+z.{int(0 < abs(value) < 0.01)}f}"
        return text if (text := score_text(value)).startswith("-") else f"+{text}"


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
    side_names: tuple[str, str]
    compared: dict[str, str]
    """What a comparison ran, by label."""
    whole_prompts: dict[str, str]
    """By the heading that each is shown under."""
    diff: dict[str, list[DiffLine]] | None
    """`None` if the seed's prompts are not recorded."""
    result: Result = Result()
    ending: dict[str, str]
    """What was spent and why the run ended, by label."""

    # The rest is empty if no score is recorded.
    findings: Findings | None = None
    notes: list[Note] = []
    case_groups: dict[str, list[ListedCase]] = {}
    """The cases behind `result`."""
    changes: str = ""
    """How many of them got better and worse."""
    outlook: dict[str, str] = {}
    """By label: what the best prompt costs to run, and whether more budget would help."""

    @property
    def shown_notes(self) -> list[str]:
        return [note.text for note in self.notes if note.code not in _NOTES_IN_THE_HEADLINE]

    def has_note(self, code: str) -> bool:
        return any(note.code == code for note in self.notes)


def summarize(
    outcome: Receipt | History, record: JobRecord | None, folder: Path | None = None
) -> Summary:
    """Summarize a job from its receipt or, if it was killed, from its journal's history."""
    totals, title = _totals(outcome, record), Title()
    found = findings_of(record, totals.spend) if record else None
    notes = list(notes_on(record, found.gain, totals.spend)) if record and found else []
    if isinstance(outcome, Receipt):
        title = migration.title_from(outcome)
        if not outcome.cases and outcome.best_score is None:
            found = None
        elif not (record and record.title.optimizer):  # Only the receipt has all the facts.
            found, notes = (
                convert(outcome, Findings, from_attributes=True),
                [*map(Note, outcome.notes)],
            )
    limits = outcome.root_limits if isinstance(outcome, Receipt) else None
    if isinstance(outcome, Receipt):  # What a hard limit reserves is a bound, and no estimate.
        estimated = 0 if outcome.root_limits.hard else outcome.root.reserved_tokens
    else:
        estimated = outcome.estimated_tokens
    diff = _diff(record)
    summary = Summary(
        totals=totals,
        spend_lines=list(_spend_lines(totals)),
        title=record.title if record and record.title != Title() else title,
        record=record,
        side_names=("baseline", "candidate") if totals.is_a_comparison else ("seed", "best"),
        compared=_compared(record, bool(diff)) if record and record.is_a_comparison else {},
        whole_prompts=_whole_prompts(record, folder, bool(diff)),
        diff=diff,
        ending=_ending(totals, limits, estimated),
    )
    if found is None:
        return summary
    lead, lead_record = found, record
    if record and (test := record.current_test):
        lead, lead_record = findings_of(test, ()), test
    has_two_sides = lead_record is None or lead_record.best is not lead_record.seed
    groups = case_groups(lead.cases, lead_record)
    return structs.replace(
        summary,
        findings=found,
        result=_result(lead, lead_record, totals.is_a_comparison),
        notes=notes,
        case_groups=groups,
        changes=_changes(groups) if has_two_sides else "",
        outlook=dict(_outlook(found, lead, record, totals)) if record else {},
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
            return summarize(formats.read_receipt(folder), record, folder)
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


def _diff(record: JobRecord | None) -> dict[str, list[DiffLine]] | None:
    if record is None or not record.has_a_result:
        return None
    spec = TargetSpec() if record.best is record.seed else record.target_spec
    return diff_of(record.seed_prompts, record.best_prompts, spec)


def _whole_prompts(
    record: JobRecord | None, folder: Path | None, is_changed: bool
) -> dict[str, str]:
    if record is None:
        prompt = migration.best_prompt_in(folder) if folder else None
        return {} if prompt is None else {"The best prompt": prompt}
    if not record.has_a_result:
        return {}
    seed, best = record.seed_prompts, record.best_prompts
    if record.is_a_comparison:
        first, second = record.side_names
        sides = {f"The {first}'s": seed, f"The {second}'s": best} if is_changed else {"The": seed}
        root = (record.title.agent or "") if seed.agents or best.agents else ""
        return {
            f"{whose} prompt{name and f' of {name}'}": text
            for whose, prompts in sides.items()
            for name, text in {root: prompts.prompt, **prompts.agents}.items()
            if text
        }
    which = "tested" if has_lost_its_test(record) else "best"
    if record.target_spec.is_root_only:
        return {f"The {which} prompt": best.prompt}
    return {
        f"The {'unchanged' if text == seed.agents.get(name, seed.prompt) else which} prompt "
        f"of {name}": text
        for name, text in record.target_spec.instructions_in(best).items()
    }


def _compared(record: JobRecord, is_changed: bool) -> dict[str, str]:
    """Name each side's models and prompts, the cases and the repeats."""
    rows = {}
    prompts = "", "changed prompts" if is_changed else "the same prompts"
    for side, models, words in zip(record.side_names, record.models, prompts, strict=False):
        names = [*dict.fromkeys(models.values())]
        if len(names) > 1:
            names = [f"{model} for {agent}" for agent, model in models.items()]
        rows[side.capitalize()] = ", ".join(filter(None, [*names, words]))
    cases = f"{len(record.validation_ids):,}"
    cases += f" from the set {record.set_name!r}" if record.set_name else ""
    if (repeats := record.repeats or 1) > 1:
        finished = f"{record.finished_repeats} of " * (not record.has_run_every_case)
        cases += f", {finished}{repeats} repeats finished"
    return {label: text for label, text in (rows | {"Cases": cases}).items() if text}


def _result(found: Findings, record: JobRecord | None, is_a_comparison: bool) -> Result:
    """Word the verdict on a test, a comparison, or a search that has no test."""
    is_a_test = record is not None and record.is_a_test
    is_paired = is_a_test or is_a_comparison
    result = Result(
        basis="test" if is_a_test else "comparison" if is_a_comparison else found.score_basis,
        baseline_score=found.baseline_score,
        best_score=found.best_score,
        gain=found.gain,
        is_pass_or_fail=record is not None and record.is_pass_or_fail,
    )
    before, after, gain = found.baseline_score, found.best_score, found.gain
    is_unfinished = is_paired and record is not None and not record.has_run_every_case
    if is_unfinished and after is None:
        headline = f"Unfinished: both sides have yet to finish a case of the {result.basis}."
        return structs.replace(result, verdict="unfinished", headline=(headline,))
    if after is None:
        return result
    size = sum(row.best is not None for row in found.cases) or len(found.cases)
    noun = _BASES.get(result.basis, "case")
    cases = counted(size, noun) if size else "the cases"
    if result.basis == "training_batch":
        cases = "the cases in its training batches"
    elif size < len(found.cases) and is_unfinished:
        cases = f"the {noun}s finished so far ({size:,} of {len(found.cases):,})"
    verb, preposition = ("passed", "of") if result.is_pass_or_fail else ("scored", "on")
    scored = f"{verb} {result.score(after)} {preposition} {cases}"
    validated = None
    if result.basis == "training_batch" and found.validation_score is not None:
        cases = counted(size, "validation case")
        validated = f"{verb} {result.score(found.validation_score)} {preposition} {cases}"
    seed_is_best = record.best is record.seed if record else before is not None and after <= before
    if seed_is_best and not is_paired:
        reason = "no proposal was tried" if found.proposals == 0 else "no prompt beat the seed"
        headline = f"No gain: {reason}. The seed {validated or scored}."
        return structs.replace(result, verdict="no_gain", headline=(headline,))
    verdict: Verdict = gain.verdict if is_paired and gain else "untested"
    verdict = "unfinished" if is_unfinished else verdict
    new, old = (
        ("the candidate", "the baseline") if is_a_comparison else ("the new prompt", "the seed")
    )
    other = f"{old} has no score" if before is None else f"{old} {result.score(before)}"
    lines = [f"{verdict.capitalize()}: {new} {scored}, and {other}."]
    if validated:
        lines = [f"Untested: {new} {validated}.", f"It {scored}, and {other}."]
    if gain:
        errors = 0 if is_paired else found.errored_cases.baseline
        is_unseen = is_a_test and record is not None and not record.seen_cases
        lines.append(_interval(result, gain, size, errors, is_unseen))
    if record and verdict in ("unclear", "worse") and (why := judge(record).reason):
        lines.append(_explained(why, record, old))
    else:
        lines += _advice(verdict, gain, found.cases)
    if is_a_test and gain and gain.verdict == "worse":
        lines.append("So the seed stays the best prompt.")
    return structs.replace(result, verdict=verdict, headline=tuple(lines))


def _interval(result: Result, gain: Gain, size: int, seed_errors: int, is_unseen: bool) -> str:
    difference, low, high = map(result.difference, (gain.difference, gain.low, gain.high))
    unit = (" point" if difference[1:] == "1" else " points") * result.is_pass_or_fail
    text = f"{difference}{unit} (95% interval: {low} to {high})"
    if gain.cases < size:  # The notes explain what else is left out.
        errors = f", without {seed_errors:,} that errored for the seed" * bool(seed_errors)
        return f"On the {counted(gain.cases, 'case')} counted{errors}, the difference is {text}."
    return f"That is {text}{', on cases that the search never saw' * is_unseen}."


def _explained(reason: Reason, record: JobRecord, old: str) -> str:
    lost = counted(len(cases_lost_to_an_outage(record)), "case")
    return {
        Reason.WORSE_ON_ALL_CASES: "That includes cases that a search saw, as they show a loss.",
        Reason.ALL_CASES_SEEN: "That proves nothing, because a search saw all of these cases.",
        Reason.OUTAGE: f"But {old} lost {lost} to a failure that was not its prompt's, as of a "
        "tool or a provider, and the rest show no clear gain. Run it again in a new folder.",
        Reason.NOT_ON_HELD_OUT_ROWS: "But the rows that a search would hold out do not bear that "
        "out, so the prompt may have been fitted to the others. Compare on new cases.",
    }[reason]


def _advice(verdict: Verdict, gain: Gain | None, rows: Sequence[CaseRow]) -> Iterator[str]:
    """Say what the verdict does not show, and what would show it."""
    if verdict == "unfinished":
        yield "These figures may still change: resume the run to get a verdict."
    elif verdict == "untested" and gain and gain.verdict == "unclear":
        yield "The gain is unclear, and may be chance. Test the prompt on new cases."
    elif verdict == "untested":
        yield "The search saw these cases, so the gain may be overstated. Test it on new cases."
    elif gain and verdict == "unclear":
        pairs = [(r.baseline, r.best) for r in rows if not (r.baseline is None or r.best is None)]
        if all(before == after for before, after in pairs):
            yield "Every case scored the same on both sides. Other cases might tell them apart."
        elif needed := _cases_to_settle(pairs):
            yield f"That does not mean equal. About {needed:,} cases would show a gap this large."
        else:
            yield "That does not mean equal. More cases would narrow the interval."
        if gain.cases < _FEW_CASES:
            yield "With so few cases, only a very large gain can be proved."


def _cases_to_settle(pairs: list[tuple[float, float]]) -> int | None:
    """Return about how many cases like these would give a clear verdict 4 times in 5."""

    def is_clear(times: int) -> bool:
        gain = gain_of(pairs * times)
        # The interval reaches 1.96 standard errors, and 4 results in 5 lie within 0.84 more.
        return gain is not None and abs(gain.difference) > 2.8 * (gain.high - gain.low) / (2 * 1.96)

    multiples = range(2, _MOST_CASES_TO_SUGGEST // len(pairs) + 1)
    enough = multiples[bisect_left(multiples, True, key=is_clear) :]
    return int(float(f"{enough[0] * len(pairs):.2g}")) if enough else None


def _changes(groups: dict[str, list[ListedCase]]) -> str:
    better, worse, errored = (groups.get(each, []) for each in ("better", "worse", "errored"))
    if not (better or worse or errored):
        return ""
    text = f"{counted(len(better), 'case')} improved, " + f"{len(errored):,} errored, " * bool(
        errored
    )
    return text + (f"{len(worse):,} got worse: {some_ids(worse, 5)}" if worse else "none got worse")


def some_ids(cases: Sequence[ListedCase], most: int) -> str:
    more = f", and {len(cases) - most:,} more" if len(cases) > most else ""
    return ", ".join(one_line(each.id, limit=100) for each in cases[:most]) + more


def _outlook(
    found: Findings, lead: Findings, record: JobRecord, totals: Totals
) -> Iterator[tuple[str, str]]:
    if record.best is not record.seed:
        old, new = _length_of(record.seed_prompts), _length_of(record.best_prompts)
        if old != new:
            yield "Prompt length", f"{old:,} -> {new:,} characters"
        before, after = lead.agent_tokens_per_case.baseline, lead.agent_tokens_per_case.best
        if before and after:
            yield (
                "Cost per case",
                f"{before:,.0f} -> {after:,.0f} tokens ({after / before - 1:+z,.0%})",
            )
    if record.is_a_comparison:
        return
    scores = record.best.validated.cases.values()
    is_perfect = found.validation_score == 1 and all(score == 1 for score in scores)
    if search := "; ".join(_on_the_search(found, record)):
        yield "Search", search
    if is_perfect or 0 < len(record.unreached_targets) == len(record.target_spec.targets):
        return  # More budget cannot help.
    if record.ended_by in ("rounds", "max_metric_calls", "num_iterations"):
        setting = f"{record.ended_by} in the optimizer's config (if it has none, --rounds)"
        setting = "rounds (--rounds)" if record.ended_by == "rounds" else setting
        yield "To search more", f"raise {setting}, and resume"
    elif record.next_candidate and totals.run_status is not RunStatus.COMPLETED:
        need = "and its test need" if record.test_ids else "needs"
        yield (
            "To search more",
            f"the next candidate {need} about {cost_text(record.next_candidate)} more",
        )


def _on_the_search(found: Findings, record: JobRecord) -> Iterator[str]:
    if found.proposals:
        trials = [e.prompts for e in record.evaluations if e.purpose is Purpose.TRIAL and e.prompts]
        best = record.best_prompts.candidate
        up_to_the_best = next((n for n, each in enumerate(trials, 1) if each.candidate == best), 0)
        since = len(trials) - up_to_the_best
        outcome = f"{since} since the last gain" if since else "the last was the best"
        outcome = "none won" if record.best is record.seed else outcome
        yield f"{counted(found.proposals, 'proposal')}, {outcome}"
    if record.was_cut_short:
        yield "the stop cut a proposal short"
    score = Result(is_pass_or_fail=record.is_pass_or_fail).score
    cases = counted(len(found.cases), _BASES.get(found.score_basis, "validation case"))
    if record.current_test and record.compares_on_validation:
        yield f"{score(found.baseline_score)} -> {score(found.best_score)} on {cases}"
    elif record.current_test and found.validation_score is not None:
        yield f"the best prompt has {score(found.validation_score)} on {cases}"


def _ending(totals: Totals, limits: RootLimits | None, estimated: int) -> dict[str, str]:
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


def cost_text(cost: Cost) -> str:
    return f"{counted(cost.calls, 'call')} and {counted(cost.tokens, 'token')}"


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
