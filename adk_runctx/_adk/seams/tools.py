"""How ADK's tools, remote agents and code executors show a failure that they do not raise.

Some show it only in their wording. Tests pin that wording against the real classes.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from google.adk.events import Event

from ..._core.errors import causes
from ..._core.normalize import class_names
from .lookup import adk_module, is_adk_instance, require_attribute

MCP_CALL = "_run_async_impl"
"""The method of an `McpTool` whose exceptions ADK turns into the tool's result."""
INNER_TOOLSETS = "_provided_toolsets"
"""The attribute in which a `SkillToolset` holds the toolsets of its skills."""
MCP_TOOLSET = "_mcp_toolset"
"""The attribute in which a `LoadMcpResourceTool` holds its toolset."""
SKILL_TOOLSET, SKILL_EXECUTOR = "_toolset", "_code_executor"
"""The attributes that lead from the tool which runs a skill's script to its code executor."""
API_ARGUMENT_ERRORS = (AttributeError, LookupError, TypeError, ValueError)
"""What an OpenAPI tool raises if it cannot build a request from the model's arguments."""

# An MCP client makes up errors that look like a server's. Any server may use the code -32000.
_MCP_LOSSES = {"ConnectionClosedError", "RequestTimeoutError", "SessionNotFoundError"}
_MCP_TRANSPORT_CODES = (-32700, -32600, 408)  # unreadable; no valid request; mcp 1.x's timeout
_MCP_TRANSPORT_TEXT = re.compile(
    r"(Connection closed|Not Found|Server returned an error response|Session terminated)$"
    r"|SSE stream (ended|failed)|Request '[\w/]+' timed out"
)
_MCP_ANSWER_STATUSES = (200, 400, 404, 422, 500)
_API_OUTAGE = re.compile(r"Request timed out|Unable to resolve host|Status Code: 50[234]\b")
_API_REFUSAL = re.compile(r"Status Code: 401\b")
_GOOGLE_OUTAGE = re.compile(r"(401|50[234])\b|Timeout of [\d.]+s exceeded")
_EXECUTOR_OUTAGES = (
    "An unexpected executor error occurred:",
    "Kubernetes API error:",
    "Sandbox binary ",
    "Unexpected error running sandbox:",
)


def is_mcp_tool(tool: object) -> bool:
    return is_adk_instance(tool, "tools.mcp_tool.mcp_tool", "McpTool")


def is_mcp_resource_tool(tool: object) -> bool:
    return is_adk_instance(tool, "tools.load_mcp_resource_tool", "LoadMcpResourceTool")


@contextmanager
def mcp_http_exchanges() -> Iterator[list[dict[str, Any]]]:
    """Collect this block's HTTP exchanges with MCP servers, as ADK does at debug level."""
    variable = require_attribute(
        adk_module("tools.mcp_tool.mcp_session_manager"), "_http_debug_var"
    )
    exchanges: list[dict[str, Any]] = []
    of_adk, token = variable.get(), variable.set(exchanges)
    try:
        yield exchanges
    finally:
        variable.reset(token)
        if of_adk is not None:
            of_adk += exchanges


def is_answer_of_mcp_server(exchanges: list[dict[str, Any]], raised: Exception) -> bool:
    """Whether an MCP call raised the server's own answer, as for invalid arguments.

    A gateway may answer in JSON-RPC too, and then only its HTTP status gives it away.
    """
    error: Any = next(
        (e for e in causes(raised) if class_names(e) & {"MCPError", "McpError"}), None
    )
    if error is None or class_names(error) & _MCP_LOSSES:
        return False
    if error.error.code in _MCP_TRANSPORT_CODES or _MCP_TRANSPORT_TEXT.match(error.error.message):
        return False
    # A 202 takes a message whose answer comes on another stream.
    statuses = [e["status_code"] for e in exchanges if e["method"] == "POST"]
    return not statuses or statuses[-1] in (202, *_MCP_ANSWER_STATUSES)


def is_api_tool(tool: object) -> bool:
    """Whether this is an OpenAPI tool, or a tool for a Google API that holds one."""
    module = "tools.openapi_tool.openapi_spec_parser.rest_api_tool"
    return is_adk_instance(getattr(tool, "_rest_api_tool", tool), module, "RestApiTool")


def is_google_tool(tool: object) -> bool:
    """Whether this is a tool for BigQuery, Spanner or the like."""
    return is_adk_instance(tool, "tools.google_tool", "GoogleTool")


def outage_in(result: object, tool: object) -> str | None:
    """Return the words with which an OpenAPI or Google tool's result shows an outage.

    That is a timeout, an unknown host, a 502 to 504, or a 401 for the tool's own credentials.
    """
    if not isinstance(result, dict):
        return None
    if is_google_tool(tool):
        found = _GOOGLE_OUTAGE.match(str(result.get("error_details")))
    else:
        error = str(result.get("error")).partition("Execution Error: ")[2]
        signs_in = require_attribute(getattr(tool, "_rest_api_tool", tool), "auth_scheme")
        found = _API_OUTAGE.match(error) or (signs_in and _API_REFUSAL.match(error))
    return found[0] if found else None


def is_memory_preloader(tool: object) -> bool:
    return is_adk_instance(tool, "tools.preload_memory_tool", "PreloadMemoryTool")


def is_skill_script_tool(tool: object) -> bool:
    return is_adk_instance(tool, "tools.skill_toolset", "RunSkillScriptTool")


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
