"""`RootBudgetPlugin`: holds the agents of an ordinary `Runner` to the bound root."""

from __future__ import annotations

import threading
from functools import partial
from typing import Any

from google.adk.agents import BaseAgent
from google.adk.agents.callback_context import CallbackContext
from google.adk.agents.invocation_context import InvocationContext
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins.base_plugin import BasePlugin
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_context import ToolContext
from google.genai import types

from ..._budgets.root import current_root
from ..._core.errors import RootBudgetExceeded, refusal_in
from ..._runtime.inherited import inherit_from_now_on, inherited
from .. import deriving
from ..seams.plugins import calling_runner, invocation_of
from .agents import AGENT_STAGE, MeteredCopy, meter_the_set_up, meter_tools
from .models import Meter, metered_stage, routed
from .quiet import keep_refusals_out_of_the_log
from .unseen import warn_if_it_calls_out, warn_unmetered

_ANSWER_TOOL = "set_model_response"
_REMEMBERED_INVOCATIONS = 10_000
_STOOD_IN_FOR = "_adk_runctx_agent"


class _StandIn:
    """Takes an agent's place in its invocation for one model call, and hands ADK a metered model.

    Counting in the callbacks would be wrong: "before" also fires when an agent's callback
    answers, and "after" does not fire on a cancel. Metering the model has neither fault.
    """

    __slots__ = ()

    async def canonical_model_async(self, ctx: object) -> BaseLlm:
        agent, last_round = vars(invocation_of(ctx))[_STOOD_IN_FOR]
        llm = await agent.canonical_model_async(ctx)
        metered: BaseLlm = routed(llm, Meter(metered_stage(llm) or AGENT_STAGE, last_round))
        return metered


def _dismiss_stand_in(invocation: Any) -> None:
    if isinstance(invocation.agent, _StandIn):
        invocation.agent, _ = vars(invocation).pop(_STOOD_IN_FOR)


class RootBudgetPlugin(BasePlugin):
    """Charges every model call of a `Runner`'s agents to the bound root.

    An agent that finds the tokens spent after a tool round gets one last round, without tools,
    in which to give its answer. The call limit has no such exception.
    """

    def __init__(self) -> None:
        super().__init__(name="adk_runctx_root_budget")
        keep_refusals_out_of_the_log()
        self._lock = threading.Lock()
        # Each invocation with the call that had its last round, oldest first. ADK has no hook
        # that fires on every way out of an invocation.
        self._had_last_round: dict[str, object] = {}

    async def before_run_callback(self, *, invocation_context: InvocationContext) -> None:
        if current_root() is None:
            return
        meter_the_set_up(invocation_context, agents_are_metered=False)
        if invocation_context.agent is None:
            _meter_the_root_workflow()

    async def before_agent_callback(
        self, *, agent: BaseAgent, callback_context: CallbackContext
    ) -> None:
        if current_root() is None:
            return
        warn_if_it_calls_out(agent)
        callbacks = {"before_tool_callback": getattr(agent, "before_tool_callback", None)}
        if simulated_tools := MeteredCopy().changes(callbacks):
            invocation_of(callback_context).agent = agent.model_copy(update=simulated_tools)

    async def before_model_callback(
        self, *, callback_context: CallbackContext, llm_request: LlmRequest
    ) -> None:
        invocation = invocation_of(callback_context)
        _dismiss_stand_in(invocation)
        if current_root() is not None:
            meter_tools(llm_request, under_the_plugin=True)
            last_round = partial(self._grant_last_round, object(), callback_context, llm_request)
            vars(invocation)[_STOOD_IN_FOR] = (invocation.agent, last_round)
            invocation.agent = deriving.view(invocation.agent, _StandIn)

    async def after_model_callback(
        self, *, callback_context: CallbackContext, llm_response: LlmResponse
    ) -> None:
        _dismiss_stand_in(invocation_of(callback_context))

    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext
    ) -> None:
        # The stand-in is still there if a callback answered in the model's place.
        _dismiss_stand_in(invocation_of(tool_context))
        if current_root() is not None and _metered(tool) is not tool:
            warn_unmetered(f"the tool {tool.name!r}, which a function runs as a node")
        # ADK runs each tool call in a context of its own, so this needs no undoing.
        inherit_from_now_on(invocation_id=_outermost(tool_context))

    async def on_tool_error_callback(
        self,
        *,
        tool: BaseTool,
        tool_args: dict[str, Any],
        tool_context: ToolContext,
        error: Exception,
    ) -> dict[str, Any] | None:
        """Keep a refused advisor or `AgentTool` from costing its caller the last round."""
        refusal = refusal_in(error)
        if current_root() is None or refusal is None or not _only_tokens_spent(refusal):
            return None
        if _outermost(tool_context) in self._had_last_round:
            return None
        return {"error": "The token budget is spent. Answer with what you have."}

    def _grant_last_round(
        self,
        call: object,
        context: CallbackContext,
        request: LlmRequest,
        refusal: RootBudgetExceeded,
    ) -> bool:
        """One call asks again for each store of its chain that is out of tokens."""
        if not _only_tokens_spent(refusal) or not _follows_tool_round(context):
            return False
        invocation = _outermost(context)
        with self._lock:
            if self._had_last_round.setdefault(invocation, call) is not call:
                return False
            if len(self._had_last_round) > _REMEMBERED_INVOCATIONS:
                del self._had_last_round[next(iter(self._had_last_round))]
        _take_tools_away(request)
        return True


def _metered(part: object) -> Any:
    return MeteredCopy(spares="all").of(part)


def _meter_the_root_workflow() -> None:
    """No callback can reach a classifier or a tool node's model, so the runner gets a copy."""
    if (runner := calling_runner()) is None:
        warn_unmetered("the classifiers and tool nodes of a Runner's root workflow")
    else:
        runner.agent = _metered(runner.agent)


def _outermost(context: CallbackContext) -> str:
    """An `AgentTool` starts an invocation of its own, which shares its caller's last round."""
    return inherited().invocation_id or context.invocation_id


def _only_tokens_spent(refusal: RootBudgetExceeded) -> bool:
    """A root that is out of both names its call limit."""
    return refusal.exceeded_limit == "max_total_tokens"


def _follows_tool_round(context: CallbackContext) -> bool:
    for event in reversed(context.session.events):
        if event.author == context.agent_name and event.content:
            ours = event.invocation_id == context.invocation_id
            # After any of these the agent's turn was over, and this is a first round again.
            actions = event.actions
            left = actions.transfer_to_agent or actions.skip_summarization or actions.escalate
            return ours and not left and bool(event.get_function_responses())
    return False


def _take_tools_away(request: LlmRequest) -> None:
    kept = [
        declaration
        for tool in request.config.tools or ()
        if isinstance(tool, types.Tool)
        for declaration in tool.function_declarations or ()
        if declaration.name == _ANSWER_TOOL
    ]
    request.config.tools = [types.Tool(function_declarations=kept)] if kept else None
    request.config.tool_config = None  # it may insist on a tool that is gone
    request.tools_dict = {
        name: tool for name, tool in request.tools_dict.items() if name == _ANSWER_TOOL
    }
