"""The settings of an agent's parts, and those that build their model from a name when needed."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from google.adk.models.base_llm import BaseLlm
from google.adk.models.registry import LLMRegistry

from .. import deriving
from .lookup import adk_module, is_adk_instance, require_attribute

# What a class has made of some of its arguments.
_KEPT_UNDER_OTHER_NAMES = {
    "OpenAPIToolset": ("tools",),
    "ReflectAndRetryToolPlugin": ("scope",),
    "SkillToolset": ("provided_tools_by_name", "provided_toolsets"),
}


def settings_of_adks(part: Any) -> dict[str, object] | None:
    """Return what ADK's constructors were given for a tool, a plugin or the like; or else `None`.

    ADK keeps each argument under its name, with or without an underscore in front.
    """
    adks = [cls for cls in type(part).__mro__ if cls.__module__.startswith("google.adk.")]
    if not adks:
        return None
    defaults: dict[str, object] = {}
    for cls in reversed(adks):
        arguments = inspect.signature(vars(cls).get("__init__", lambda: None)).parameters
        defaults |= {name: each.default for name, each in arguments.items()}
        defaults |= dict.fromkeys(_KEPT_UNDER_OTHER_NAMES.get(cls.__name__, ()))
    kept = {name.removeprefix("_"): value for name, value in getattr(part, "__dict__", {}).items()}
    settings = {n: kept[n] for n, default in defaults.items() if kept.get(n, default) != default}
    settings |= {name: value for name, value in kept.items() if isinstance(value, BaseLlm)}
    declare = getattr(part, "_get_declaration", None)
    if declare and not declare.__module__.startswith("google.adk."):  # a tool of the user's class
        with suppress(Exception):
            settings["declaration"] = declare()
    return settings


def with_wrapped_model(part: Any, wrap: Callable[[BaseLlm], BaseLlm]) -> Any:
    """Copy a semantic matcher or an `LlmClassifier`. Return `None` for any other part."""
    if is_adk_instance(part, "labs.classifiers._llm_classifier", "LlmClassifier"):
        llm = require_attribute(part, "_get_llm")()
        wrapped = wrap(llm)
        return part if wrapped is llm else part.model_copy(update={"model": wrapped})
    if is_adk_instance(part, "tools.tool_args_matcher._semantic_arg_matcher", "SemanticArgMatcher"):
        name = part.model or require_attribute(part, "_DEFAULT_MODEL")
        llm = require_attribute(part, "_llm") or LLMRegistry.new_llm(name)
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
    if is_adk_instance(plugin, f"{_SIMULATION}plugin", "EnvironmentSimulationPlugin"):
        plugin._simulator_engine = replace(require_attribute(plugin, "_simulator_engine"))


def simulation_with(
    engine: Any, rename: Callable[[str], str], wrap_parts: Callable[[Any], Any]
) -> Any:
    """Return an engine that shares this one's state, with another model name for its mocks."""
    config = require_attribute(engine, "_config")
    name = rename(config.simulation_model)
    if name == config.simulation_model:
        return engine
    update = {"simulation_model": name}
    # Newer ADKs adjust the request's config by the model's name, so that is done first.
    if adjust := getattr(
        adk_module(f"{_SIMULATION}engine"), "_simulation_model_configuration", None
    ):
        update["simulation_model_configuration"] = adjust(config)
    analyzer = require_attribute(engine, "_analyzer")
    changed = {
        "_config": config.model_copy(update=update),
        "_analyzer": deriving.overlay(
            analyzer, {"_llm": wrap_parts(require_attribute(analyzer, "_llm"))}
        ),
        "_args_matchers": wrap_parts(getattr(engine, "_args_matchers", {})),
    }
    return deriving.overlay(engine, changed)
