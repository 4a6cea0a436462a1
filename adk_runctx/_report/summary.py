"""Turns a job's receipt and record into the `Summary` that the text, the page and the JSON show.

Each sentence is worded once: here, in `headline`, `outlook` or `totals`, or in `notes`.
The three outputs only lay them out.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct, convert, structs

from .._core.errors import BadInput
from .._folder import formats, migration
from .._folder.history import History
from .._folder.journal import read_journal
from .._folder.scores_file import read_record
from .._record.findings import Findings, findings_of
from .._record.notes import Note, notes_on
from .._record.receipt import Receipt
from .._record.record import JobRecord, TargetSpec, Title
from .._record.verdict import has_lost_its_test
from .._runtime.terminal import counted, one_line, print_note
from .case_groups import ListedCase, case_groups
from .diffs import DiffLine, diff_of
from .headline import Result, for_a_shortening, result_of
from .outlook import outlook_of
from .totals import Totals, ending_of, spend_lines_of, totals_of

_MISTAKES_SHOWN = 5
_NOTES_IN_THE_HEADLINE = ("untested", "unfinished_cases")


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
    mistakes: dict[str, int] = {}
    """How often each of the commonest mistakes came up, in an eval or in the worse cases."""

    @property
    def heading_of_mistakes(self) -> str:
        return "What fails most" if self.totals.is_an_eval else "What fails in the worse cases"

    @property
    def gate_lines(self) -> list[str]:
        if self.record is None or self.record.gates is None:
            return []
        if (failures := self.record.failed_gates) is None:
            return ["Gate not passed: there is no complete result to judge."]
        return [f"Gate failed: {each}" for each in failures] or ["Gate passed."]

    @property
    def shown_notes(self) -> list[str]:
        return [note.text for note in self.notes if note.code not in _NOTES_IN_THE_HEADLINE]

    def has_note(self, code: str) -> bool:
        return any(note.code == code for note in self.notes)


def summarize(
    outcome: Receipt | History, record: JobRecord | None, folder: Path | None = None
) -> Summary:
    """Summarize a job from its receipt or, if it was killed, from its journal's history."""
    totals, title = totals_of(outcome, record), Title()
    found = findings_of(record, totals.spend) if record else None
    notes = list(notes_on(record, found.gain, totals.spend)) if record and found else []
    if isinstance(outcome, Receipt):
        title = migration.title_from(outcome)
        if not outcome.cases and outcome.best_score is None:
            found = None
        elif record is None or record.lacks_facts:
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
        spend_lines=list(spend_lines_of(totals)),
        title=record.title if record and record.title != Title() else title,
        record=record,
        side_names=record.side_names
        if record
        else ("baseline", "candidate")
        if totals.is_a_comparison
        else ("seed", "best"),
        compared=_compared(record, bool(diff)) if record and record.is_a_comparison else {},
        whole_prompts=_whole_prompts(record, folder, bool(diff)),
        diff=diff,
        ending=ending_of(totals, limits, estimated),
    )
    if found is None:
        return summary
    lead, lead_record = found, record
    if record and (test := record.current_test):
        lead, lead_record = findings_of(test, ()), test
    has_two_sides = lead_record is None or lead_record.best is not lead_record.seed
    groups = case_groups(lead.cases, lead_record)
    result = result_of(lead, lead_record, totals)
    return structs.replace(
        summary,
        findings=found,
        result=for_a_shortening(result, record, lead.agent_tokens_per_case) if record else result,
        notes=notes,
        case_groups=groups,
        changes=_changes(groups) if has_two_sides else "",
        mistakes=_mistakes(record, groups) if record else {},
        outlook=dict(outlook_of(found, lead, record, totals)) if record else {},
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
        label = "Model" if record.is_an_eval else side.capitalize()
        rows[label] = ", ".join(filter(None, [*model_names(models), words]))
    cases = f"{len(record.validation_ids):,}"
    cases += f" from the set {record.set_name!r}" if record.set_name else ""
    if (repeats := record.repeats or 1) > 1:
        finished = f"{record.finished_repeats} of " * (not record.has_run_every_case)
        cases += f", {finished}{repeats} repeats finished"
    return {label: text for label, text in (rows | {"Cases": cases}).items() if text}


def model_names(by_agent: dict[str, str]) -> list[str]:
    names = [*dict.fromkeys(by_agent.values())]
    return [f"{model} for {agent}" for agent, model in by_agent.items()] if names[1:] else names


def _mistakes(record: JobRecord, groups: dict[str, list[ListedCase]]) -> dict[str, int]:
    """Where the answers show no pattern, go by the metrics that failed."""
    labels = ["errored"] if record.mistakes else ["errored", "failing"]
    cases = [case for label in labels for case in groups.get(label, ())] * record.is_an_eval
    causes = Counter(case.why for case in cases if case.why)
    return dict((causes + Counter(record.mistakes)).most_common(_MISTAKES_SHOWN))


def _changes(groups: dict[str, list[ListedCase]]) -> str:
    better, worse, errored = (groups.get(each, []) for each in ("better", "worse", "errored"))
    if not (better or worse or errored):
        return ""
    got_worse = f"{len(worse):,} got worse: {some_ids(worse, 5)}" if worse else "none got worse"
    in_all = f". In all, {len(errored):,} errored" * bool(errored)
    return f"{counted(len(better), 'case')} improved, {got_worse}{in_all}"


def some_ids(cases: Sequence[ListedCase], most: int) -> str:
    more = f", and {len(cases) - most:,} more" if len(cases) > most else ""
    return ", ".join(one_line(each.id, limit=100) for each in cases[:most]) + more
