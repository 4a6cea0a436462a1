"""Loads what `adk optimize` loads, and checks all of it before anything is spent."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.cli.cli_eval import get_root_agent
from google.adk.evaluation.eval_config import get_eval_metrics_from_config
from google.adk.evaluation.in_memory_eval_sets_manager import InMemoryEvalSetsManager
from google.adk.evaluation.metric_evaluator_registry import register_custom_metrics_from_config
from google.adk.evaluation.simulation.user_simulator_provider import UserSimulatorProvider
from google.adk.models.registry import LLMRegistry
from google.adk.optimization import gepa_root_agent_optimizer as adk_root
from google.adk.optimization import gepa_root_agent_prompt_optimizer as adk_prompt
from google.adk.optimization import simple_prompt_optimizer as adk_simple
from google.adk.optimization.local_eval_sampler import LocalEvalSampler, LocalEvalSamplerConfig
from google.adk.tools.agent_tool import AgentTool

from ..._adk import seams
from ..._adk.metering.models import models_of
from ..._adk.optimizers import built_in
from ..._adk.optimizers.run_dir import RunDir
from ..._jobs.reading import BadInput, read_json
from .configs import blaming, reject_unknown_keys, suggestion, validated
from .eval_sets import load_eval_sets, separate_shared_ids
from .keys import check_hosted_metric, check_key

_OPTIMIZERS: dict[str, tuple[Any, Any, type[seams.GepaParts] | None]] = {
    "gepa-prompt": (
        built_in.GEPARootAgentPromptOptimizer,
        adk_prompt.GEPARootAgentPromptOptimizerConfig,
        seams.GepaParts,
    ),
    "gepa-root": (
        built_in.GEPARootAgentOptimizer,
        adk_root.GEPARootAgentOptimizerConfig,
        seams.GepaRootParts,
    ),
    "simple": (built_in.SimplePromptOptimizer, adk_simple.SimplePromptOptimizerConfig, None),
}
_SIZES = ("max_metric_calls", "reflection_minibatch_size", "num_iterations", "batch_size")


@dataclass(frozen=True)
class Project:
    agent: LlmAgent
    sampler: LocalEvalSampler
    optimizer: Any
    parallelism: int | None


async def load_project(
    agent_dir: Path, kind: str, sampler_path: Path, optimizer_path: Path | None
) -> Project:
    optimizer_class, config_class, gepa_parts = _OPTIMIZERS[kind]
    sampler_config = _sampler_config(sampler_path, agent_dir)
    config = _optimizer_config(config_class, optimizer_path) if optimizer_path else config_class()
    eval_sets = load_eval_sets(sampler_config, agent_dir)
    separate_shared_ids(sampler_config, eval_sets)
    agent = await _agent(agent_dir)  # which may register models and define metrics

    with blaming(f"optimizer_model {config.optimizer_model!r}"):
        optimizer = optimizer_class(config)
        check_key(LLMRegistry.new_llm(config.optimizer_model))
    for each in _llm_agents(agent, set()):
        with blaming(f"the model of agent {each.name!r}"):
            check_key(each.canonical_model)
    _check_evaluation(sampler_config, eval_sets, sampler_path)
    with blaming(str(sampler_path)):
        sampler = LocalEvalSampler(sampler_config, eval_sets)
    if not sampler.get_train_example_ids() or not sampler.get_validation_example_ids():
        raise BadInput(f"{sampler_path} selects no training cases or no validation cases")
    if gepa_parts is not None:
        seed = gepa_parts(optimizer).seed(agent)
        with blaming("run_dir"), RunDir(config.run_dir).claimed(seed, sampler):
            pass  # The run claims it again. Here a refusal is still bad input, with nothing spent.
    parallelism = getattr(sampler_config.eval_config, "parallelism", None)  # in newer ADKs
    return Project(agent, sampler, optimizer, parallelism)


def _optimizer_config(config_class: Any, path: Path) -> Any:
    data = read_json(path)
    reject_unknown_keys(data, [config_class], path)
    config = validated(config_class, data, path)
    for name in _SIZES:
        if getattr(config, name, 1) < 1:
            raise BadInput(f"{path}: {name} must be at least 1")
    if getattr(config, "run_dir", None):
        config.run_dir = str(Path(config.run_dir).absolute())  # the agent may change directory
    return config


def _sampler_config(path: Path, agent_dir: Path) -> LocalEvalSamplerConfig:
    data = read_json(path)
    reject_unknown_keys(_without_custom_criteria(data), [LocalEvalSamplerConfig], path)
    config = validated(LocalEvalSamplerConfig, data, path)
    if config.app_name != agent_dir.name:
        raise BadInput(
            f"{path}: app_name is {config.app_name!r}, but the agent's folder is {agent_dir.name!r}"
        )
    return config


def _without_custom_criteria(data: Any) -> Any:
    """A custom metric's criterion may have any keys that its function reads."""
    try:
        data = copy.deepcopy(data)
        config = data["eval_config"]
        for name in config.get("custom_metrics") or config.get("customMetrics") or ():
            config["criteria"].pop(name, None)
    except (AttributeError, KeyError, TypeError):
        pass  # validation says what is wrong with the shape
    return data


