"""Reads a sampler config, and checks its metrics. ADK would turn their errors into zero scores."""

import math
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from google.adk.evaluation.eval_case import EvalCase
from google.adk.evaluation.eval_config import get_eval_metrics_from_config
from google.adk.evaluation.eval_metrics import EvalMetric, MetricInfo
from google.adk.evaluation.evaluator import Evaluator
from google.adk.evaluation.in_memory_eval_sets_manager import InMemoryEvalSetsManager
from google.adk.evaluation.simulation.user_simulator_provider import UserSimulatorProvider
from google.adk.optimization.local_eval_sampler import LocalEvalSampler, LocalEvalSamplerConfig
from google.adk.workflow import BaseNode

from .._adk.evaluation.borrowing import with_borrowed_models
from .._adk.evaluation.scorability import cases_of, refuse_unscorable_sets, scoring_warnings
from .._adk.metering.models import models_of
from .._adk.seams.evaluation import evaluator_class, local_eval_config
from .._adk.seams.scoring import registry_of
from .._core.errors import BadInput
from . import input_log
from .api_keys import check_hosted_metric, check_key
from .origin import Origin, set_origin
from .source_code import Code
from .validation import as_bad_input, suggestion, validated

_SETS = ("train", "validation")

Samplers = tuple[LocalEvalSampler, LocalEvalSampler | None]
"""That of the search, and that of the test if there is one."""


def checked_config(data: object, path: Path, agent_dir: Path) -> LocalEvalSamplerConfig:
    """Parse a sampler config, and check that it fits the agent's folder and has criteria."""
    config = validated(LocalEvalSamplerConfig, data, path)
    if (name := config.app_name) != agent_dir.name:
        raise BadInput(
            f"{path}: app_name is {name!r}, but the agent's folder is {agent_dir.name!r}"
        )
    if not config.eval_config.criteria:
        raise BadInput(f"{path}: eval_config.criteria is empty, so every score would be 0")
    return config


def build_sampler(
    config: LocalEvalSamplerConfig,
    eval_sets: dict[str, list[EvalCase]],
    path: Path,
    agent: BaseNode,
    code: Code,
) -> LocalEvalSampler:
    """Build a `LocalEvalSampler` over the given eval sets, and check its metrics.

    Load the agent's code first, since it may register models and define metrics.
    """
    set_origin(sampler := sampler_over(config, eval_sets, path), Origin(code))
    sampler = with_borrowed_models(sampler, agent)
    check_evaluation(sampler, chain(*eval_sets.values()), path)
    if not sampler.get_train_example_ids() or not sampler.get_validation_example_ids():
        raise BadInput(f"{path} selects no training cases or no validation cases")
    refuse_unscorable_sets(sampler, _SETS)
    cases = [case for each in _SETS for case in cases_of(sampler, each)]
    for warning in scoring_warnings(config.eval_config, cases):
        input_log.warning(warning)
    return sampler


def sampler_over(
    config: LocalEvalSamplerConfig, eval_sets: dict[str, list[EvalCase]], path: Path
) -> LocalEvalSampler:
    manager = InMemoryEvalSetsManager()
    with as_bad_input(str(path)):
        for name, cases in eval_sets.items():
            manager.create_eval_set(config.app_name, name)
            for case in cases:
                manager.add_eval_case(config.app_name, name, case)
        return LocalEvalSampler(config, manager)


def check_evaluation(sampler: LocalEvalSampler, cases: Iterable[EvalCase], path: Path) -> None:
    """Check each metric, and build each judge and the simulated user once to check their keys."""
    eval_config, registry = local_eval_config(sampler), registry_of(sampler)
    known = {info.metric_name: info for info in registry.get_registered_metrics()}
    for metric in get_eval_metrics_from_config(eval_config):
        name = metric.metric_name
        if name not in known:
            raise BadInput(f"{path}: unknown metric {name!r}; {suggestion(name, known)}")
        if name not in (eval_config.custom_metrics or ()):
            _check_threshold(metric, known[name], path)
            _check_criterion(metric, evaluator_class(registry, name), path)
        check_hosted_metric(name)
        with as_bad_input(f"{path}: metric {name!r}"):
            for llm in models_of(registry.get_evaluator(metric)).values():
                check_key(llm)
    if scenario := next((case for case in cases if case.conversation_scenario), None):
        with as_bad_input(f"{path}: the simulated user"):
            user = UserSimulatorProvider(eval_config.user_simulator_config).provide(scenario)
            for llm in models_of(user).values():
                check_key(llm)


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
