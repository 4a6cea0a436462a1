"""Chooses the metrics for a file of cases, and gives their judges a model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from google.adk.evaluation.eval_case import EvalCase
from google.adk.evaluation.eval_config import EvalConfig
from google.adk.evaluation.eval_metrics import BaseCriterion, Interval, MetricInfo, MetricValueInfo
from google.adk.evaluation.metric_evaluator_registry import register_custom_metrics_from_config
from google.adk.models.base_llm import BaseLlm
from pydantic.alias_generators import to_snake

from .._adk.evaluation.borrowing import BorrowingUserConfig, placeholder_for
from .._adk.evaluation.metrics import (
    EXACT_MATCH,
    MATCH_JUDGE,
    RUBRIC_JUDGE,
    TRAJECTORY,
    ExactMatch,
    case_has_data,
)
from .._adk.seams.evaluation import evaluator_class
from .._adk.seams.scoring import copy_of_registry
from .._core.errors import BadInput
from .files import read_config
from .rows import rubrics_of
from .validation import as_bad_input, validated

Metrics = Iterable[str] | Mapping[str, float | None]

_THRESHOLDS = {"response_match_score": 0.8, MATCH_JUDGE: 0.5}
_JUDGE_SAMPLES = 3


class CaseFileConfig(EvalConfig):
    """An eval config under which a case is scored only by the metrics that it has data for."""

    only_with_data: bool


def choose_metrics(
    cases: list[EvalCase], metrics: Metrics | None, rubrics: Sequence[str], config_path: Path | None
) -> CaseFileConfig:
    """Take `metrics`, or else those of the config at `config_path`, or else what the cases need.

    The config's custom metrics and simulated user apply in any event.
    """
    config = validated(EvalConfig, read_config(config_path) if config_path else {}, config_path)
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
    return CaseFileConfig.model_validate(dict(config, criteria=criteria, only_with_data=True))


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


def judge_options(config: EvalConfig, registry: Any) -> dict[str, dict[str, Any]]:
    """Return the judge's options as they were written, for each metric that has a judge."""
    judges = {}
    for name in (info.metric_name for info in registry.get_registered_metrics()):
        criterion_type = getattr(evaluator_class(registry, name), "criterion_type", BaseCriterion)
        if name in config.criteria and "judge_model_options" in criterion_type.model_fields:
            written = getattr(config.criteria[name], "model_extra", None) or {}
            options = written.get("judge_model_options") or written.get("judgeModelOptions") or {}
            with as_bad_input(f"the judge_model_options of {name!r}"):
                judges[name] = {to_snake(key): value for key, value in options.items()}
    return judges


def name_judges(
    config: EvalConfig, registry: Any, judge_model: str | None, borrow: Callable[[], BaseLlm]
) -> None:
    """Give each judge `judge_model`, or else the one that its config names, or else the agent's."""
    for name, options in judge_options(config, registry).items():
        if judge_model or not options.get("judge_model"):
            model = judge_model or placeholder_for(borrow())
            criterion: Any = config.criteria[name]
            criterion.model_extra.pop("judgeModelOptions", None)
            criterion.judge_model_options = {"num_samples": _JUDGE_SAMPLES} | options
            criterion.judge_model_options["judge_model"] = model


def name_simulated_user(config: EvalConfig, borrow: Callable[[], BaseLlm]) -> None:
    """Give the simulated user the agent's model, unless the config names another."""
    user = config.user_simulator_config
    written = {name: getattr(user, name) for name in user.model_fields_set} if user else {}
    if "model" not in written:
        with as_bad_input("the simulated user needs a model in user_simulator_config"):
            written |= {"model": placeholder_for(borrow()), "llm": borrow()}
            config.user_simulator_config = BorrowingUserConfig(**written)
