"""Loads what `adk optimize` loads, and checks all of it before anything is spent."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.cli.cli_eval import get_app_or_root_agent
from google.adk.models.registry import LLMRegistry
from google.adk.optimization.local_eval_sampler import LocalEvalSampler

from .._adk.agent_tree import agents_in
from .._adk.optimizers import OptimizerName
from .._adk.optimizers.run_dir import RunDir
from .._adk.optimizers.table import built_in_named
from .._jobs.reading import BadInput
from .._jobs.terminal import note
from .configs import as_bad_input, read_config, validated
from .eval_sets import load_eval_sets
from .keys import check_key
from .sampler_config import build_sampler, read_sampler_config

_LEAST = {
    "max_metric_calls": 0,
    "num_iterations": 0,
    "reflection_minibatch_size": 1,
    "batch_size": 1,
}


@dataclass(frozen=True)
class Project:
    agent: LlmAgent
    app: App | None
    sampler: LocalEvalSampler
    optimizer: Any
    parallelism: int | None


async def load_project(
    agent_dir: Path, kind: OptimizerName, sampler_path: Path, optimizer_path: Path | None
) -> Project:
    built_in = built_in_named(kind)
    config_class, gepa_parts = built_in.config_class, built_in.gepa_parts
    sampler_config = read_sampler_config(sampler_path, agent_dir)
    config = _optimizer_config(config_class, optimizer_path) if optimizer_path else config_class()
    eval_sets = load_eval_sets(sampler_config, agent_dir, sampler_path.parent)
    app, agent = await _app_and_agent(agent_dir)  # which may register models and define metrics

    with as_bad_input(f"optimizer_model {config.optimizer_model!r}"):
        optimizer = built_in.optimizer_class(config)
        check_key(LLMRegistry.new_llm(config.optimizer_model))
    _check_models(agent, app)
    sampler = build_sampler(sampler_config, eval_sets, sampler_path)
    if gepa_parts is not None:
        seed = gepa_parts(optimizer).seed(agent)
        with as_bad_input("run_dir"), RunDir(config.run_dir).claimed(seed, sampler):
            pass  # The run claims it again. Here a refusal is still bad input, with nothing spent.
    parallelism = getattr(sampler_config.eval_config, "parallelism", None)  # in newer ADKs
    return Project(agent, app, sampler, optimizer, parallelism)


def _optimizer_config(config_class: Any, path: Path) -> Any:
    config = validated(config_class, read_config(path), path)
    for name, least in _LEAST.items():
        if getattr(config, name, least) < least:
            raise BadInput(f"{path}: {name} must be at least {least}")
    if getattr(config, "run_dir", None):
        config.run_dir = str(Path(config.run_dir).absolute())  # the agent may change directory
    return config


async def _app_and_agent(agent_dir: Path) -> tuple[App | None, LlmAgent]:
    if not (agent_dir / "__init__.py").is_file():
        raise BadInput(f"{agent_dir} is not an agent folder: it has no __init__.py")
    with as_bad_input(f"cannot load the agent in {agent_dir}"):
        app, agent = await get_app_or_root_agent(str(agent_dir))
    if not isinstance(agent, LlmAgent) or not isinstance(agent.instruction, str):
        raise BadInput(f"the root agent in {agent_dir} must be an LlmAgent with a text instruction")
    return app, agent


def _check_models(root: LlmAgent, app: App | None) -> None:
    """Only a model that is sure to be called can keep the job from starting."""
    can_step_in = root.before_agent_callback or root.before_model_callback or (app and app.plugins)
    for agent in agents_in(root, set()):
        if not isinstance(agent, LlmAgent):
            continue
        is_sure = agent is root and not can_step_in
        try:
            with as_bad_input(f"the model of agent {agent.name!r}"):
                check_key(agent.canonical_model)
        except BadInput as problem:
            if is_sure:
                raise
            note(f"warning: {problem}")
