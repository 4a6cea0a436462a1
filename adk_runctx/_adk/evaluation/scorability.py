"""Finds the eval cases that lack what their metrics need, before anything is spent on them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from google.adk.evaluation.eval_case import EvalCase

from ..._core.candidates import join_names
from ..._core.errors import BadInput
from ..metering.samplers import (
    AnySampler,
    ids_in,
    local_eval_cases,
    local_evals_in,
    scores_pass_or_fail,
)
from ..seams.evaluation import local_eval_config
from .metrics import COMPARE_ANSWERS, RUBRIC_TYPES, rubrics_in, unmet_need


def cases_of(sampler: AnySampler, example_set: str) -> list[EvalCase]:
    return local_eval_cases(sampler, example_set, ids_in(sampler, example_set))


def refuse_unscorable_sets(sampler: AnySampler, example_sets: Iterable[str]) -> None:
    """Raise `BadInput` if ADK's own scoring can give no verdict on any case of one of the sets."""
    for local in local_evals_in(sampler) if scores_pass_or_fail(sampler) else ():
        for example_set in example_sets:
            cases = cases_of(local, example_set)
            reasons = [_why_unscorable(local_eval_config(local), case) for case in cases]
            if reasons and all(reasons):
                raise BadInput(
                    f"no metric can score any case of the {example_set} set. In case "
                    f"{cases[0].eval_id!r}, {reasons[0]}. Change the cases or the metrics"
                )


def scoring_warnings(config: Any, cases: Sequence[EvalCase]) -> Iterator[str]:
    """Describe each kind of gap between an `EvalConfig` and the cases, with the ids affected."""
    built_in = [name for name in config.criteria if name not in (config.custom_metrics or ())]
    comparing = " and ".join(name for name in built_in if name in COMPARE_ANSWERS)
    # A custom metric may be what reads the rubrics.
    checks_types = not config.custom_metrics or not RUBRIC_TYPES.keys().isdisjoint(built_in)
    types = list(RUBRIC_TYPES.values())
    gaps = {
        "no metric can score these cases, so they cannot pass": (
            case for case in cases if _why_unscorable(config, case)
        ),
        f"a turn has no expected answer, so {comparing} will compare with an empty text": (
            case for case in cases if comparing and _lacks_an_answer(case)
        ),
        f"a rubric is never judged, because its type is not one of {', '.join(types)}": (
            case
            for case in cases
            if checks_types and {r.type for r in rubrics_in(case)} - set(types)
        ),
    }
    for gap, affected in gaps.items():
        if ids := list(dict.fromkeys(case.eval_id for case in affected)):
            yield f"{gap}. Cases: {join_names(ids)}"


def _why_unscorable(config: Any, case: EvalCase) -> str | None:
    """Say why no metric can give a verdict on the case, or return `None` if one may."""
    if case.conversation == []:
        return "the conversation needs a turn"
    needs = {
        name: None if name in (config.custom_metrics or ()) else unmet_need(name, criterion, case)
        for name, criterion in config.criteria.items()
    }
    reasons = (f"{name} needs {need}" for name, need in needs.items())
    return ", and ".join(reasons) if all(needs.values()) else None


def _lacks_an_answer(case: EvalCase) -> bool:
    answers = (turn.final_response for turn in case.conversation or ())
    return not all(each and any(part.text for part in each.parts or ()) for each in answers)
