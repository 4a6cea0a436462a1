"""Copies an agent tree so that every model in it is metered."""

import functools
from types import FunctionType
from typing import Any, Literal, cast

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.registry import LLMRegistry
from google.adk.plugins.base_plugin import BasePlugin
from google.adk.tools.base_tool import BaseTool
from google.adk.workflow import Workflow

from ..._budgets.root import current_root
from .. import deriving
from ..seams.parts import (
    copy_simulation_engine,
    replace_simulation_engine,
    simulation_engine_of,
    with_wrapped_model,
)
from ..seams.plugins import invocation_of
from ..tree import N, TreeCopy, is_a_part, states_of
from . import unmetered
from .models import Meter, metered_stage, route_of, routed
from .requests import Responses, Send
from .steps import with_step_logged

AGENT_STAGE = "agent"
ADVISOR_STAGE = "advisor"
SIMULATION_STAGE = "tool_simulator"
_METERED_PREFIX = "AdkRunctxMetered:"  # `LLMRegistry` takes a prefix for the name of a class.


class MeteredCopy(TreeCopy):
    """A copy of an agent tree in which each model is metered.

    Args:
        stage: The stage of the models that are not an agent's own, such as a tool's.
        skips: Which agents are left uncopied: `"copies"` that are metered already, `"none"`, or
            `"all"`, for when `RootBudgetPlugin` meters each agent as it runs.
    """

    def __init__(
        self, stage: str = ADVISOR_STAGE, skips: Literal["copies", "all", "none"] = "copies"
    ) -> None:
        super().__init__()
        self._stage = stage
        self._skips = skips

    def _stand_in_for(self, value: Any) -> Any:
        if type(value) is FunctionType:
            unmetered.warn_if_embedding_tool(value)
            engine = simulation_engine_of(value)
            return value if engine is None else _metered_simulation(engine).simulate
        if isinstance(value, BaseLlm):
            return self._metered_model(value)
        skipped = BaseAgent if self._skips == "all" else _CopiedAgent
        if self._skips != "none" and isinstance(value, skipped):
            return value
        # An `AgentTool` can run its agent without plugins, so that agent needs a copy after all.
        drops_plugins = isinstance(value, BaseTool) and not getattr(value, "include_plugins", 1)
        if drops_plugins and self._skips == "all":
            return MeteredCopy(self._stage).of(value)
        if is_a_part(value):
            unmetered.warn_if_unmetered_class(value)
            if (wrapped := with_wrapped_model(value, self._metered_model)) is not None:
                return wrapped
        return super()._stand_in_for(value)

    def _metered_model(self, llm: BaseLlm) -> BaseLlm:
        return llm if metered_stage(llm) else routed(llm, Meter(self._stage))

    def _copy_of_agent(self, agent: BaseAgent) -> BaseAgent:
        mixin = _MeteredAgent if isinstance(agent, LlmAgent) else _CopiedAgent
        clone = deriving.view(agent.model_copy(), mixin)
        for state in states_of(clone):
            state |= {n: _as_agent_model(v) for n, v in state.items() if isinstance(v, BaseLlm)}
        return clone


def metered_tree(agent: N) -> N:
    """Return a metered copy of `agent` and of everything that it can hand work to."""
    # A metered copy is copied again, because a sampler may have put its own agents into it.
    tree = MeteredCopy(skips="none").of(agent)
    return cast(N, deriving.view(tree, _OutermostWorkflow) if isinstance(tree, Workflow) else tree)


def meter_tools(request: LlmRequest, *, under_plugin: bool = False) -> None:
    """Meter the models and agents inside a request's tools. What is sent does not change."""
    if tools := getattr(request, "tools_dict", None):
        tools.update(MeteredCopy(skips="all" if under_plugin else "copies").changes(tools))


def meter_runner_setup(invocation: Any, *, agents_are_metered: bool) -> None:
    """Meter the invocation's plugins that call models, and warn of what cannot be metered."""
    unmetered.warn_about_runner_setup(invocation, agents_are_metered=agents_are_metered)
    for plugin in invocation.plugin_manager.plugins:
        replace_simulation_engine(plugin, _metered_simulation)


