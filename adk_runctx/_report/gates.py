"""The gates: conditions on a comparison or a test, for CI."""

import math
from typing import NamedTuple

from .._record.findings import findings_of
from .._record.max_loss import allows, most_lost
from .._record.not_worse import reason_to_fail
from .._record.record import JobRecord


class Gates(NamedTuple):
    """Each is the flag of that name."""

    require: str | None = None
    max_worse_cases: int | None = None
    max_loss: float | None = None


def failed_gates(record: JobRecord, gates: Gates) -> list[str] | None:
    """Say why each gate fails. Return `None` if there is no complete result to judge yet."""
    require, max_worse_cases, max_loss = gates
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
    return failures


def _too_much_may_be_lost(comparison: JobRecord, points: float) -> str | None:
    if (loss := most_lost(comparison)) is None:
        return "no case can show that: a search saw each one, or the baseline lost it to an outage"
    if allows(points, loss):
        return None
    advice = "More cases would narrow the interval"
    return f"the loss may be as much as {math.ceil(1000 * loss) / 10:g} points. {advice}"
