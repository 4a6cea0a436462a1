"""Finds the eval cases that lack what their metrics need, before anything is spent on them."""

from collections.abc import Iterable
from typing import Any

from google.adk.evaluation.eval_case import EvalCase

from ..._core.errors import BadInput
from ..metering.samplers import (
    AnySampler,
    ids_in,
    local_eval_cases,
    local_evals_in,
    scores_by_lowest_metric,
)
from ..seams.evaluation import local_eval_config
from ..seams.scoring import registry_of
from .metrics import criteria_for, has_partial_credit, unmet_need


def gives_partial_credit(sampler: AnySampler) -> bool:
    configs = map(local_eval_config, local_evals_in(sampler))
    has_any = any(has_partial_credit(each) for c in configs for each in c.criteria.values())
    return has_any and scores_by_lowest_metric(sampler)


def metrics_that_cannot_fail(local: object) -> dict[str, BadInput]:
    """Return a refusal for each metric of a loaded project that passes its own lowest score."""
    config, refusals = local_eval_config(local), {}
    for info in registry_of(local).get_registered_metrics():
        name, scale = info.metric_name, info.metric_value_info.interval
        if scale and name in config.criteria and name not in (config.custom_metrics or ()):
            criterion, low, high = config.criteria[name], scale.min_value, scale.max_value
            if (threshold := getattr(criterion, "threshold", criterion)) <= low:
                flag = "FILE.py:" * (name in getattr(config, "functions", ())) + name
                refusals[name] = BadInput(
                    f"no answer can fail {name} at a threshold of {threshold:g}, since its scores "
                    f"run from {low:g} to {high:g}. Give it a higher one, as in "
                    f"--metric {flag}={low + 0.75 * (high - low):g}"
                )
    return refusals if getattr(config, "only_with_data", False) else {}


def refuse_unscorable_sets(sampler: AnySampler, example_sets: Iterable[str]) -> None:
    """Raise `BadInput` if ADK's own scoring can give no verdict on any case of one of the sets."""
    for local in local_evals_in(sampler) if scores_by_lowest_metric(sampler) else ():
        for example_set in example_sets:
            config = local_eval_config(local)
            cases = local_eval_cases(local, example_set, ids_in(local, example_set))
            refuse_unscorable(cases, config, example_set)
            if cases and not any(criteria_for(config, case) for case in cases):
                raise nothing_to_check(f"the {example_set} set", config)


def refuse_unscorable(cases: list[EvalCase], config: Any, example_set: str) -> None:
    reasons = [_why_unscorable(config, case) for case in cases]
    if reasons and all(reasons):
        raise BadInput(
            f"no metric can score any case of the {example_set} set. In case "
            f"{cases[0].eval_id!r}, {reasons[0]}. Change the cases or the metrics"
        )


def nothing_to_check(name: str, config: Any) -> BadInput:
    metrics = f" with {', '.join(config.criteria)}" if config.criteria else ""
    return BadInput(
        f"no case in {name} has anything to check{metrics}. Give the cases expected answers or "
        "rubrics. With --cases, say what a good answer is with --rubric 'The answer is polite.', "
        "or name the column of expected answers with --column expected=NAME"
    )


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