class _MeterWithTools(Meter):
    """A route that also meters a request's tools, which a toolset may build for each request."""

    def __call__(self, llm: BaseLlm, request: LlmRequest, stream: bool, send: Send) -> Responses:
        meter_tools(request)
        return super().__call__(llm, request, stream, send)


class _AgentMeter(_MeterWithTools):
    """The route of the own model of an agent in the tree. It logs each call as the agent's step."""

    def __call__(self, llm: BaseLlm, request: LlmRequest, stream: bool, send: Send) -> Responses:
        return with_step_logged(request, super().__call__(llm, request, stream, send))


def _as_agent_model(llm: BaseLlm) -> BaseLlm:
    return llm if isinstance(route_of(llm), _AgentMeter) else routed(llm, _AgentMeter(AGENT_STAGE))


class _CopiedAgent:
    """A mixin that marks an agent as a metered copy."""

    def run_async(self, parent_context: Any) -> Any:
        _OutsideAgentsPlugin.add_to(parent_context)
        return super().run_async(parent_context)  # type: ignore[misc]


class _OutermostWorkflow:
    """A mixin for a metered workflow, whose functions may run an agent before any copy has run."""

    def run(self, *, ctx: Any, node_input: Any) -> Any:
        _OutsideAgentsPlugin.add_to(invocation_of(ctx))
        return super().run(ctx=ctx, node_input=node_input)  # type: ignore[misc]


class _OutsideAgentsPlugin(BasePlugin):
    """Meters each agent that a `Runner` runs from outside the copy, such as one in a closure."""

    @classmethod
    def add_to(cls, invocation: Any) -> None:
        plugins, name = invocation.plugin_manager, "adk_runctx_outside_agents"
        if current_root() is not None and plugins.get_plugin(name) is None:
            plugins.register_plugin(cls(name))

    async def before_agent_callback(self, *, agent: BaseAgent, callback_context: Any) -> None:
        if current_root() is not None and not isinstance(agent, _CopiedAgent):
            unmetered.warn_if_unmetered_class(agent)
            if isinstance((invocation := invocation_of(callback_context)).agent, LlmAgent):
                invocation.agent = deriving.view(invocation.agent, _OutsideAgent)


class _OutsideAgent:
    """A mixin that meters an agent's model. No step is logged, as no rewrite reaches this agent."""

    async def canonical_model_async(self: Any, ctx: object) -> BaseLlm:
        llm: BaseLlm = await super().canonical_model_async(ctx)  # type: ignore[misc]
        return llm if route_of(llm) else routed(llm, _MeterWithTools(AGENT_STAGE))


class _MeteredAgent(_CopiedAgent):
    """A mixin that meters whichever model ADK resolves for an `LlmAgent`.

    That model can come from a name, an ancestor agent, ADK's default or an override.
    """

    @property
    def canonical_model(self: Any) -> BaseLlm:
        return _as_agent_model(super().canonical_model)  # type: ignore[misc]

    async def canonical_model_async(self: Any, ctx: object) -> BaseLlm:
        if ctx is not None and current_root() is not None:
            meter_runner_setup(invocation_of(ctx), agents_are_metered=True)
        return _as_agent_model(await super().canonical_model_async(ctx))  # type: ignore[misc]


class AdkRunctxMetered(BaseLlm):
    """The model that `LLMRegistry` builds for a name with our prefix. It meters the real model.

    The mock tools of an environment simulation build a new model from its name for each call, so
    the name is all that we can change.
    """

    @classmethod
    def supported_models(cls) -> list[str]:
        return [f"{_METERED_PREFIX}.*"]

    def generate_content_async(self, llm_request: LlmRequest, stream: bool = False) -> Responses:
        name = llm_request.model = self.model.removeprefix(_METERED_PREFIX)
        llm = routed(LLMRegistry.resolve(name)(model=name), Meter(SIMULATION_STAGE))
        return llm.generate_content_async(llm_request, stream)


def _metered_simulation(engine: object) -> Any:
    """Return a copy of an environment simulation's engine whose models are metered."""
    return copy_simulation_engine(engine, _metered_name, MeteredCopy(SIMULATION_STAGE).of)


def _metered_name(model: str) -> str:
    _register_metered_prefix()
    return _METERED_PREFIX + model.removeprefix(_METERED_PREFIX)


@functools.cache
def _register_metered_prefix() -> None:
    LLMRegistry.register(AdkRunctxMetered)
