"""Copies an agent tree so that every model in it is metered."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.tools.base_tool import BaseTool
from pydantic import BaseModel

from .. import deriving
from .models import Meter, Responses, Send, metered_stage, route_of, routed

AGENT_STAGE = "agent"
# A larger container is a tool's data, and too slow to search on every request.
_DATA_NOT_PARTS = 1000
_CALL_OUT = {"LangGraphAgent", "ManagedAgent", "RemoteA2aAgent"}


def warn_unmetered(what: str) -> None:
    warnings.warn(f"a root budget cannot see the model calls of {what}", stacklevel=2)


def warn_if_it_calls_out(agent: Any) -> None:
    if any(cls.__name__ in _CALL_OUT for cls in type(agent).__mro__):
        warn_unmetered(f"{type(agent).__name__} {agent.name!r}")


def meter_tools(request: LlmRequest, names: Iterable[str]) -> None:
    """Meter the models and agents that these of a request's tools hold. None of it is sent."""
    for name in names:
        request.tools_dict[name] = _metered(request.tools_dict[name], {})


class _AgentMeter(Meter):
    """Also meters the tools that a toolset makes up for each request."""

    def __call__(self, llm: BaseLlm, request: LlmRequest, stream: bool, send: Send) -> Responses:
        meter_tools(request, getattr(request, "tools_dict", ()))
        return super().__call__(llm, request, stream, send)


def _as_agents_model(llm: BaseLlm) -> BaseLlm:
    return llm if isinstance(route_of(llm), _AgentMeter) else routed(llm, _AgentMeter(AGENT_STAGE))


class _MeteredAgent:
    """Meters a model as ADK resolves it: from a name, an ancestor, the default or an override."""

    @property
    def canonical_model(self: Any) -> BaseLlm:
        return _as_agents_model(super().canonical_model)  # type: ignore[misc]

    async def canonical_model_async(self: Any, ctx: object) -> BaseLlm:
        return _as_agents_model(await super().canonical_model_async(ctx))  # type: ignore[misc]


def metered_tree(agent: LlmAgent) -> LlmAgent:
    """Return a copy of `agent` and of everything that it can hand work to."""
    metered: LlmAgent = _metered_agent(agent, {}) if isinstance(agent, BaseAgent) else agent
    return metered


def _metered(value: Any, copies: dict[int, Any]) -> Any:
    """Return `value` itself if no model can be reached from it, or else a metered stand-in."""
    # `clone()` follows only `sub_agents`. Tools and custom agents hold agents elsewhere too.
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, BaseLlm):  # not an agent's model, so a tool's
        return value if metered_stage(value) else routed(value, Meter("advisor"))
    if isinstance(value, BaseAgent):
        return value if isinstance(value, _MeteredAgent) else _metered_agent(value, copies)
    if type(value) in (dict, list, tuple) and len(value) > _DATA_NOT_PARTS:
        return value
    copies[id(value)] = result = value  # in case it holds itself
    if type(value) is dict and (changed := _changes(value, copies)):
        result = value | changed
    elif type(value) in (list, tuple) and (changed := _changes(dict(enumerate(value)), copies)):
        result = type(value)(changed.get(index, item) for index, item in enumerate(value))
    elif isinstance(value, BaseTool):
        attributes = {name: getattr(value, name, None) for name in vars(value)}
        if changed := _changes(attributes, copies):
            result = deriving.overlay(value, changed)
    elif _is_workflow_part(value) and (changed := _changes(vars(value), copies)):
        result = value.model_copy(update=changed)
    copies[id(value)] = result
    return result


def _changes(items: dict[Any, Any], copies: dict[int, Any]) -> dict[Any, Any]:
    pairs = ((key, item, _metered(item, copies)) for key, item in list(items.items()))
    return {key: new for key, old, new in pairs if new is not old}


def _is_workflow_part(value: object) -> bool:
    modules = (cls.__module__ for cls in type(value).__mro__)
    return isinstance(value, BaseModel) and any(
        m.startswith("google.adk.workflow") for m in modules
    )


def _metered_agent(agent: BaseAgent, copies: dict[int, Any]) -> Any:
    warn_if_it_calls_out(agent)
    clone = agent.model_copy()
    if isinstance(clone, LlmAgent):
        clone = deriving.view(clone, _MeteredAgent)
    copies[id(agent)] = clone
    for state in (vars(clone), clone.__pydantic_private__ or {}):
        for name, item in state.items():
            is_model = isinstance(item, BaseLlm)
            state[name] = _as_agents_model(item) if is_model else _metered(item, copies)
    return clone
