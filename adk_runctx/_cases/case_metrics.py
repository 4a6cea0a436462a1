"""Chooses the metrics of a project."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from google.adk.evaluation.eval_case import EvalCase
from google.adk.evaluation.eval_config import EvalConfig
from google.adk.evaluation.eval_metrics import (
    BaseCriterion,
    Interval,
    MetricInfo,
    MetricValueInfo,
    PrebuiltMetrics,
)
from google.adk.evaluation.evaluator import Evaluator
from google.adk.evaluation.metric_evaluator_registry import register_custom_metrics_from_config
from pydantic import Field

from .._adk.evaluation.metrics import (
    EXACT_MATCH,
    FIELD_MATCH,
    MATCH_JUDGE,
    PARTIAL_CREDIT,
    RUBRIC_JUDGE,
    TRAJECTORY,
    WORD_MATCH,
    case_has_data,
)
from .._adk.evaluation.own_metrics import ExactMatch, FieldMatch
from .._adk.evaluation.turns import right_answers
from .._adk.seams.scoring import copy_of_registry
from .._core.errors import BadInput
from .._core.matching import labels_among, object_in
from .functions import function_meant_by, name_of
from .row_cases import rubrics_of
from .validation import as_bad_input

Metrics = Iterable[str | Callable[..., Any]] | Mapping[Any, float | None]

_THRESHOLDS = {WORD_MATCH: 0.8, MATCH_JUDGE: 0.5}
_OWN = {EXACT_MATCH: ExactMatch, FIELD_MATCH: FieldMatch}


class ProjectConfig(EvalConfig):
    """An eval config under which a case is scored only by the metrics that it has data for."""

    only_with_data: bool
    labels: list[str] | None = None
    """`None` if the user chose the metrics. Otherwise values are compared before a judge is asked,
    and this has the expected answers if they are labels.
    """
    functions: dict[str, Any] = Field(default={}, exclude=True)
    """The user's own metrics, by their names in `criteria`."""
    reads_rows: bool = Field(default=False, exclude=True)
    """Whether one of them takes `row`, so that any column may change a score."""


def with_default_thresholds(config: Any) -> Any:
    """Fill in each criterion that is `null` in an eval config's JSON data. ADK would refuse it."""
    if not (isinstance(config, dict) and isinstance(criteria := config.get("criteria"), dict)):
        return config
    unset = [name for name, each in criteria.items() if each is None]
    defaults = {n: _default_criterion(n, is_a_function=".py:" in n) for n in unset}
    return config | {"criteria": criteria | defaults}


def _default_criterion(name: str, *, is_a_function: bool) -> dict[str, Any]:
    partial_credit = {PARTIAL_CREDIT: True} if is_a_function or name == FIELD_MATCH else {}
    return {"threshold": _THRESHOLDS.get(name, 1), **partial_credit}


def choose_metrics(
    config: EvalConfig,
    folder: Path,
    sets: Mapping[str, list[EvalCase]],
    metrics: Metrics = (),
    rubrics: Sequence[str] = (),
) -> ProjectConfig:
    """Take `metrics`, or else those of the config in `folder`, or else what the cases need.

    The config's custom metrics and simulated user apply in any event.
    """
    cases = [case for each in sets.values() for case in each]
    names = metrics or config.criteria or _metrics_called_for(cases)
    given: Mapping[Any, Any] = names if isinstance(names, Mapping) else dict.fromkeys(names)
    taken = {*_OWN, *(each.value for each in PrebuiltMetrics), *(config.custom_metrics or ())}
    criteria: dict[str, Any] = {}
    functions, labels = {}, None
    for name, each in ({RUBRIC_JUDGE: None} | dict(given) if rubrics else given).items():
        if function := function_meant_by(name, Path() if metrics else folder):
            name = _apart_from({*taken, *given, *criteria}, name_of(function))
            functions[name] = function
        default = _default_criterion(name, is_a_function=name in functions)
        with as_bad_input(f"metric {name!r}"):
            written = default if each is None else {"threshold": each}
            criteria[name] = each if isinstance(each, BaseCriterion) else BaseCriterion(**written)
    if FIELD_MATCH in criteria.keys() - (config.custom_metrics or ()):
        _require_objects(cases)
    if MATCH_JUDGE in criteria and not (metrics or config.criteria):
        labels = labels_among(text for _, text in _right_answers_in(sets["train"]))
    if rubrics:
        if not all(isinstance(text, str) and text.strip() for text in rubrics):
            raise BadInput("a rubric must be a text, as in --rubric 'The answer is polite.'")
        own = getattr(criteria[RUBRIC_JUDGE], "rubrics", None) or ()
        update = {"rubrics": [*own, *rubrics_of(rubrics, "shared")]}
        criteria[RUBRIC_JUDGE] = criteria[RUBRIC_JUDGE].model_copy(update=update)
    ours = {"only_with_data": True, "labels": labels, "functions": functions}
    return ProjectConfig.model_validate(dict(config, criteria=criteria, **ours))


def _metrics_called_for(cases: list[EvalCase]) -> list[str]:
    names = (MATCH_JUDGE, TRAJECTORY, RUBRIC_JUDGE)
    return [name for name in names if any(case_has_data(name, None, case) for case in cases)]


def _apart_from(taken: set[Any], name: str) -> str:
    numbered = (f"{name}_{number}" for number in range(2, len(taken) + 2))
    return next(each for each in (name, *numbered) if each not in taken)


def _right_answers_in(cases: list[EvalCase]) -> Iterable[tuple[EvalCase, str]]:
    turns = ((case, turn) for case in cases for turn in case.conversation or ())
    return ((case, text) for case, turn in turns for text in right_answers(turn))


def _require_objects(cases: list[EvalCase]) -> None:
    for case, text in _right_answers_in(cases):
        if object_in(text) is None:
            raise BadInput(
                f'{FIELD_MATCH} needs each expected answer to be a JSON object, such as {{"city": '
                f'"Oslo"}}, and that of {case.eval_id!r} is not. Fix it, or use {EXACT_MATCH}'
            )


def registry_for(config: EvalConfig, functions: Mapping[str, type[Evaluator]]) -> Any:
    """Return a registry with ADK's metrics, the config's, ours and the user's functions."""
    registry = copy_of_registry(register_custom_metrics_from_config(config))
    scale = MetricValueInfo(interval=Interval(min_value=0, max_value=1))
    for name, evaluator in {**_OWN, **functions}.items():
        if name not in (config.custom_metrics or ()):
            info = MetricInfo(metric_name=name, description="", metric_value_info=scale)
            registry.register_evaluator(info, evaluator)
    return registry
