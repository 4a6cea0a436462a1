"""`--require` and `--max-worse-cases`: conditions on a comparison or a test, for CI."""

from collections.abc import Iterator

from .._jobs.findings import findings_of, gain_on
from .._jobs.record import JobRecord
from .options import Options

FAILED = 5
"""The exit status if a gate fails."""


def failed_gates(options: Options, record: JobRecord) -> list[str] | None:
    """Say why each gate fails. Return `None` if there is no complete result to judge yet."""
    if not record.is_a_comparison and record.best is record.seed:
        if record.seed.compared.score is None:
            return None
        needs_a_winner = options.require == "better"
        return ["--require better, but no prompt beat the seed"] if needs_a_winner else []
    comparison = record if record.is_a_comparison else record.current_test
    if comparison is None or not comparison.has_run_every_case:
        return None
    return list(_failures(options, comparison))


def _failures(options: Options, comparison: JobRecord) -> Iterator[str]:
    findings, baseline = findings_of(comparison, ()), comparison.seed.compared
    verdict = findings.gain and findings.gain.verdict
    needed = {"better": verdict == "better", "not-worse": verdict != "worse", None: True}
    if not needed[options.require]:
        yield f"--require {options.require}, but the verdict is {verdict}"
    elif options.require == "better" and baseline.errors:
        left_out = {*baseline.errors, *comparison.seen_cases}
        cases = [each for each in baseline.cases if each not in left_out]
        gain = gain_on(cases, comparison, comparison.winners_tested)
        if gain is None or gain.verdict != "better":
            yield "--require better, but the gain depends on cases in which the baseline errored"
    worse = sum(row.change < -1e-9 * abs(row.baseline or 0) for row in findings.cases)
    if options.max_worse_cases is not None and worse > options.max_worse_cases:
        yield f"--max-worse-cases {options.max_worse_cases}, but {worse:,} got worse"
