"""Meters the judges and simulated users of ADK's `LocalEvalSampler`.

Both build their model from a name. Metering the finished object, as opposed to renaming the
model for `LLMRegistry`, keeps every choice that ADK makes by that name.
"""

from __future__ import annotations

import functools
from typing import Any, TypeVar

from google.adk.agents import LlmAgent

from ..seams.evaluation import local_eval_config, local_eval_copy, run_cases_with, way_to_run_cases
from .agents import MeteredCopy, metered_tree
from .models import Meter, models_of, routed
from .unseen import warn_unmetered

T = TypeVar("T")

HOSTED_METRICS = {
    "multi_turn_task_success_v1",
    "multi_turn_tool_use_quality_v1",
    "multi_turn_trajectory_quality_v1",
    "response_evaluation_score",
    "safety_v1",
}


def with_metered_evaluation(sampler: Any) -> Any:
    """Return a copy of a `LocalEvalSampler` whose agent, judges and simulated users are metered."""
    from google.adk.evaluation.simulation.llm_backed_user_simulator import (
        LlmBackedUserSimulatorConfig,
    )

    config = local_eval_config(sampler)
    for metric in sorted(HOSTED_METRICS.intersection(config.criteria)):
        warn_unmetered(f"the hosted metric {metric!r}")
    simulator = config.user_simulator_config or LlmBackedUserSimulatorConfig()
    if type(simulator) is LlmBackedUserSimulatorConfig:
        simulator = _metered_simulator_config().model_construct(**dict(simulator))
        config = config.model_copy(update={"user_simulator_config": simulator})
    elif type(simulator) is not _metered_simulator_config():
        warn_unmetered(f"the simulated user of {type(simulator).__name__}")
    copy = local_eval_copy(sampler, config, _MeteredJudges)
    # A sampler around this one may hand it a tree of its own, in the candidate's place.
    run_cases = way_to_run_cases(copy)

    @functools.wraps(run_cases)
    async def run_metered(agent: LlmAgent, *args: Any, **kwargs: Any) -> Any:
        return await run_cases(metered_tree(agent), *args, **kwargs)

    run_cases_with(copy, run_metered)
    return copy


def _meter_models_of(owner: T, stage: str) -> T:
    for name, llm in models_of(owner).items():
        setattr(owner, name, routed(llm, Meter(stage)))
    for name, metered in MeteredCopy(stage).changes(getattr(owner, "__dict__", {})).items():
        setattr(owner, name, metered)
    return owner


class _MeteredJudges:
    """Wraps a metric registry, which builds a new evaluator for each use."""

    def __init__(self, registry: Any) -> None:
        self._registry = registry

    def get_evaluator(self, eval_metric: Any) -> Any:
        return _meter_models_of(self._registry.get_evaluator(eval_metric=eval_metric), "judge")

    def __getattr__(self, name: str) -> Any:
        return getattr(super().__getattribute__("_registry"), name)


@functools.cache
def _metered_simulator_config() -> type[Any]:
    """Register a config class of our own, for which ADK builds a metered simulator."""
    from google.adk.evaluation.simulation import llm_backed_user_simulator as backed
    from google.adk.evaluation.simulation.user_simulator import register_user_simulator

    class MeteredConfig(backed.LlmBackedUserSimulatorConfig):
        pass

    class MeteredSimulator(backed.LlmBackedUserSimulator):
        def __init__(self, **arguments: Any) -> None:
            super().__init__(**arguments)
            _meter_models_of(self, "user_simulator")

    register_user_simulator(MeteredConfig, MeteredSimulator)
    return MeteredConfig
