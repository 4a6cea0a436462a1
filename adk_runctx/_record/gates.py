"""The gates: conditions on a comparison or a test, for CI."""

import math

from msgspec import structs

from .findings import findings_of
from .max_loss import allows, most_lost
from .not_worse import reason_to_fail, sets_of_cases
from .record import JobRecord, mean
from .verdict import judge


def failed_gates(record: JobRecord) -> list[str] | None:
    """Say why each gate fails. Return `None` with no gate, or no complete result to judge."""
    if record.gates is None:
        return None
    require, max_worse_cases, max_loss, min_score = structs.astuple(record.gates)
    if not record.fits(record.best_prompts):
        return None
    comparison = record if record.is_a_comparison else record.current_test
    if comparison is None and record.best is record.seed and record.seed.compared.score is not None:
        return ["--require better, but no prompt beat the seed"] if require == "better" else []
    if comparison is None or not comparison.has_run_every_case:
        return None
    failures, findings = [], findings_of(comparison, ())
    verdict = findings.gain and findings.gain.verdict
    if require == "better" and verdict != "better":
        failures.append(f"--require better, but the verdict is {verdict}")
    if require == "not-worse" and (reason := reason_to_fail(record)):
        advice = "If you suspect noise, compare --repeats 3 averages it out"
        failures.append(f"--require not-worse, but {reason}. {advice}")
    worse = sum(row.change < -1e-9 * abs(row.baseline or 0) for row in findings.cases)
    if max_worse_cases is not None and worse > max_worse_cases:
        failures.append(f"--max-worse-cases {max_worse_cases}, but {worse:,} got worse")
    if max_loss is not None and (reason := _too_much_may_be_lost(comparison, max_loss)):
        failures.append(f"--max-loss {max_loss:g}, but {reason}")
    elif max_loss is not None and record.shortening and verdict == "worse":
        failures.append(
            f"--max-loss {max_loss:g}, but the verdict is worse, so the long seed stays"
        )
    if min_score is not None and (reason := _too_low_a_score(comparison, min_score)):
        failures.append(f"--min-score {min_score:g}, but {reason}")
    return failures


def _too_low_a_score(evaluation: JobRecord, percent: float) -> str | None:
    scores = evaluation.best.compared.cases
    for cases, name in sets_of_cases(evaluation):
        if (score := 100 * mean([scores[case] for case in cases])) < percent - 1e-9:
            return (
                f"the score is {math.floor(10 * score + 1e-9) / 10:g}% on the {len(cases):,} {name}"
            )
    if scores.keys() <= set(evaluation.seen_cases):
        return "the search behind the prompt saw every case. Score it on new ones"
    return None


def _too_much_may_be_lost(comparison: JobRecord, points: float) -> str | None:
    if (loss := most_lost(comparison)) is None:
        return "no case can show that: each was seen by a search, spoiled by an error, or failed"
    if allows(points, loss):
        return None
    gain = judge(comparison).gain
    advice = ". More cases would narrow that" if gain and allows(points, -gain.difference) else ""
    return f"the loss may be as much as {math.ceil(1000 * loss) / 10:g} points{advice}"
