"""Counts the mistakes that an agent makes most often: labels, fields and metrics.

The counts go into the record, and from there into a pull request's comment. So they quote only
labels and the names of fields and metrics, and never an agent's own words. Nor do they quote
a label that holds an email address, a long number or a secret.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

from google.adk.evaluation.eval_case import Invocation

from .._adk.evaluation.metrics import EXACT_MATCH, FIELD_MATCH, MATCH_JUDGE, WORD_MATCH
from .._adk.evaluation.own_metrics import NOT_ALONE
from .._adk.evaluation.turns import cells_in, right_answers
from .._adk.metering.samplers import AnySampler, local_eval_cases
from .._core.answers import Answers
from .._core.copies import has_personal_details
from .._core.masking import mask
from .._core.matching import is_equal, labels_among, object_in, wrong_fields
from .._record.record import JobRecord
from .._runtime.saved import SavedWork

_MOST_KEPT = 10
_COMPARING = {EXACT_MATCH, FIELD_MATCH, MATCH_JUDGE, WORD_MATCH}


async def commonest_mistakes(
    record: JobRecord, sampler: AnySampler, saved: SavedWork
) -> dict[str, int]:
    """Return how often each was made in the runs that failed, by its description.

    A comparison counts the candidate's, on the cases that got worse.
    """
    cases = local_eval_cases(sampler, "validation", record.validation_ids)
    turns: Mapping[str, list[Invocation]] = {c.eval_id: c.conversation or [] for c in cases}
    labels = labels_among(
        a for each in turns.values() for turn in each for a in right_answers(turn)
    )
    before, after = record.seed.compared.cases, record.best.compared.cases
    ids = [each for each in after if record.is_an_eval or after[each] < before[each]]
    counts = Counter[str]()
    for run in record.best.compared.evaluations:
        for case_id in filter(turns.__contains__, ids):
            has_failed = run.scores.get(case_id, 1) < 1 and case_id not in run.errors
            if has_failed and (answers := await saved.answers_of(record.saved_key(run, case_id))):
                counts.update(_mistakes_of_a_run(answers, turns[case_id], labels))
    return dict(counts.most_common(_MOST_KEPT))


def _mistakes_of_a_run(
    answers: Answers, expected: list[Invocation], labels: list[str]
) -> list[str]:
    """Name the metrics that failed, unless comparing the answers says more than that name."""
    failed = [
        each.name
        for each in answers.metrics
        if each.status == "failed" or (each.status == "scored" and each.score != 1)
    ]
    found: list[str] = []
    if any(NOT_ALONE in reason for each in answers.metrics for reason in each.reasons):
        found.append(NOT_ALONE)
    elif _COMPARING.intersection(failed):
        for wanted, turn in zip(expected, answers.turns, strict=False):
            found += _mistakes_in(turn.answer or "", wanted, labels)
    found = [each for each in found if not has_personal_details(each) and mask(each) == each]
    return found + [f"failed {name}" for name in failed if not (found and name in _COMPARING)]


def _mistakes_in(answer: str, expected: Invocation, labels: list[str]) -> Iterator[str]:
    right, cells = right_answers(expected), cells_in(expected)
    if not right or any(is_equal(answer, each, cells) for each in right):
        return
    if (wanted := object_in(right[0])) is not None:
        if (given := object_in(answer)) is None:
            yield "the answer is not a JSON object"
        else:
            yield from (
                f"the field {name!r} is wrong" for name in wrong_fields(given, wanted, cells)
            )
    elif labels:
        label, other = (
            next((repr(each) for each in labels if is_equal(text, each)), "something else")
            for text in (right[0], answer)
        )
        yield f"expected {label}, and got {other}"
