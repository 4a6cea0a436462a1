"""Reports to the running case each tool call, its result, and what tools and agents raise.

This is a plugin, and the first of the runner's. An agent's own callbacks would miss whatever a
plugin answers, as `ReflectAndRetryToolPlugin` does for an exception.
"""

from functools import partial
from typing import Any

from google.adk.events import Event
from google.adk.plugins.base_plugin import BasePlugin
from google.adk.tools.base_tool import BaseTool

from ..._core.candidates import digest
from ..._core.tool_errors import is_an_error, is_an_outage
from ..seams.lookup import Step
from ..seams.plugins import put_first
from ..seams.tools import is_single_turn_agent
from .case_scope import CaseError, current_case

_CALL = "_adk_runctx_call"


def add_call_watcher(callback_context: Any) -> None:
    """An agent's `before_agent_callback`. An `AgentTool` may have given its runner no plugins."""
    if current_case() is not None:
        put_first(_CallWatcher("adk_runctx_call_watcher"), callback_context)


class _CallWatcher(BasePlugin):
    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: object, tool_context: Any
    ) -> None:
        """Note the call, and watch a single-turn sub-agent. Each call has a context of its own."""
        if case := current_case():  # The digest is taken now, since a callback may change them.
            call = vars(tool_context)[_CALL] = digest([tool.name, repr(_in_order(tool_args))])[:12]
            case.record_tool_call(call)
            if is_single_turn_agent(tool):
                tool_context.run_node = partial(_run_sub_agent, tool_context.run_node)

    async def after_tool_callback(self, *, tool_context: Any, result: object, **_: Any) -> None:
        if case := current_case():
            case.secrets.find_in_result(result)
            if is_an_error(result) and is_an_outage(result):
                case.record_outage()
        is_waiting = tool_context.actions.requested_tool_confirmations
        _record_result(tool_context, has_failed=not is_waiting and is_an_error(result))

    async def on_tool_error_callback(
        self, *, tool: BaseTool, tool_context: Any, error: Exception, **_: Any
    ) -> None:
        if case := current_case():
            case.record_raised(error, tool.name)
        _record_result(tool_context, has_failed=True)

    async def on_agent_error_callback(self, *, error: Exception, **_: Any) -> None:
        if case := current_case():
            case.record_raised(error)

    async def on_event_callback(self, *, event: Event, **_: Any) -> None:
        """An `AgentTool` gives the message of such an event as its result."""
        if event.error_message and (case := current_case()):
            case.secrets.find_in_error(event.error_message)


def _in_order(value: Any) -> Any:
    """Return a call's arguments with the keys of each object sorted."""
    if isinstance(value, dict):
        return [(key, _in_order(value[key])) for key in sorted(value, key=str)]
    return list(map(_in_order, value)) if isinstance(value, list) else value


async def _run_sub_agent(run_node: Step, *args: Any, **kwargs: Any) -> Any:
    try:
        return await run_node(*args, **kwargs)
    except Exception as error:  # The node's own retries are spent by now.
        if case := current_case():
            case.record_error(CaseError.AGENT_RAISED)
            case.record_agent_error_message(str(getattr(error, "error", None) or error))
        raise


def _record_result(tool_context: Any, *, has_failed: bool) -> None:
    """Record a call's first result. A callback may go on to replace an error with an answer."""
    if (case := current_case()) and (call := vars(tool_context).pop(_CALL, None)):
        case.record_tool_result(call, is_an_error=has_failed)
