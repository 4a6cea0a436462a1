"""Copies an agent tree so that every model in it is metered."""

from __future__ import annotations

import copy
import warnings
from typing import Any

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.tools.base_tool import BaseTool
from google.adk.workflow import Workflow

from . import deriving
from .models import Meter, metered_stage, routed

AGENT_STAGE = "agent"
_CALL_OUT = {"RemoteA2aAgent", "LangGraphAgent"}


def metered_as(llm: BaseLlm, stage: str) -> BaseLlm:
    return llm if metered_stage(llm) == stage else routed(llm, Meter(stage))


def warn_unmetered(what: str) -> None:
    warnings.warn(f"a root budget cannot see the model calls of {what}", stacklevel=2)


class _MeteredAgent:
    """Meters a model as ADK resolves it: from a name, an ancestor, the default or an override."""

    @property
    def canonical_model(self: Any) -> BaseLlm:
        return metered_as(super().canonical_model, AGENT_STAGE)  # type: ignore[misc]

    async def canonical_model_async(self: Any, ctx: object) -> BaseLlm:
        return metered_as(await super().canonical_model_async(ctx), AGENT_STAGE)  # type: ignore[misc]


def metered_tree(agent: LlmAgent) -> LlmAgent:
    """Return a copy of `agent` and of everything that it can hand work to."""
    metered: LlmAgent = _metered(agent, {})
    return metered


def _metered(value: Any, copies: dict[int, Any]) -> Any:
    # `clone()` follows only `sub_agents`. Tools and custom agents hold agents elsewhere too.
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, BaseLlm):
        return metered_as(value, AGENT_STAGE)
    if type(value) in (list, tuple, dict):
        return _metered_items(value, copies)
    if isinstance(value, Workflow) or any(c.__name__ in _CALL_OUT for c in type(value).__mro__):
        warn_unmetered(f"{type(value).__name__} {value.name!r}")
    if not isinstance(value, BaseAgent | BaseTool):
        return value

    clone = copy.copy(value)
    if isinstance(clone, LlmAgent):
        clone = deriving.view(clone, _MeteredAgent)
    copies[id(value)] = clone
    changed = isinstance(value, BaseAgent)
    for state in (vars(clone), getattr(clone, "__pydantic_private__", None) or {}):
        for name, item in state.items():
            state[name] = _metered(item, copies)
            changed = changed or state[name] is not item
    if not changed:  # a tool with no model in it may keep state, so it is left as it is
        copies[id(value)] = value
    return copies[id(value)]


def _metered_items(container: Any, copies: dict[int, Any]) -> Any:
    copies[id(container)] = container  # in case it holds itself
    is_dict = isinstance(container, dict)
    items = list(container.values() if is_dict else container)
    metered = [_metered(item, copies) for item in items]
    if any(new is not old for new, old in zip(metered, items, strict=True)):
        copies[id(container)] = type(container)(
            zip(container, metered, strict=True) if is_dict else metered
        )
    return copies[id(container)]
