"""Digests of all that a job's saved work depends on, each under the name that a refusal uses."""

from __future__ import annotations

import inspect
from typing import Any

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.models.base_llm import BaseLlm
from msgspec import structs
from pydantic import BaseModel

from .._adk.agent_tree import agents_in
from .._adk.evaluation.fingerprint import cases_digest, criteria_digest, digest, settings_of
from .._adk.metering.models import models_of
from .._adk.seams.clients import client_arguments
from .._adk.seams.optimizers import config_of
from .cases.scoreboard import texts_of
from .plan import kind_of

# These say how long the search is, where it logs and how a request travels, not what it finds.
_MAY_CHANGE = {
    "max_metric_calls": True,
    "num_iterations": True,
    "run_dir": True,
    "model_configuration": {"http_options"},
}
# Of a `LiteLlm`'s keywords, those that shape an answer. A key or an address may change.
_SAMPLING = (
    *("temperature", "top_p", "top_k", "seed", "stop", "frequency_penalty", "presence_penalty"),
    *("max_tokens", "max_completion_tokens", "reasoning_effort", "thinking"),
)


def identity_of(optimizer: object, seed: LlmAgent, sampler: Any, app: Any) -> dict[str, str]:
    agents = list(agents_in(seed, set()))
    parts = {
        "the seed prompt": structs.astuple(texts_of(seed)),
        "the agent's models": [(each.name, _model_of(each)) for each in agents if _model_of(each)],
        "the agent's tools": [_tool(tool) for a in agents for tool in getattr(a, "tools", ())],
        "the agent's settings": _settings(seed),
        "the sub-agents": [_sub_agent(each) for each in agents[1:]],
        "the app's plugins": [plugin.name for plugin in getattr(app, "plugins", ())],
        "the optimizer": kind_of(optimizer) or type(optimizer).__name__,
        "the optimizer's settings": _optimizer_settings(optimizer),
    }
    return {name: digest(part) for name, part in parts.items()} | {
        "the training cases": cases_digest(sampler, "train"),
        "the validation cases": cases_digest(sampler, "validation"),
        "the criteria": criteria_digest(sampler),
    }


def _model_of(agent: BaseAgent) -> list[object]:
    model = getattr(agent, "model", "")
    if not isinstance(model, BaseLlm):
        return [str(model), {}] if model else []
    arguments = client_arguments(model)
    return [model.model, {name: repr(arguments[name]) for name in _SAMPLING if name in arguments}]


def _tool(tool: Any) -> list[object]:
    """What the agent's model is told of a tool, as far as that can be known without calling it."""
    function = getattr(tool, "func", tool)
    if inspect.isroutine(function):
        return [function.__name__, function.__doc__, list(inspect.signature(function).parameters)]
    texts = (getattr(tool, name, None) for name in ("name", "description", "tool_name_prefix"))
    names = getattr(tool, "tool_filter", None)
    return [
        type(tool).__name__,
        [text for text in texts if isinstance(text, str)],
        names if isinstance(names, list) else None,
        [llm.model for llm in models_of(tool).values()],
    ]


def _sub_agent(agent: BaseAgent) -> list[object]:
    texts = structs.astuple(texts_of(agent)) if isinstance(agent, LlmAgent) else None
    return [type(agent).__name__, texts, _settings(agent)]


def _settings(agent: BaseAgent) -> list[object]:
    fields = type(agent).model_fields
    changed = {
        name: value
        for name, value in vars(agent).items()
        if name in fields and value != fields[name].default
    }
    plain = {
        name: value
        for name, value in changed.items()
        if isinstance(value, str | int) and name not in ("instruction", "model")
    }
    helpers = [
        type(changed[name]).__name__ for name in ("planner", "code_executor") if name in changed
    ]
    thinking = getattr(changed.get("planner"), "thinking_config", None)
    config = getattr(agent, "generate_content_config", None)
    schema = getattr(agent, "output_schema", None)
    is_a_model = isinstance(schema, type) and issubclass(schema, BaseModel)
    return [
        plain,
        helpers,
        thinking and settings_of(thinking),
        settings_of(config, exclude={"http_options"}) if config else {},
        list(schema.model_fields) if schema and is_a_model else None,
    ]


def _optimizer_settings(optimizer: object) -> object:
    if kind_of(optimizer) is None:
        return None
    config = config_of(optimizer)
    # The model is named even where it is the default, since a later ADK may have another.
    return [config.optimizer_model, settings_of(config, exclude=_MAY_CHANGE)]
