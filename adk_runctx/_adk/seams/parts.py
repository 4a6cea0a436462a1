"""The parts of an agent that build their model from a name, the first time that they need it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from google.adk.models.base_llm import BaseLlm
from google.adk.models.registry import LLMRegistry

from .. import deriving
from .lookup import adk_module, is_a, need


def with_wrapped_model(part: Any, wrap: Callable[[BaseLlm], BaseLlm]) -> Any:
    """Copy a semantic matcher or an `LlmClassifier`. Return `None` for any other part."""
    if is_a(part, "labs.classifiers._llm_classifier", "LlmClassifier"):
        llm = need(part, "_get_llm")()
        wrapped = wrap(llm)
        return part if wrapped is llm else part.model_copy(update={"model": wrapped})
    if is_a(part, "tools.tool_args_matcher._semantic_arg_matcher", "SemanticArgMatcher"):
        name = part.model or need(part, "_DEFAULT_MODEL")
        llm = need(part, "_llm") or LLMRegistry.new_llm(name)
        if (wrapped := wrap(llm)) is not llm:
            part = part.model_copy()
            part._llm = wrapped
        return part
    return None


_SIMULATION = "tools.environment_simulation.environment_simulation_"


def simulation_behind(callback: Callable[..., object]) -> Any:
    """Return the engine of an environment simulation's callback, or `None` for another one."""
    if callback.__module__ != f"google.adk.{_SIMULATION}factory":
        return None
    return inspect.getclosurevars(callback).nonlocals["simulator_engine"]


def replace_simulation(plugin: Any, replace: Callable[[Any], Any]) -> None:
    """Change the engine of an `EnvironmentSimulationPlugin`. Leave any other plugin alone."""
    if is_a(plugin, f"{_SIMULATION}plugin", "EnvironmentSimulationPlugin"):
        plugin._simulator_engine = replace(need(plugin, "_simulator_engine"))


def simulation_with(
    engine: Any, rename: Callable[[str], str], wrap_parts: Callable[[Any], Any]
) -> Any:
    """Return an engine that shares this one's state, with another model name for its mocks."""
    config = need(engine, "_config")
    name = rename(config.simulation_model)
    if name == config.simulation_model:
        return engine
    update = {"simulation_model": name}
    # Newer ADKs adjust the request's config by the model's name, so that is done first.
    if adjust := getattr(
        adk_module(f"{_SIMULATION}engine"), "_simulation_model_configuration", None
    ):
        update["simulation_model_configuration"] = adjust(config)
    analyzer = need(engine, "_analyzer")
    changed = {
        "_config": config.model_copy(update=update),
        "_analyzer": deriving.overlay(analyzer, {"_llm": wrap_parts(need(analyzer, "_llm"))}),
        "_args_matchers": wrap_parts(getattr(engine, "_args_matchers", {})),
    }
    return deriving.overlay(engine, changed)
