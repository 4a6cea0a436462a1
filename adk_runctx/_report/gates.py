"""`--require` and `--max-worse-cases`: conditions on a comparison or a test, for CI."""

from .._record.findings import findings_of
from .._record.not_worse import reason_to_fail
from .._record.record import JobRecord


def failed_gates(
    record: JobRecord, require: str | None, max_worse_cases: int | None
) -> list[str] | None:
    """Say why each gate fails. Return `None` if there is no complete result to judge yet."""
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
    return failures
