"""Copies an agent tree so that the failures which ADK hides are reported to the running case.

When a toolset fails to load, a connection is lost or a remote agent fails, ADK lets the agent go
on, and the case would be scored as if its prompt were to blame. The hooks here only observe, so
the requests stay the same. A plugin could not do this: no callback fires for a failed load, and an
`AgentTool` can drop plugins.
"""

import re
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Any, cast

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.code_executors import BaseCodeExecutor
from google.adk.events import Event
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.base_toolset import BaseToolset

from ..._core.candidates import digest
from .. import deriving
from ..seams import tools as adk
from ..seams.lookup import Step, require_attribute
from ..tree import N, TreeCopy
from .case_scope import CaseError, Dependency, current_case

_CALL = "_adk_runctx_call"
_ERROR_WORD = re.compile(r"\W*error\b", re.IGNORECASE)


def watched_tree(root: N) -> N:
    """Return a copy of the tree that reports on its toolsets, tools and remote agents."""
    return cast(N, _WatchedCopy().of(root))


class _WatchedCopy(TreeCopy):
    """Names each toolset by its first place in the tree, which is the same after a resume."""

    def __init__(self) -> None:
        super().__init__()
        self._toolset_names: dict[int, str] = {}  # by `__dict__`, which overlays share

    def _stand_in_for(self, value: Any) -> Any:
        if isinstance(value, BaseCodeExecutor):
            return deriving.view(value, _WatchedExecutor)
        value = super()._stand_in_for(value)
        return (
            _watched_tool(value, f"tool {value.name!r}") if isinstance(value, BaseTool) else value
        )

    def _copy_of_agent(self, agent: BaseAgent) -> BaseAgent:
        clone = super()._copy_of_agent(agent)
        if isinstance(clone, LlmAgent):
            # These callbacks go first, since one that returns a value ends the chain.
            vars(clone).update(
                tools=self._with_watched_toolsets(clone.tools, f"{clone.name}.tools"),
                before_tool_callback=[_before_tool, *clone.canonical_before_tool_callbacks],
                after_tool_callback=[_after_tool, *clone.canonical_after_tool_callbacks],
                on_tool_error_callback=[_on_tool_error, *clone.canonical_on_tool_error_callbacks],
            )
        return deriving.view(clone, _WatchedRemoteAgent) if adk.is_remote_agent(clone) else clone

    def _with_watched_toolsets(self, tools: list[Any], place: str) -> list[Any]:
        return [
            self._watched_toolset(each, f"{place}[{n}]") if isinstance(each, BaseToolset) else each
            for n, each in enumerate(tools)
        ]

    def _watched_toolset(self, toolset: BaseToolset, place: str) -> BaseToolset:
        name = f"{type(toolset).__name__} at {place}"
        name = self._toolset_names.setdefault(id(vars(toolset)), name)
        if inner := getattr(toolset, adk.INNER_TOOLSETS, None):
            inner = self._with_watched_toolsets(inner, place)
            toolset = deriving.overlay(toolset, {adk.INNER_TOOLSETS: inner})
        load = partial(_load_tools, toolset.get_tools_with_prefix, name)
        return deriving.overlay(toolset, {"get_tools_with_prefix": load})


@contextmanager
def _using(
    dependency: Dependency,
    is_an_answer: Callable[[Exception], bool] = lambda _: False,
    unrelated: tuple[type[Exception], ...] = (),
) -> Iterator[None]:
    """Tell the case whether the dependency worked in this block. Exceptions pass through.

    An exception that `is_an_answer` shows that it worked. An `unrelated` one shows nothing.
    """
    if (case := current_case()) is None:
        yield
        return
    try:
        yield
    except unrelated:
        raise
    except Exception as error:
        if is_an_answer(error):
            case.record_use(dependency)
        else:
            case.record_failure(dependency, type(error).__name__)  # Its text may hold a key.
        raise
    except BaseException:
        if case.has_timed_out:
            case.record_failure(dependency, "no answer within case_timeout")
        raise
    case.record_use(dependency)


def _record_failure(dependency: Dependency, reason: str) -> None:
    if case := current_case():
        case.record_failure(dependency, reason)


