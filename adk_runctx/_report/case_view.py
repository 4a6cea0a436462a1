"""One case as two candidates ran it. `show` prints this, and the page opens to it."""

from msgspec import Struct

from .._core.answers import Answers, Metric
from .._core.candidates import Purpose
from .._folder.read_only import FindAnswers
from .._record.record import Candidate, JobRecord
from .._runtime.terminal import score_text


class CaseRun(Struct, frozen=True, kw_only=True):
    """One run of the case, for one candidate."""

    score: float
    error: str | None
    why: str | None
    """The metric that failed, or the block, the cut-off or the error, in words."""
    answers: Answers | None
    """`None` where they were not saved, as with a custom sampler."""


class Side(Struct, frozen=True, kw_only=True):
    """All of one candidate's runs of the case."""

    name: str
    number: int | None
    score: float | None
    """The mean of its runs. It has none if it was never run on this case."""
    runs: list[CaseRun]


def sides_of(
    record: JobRecord, case_id: str, find: FindAnswers, other: Candidate | None = None
) -> list[Side]:
    """Return the seed's side, and that of `other` or the best candidate if it is not the seed."""
    first, second = record.side_names
    if other is not None and other is not record.best:
        second = "candidate"
    candidates = {first: record.seed, second: other or record.best}
    if candidates[second] is record.seed:
        del candidates[second]
    return [
        Side(
            name=name,
            number=record.number_of(each),
            score=each.validated.cases.get(case_id),
            runs=_runs_of(each, record, case_id, find),
        )
        for name, each in candidates.items()
    ]


def _runs_of(
    candidate: Candidate, record: JobRecord, case_id: str, find: FindAnswers
) -> list[CaseRun]:
    runs = []
    for each in candidate.validated.evaluations:
        if case_id in each.scores and each.prompts is not None:
            # A legacy evaluation does not say which run of a training case it was.
            is_ambiguous = each.is_legacy and each.example_set == "train"
            is_known = not is_ambiguous and each.purpose is not Purpose.CHECKPOINT
            run = CaseRun(
                score=each.scores[case_id],
                error=each.errors.get(case_id),
                why=each.failures.get(case_id),
                answers=find(record.saved_key(each, case_id)) if is_known else None,
            )
            runs.append(run)
    return runs


def error_line(answers: Answers) -> str:
    """Say what the agent raised and where, with its message."""
    return ": ".join(filter(None, (answers.error_type and answers.raised, answers.error_message)))


def metric_line(metric: Metric) -> str:
    if metric.status == "skipped":
        return f"{metric.name}: not judged, as another metric had failed the case"
    if metric.status == "scored":
        return f"{metric.name}: scored {score_text(metric.score)}"
    score = "" if metric.score is None else f" with {score_text(metric.score)}"
    needs = "" if metric.threshold is None else f" (threshold {metric.threshold:g})"
    return f"{metric.name}: {metric.status}{score}{needs}"
