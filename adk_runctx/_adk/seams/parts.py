"""Access to the private state of an agent's parts: tools, plugins, classifiers and simulations."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.models.registry import LLMRegistry

from .. import deriving
from .lookup import adk_module, is_adk_instance, require_attribute

# Attributes that these classes derive from their arguments, under names that no argument has.
_DERIVED_ATTRIBUTES = {
    "OpenAPIToolset": ("tools",),
    "ReflectAndRetryToolPlugin": ("scope",),
    "SkillToolset": ("provided_tools_by_name", "provided_toolsets"),
}
# More of the same kind. They have a digest of their own, since older folders' digests lack them.
_CONFIGURATION_ATTRIBUTES = (
    *("_tool_settings", "_executor_system_instruction", "vertex_rag_store", "_serving_config"),
    *("_coordinate_space", "_return_direct", "_chunks"),
)


def derived_configuration_of(part: object) -> dict[str, object]:
    """Return the settings of an ADK tool, toolset or plugin that `adk_settings_of` leaves out."""
    # On a direct subclass of `BaseTool` or the like, an attribute of such a name is the user's.
    classes = (cls for cls in type(part).__mro__ if not cls.__name__.startswith("Base"))
    is_adks = any(cls.__module__.startswith("google.adk.") for cls in classes)
    state = getattr(part, "__dict__", {}) if is_adks else {}
    return {name: state[name] for name in _CONFIGURATION_ATTRIBUTES if name in state}


def default_model_of(agent: Any) -> object:
    """Return the model of `set_default_model`, or `None` if an `LlmAgent` has or inherits one."""
    ancestor = agent
    while ancestor is not None and not (isinstance(ancestor, LlmAgent) and ancestor.model):
        ancestor = ancestor.parent_agent
    return None if ancestor is not None else require_attribute(agent, "_default_model")


def adk_settings_of(part: Any) -> dict[str, object] | None:
    """Return the non-default settings of a part built on ADK's classes, or `None` for another.

    ADK keeps each constructor argument under its own name, with or without a leading underscore.
    """
    adk_classes = [cls for cls in type(part).__mro__ if cls.__module__.startswith("google.adk.")]
    if not adk_classes:
        return None
    state = getattr(part, "__dict__", {})
    attributes = {name.removeprefix("_"): value for name, value in state.items()}
    settings = {
        name: attributes[name]
        for name, default in _constructor_defaults(adk_classes).items()
        if attributes.get(name, default) != default
    }
    settings |= {name: value for name, value in attributes.items() if isinstance(value, BaseLlm)}
    declare = getattr(part, "_get_declaration", None)
    if declare and not declare.__module__.startswith("google.adk."):  # a tool of the user's class
        with suppress(Exception):
            settings["declaration"] = declare()
    return settings


def _constructor_defaults(classes: list[type]) -> dict[str, object]:
    """Return the default of each argument that the classes take. An earlier class's wins."""
    defaults: dict[str, object] = {}
    for cls in reversed(classes):
        arguments = inspect.signature(vars(cls).get("__init__", lambda: None)).parameters
        defaults |= {name: each.default for name, each in arguments.items()}
        defaults |= dict.fromkeys(_DERIVED_ATTRIBUTES.get(cls.__name__, ()))
    return defaults


def with_wrapped_model(part: Any, wrap: Callable[[BaseLlm], BaseLlm]) -> Any:
    """Return a `SemanticArgMatcher` or an `LlmClassifier` with `wrap` applied to its model.

    These build their model from a name when they need it. Any other part gives `None`.
    """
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


def simulation_engine_of(callback: Callable[..., object]) -> Any:
    """Return the engine of an environment simulation's callback, or `None` for another one."""
    if callback.__module__ != f"google.adk.{_SIMULATION}factory":
        return None
    return inspect.getclosurevars(callback).nonlocals["simulator_engine"]


def replace_simulation_engine(plugin: Any, replace: Callable[[Any], Any]) -> None:
    """Change the engine of an `EnvironmentSimulationPlugin`. Leave any other plugin alone."""
    if is_adk_instance(plugin, f"{_SIMULATION}plugin", "EnvironmentSimulationPlugin"):
        plugin._simulator_engine = replace(require_attribute(plugin, "_simulator_engine"))


def copy_simulation_engine(
    engine: Any, rename: Callable[[str], str], wrap_parts: Callable[[Any], Any]
) -> Any:
    """Return an engine that shares this one's state, but whose models are replaced.

    `rename` changes the model name from which the mock tools build their models. `wrap_parts` is
    applied to the analyzer's model and to the argument matchers.
    """
    config = require_attribute(engine, "_config")
    name = rename(config.simulation_model)
    if name == config.simulation_model:
        return engine
    # ADK adjusts the request's config by the model's name, so that is done first.
    adjust = require_attribute(
        adk_module(f"{_SIMULATION}engine"), "_simulation_model_configuration"
    )
    update = {"simulation_model": name, "simulation_model_configuration": adjust(config)}
    analyzer = require_attribute(engine, "_analyzer")
    analyzer_model = wrap_parts(require_attribute(analyzer, "_llm"))
    changed = {
        "_config": config.model_copy(update=update),
        "_analyzer": deriving.overlay(analyzer, {"_llm": analyzer_model}),
        "_args_matchers": wrap_parts(require_attribute(engine, "_args_matchers")),
    }
    return deriving.overlay(engine, changed)
