"""Chooses the metrics of a project."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from google.adk.evaluation.eval_case import EvalCase
from google.adk.evaluation.eval_config import EvalConfig
from google.adk.evaluation.eval_metrics import BaseCriterion, Interval, MetricInfo, MetricValueInfo
from google.adk.evaluation.metric_evaluator_registry import register_custom_metrics_from_config

from .._adk.evaluation.metrics import (
    EXACT_MATCH,
    MATCH_JUDGE,
    RUBRIC_JUDGE,
    TRAJECTORY,
    ExactMatch,
    case_has_data,
)
from .._adk.seams.scoring import copy_of_registry
from .._core.errors import BadInput
from .row_cases import rubrics_of
from .validation import as_bad_input

Metrics = Iterable[str] | Mapping[str, float | None]

_THRESHOLDS = {"response_match_score": 0.8, MATCH_JUDGE: 0.5}


class ProjectConfig(EvalConfig):
    """An eval config under which a case is scored only by the metrics that it has data for."""

    only_with_data: bool


def choose_metrics(
    config: EvalConfig, cases: list[EvalCase], metrics: Metrics, rubrics: Sequence[str]
) -> ProjectConfig:
    """Take `metrics`, or else those of the config, or else what the cases need.

    The config's custom metrics and simulated user apply in any event.
    """
    names = metrics or config.criteria or _metrics_called_for(cases)
    given: Mapping[str, Any] = names if isinstance(names, Mapping) else dict.fromkeys(names)
    criteria: dict[str, Any] = {}
    for name, each in ({RUBRIC_JUDGE: None} | dict(given) if rubrics else given).items():
        with as_bad_input(f"metric {name!r}"):
            threshold = _THRESHOLDS.get(name, 1) if each is None else each
            is_whole = isinstance(each, BaseCriterion)
            criteria[name] = each if is_whole else BaseCriterion(threshold=threshold)
    if rubrics:
        if not all(isinstance(text, str) and text.strip() for text in rubrics):
            raise BadInput("a rubric must be a text, as in --rubric 'The answer is polite.'")
        own = getattr(criteria[RUBRIC_JUDGE], "rubrics", None) or ()
        update = {"rubrics": [*own, *rubrics_of(rubrics, "shared")]}
        criteria[RUBRIC_JUDGE] = criteria[RUBRIC_JUDGE].model_copy(update=update)
    return ProjectConfig.model_validate(dict(config, criteria=criteria, only_with_data=True))


def _metrics_called_for(cases: list[EvalCase]) -> list[str]:
    names = (MATCH_JUDGE, TRAJECTORY, RUBRIC_JUDGE)
    return [name for name in names if any(case_has_data(name, None, case) for case in cases)]


def registry_for(config: EvalConfig) -> Any:
    """Return a registry with ADK's metrics, the config's own, and `exact_match`."""
    registry = copy_of_registry(register_custom_metrics_from_config(config))
    if EXACT_MATCH not in (config.custom_metrics or ()):
        scale = MetricValueInfo(interval=Interval(min_value=0, max_value=1))
        info = MetricInfo(metric_name=EXACT_MATCH, description="", metric_value_info=scale)
        registry.register_evaluator(info, ExactMatch)
    return registry
