"""Decides from a record whether its best candidate is better than its seed.

An interval above 0 rules out chance. `better` also needs the other explanations to be ruled out:
an outage on the baseline's side, and a prompt that was made from the very cases that it is run on.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from msgspec import structs

from .._core.candidates import OUTAGE, Prompts
from .gain import Gain, gain_of, interval_of
from .record import JobRecord, mean

_HELD_OUT_STANDARD_ERRORS = 1.8


class Reason(Enum):
    """Why a verdict is not simply that of the interval on the unseen cases."""

    WORSE_ON_ALL_CASES = auto()
    ALL_CASES_SEEN = auto()
    OUTAGE = auto()
    NOT_ON_HELD_OUT_ROWS = auto()


class Judgement(NamedTuple):
    gain: Gain | None = None
    reason: Reason | None = None


def judge(record: JobRecord) -> Judgement:
    """Return the best candidate's gain over the seed, on independent cases that are new to it."""
    seed, best, cases = record.seed.compared, record.best.compared, record.paired_cases
    if record.is_a_comparison and not record.is_an_eval:
        left_out = set(record.seen_cases)
    elif record.best is record.seed or record.score_basis != "validation":
        return Judgement()
    else:  # A case that errored for the seed would count as a gain for every candidate.
        left_out = {*seed.errors, *record.trained_on}
    unseen = [case for case in cases if case not in left_out]
    if None in (seed.score, best.score):
        return Judgement()
    gain = gain_on(unseen, record)
    if record.is_a_comparison and (on_all := gain_on(cases, record)) and on_all != gain:
        if gain is None:
            return _doubted(on_all, Reason.ALL_CASES_SEEN)
        if on_all.verdict == "worse" and gain.verdict != "worse":
            return Judgement(on_all, Reason.WORSE_ON_ALL_CASES)
    if gain is None or gain.verdict != "better":
        return Judgement(gain)
    lost = cases_lost_to_an_outage(record)
    without = gain_on((case for case in unseen if case not in lost), record) if lost else gain
    if without is None or without.verdict != "better":
        return _doubted(gain, Reason.OUTAGE)
    held_out = _pairs_on(set(record.held_out).intersection(unseen), record)
    if held_out and not _bears_out(gain, [after - before for before, after in held_out]):
        return _doubted(gain, Reason.NOT_ON_HELD_OUT_ROWS)
    return Judgement(gain)


def _bears_out(gain: Gain, changes: list[float]) -> bool:
    """Whether the held-out rows show half of the gain, and more than their own noise.

    Half alone is not enough: on a noisy agent, luck gives that to one memorized prompt in seven.
    """
    return mean(changes) >= gain.difference / 2 - 1e-12 and is_above_noise(changes)


def is_above_noise(changes: list[float]) -> bool:
    """Whether these changes add up to a gain that the losses among them do not put in doubt."""
    noise = _HELD_OUT_STANDARD_ERRORS * math.hypot(*changes) if min(changes, default=0) < 0 else 0
    return sum(changes) > 0 and sum(changes) >= noise


def _doubted(gain: Gain, reason: Reason) -> Judgement:
    if gain.verdict != "better":
        return Judgement(gain)
    return Judgement(structs.replace(gain, verdict="unclear"), reason)


def cases_lost_to_an_outage(record: JobRecord) -> set[str]:
    """Return the cases that the seed lost through no fault of its prompt.

    A failed tool call shows an outage if the same call worked for the best candidate.
    """
    seed, best = record.seed.compared, record.best.compared
    excuses = defaultdict[str, set[str]](lambda: {OUTAGE})
    for case, calls in (item for each in best.evaluations for item in each.good_tool_calls.items()):
        excuses[case].update(calls)
    return {
        case
        for each in seed.evaluations
        for case, failed in each.failed_calls.items()
        if excuses[case].intersection(failed) and seed.cases.get(case, 0) < best.cases.get(case, 0)
    }


def _pairs_on(cases: Iterable[str], record: JobRecord) -> list[tuple[float, float]]:
    """Return both sides' scores on these cases. Copies of a case count as one, with their mean."""
    seed, best = record.seed.compared, record.best.compared
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for case in sorted(cases):
        groups[record.duplicates.get(case, case)].append(case)
    return [
        (mean([seed.cases[case] for case in same]), mean([best.cases[case] for case in same]))
        for same in groups.values()
    ]


def gain_on(cases: Iterable[str], record: JobRecord) -> Gain | None:
    """Return the gain on these cases, corrected for how often the job has looked."""
    evaluations = (*record.seed.compared.evaluations, *record.best.compared.evaluations)
    scores = [score for each in evaluations for score in each.scores.values()]
    chances = record.winners_tested * record.looks
    picked_from = chances if record.is_a_comparison else len(record.candidates) - 1
    return gain_of(_pairs_on(cases, record), picked_from=picked_from, scores_seen=scores)


def score_interval(record: JobRecord) -> tuple[float, float] | None:
    """Return an eval's interval. Copies count as one in it, so it is widened to hold the score."""
    if not record.is_an_eval or (score := record.best.compared.score) is None:
        return None
    low, high = interval_of([each for each, _ in _pairs_on(record.paired_cases, record)])
    return min(low, score), max(high, score)


def has_lost_its_test(record: JobRecord) -> bool:
    """Whether a search's best candidate has done worse than the seed in its test."""
    gain = judge(record.current_test).gain if record.current_test else None
    return gain is not None and gain.verdict == "worse"


def prompts_to_use(record: JobRecord) -> Prompts:
    """Return what the job hands over as its best prompts."""
    return record.seed_prompts if has_lost_its_test(record) else record.best_prompts
