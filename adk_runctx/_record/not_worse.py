"""The rules of `--require not-worse`.

`unclear` does not mean equal, and a small file of cases seldom proves a loss. So unless the verdict
is `better`, this gate also goes by what was observed. An observed loss of 5 points is often noise,
so it is first checked: the cases that differ run again, and the gate goes by the new runs alone.
"""

from collections.abc import Iterator

from .gain import span_of
from .record import JobRecord, mean
from .verdict import cases_lost_to_an_outage, judge

RECHECKS = 3
_MOST_LOSS, _MOST_ERRORS = 0.05, 0.2


def reason_to_fail(record: JobRecord) -> str | None:
    """Name the rule that a finished comparison or test breaks, if any."""
    comparison = record.current_test or record
    if (verdict := _verdict_of(comparison)) != "unclear":
        return "the verdict is worse" if verdict == "worse" else None
    used, available = len(comparison.validation_ids), len(record.test_ids)
    if comparison is not record and used < available / 2:
        return (
            f"the job's limit cut the test to {used:,} of its {available:,} cases. A test keeps "
            "its size, so run compare on the same cases, with this folder as --prompts"
        )
    return next(_breakages(comparison), None) or next(_losses(comparison), None)


def cases_to_recheck(comparison: JobRecord) -> list[str]:
    """Return the cases that differ, if the gate would fail on an observed loss alone."""
    is_open = _verdict_of(comparison) == "unclear" and not any(_breakages(comparison))
    seed, best = comparison.seed.compared.cases, comparison.best.compared.cases
    differing = [case for case in comparison.paired_cases if seed[case] != best[case]]
    return differing if is_open and any(_losses(comparison)) else []


def _verdict_of(comparison: JobRecord) -> str:
    return gain.verdict if (gain := judge(comparison).gain) else "unclear"


def sets_of_cases(comparison: JobRecord) -> Iterator[tuple[list[str], str]]:
    """Yield all the cases, and then the unseen ones, each with the words that name them."""
    cases, seen = comparison.paired_cases, set(comparison.seen_cases)
    yield cases, "cases"
    if 0 < len(unseen := [case for case in cases if case not in seen]) < len(cases):
        yield unseen, "cases that its search never saw"


def _breakages(comparison: JobRecord) -> Iterator[str]:
    best = comparison.best.compared
    for cases, name in sets_of_cases(comparison):
        if (errors := len(best.errors.keys() & cases)) > _MOST_ERRORS * len(cases):
            yield f"{errors:,} of the {len(cases):,} {name} errored, which is over a fifth"
        if not any(best.cases[case] for case in cases):
            yield f"the candidate scored 0 on every one of the {name}"


def _losses(comparison: JobRecord) -> Iterator[str]:
    seed, best, recheck = comparison.seed.compared, comparison.best.compared, comparison.recheck
    changes = {case: best.cases[case] - seed.cases[case] for case in comparison.paired_cases}
    errored = {*seed.errors, *seed.tool_errors, *cases_lost_to_an_outage(comparison)}
    if recheck is not None:
        changes, errored = changes | recheck.changes, errored.union(recheck.baseline_errors)
    span = span_of([*seed.cases.values(), *best.cases.values()])
    runs = f", going by {RECHECKS} more runs of those that differed" * (recheck is not None)
    for cases, name in sets_of_cases(comparison):
        without = [case for case in cases if case not in errored]
        for counted, which in ((cases, name), (without, f"{name} with no error of the baseline's")):
            loss = -mean([changes[case] for case in counted]) / span if counted else 0
            if loss > _MOST_LOSS + 1e-9:
                yield (
                    f"the candidate scored {100 * loss:.1f} points lower on the {len(counted):,} "
                    f"{which}{runs}, and the most allowed is {100 * _MOST_LOSS:.0f}"
                )