async def _agent(agent_dir: Path) -> LlmAgent:
    if not (agent_dir / "__init__.py").is_file():
        raise BadInput(f"{agent_dir} is not an agent folder: it has no __init__.py")
    with blaming(f"cannot load the agent in {agent_dir}"):
        agent = await get_root_agent(str(agent_dir))
    if not isinstance(agent, LlmAgent) or not isinstance(agent.instruction, str):
        raise BadInput(f"the root agent in {agent_dir} must be an LlmAgent with a text instruction")
    return agent


def _llm_agents(agent: BaseAgent, seen: set[int]) -> Iterator[LlmAgent]:
    if id(agent) in seen:
        return
    seen.add(id(agent))
    if isinstance(agent, LlmAgent):
        yield agent
    tools = [tool.agent for tool in getattr(agent, "tools", ()) if isinstance(tool, AgentTool)]
    for child in (*getattr(agent, "sub_agents", ()), *tools):
        yield from _llm_agents(child, seen)


def _check_evaluation(
    config: LocalEvalSamplerConfig, eval_sets: InMemoryEvalSetsManager, path: Path
) -> None:
    """Build each judge and simulated user once. ADK would turn their errors into zero scores."""
    eval_config = config.eval_config
    if not eval_config.criteria:
        raise BadInput(f"{path}: eval_config.criteria is empty, so every score would be 0")
    registry = register_custom_metrics_from_config(eval_config)
    known = {info.metric_name: info for info in registry.get_registered_metrics()}
    for metric in get_eval_metrics_from_config(eval_config):
        name = metric.metric_name
        if name not in known:
            raise BadInput(f"{path}: unknown metric {name!r}; {suggestion(name, known)}")
        scale = known[name].metric_value_info.interval
        is_custom = name in (eval_config.custom_metrics or ())
        if scale and not is_custom and (metric.threshold or 0) > scale.max_value:
            raise BadInput(
                f"{path}: no {name} can reach its threshold; the most is {scale.max_value}"
            )
        check_hosted_metric(name)
        with blaming(f"{path}: metric {name!r}"):
            for llm in models_of(registry.get_evaluator(metric)).values():
                check_key(llm)
    sets = (
        eval_sets.get_eval_set(config.app_name, n)
        for n in eval_sets.list_eval_sets(config.app_name)
    )
    cases = (case for each in sets if each for case in each.eval_cases)
    if scenario := next((case for case in cases if case.conversation_scenario), None):
        with blaming(f"{path}: the simulated user"):
            user = UserSimulatorProvider(eval_config.user_simulator_config).provide(scenario)
            for llm in models_of(user).values():
                check_key(llm)
