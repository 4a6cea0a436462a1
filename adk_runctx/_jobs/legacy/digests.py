"""Computes a job's digests as earlier releases did, to check a folder that one of them made.

Stored folders depend on every detail here, so none of it may change.
"""

import inspect
from collections.abc import Iterator
from typing import Any

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.apps import App
from google.adk.models.base_llm import BaseLlm
from google.adk.workflow import BaseNode
from pydantic import BaseModel

from ..._adk.declarations import SAMPLING
from ..._adk.evaluation.fingerprint import cases_digest, settings_of
from ..._adk.metering.models import models_of
from ..._adk.metering.samplers import AnySampler
from ..._adk.prompts import instruction_of
from ..._adk.seams.clients import client_arguments
from ..._adk.seams.gepa import skills_of
from ..._core.candidates import digest

IMPLIED = {"the targets": digest(None)}
"""The first release could only rewrite the root, so it stored no digest of the targets."""
IMPLIED_IF_ABSENT = {"the rewrite rules": digest(None)}
"""A folder with no digest of these parts is from a release that did not have them."""


def first_digests(seed: BaseNode, sampler: AnySampler, app: App | None) -> dict[str, str]:
    """Return the first release's digests, for the parts that are computed differently today."""
    agents = list(_agents_in(seed, set()))
    parts = {
        "the agent's models": [(each.name, _model_of(each)) for each in agents if _model_of(each)],
        "the agent's tools": [_tool(tool) for a in agents for tool in getattr(a, "tools", ())],
        "the agent's settings": _settings(seed),
        "the sub-agents": [_sub_agent(each) for each in agents[1:]],
        "the app's plugins": [plugin.name for plugin in getattr(app, "plugins", ())],
    }
    return {name: digest(part) for name, part in parts.items()} | {
        "the training cases": cases_digest(sampler, "train", with_event_ids=True),
        "the validation cases": cases_digest(sampler, "validation", with_event_ids=True),
    }


def _agents_in(agent: object, seen: set[int]) -> Iterator[BaseAgent]:
    if isinstance(agent, BaseAgent) and id(agent) not in seen:
        seen.add(id(agent))
        yield agent
        held = (getattr(tool, "agent", None) for tool in getattr(agent, "tools", ()))
        for child in (*agent.sub_agents, *held):
            yield from _agents_in(child, seen)


def _model_of(agent: BaseAgent) -> list[object]:
    model = getattr(agent, "model", "")
    if not isinstance(model, BaseLlm):
        return [str(model), {}] if model else []
    arguments = client_arguments(model)
    return [model.model, {name: repr(arguments[name]) for name in SAMPLING if name in arguments}]


def _tool(tool: Any) -> list[object]:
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
    texts = [instruction_of(agent), skills_of(agent)] if isinstance(agent, LlmAgent) else None
    return [type(agent).__name__, texts, _settings(agent)]


def _settings(agent: BaseNode) -> list[object]:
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
