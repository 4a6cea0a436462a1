"""`--require` and `--max-worse-cases`: conditions on a comparison or a test, for CI."""

from collections.abc import Iterator

from .._record.findings import findings_of
from .._record.not_worse import reason_to_fail
from .._record.record import JobRecord


def failed_gates(
    record: JobRecord, require: str | None, max_worse_cases: int | None
) -> list[str] | None:
    """Say why each gate fails. Return `None` if there is no complete result to judge yet."""
    comparison = record if record.is_a_comparison else record.current_test
    if comparison is not None:
        is_complete = comparison.has_run_every_case
    else:
        is_complete = record.best is record.seed and record.seed.compared.score is not None
    return list(_failures(record, require, max_worse_cases)) if is_complete else None


def _failures(record: JobRecord, require: str | None, max_worse_cases: int | None) -> Iterator[str]:
    comparison = record if record.is_a_comparison else record.current_test
    if comparison is None:
        if require == "better":
            yield "--require better, but no prompt beat the seed"
        return
    if require == "not-worse" and (reason := reason_to_fail(record)):
        advice = "If you suspect noise, compare --repeats 3 averages it out"
        yield f"--require not-worse, but {reason}. {advice}"
    findings = findings_of(comparison, ())
    verdict = findings.gain and findings.gain.verdict
    if require == "better" and verdict != "better":
        yield f"--require better, but the verdict is {verdict}"
    worse = sum(row.change < -1e-9 * abs(row.baseline or 0) for row in findings.cases)
    if max_worse_cases is not None and worse > max_worse_cases:
        yield f"--max-worse-cases {max_worse_cases}, but {worse:,} got worse"
