"""Groups the cases by how their scores changed, and says why each one failed."""

import math

from msgspec import Struct

from .._record.receipt import CaseRow
from .._record.record import JobRecord, PooledScores
from .._runtime.terminal import score_text

LABELS = (
    "worse",
    "errored",
    "better",
    "still failing",
    "failing",
    "unchanged",
    "passing",
    "not compared",
)
"""Bad news comes first. A case is `failing` or `passing` if the seed was never run on it."""
NOTABLE = LABELS[:5]
"""The groups that the text lists, and whose answers the page includes first."""


class ListedCase(Struct, frozen=True):
    """One row of a group."""

    id: str
    baseline: float | None
    best: float | None
    why: str | None
    """The metric that failed, or the error. For a case that got better, it is the seed's."""
    outcomes: tuple[str, str]
    """The two scores for people, such as `0.750`, `failed` or `passed 2 of 3`."""


def case_groups(rows: tuple[CaseRow, ...], record: JobRecord | None) -> dict[str, list[ListedCase]]:
    """Return the groups that have cases. Within a group, the largest change comes first.

    `errored` has every case that errored on either side. One that got worse by that is in both.
    """
    seed = record.seed.validated if record else PooledScores()
    best = record.best.validated if record else PooledScores()
    names = record.side_names if record else ("seed", "best")
    is_pass_or_fail = record is not None and record.is_pass_or_fail
    sides = dict(zip(names, (seed, best), strict=True))
    if record and record.best is record.seed:
        del sides[names[1]]
    scores = [score for row in rows for score in (row.baseline, row.best) if score is not None]
    top_is_1 = all(0 <= score <= 1 for score in scores)
    groups: dict[str, list[ListedCase]] = {label: [] for label in LABELS}
    for row in sorted(rows, key=lambda row: -abs(_change_in(row))):
        label = _label_of(row, top_is_1)
        why: str | None
        if row.error:
            errors = [(n, s.failure_of(row.id)) for n, s in sides.items() if row.id in s.errors]
            whose = "" if record and record.is_an_eval else "for the {}: "
            why = "; ".join(whose.format(name) + str(error) for name, error in errors) or row.error
        elif label == "better":
            why = (before := seed.failure_of(row.id)) and _attributed(before, names[0])
        else:
            why = best.failure_of(row.id)
        outcomes = score_text(row.baseline), score_text(row.best)
        if is_pass_or_fail:
            outcomes = _passes(seed, row.id, row.baseline), _passes(best, row.id, row.best)
        for each in {label, "errored"} if row.error else [label]:
            groups[each].append(ListedCase(row.id, row.baseline, row.best, why, outcomes))
    return {label: cases for label, cases in groups.items() if cases}


def _attributed(reason: str, side: str) -> str:
    return f"the {side} {reason}" if reason.startswith("failed ") else f"for the {side}: {reason}"


def _passes(side: PooledScores, case_id: str, score: float | None) -> str:
    if score is None:
        return "not run"
    if (runs := sum(case_id in each.scores for each in side.evaluations)) > 1:
        return f"passed {round(score * runs)} of {runs}"
    return "errored" if case_id in side.errors else "passed" if score else "failed"


def _label_of(row: CaseRow, top_is_1: bool) -> str:
    fails = top_is_1 and row.best is not None and row.best < 1
    if row.error and _change_in(row) >= 0:  # A pass that became an error is worse.
        return "errored"
    if row.baseline is None or row.best is None:
        return "failing" if fails else "passing" if top_is_1 and row.best else "not compared"
    if change := _change_in(row):
        return "better" if change > 0 else "worse"
    return "still failing" if fails else "unchanged"


def _change_in(row: CaseRow) -> float:
    """Return the change in score, ignoring rounding errors such as 0.3 against 0.1 + 0.2."""
    return 0 if math.isclose(row.baseline or 0, row.best or 0, rel_tol=1e-9) else row.change
