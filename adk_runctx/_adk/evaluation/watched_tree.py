"""Copies an agent tree so that the failures which ADK hides are reported to the running case.

When a toolset fails to load, a connection is lost or a remote agent fails, ADK lets the agent go
on, and the case would be scored as if its prompt were to blame. The hooks here only observe, so
the requests stay the same. A plugin alone could not do this: no callback fires for a failed load,
and an `AgentTool` can drop plugins.
"""

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Any, TypeVar, cast

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.code_executors import BaseCodeExecutor
from google.adk.events import Event
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.base_toolset import BaseToolset

from .. import deriving
from ..seams import tools as adk
from ..seams.lookup import Step, require_attribute
from ..tree import N, TreeCopy
from .case_scope import Dependency, current_case
from .watched_calls import add_call_watcher

T = TypeVar("T")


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
        # Ours goes first, since a callback that returns a value ends the chain.
        callbacks = [add_call_watcher, *clone.canonical_before_agent_callbacks]
        vars(clone).update(before_agent_callback=callbacks)
        if isinstance(clone, LlmAgent):
            vars(clone)["tools"] = self._with_watched_toolsets(clone.tools, f"{clone.name}.tools")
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
        case.secrets.find_in_error(error)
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
    """Watch what one of ADK's tools depends on. Any other tool is returned as it is.

    The connection is a dependency apart from the toolset, which may list its tools from a cache.
    """
    connection = Dependency("connection", owner)
    if adk.is_mcp_tool(tool):
        return _with_watched_methods(tool, _call_mcp_server, connection, adk.MCP_CALL)
    if adk.is_mcp_resource_tool(tool):
        toolset, methods = (
            require_attribute(tool, adk.MCP_TOOLSET),
            ("list_resources", "read_resource"),
        )
        toolset = _with_watched_methods(toolset, _call_mcp_server, connection, *methods)
        return deriving.overlay(tool, {adk.MCP_TOOLSET: toolset})
    if adk.is_api_tool(tool) or adk.is_google_tool(tool):
        return _with_watched_methods(tool, partial(_call_api, tool), connection, "run_async")
    if adk.is_memory_preloader(tool):
        return _with_watched_methods(tool, _preload_memory, connection, "process_llm_request")
    if adk.is_skill_script_tool(tool):
        toolset = require_attribute(tool, adk.SKILL_TOOLSET)
        if executor := require_attribute(toolset, adk.SKILL_EXECUTOR):
            watched = {adk.SKILL_EXECUTOR: deriving.view(executor, _WatchedExecutor)}
            return deriving.overlay(tool, {adk.SKILL_TOOLSET: deriving.overlay(toolset, watched)})
    return tool


def _with_watched_methods(owner: T, watch: Step, connection: Dependency, *names: str) -> T:
    watched = {name: partial(watch, require_attribute(owner, name), connection) for name in names}
    return deriving.overlay(owner, watched)


async def _call_mcp_server(call: Step, connection: Dependency, *args: Any, **kwargs: Any) -> Any:
    # Reading a resource raises a `ValueError` if the model made up its name.
    unrelated = (ValueError,) if args else ()
    with (
        adk.mcp_http_exchanges() as exchanges,
        _using(connection, partial(adk.is_answer_of_mcp_server, exchanges), unrelated),
    ):
        return await call(*args, **kwargs)


async def _call_api(tool: BaseTool, call: Step, connection: Dependency, **arguments: Any) -> Any:
    with _using(connection, unrelated=adk.API_ARGUMENT_ERRORS):
        result = await call(**arguments)
    if outage := adk.outage_in(result, tool):
        _record_failure(connection, outage)
    return result


async def _preload_memory(preload: Step, memory: Dependency, tool_context: Any, **rest: Any) -> Any:
    context = _with_watched_methods(tool_context, _search_memory, memory, "search_memory")
    return await preload(tool_context=context, **rest)


async def _search_memory(search: Step, memory: Dependency, query: str) -> Any:
    with _using(memory, unrelated=(ValueError,)):  # The runner may have no memory service.
        return await search(query)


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
        if result and (case := current_case()):
            case.secrets.find_in_error(result.stderr)
        if result and adk.is_executor_outage(result.stderr or ""):
            _record_failure(executor, "it could not run the code")
        return result
