"""Copies an agent tree so that every model in it is metered.

Theory of operation. `clone()` follows only `sub_agents`, but tools, workflows and custom agents
hold agents and models elsewhere too. So a `Walk` visits every attribute of ADK's kinds of parts,
and the plain containers between them. A part from which no model can be reached is kept as it is.
Any other gets a stand-in, and so do the parts above it. The originals never change.
"""

from __future__ import annotations

from types import FunctionType
from typing import Any

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.tools.base_tool import BaseTool
from pydantic import BaseModel

from ..._budgets.root import current_root
from .. import deriving
from ..seams.parts import replace_simulation, simulation_behind, simulation_with, with_wrapped_model
from ..seams.plugins import invocation_of
from . import unseen
from .by_name import SIMULATION_STAGE, metered_name
from .models import Meter, metered_stage, route_of, routed
from .requests import Responses, Send

AGENT_STAGE = "agent"
ADVISOR_STAGE = "advisor"
# A larger container is a tool's data, and too slow to search on every request.
_DATA_NOT_PARTS = 1000
_PACKAGES_OF_PARTS = (
    "google.adk.labs.classifiers",
    "google.adk.tools.tool_args_matcher",
    "google.adk.workflow",
)


class Walk:
    """One pass over an agent tree, which replaces each model with a metered copy.

    `stage` is for the models that are not an agent's own.
    With `under_the_plugin`, an agent is left as it is if the plugin's callbacks will reach it.
    """

    def __init__(self, stage: str = ADVISOR_STAGE, *, under_the_plugin: bool = False) -> None:
        self._stage = stage
        self._under_the_plugin = under_the_plugin
        self._stand_ins: dict[int, Any] = {}

    def metered(self, value: Any) -> Any:
        """Return `value` itself if no model can be reached from it, or else a stand-in."""
        if value is None or isinstance(value, str | int):
            return value
        if id(value) not in self._stand_ins:
            self._stand_ins[id(value)] = value  # in case it holds itself
            self._stand_ins[id(value)] = self._stand_in_for(value)
        return self._stand_ins[id(value)]

    def changes(self, items: dict[Any, Any]) -> dict[Any, Any]:
        """Return the stand-ins for those of the values that need one."""
        pairs = ((key, item, self.metered(item)) for key, item in list(items.items()))
        return {key: new for key, old, new in pairs if new is not old}

    def _stand_in_for(self, value: Any) -> Any:
        if type(value) in (dict, list, tuple):
            return value if len(value) > _DATA_NOT_PARTS else self._container(value)
        if type(value) is FunctionType:
            unseen.warn_if_it_embeds(value)
            engine = simulation_behind(value)
            return value if engine is None else _metered_simulation(engine).simulate
        if isinstance(value, BaseLlm):
            return self._model(value)
        if isinstance(value, BaseAgent):
            is_covered = self._under_the_plugin or isinstance(value, _Walked)
            return value if is_covered else self._agent(value)
        if isinstance(value, BaseTool):
            return self._tool(value)
        return self._part(value) if _is_a_part(value) else value

    def _model(self, llm: BaseLlm) -> BaseLlm:
        return llm if metered_stage(llm) else routed(llm, Meter(self._stage))

    def _container(self, value: Any) -> Any:
        if type(value) is dict:
            return value | changed if (changed := self.changes(value)) else value
        items = [self.metered(item) for item in value]
        is_same = all(new is old for new, old in zip(items, value, strict=False))
        return value if is_same else type(value)(items)

    def _tool(self, tool: BaseTool) -> BaseTool:
        drops_the_plugin = self._under_the_plugin and not getattr(tool, "include_plugins", True)
        walk = Walk(self._stage) if drops_the_plugin else self
        changed = walk.changes({name: getattr(tool, name, None) for name in vars(tool)})
        return deriving.overlay(tool, changed) if changed else tool

    def _part(self, part: BaseModel) -> Any:
        unseen.warn_if_it_calls_out(part)
        if (wrapped := with_wrapped_model(part, self._model)) is not None:
            return wrapped
        fields, private = self.changes(vars(part)), self.changes(part.__pydantic_private__ or {})
        if not (fields or private):
            return part
        clone = part.model_copy(update=fields)
        for name, item in private.items():
            setattr(clone, name, item)
        return clone

    def _agent(self, agent: BaseAgent) -> BaseAgent:
        unseen.warn_if_it_calls_out(agent)
        mixin = _MeteredAgent if isinstance(agent, LlmAgent) else _Walked
        clone = deriving.view(agent.model_copy(), mixin)
        self._stand_ins[id(agent)] = clone  # for its sub-agents, which point back at it
        for state in (vars(clone), clone.__pydantic_private__ or {}):
            for name, item in state.items():
                is_model = isinstance(item, BaseLlm)
                state[name] = _as_agents_model(item) if is_model else self.metered(item)
        return clone


def _is_a_part(value: object) -> bool:
    modules = (base.__module__ for base in type(value).__mro__)
    return isinstance(value, BaseModel) and any(m.startswith(_PACKAGES_OF_PARTS) for m in modules)


def _metered_simulation(engine: object) -> Any:
    return simulation_with(engine, metered_name, Walk(SIMULATION_STAGE).metered)


def metered_tree(agent: LlmAgent) -> LlmAgent:
    """Return a copy of `agent` and of everything that it can hand work to."""
    metered: LlmAgent = Walk().metered(agent)
    return metered


def meter_tools(request: LlmRequest, *, under_the_plugin: bool = False) -> None:
    """Meter the models and agents that a request's tools hold. None of that is sent."""
    if tools := getattr(request, "tools_dict", None):
        tools.update(Walk(under_the_plugin=under_the_plugin).changes(tools))


def meter_the_set_up(invocation: Any, *, agents_are_metered: bool) -> None:
    """Meter the plugins that call models, and warn of what else goes on around the agents."""
    unseen.warn_about_the_set_up(invocation, agents_are_metered=agents_are_metered)
    for plugin in invocation.plugin_manager.plugins:
        replace_simulation(plugin, _metered_simulation)


class _AgentMeter(Meter):
    """Also meters the tools that a toolset makes up for each request."""

    def __call__(self, llm: BaseLlm, request: LlmRequest, stream: bool, send: Send) -> Responses:
        meter_tools(request)
        return super().__call__(llm, request, stream, send)


def _as_agents_model(llm: BaseLlm) -> BaseLlm:
    return llm if isinstance(route_of(llm), _AgentMeter) else routed(llm, _AgentMeter(AGENT_STAGE))


class _Walked:
    """Marks an agent that is a stand-in already."""


class _MeteredAgent(_Walked):
    """Meters a model as ADK resolves it: from a name, an ancestor, the default or an override."""

    @property
    def canonical_model(self: Any) -> BaseLlm:
        return _as_agents_model(super().canonical_model)  # type: ignore[misc]

    async def canonical_model_async(self: Any, ctx: object) -> BaseLlm:
        if ctx is not None and current_root() is not None:
            meter_the_set_up(invocation_of(ctx), agents_are_metered=True)
        return _as_agents_model(await super().canonical_model_async(ctx))  # type: ignore[misc]
