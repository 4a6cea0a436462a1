"""Checks the metrics before a run. ADK would turn their errors into zero scores."""

import importlib
import math
from collections.abc import Sequence
from pathlib import Path

from google.adk.evaluation.eval_case import EvalCase
from google.adk.evaluation.eval_config import get_eval_metrics_from_config
from google.adk.evaluation.eval_metrics import EvalMetric, MetricInfo
from google.adk.evaluation.evaluator import Evaluator
from google.adk.evaluation.simulation.user_simulator_provider import UserSimulatorProvider
from google.adk.optimization.local_eval_sampler import LocalEvalSampler

from .._adk.evaluation.metrics import RUBRIC_TYPES, rubrics_in
from .._adk.evaluation.scorability import metrics_that_cannot_fail
from .._adk.metering.local_eval import HOSTED_METRICS
from .._adk.metering.models import models_of
from .._adk.seams.evaluation import evaluator_class, local_eval_config
from .._adk.seams.libraries import HOSTED_LIBRARIES, ROUGE_LIBRARIES
from .._adk.seams.scoring import registry_of
from .._core.candidates import join_names
from .._core.errors import BadInput
from . import input_log
from .api_keys import check_hosted_metric, check_key
from .files import suggestion
from .validation import as_bad_input, validated

_LIBRARIES = {"response_match_score": ROUGE_LIBRARIES} | dict.fromkeys(
    HOSTED_METRICS, HOSTED_LIBRARIES
)


def check_evaluation(sampler: LocalEvalSampler, cases: Sequence[EvalCase], path: Path) -> None:
    """Check each metric, and build each judge and the simulated user once to check their keys."""
    eval_config, registry = local_eval_config(sampler), registry_of(sampler)
    known = {info.metric_name: info for info in registry.get_registered_metrics()}
    # Beside a metric that can fail, it is left to the job, whose folder may have been made so.
    if (refusals := metrics_that_cannot_fail(sampler)).keys() == eval_config.criteria.keys():
        raise next(iter(refusals.values()))
    for metric in get_eval_metrics_from_config(eval_config):
        name = metric.metric_name
        if name not in known:
            raise BadInput(f"{path}: unknown metric {name!r}; {suggestion(name, known)}")
        if name not in (eval_config.custom_metrics or ()):
            _check_threshold(metric, known[name], path)
            _check_criterion(metric, evaluator_class(registry, name), path)
        check_hosted_metric(name)
        for library in _LIBRARIES.get(name, ()):  # One that is missing must not fail a paid case.
            importlib.import_module(library)
        with as_bad_input(f"{path}: metric {name!r}"):
            for llm in models_of(registry.get_evaluator(metric)).values():
                check_key(llm)
    if not RUBRIC_TYPES.keys().isdisjoint(eval_config.criteria):
        _warn_of_unjudged_rubrics(cases)
    if scenario := next((case for case in cases if case.conversation_scenario), None):
        with as_bad_input(f"{path}: the simulated user"):
            user = UserSimulatorProvider(eval_config.user_simulator_config).provide(scenario)
            for llm in models_of(user).values():
                check_key(llm)


def _warn_of_unjudged_rubrics(cases: Sequence[EvalCase]) -> None:
    types = list(RUBRIC_TYPES.values())
    if ids := {c.eval_id: None for c in cases if any(r.type not in types for r in rubrics_in(c))}:
        input_log.warning(
            f"a rubric is never judged, because its type is not one of {', '.join(types)}. "
            f"Cases: {join_names(list(ids))}"
        )


def _check_threshold(metric: EvalMetric, info: MetricInfo, path: Path) -> None:
    """Refuse a threshold that is above the metric's highest possible score."""
    scale, threshold = info.metric_value_info.interval, metric.threshold or 0
    if scale and (math.isnan(threshold) or threshold > scale.max_value):
        raise BadInput(
            f"{path}: no {metric.metric_name} can reach its threshold; "
            f"the most is {scale.max_value}"
        )


def _check_criterion(metric: EvalMetric, evaluator: type[Evaluator], path: Path) -> None:
    """Check a built-in metric's criterion for unknown keys.

    A custom evaluator is not checked, since it may read any key whatever type it declares.
    """
    if metric.criterion is not None and evaluator.__module__.startswith("google.adk."):
        criterion = metric.criterion.model_dump(mode="json", exclude_unset=True)
        validated(evaluator.criterion_type, criterion, f"{path}: metric {metric.metric_name!r}")
