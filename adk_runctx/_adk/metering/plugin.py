"""`RootBudgetPlugin`: charges the agents of an ordinary `Runner` to the bound root."""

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
from .agents import AGENT_STAGE, MeteredCopy, meter_runner_setup, meter_tools
from .log_filter import filter_refusal_logs
from .models import Meter, metered_stage, routed
from .unmetered import warn_if_unmetered_class, warn_unmetered

_ANSWER_TOOL = "set_model_response"
_REMEMBERED_INVOCATIONS = 10_000
_REAL_AGENT = "_adk_runctx_agent"


class _MeteringProxy:
    """Replaces an agent in its invocation for one model call, and gives ADK a metered model.

    Counting in the model callbacks would be wrong: "before" also fires when an agent's callback
    answers in the model's place, and "after" does not fire on a cancel.
    """

    __slots__ = ()

    async def canonical_model_async(self, ctx: object) -> BaseLlm:
        agent, last_round = vars(invocation_of(ctx))[_REAL_AGENT]
        llm: BaseLlm = await agent.canonical_model_async(ctx)
        return routed(llm, Meter(metered_stage(llm) or AGENT_STAGE, last_round))


def _restore_agent(invocation: Any) -> None:
    """Put the real agent back, if a `_MeteringProxy` is in its place."""
    if isinstance(invocation.agent, _MeteringProxy):
        invocation.agent, _ = vars(invocation).pop(_REAL_AGENT)


class RootBudgetPlugin(BasePlugin):
    """Charges every model call of a `Runner`'s agents to the bound root.

    An agent that finds the tokens spent after a tool round gets one last round, without tools,
    in which to give its answer. The call limit has no such exception.
    """

    def __init__(self) -> None:
        super().__init__(name="adk_runctx_root_budget")
        filter_refusal_logs()
        self._lock = threading.Lock()
        # Maps an invocation's id to the call that got its last round, oldest first. The oldest are
        # dropped, because ADK has no hook that fires on every way out of an invocation.
        self._had_last_round: dict[str, object] = {}

    async def before_run_callback(self, *, invocation_context: InvocationContext) -> None:
        if current_root() is None:
            return
        meter_runner_setup(invocation_context, agents_are_metered=False)
        if invocation_context.agent is None:
            # The runner has a workflow. No callback can reach the model of a classifier or of a
            # tool node, so the runner gets a metered copy.
            if (runner := calling_runner()) is None:
                warn_unmetered("the classifiers and tool nodes of a Runner's root workflow")
            else:
                runner.agent = _with_metered_parts(runner.agent)

    async def before_agent_callback(
        self, *, agent: BaseAgent, callback_context: CallbackContext
    ) -> None:
        if current_root() is None:
            return
        warn_if_unmetered_class(agent)
        callbacks = {"before_tool_callback": getattr(agent, "before_tool_callback", None)}
        if simulated_tools := MeteredCopy().changes(callbacks):
            invocation_of(callback_context).agent = agent.model_copy(update=simulated_tools)

    async def before_model_callback(
        self, *, callback_context: CallbackContext, llm_request: LlmRequest
    ) -> None:
        invocation = invocation_of(callback_context)
        _restore_agent(invocation)
        if current_root() is not None:
            meter_tools(llm_request, under_plugin=True)
            last_round = partial(self._grant_last_round, object(), callback_context, llm_request)
            vars(invocation)[_REAL_AGENT] = (invocation.agent, last_round)
            invocation.agent = deriving.view(invocation.agent, _MeteringProxy)

    async def after_model_callback(
        self, *, callback_context: CallbackContext, llm_response: LlmResponse
    ) -> None:
        _restore_agent(invocation_of(callback_context))

    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: ToolContext
    ) -> None:
        # The proxy is still in place if a callback answered in the model's place.
        _restore_agent(invocation_of(tool_context))
        if current_root() is not None and _with_metered_parts(tool) is not tool:
            warn_unmetered(f"the tool {tool.name!r}, which a function runs as a node")
        # ADK runs each tool call in a context of its own, so this needs no undoing.
        inherit_from_now_on(invocation_id=_outermost_invocation_id(tool_context))

    async def on_tool_error_callback(
        self,
        *,
        tool: BaseTool,
        tool_args: dict[str, Any],
        tool_context: ToolContext,
        error: Exception,
    ) -> dict[str, Any] | None:
        """Turn a tool's refusal for tokens into a tool result, so the agent gets its last round."""
        refusal = refusal_in(error)
        if current_root() is None or refusal is None or not _only_tokens_spent(refusal):
            return None
        if _outermost_invocation_id(tool_context) in self._had_last_round:
            return None
        return {"error": "The token budget is spent. Answer with what you have."}

    def _grant_last_round(
        self,
        call: object,
        context: CallbackContext,
        request: LlmRequest,
        refusal: RootBudgetExceeded,
    ) -> bool:
        """Decide if a refused call is its invocation's last round, and if so remove its tools.

        `call` identifies the call, which asks once for each of its stores that is out of tokens.
        """
        if not _only_tokens_spent(refusal) or not _follows_tool_round(context):
            return False
        invocation = _outermost_invocation_id(context)
        with self._lock:
            if self._had_last_round.setdefault(invocation, call) is not call:
                return False
            if len(self._had_last_round) > _REMEMBERED_INVOCATIONS:
                del self._had_last_round[next(iter(self._had_last_round))]
        _remove_tools(request)
        return True


def _with_metered_parts(part: object) -> Any:
    """Return `part` with its models metered. Its agents are left to the plugin's callbacks."""
    return MeteredCopy(skips="all").of(part)


def _outermost_invocation_id(context: CallbackContext) -> str:
    """Return the id of the invocation whose last round this context shares.

    An `AgentTool` starts an invocation of its own, but shares its caller's last round.
    """
    return inherited().invocation_id or context.invocation_id


def _only_tokens_spent(refusal: RootBudgetExceeded) -> bool:
    """Whether the root still has calls left. One that is out of both names its call limit."""
    return refusal.exceeded_limit == "max_total_tokens"


def _follows_tool_round(context: CallbackContext) -> bool:
    """Whether the agent's latest event is a tool's response, which it has yet to answer."""
    for event in reversed(context.session.events):
        if event.author == context.agent_name and event.content:
            is_this_invocation = event.invocation_id == context.invocation_id
            # Any of these actions ended the agent's turn, so this call begins a new one.
            actions = event.actions
            ended = actions.transfer_to_agent or actions.skip_summarization or actions.escalate
            return is_this_invocation and not ended and bool(event.get_function_responses())
    return False


def _remove_tools(request: LlmRequest) -> None:
    """Remove every tool from the request, except the one through which ADK takes the answer."""
    kept = [
        declaration
        for tool in request.config.tools or ()
        if isinstance(tool, types.Tool)
        for declaration in tool.function_declarations or ()
        if declaration.name == _ANSWER_TOOL
    ]
    request.config.tools = [types.Tool(function_declarations=kept)] if kept else None
    request.config.tool_config = None  # It may require a tool that was removed.
    request.tools_dict = {k: tool for k, tool in request.tools_dict.items() if k == _ANSWER_TOOL}
