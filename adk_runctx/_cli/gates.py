"""`--require` and `--max-worse-cases`: conditions on a comparison or a test, for CI."""

from collections.abc import Iterator

from .._jobs.findings import findings_of
from .._jobs.not_worse import reason_to_fail
from .._jobs.record import JobRecord
from .options import Options

FAILED = 5
"""The exit status if a gate fails."""


def failed_gates(options: Options, record: JobRecord) -> list[str] | None:
    """Say why each gate fails. Return `None` if there is no complete result to judge yet."""
    comparison = record if record.is_a_comparison else record.current_test
    if comparison is not None:
        is_complete = comparison.has_run_every_case
    else:
        is_complete = record.best is record.seed and record.seed.compared.score is not None
    return list(_failures(options, record, comparison)) if is_complete else None


def _failures(options: Options, record: JobRecord, comparison: JobRecord | None) -> Iterator[str]:
    if comparison is None:
        if options.require == "better":
            yield "--require better, but no prompt beat the seed"
        return
    if options.require == "not-worse" and (reason := reason_to_fail(record)):
        advice = "If you suspect noise, compare --repeats 3 averages it out"
        yield f"--require not-worse, but {reason}. {advice}"
    findings = findings_of(comparison, ())
    verdict = findings.gain and findings.gain.verdict
    if options.require == "better" and verdict != "better":
        yield f"--require better, but the verdict is {verdict}"
    worse = sum(row.change < -1e-9 * abs(row.baseline or 0) for row in findings.cases)
    if options.max_worse_cases is not None and worse > options.max_worse_cases:
        yield f"--max-worse-cases {options.max_worse_cases}, but {worse:,} got worse"