async def _load_tools(load: Step, toolset: str, *args: Any, **kwargs: Any) -> list[BaseTool]:
    with _using(Dependency("toolset", toolset)):
        tools = await load(*args, **kwargs)
    return [_watched_tool(tool, toolset) for tool in tools]


def _watched_tool(tool: BaseTool, owner: str) -> BaseTool:
    """Watch the connection of an MCP or OpenAPI tool. Any other tool is returned as it is.

    The connection is a dependency apart from the toolset, which may list its tools from a cache.
    """
    connection = Dependency("connection", owner)
    if adk.is_mcp_tool(tool):
        call = partial(_call_mcp_tool, require_attribute(tool, adk.MCP_CALL), connection)
        return deriving.overlay(tool, {adk.MCP_CALL: call})
    if adk.is_api_tool(tool):
        call = partial(_call_api_tool, tool.run_async, connection)
        return deriving.overlay(tool, {"run_async": call})
    return tool


async def _call_mcp_tool(call: Step, connection: Dependency, **arguments: Any) -> Any:
    with _using(connection, adk.is_answer_of_mcp_server):
        return await call(**arguments)


async def _call_api_tool(call: Step, connection: Dependency, **arguments: Any) -> Any:
    with _using(connection, unrelated=adk.API_ARGUMENT_ERRORS):
        result = await call(**arguments)
    if outage := adk.api_outage_in(result):
        _record_failure(connection, outage)
    return result


def _before_tool(tool: BaseTool, args: object, tool_context: Any) -> None:
    """Note the call, and watch a single-turn sub-agent. Each call has a context of its own."""
    if case := current_case():  # The digest is taken now, since a callback may change `args`.
        call = vars(tool_context)[_CALL] = _digest_of_call(tool, args)
        case.record_tool_call(call)
    if adk.is_single_turn_agent(tool):
        tool_context.run_node = partial(_run_sub_agent, tool_context.run_node)


def _digest_of_call(tool: BaseTool, args: object) -> str:
    return digest([tool.name, repr(_in_order(args))])[:12]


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


def _after_tool(tool: BaseTool, args: object, tool_context: Any, tool_response: object) -> None:
    is_waiting = tool_context.actions.requested_tool_confirmations
    _record_result(tool_context, is_an_error=not is_waiting and _is_an_error(tool_response))


def _on_tool_error(tool: BaseTool, args: object, tool_context: Any, error: Exception) -> None:
    vars(tool_context).setdefault(_CALL, _digest_of_call(tool, args))  # The tool may not exist.
    _record_result(tool_context, is_an_error=True)


def _record_result(tool_context: Any, *, is_an_error: bool) -> None:
    """Record a call's first result. A callback may go on to replace an error with an answer."""
    if (case := current_case()) and (call := vars(tool_context).pop(_CALL, None)):
        case.record_tool_result(call, is_an_error=is_an_error)


def _is_an_error(response: object) -> bool:
    """Whether a result has one of the shapes in which tools usually give an error."""
    if not isinstance(response, dict):
        return isinstance(response, str) and bool(_ERROR_WORD.match(response))
    flags = (response.get(key) for key in ("error", "error_message", "isError", "is_error"))
    is_flagged = any(isinstance(flag, int | str | dict) and flag for flag in flags)
    return is_flagged or str(response.get("status")).lower() == "error"


class _WatchedRemoteAgent:
    """A mixin for an agent that runs elsewhere, and gives its failures as events."""

    async def _run_async_impl(self: Any, ctx: object) -> AsyncGenerator[Event, None]:
        agent = Dependency("remote agent", self.name)
        with _using(agent):
            async with aclosing(super()._run_async_impl(ctx)) as events:  # type: ignore[misc]
                async for event in events:
                    if adk.is_remote_failure(event):
                        _record_failure(agent, "it could not be reached, or its task failed")
                    yield event


class _WatchedExecutor:
    """A mixin for a code executor, which may give its own failure as the code's `stderr`."""

    def execute_code(self, *args: Any, **kwargs: Any) -> Any:
        executor = Dependency("code executor", type(self).__name__)
        with _using(executor):
            result = super().execute_code(*args, **kwargs)  # type: ignore[misc]
        if result and adk.is_executor_outage(result.stderr or ""):
            _record_failure(executor, "it could not run the code")
        return result
