"""Copies an agent tree so that every model in it is metered."""

from __future__ import annotations

from types import FunctionType
from typing import Any, Literal

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.tools.base_tool import BaseTool

from ..._budgets.root import current_root
from .. import deriving
from ..seams.parts import replace_simulation, simulation_behind, simulation_with, with_wrapped_model
from ..seams.plugins import invocation_of
from ..tree import N, TreeCopy, is_a_part
from . import unseen
from .by_name import SIMULATION_STAGE, metered_name
from .models import Meter, metered_stage, route_of, routed
from .requests import Responses, Send
from .steps import with_its_step_noted

AGENT_STAGE = "agent"
ADVISOR_STAGE = "advisor"


class MeteredCopy(TreeCopy):
    """A copy of a tree in which each model is metered.

    `stage` is for the models that are not an agent's own. `spares` says which agents need no copy:
    those that are metered copies already, or all of them, where the plugin's callbacks will come.
    """

    def __init__(
        self, stage: str = ADVISOR_STAGE, spares: Literal["copies", "all", "none"] = "copies"
    ) -> None:
        super().__init__()
        self._stage = stage
        self._spares = spares

    def _stand_in_for(self, value: Any) -> Any:
        if type(value) is FunctionType:
            unseen.warn_if_it_embeds(value)
            engine = simulation_behind(value)
            return value if engine is None else _metered_simulation(engine).simulate
        if isinstance(value, BaseLlm):
            return self._model(value)
        spared = BaseAgent if self._spares == "all" else _Copied
        if self._spares != "none" and isinstance(value, spared):
            return value
        drops_the_plugin = isinstance(value, BaseTool) and not getattr(value, "include_plugins", 1)
        if drops_the_plugin and self._spares == "all":
            return MeteredCopy(self._stage).of(value)
        if is_a_part(value):
            unseen.warn_if_it_calls_out(value)
            if (wrapped := with_wrapped_model(value, self._model)) is not None:
                return wrapped
        return super()._stand_in_for(value)

    def _model(self, llm: BaseLlm) -> BaseLlm:
        return llm if metered_stage(llm) else routed(llm, Meter(self._stage))

    def _copy_of_agent(self, agent: BaseAgent) -> BaseAgent:
        mixin = _MeteredAgent if isinstance(agent, LlmAgent) else _Copied
        clone = deriving.view(agent.model_copy(), mixin)
        for state in (vars(clone), clone.__pydantic_private__ or {}):
            state |= {n: _as_agents_model(v) for n, v in state.items() if isinstance(v, BaseLlm)}
        return clone


def _metered_simulation(engine: object) -> Any:
    return simulation_with(engine, metered_name, MeteredCopy(SIMULATION_STAGE).of)


def metered_tree(agent: N) -> N:
    """Return a copy of `agent` and of everything that it can hand work to."""
    # Also of a copy, into which a sampler may have put agents of its own.
    metered: N = MeteredCopy(spares="none").of(agent)
    return metered


def meter_tools(request: LlmRequest, *, under_the_plugin: bool = False) -> None:
    """Meter the models and agents that a request's tools hold. None of that is sent."""
    if tools := getattr(request, "tools_dict", None):
        tools.update(MeteredCopy(spares="all" if under_the_plugin else "copies").changes(tools))


def meter_the_set_up(invocation: Any, *, agents_are_metered: bool) -> None:
    """Meter the plugins that call models, and warn of what else goes on around the agents."""
    unseen.warn_about_the_set_up(invocation, agents_are_metered=agents_are_metered)
    for plugin in invocation.plugin_manager.plugins:
        replace_simulation(plugin, _metered_simulation)


class _AgentMeter(Meter):
    """Also meters the tools that a toolset makes up for each request."""

    def __call__(self, llm: BaseLlm, request: LlmRequest, stream: bool, send: Send) -> Responses:
        meter_tools(request)
        return with_its_step_noted(request, super().__call__(llm, request, stream, send))


def _as_agents_model(llm: BaseLlm) -> BaseLlm:
    return llm if isinstance(route_of(llm), _AgentMeter) else routed(llm, _AgentMeter(AGENT_STAGE))


class _Copied:
    """Marks an agent that is a stand-in already."""


class _MeteredAgent(_Copied):
    """Meters a model as ADK resolves it: from a name, an ancestor, the default or an override."""

    @property
    def canonical_model(self: Any) -> BaseLlm:
        return _as_agents_model(super().canonical_model)  # type: ignore[misc]

    async def canonical_model_async(self: Any, ctx: object) -> BaseLlm:
        if ctx is not None and current_root() is not None:
            meter_the_set_up(invocation_of(ctx), agents_are_metered=True)
        return _as_agents_model(await super().canonical_model_async(ctx))  # type: ignore[misc]
