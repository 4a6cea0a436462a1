"""How ADK's tools, remote agents and code executors show a failure that they do not raise.

Some show it only in their wording. Tests pin that wording against the real classes.
"""

import re
from typing import Any

from google.adk.events import Event

from .lookup import is_adk_instance

MCP_CALL = "_run_async_impl"
"""The method of an `McpTool` whose exceptions ADK turns into the tool's result."""
INNER_TOOLSETS = "_provided_toolsets"
"""The attribute in which a `SkillToolset` holds the toolsets of its skills."""
API_ARGUMENT_ERRORS = (AttributeError, LookupError, TypeError, ValueError)
"""What an OpenAPI tool raises if it cannot build a request from the model's arguments."""

_MCP_CONNECTION_CODES = (-32000, -32001, 408)  # closed; timed out; timed out, in mcp 1.x
# The MCP client makes these up when an HTTP request fails.
_MCP_HTTP_FAILURES = ("Not Found", "Server returned an error response", "Session terminated")
_API_OUTAGE = re.compile(r"Request timed out|Unable to resolve host|Status Code: 50[234]\b")
_EXECUTOR_OUTAGES = (
    "An unexpected executor error occurred:",
    "Kubernetes API error:",
    "Sandbox binary ",
    "Unexpected error running sandbox:",
)


def is_mcp_tool(tool: object) -> bool:
    return is_adk_instance(tool, "tools.mcp_tool.mcp_tool", "McpTool")


def is_answer_of_mcp_server(error: Exception) -> bool:
    """Whether an MCP call raised the server's own answer, as for invalid arguments."""
    if not any(cls.__name__.lower() == "mcperror" for cls in type(error).__mro__):
        return False
    data = error.error  # type: ignore[attr-defined]
    is_lost = data.code in _MCP_CONNECTION_CODES or type(error).__name__ == "SessionNotFoundError"
    return not is_lost and data.message not in _MCP_HTTP_FAILURES


def is_api_tool(tool: object) -> bool:
    """Whether this is an OpenAPI tool, or a tool for a Google API that holds one."""
    module = "tools.openapi_tool.openapi_spec_parser.rest_api_tool"
    return is_adk_instance(getattr(tool, "_rest_api_tool", tool), module, "RestApiTool")


def api_outage_in(result: object) -> str | None:
    """Return ADK's words for a timeout, an unknown host, or a 502 to 504 in an OpenAPI result."""
    error = result.get("error") if isinstance(result, dict) else None
    found = _API_OUTAGE.match(str(error).partition("Execution Error: ")[2])
    return found[0] if found else None


def is_executor_outage(stderr: str) -> bool:
    """Whether a code executor on GKE or Cloud Run could not run the code at all."""
    return stderr.startswith(_EXECUTOR_OUTAGES)


def is_single_turn_agent(tool: object) -> bool:
    """Whether this tool runs a sub-agent by `run_node`, and turns its exception into text."""
    return is_adk_instance(tool, "tools.agent_tool", "_SingleTurnAgentTool")


def is_remote_agent(agent: object) -> bool:
    is_a2a = is_adk_instance(agent, "a2a.agent._remote_a2a_agent", "RemoteA2aAgent")
    return is_a2a or is_adk_instance(agent, "agents._managed_agent", "ManagedAgent")


def is_remote_failure(event: Event) -> bool:
    """Whether a remote agent's event says that the request or the remote task failed.

    An error on a completed task is the remote model's own, such as an answer that was cut off.
    """
    response: Any = (event.custom_metadata or {}).get("a2a:response") or {}
    state = str((response.get("status") or {}).get("state")).lower().removeprefix("task_state_")
    return state in ("failed", "canceled") or (bool(event.error_message) and state != "completed")
