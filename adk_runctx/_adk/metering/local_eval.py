"""Meters the judges and simulated users of ADK's `LocalEvalSampler`.

Both build their model from a name. Metering the finished object, as opposed to renaming the
model for `LLMRegistry`, keeps every choice that ADK makes by that name.
"""

from __future__ import annotations

import functools
from typing import Any, ClassVar

from google.adk.agents import LlmAgent

from ..seams.evaluation import adapt_local_eval, local_eval_config
from ..seams.lookup import Step
from .agents import MeteredCopy, metered_tree
from .models import Meter, models_of, routed
from .unmetered import warn_unmetered

# These run on a hosted service, whose model calls cannot be metered.
HOSTED_METRICS = {
    "multi_turn_task_success_v1",
    "multi_turn_tool_use_quality_v1",
    "multi_turn_trajectory_quality_v1",
    "response_evaluation_score",
    "safety_v1",
}


def with_metered_evaluation(sampler: Any) -> Any:
    """Return a copy of a `LocalEvalSampler` whose agent, judges and simulated users are metered."""
    from google.adk.evaluation.simulation import llm_backed_user_simulator as backed

    config = local_eval_config(sampler)
    for metric in sorted(HOSTED_METRICS.intersection(config.criteria)):
        warn_unmetered(f"the hosted metric {metric!r}")
    simulator = config.user_simulator_config or backed.LlmBackedUserSimulatorConfig()
    if type(simulator) is backed.LlmBackedUserSimulatorConfig:
        written = simulator.model_fields_set
        simulator = _metered_simulator_config().model_construct(written, **dict(simulator))
        config = config.model_copy(update={"user_simulator_config": simulator})
    elif not getattr(simulator, "is_metered", False):
        warn_unmetered(f"the simulated user of {type(simulator).__name__}")
    return adapt_local_eval(
        sampler,
        eval_config=config,
        prepare_evaluator=lambda evaluator, _: _meter_models_of(evaluator, "judge"),
        wrap_run_cases=lambda _, run_cases: _with_metered_agent(run_cases),
    )


def _with_metered_agent(run_cases: Step) -> Step:
    """Meter the agent that is run: a wrapping sampler may pass its own, and not the candidate."""

    @functools.wraps(run_cases)
    async def run_metered(agent: LlmAgent, *args: Any, **kwargs: Any) -> Any:
        return await run_cases(metered_tree(agent), *args, **kwargs)

    return run_metered


def _meter_models_of(owner: object, stage: str) -> None:
    """Replace the models and agents that an evaluator or a simulator holds with metered ones."""
    for name, llm in models_of(owner).items():
        setattr(owner, name, routed(llm, Meter(stage)))
    for name, metered in MeteredCopy(stage).changes(getattr(owner, "__dict__", {})).items():
        setattr(owner, name, metered)


@functools.cache
def _metered_simulator_config() -> type[Any]:
    """Register and return a config class for which ADK builds a metered user simulator."""
    from google.adk.evaluation.simulation import llm_backed_user_simulator as backed
    from google.adk.evaluation.simulation.user_simulator import register_user_simulator

    class MeteredConfig(backed.LlmBackedUserSimulatorConfig):
        is_metered: ClassVar[bool] = True

    class MeteredSimulator(backed.LlmBackedUserSimulator):
        def __init__(self, **arguments: Any) -> None:
            super().__init__(**arguments)
            _meter_models_of(self, "user_simulator")

    register_user_simulator(MeteredConfig, MeteredSimulator)
    return MeteredConfig
