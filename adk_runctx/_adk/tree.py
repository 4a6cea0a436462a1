"""Lists and copies agent trees, with one traversal for both.

Theory of operation. ADK's `clone()` follows only `sub_agents`, but tools, workflows and custom
agents hold agents and models elsewhere too. So `children_of` follows every attribute of a tool or a
*part* (an agent, a workflow's node or edge, or the like), and every item of the plain containers
between them. What only a toolset or a function's code can reach is not found.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeGuard, TypeVar

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.tools.base_tool import BaseTool
from google.adk.workflow import BaseNode
from pydantic import BaseModel

from . import deriving

N = TypeVar("N", bound=BaseNode)

# A larger container is assumed to be a tool's data. Searching it on every request would be slow.
_MAX_CONTAINER_SIZE = 1000
_PACKAGES_OF_PARTS = (
    "google.adk.labs.classifiers",
    "google.adk.tools.tool_args_matcher",
    "google.adk.workflow",
)


def checked_root(name: str, value: N) -> N:
    """Return `value` if it is an agent or a workflow. `name` is the argument's, for the error."""
    if not isinstance(value, BaseNode):
        raise TypeError(f"{name} must be an agent or a workflow; got {type(value).__name__}")
    return value


def is_a_part(value: object) -> TypeGuard[BaseModel]:
    """Whether `value` is an agent, a piece of a workflow, or another ADK model that holds them."""
    modules = (base.__module__ for base in type(value).__mro__)
    return isinstance(value, BaseModel) and any(m.startswith(_PACKAGES_OF_PARTS) for m in modules)


def children_of(value: Any) -> dict[Any, Any]:
    """Return what `value` directly holds, by attribute name, dict key or index."""
    if type(value) in (dict, list, tuple) and len(value) <= _MAX_CONTAINER_SIZE:
        return dict(value if type(value) is dict else enumerate(value))
    if isinstance(value, BaseTool):
        return {name: getattr(value, name, None) for name in vars(value)}
    return vars(value) | (value.__pydantic_private__ or {}) if is_a_part(value) else {}


def nodes_in(root: BaseNode) -> list[BaseNode]:
    """Return the root, and then each agent and workflow node below it, once."""
    seen: dict[int, object] = {}

    def visit(value: object) -> Iterator[object]:
        if id(value) not in seen:
            seen[id(value)] = value
            yield value
            for key, item in children_of(value).items():
                if key != "parent_agent":
                    yield from visit(item)

    return [each for each in visit(root) if isinstance(each, BaseNode)]


def llm_agents_in(root: BaseNode) -> list[LlmAgent]:
    return [node for node in nodes_in(root) if isinstance(node, LlmAgent)]


class TreeCopy:
    """One copy of a tree, whose links all point into the copy. The original never changes.

    Each agent is replaced by a copy, called its *stand-in*, and so is each object from which an
    agent can be reached. Everything else is shared with the original. A subclass overrides the
    `_copy_of_*` methods or `_stand_in_for` to change how stand-ins are made.
    """

    def __init__(self) -> None:
        self._stand_ins: dict[int, Any] = {}
        self._originals: list[object] = []  # kept alive, so that no other object gets their ids

    def of(self, value: Any) -> Any:
        """Return the stand-in for `value`, or `value` itself if it needs none."""
        if value is None or isinstance(value, str | int):
            return value
        if id(value) not in self._stand_ins:
            self._originals.append(value)
            self._stand_ins[id(value)] = value  # in case it holds itself
            self._stand_ins[id(value)] = self._stand_in_for(value)
        return self._stand_ins[id(value)]

    def changes(self, items: dict[Any, Any]) -> dict[Any, Any]:
        """Return the stand-ins of those values in `items` that need one, under the same keys."""
        pairs = ((key, item, self.of(item)) for key, item in list(items.items()))
        return {key: new for key, old, new in pairs if new is not old}

    def _stand_in_for(self, value: Any) -> Any:
        if isinstance(value, BaseAgent):
            # Register the copy before visiting its children, since sub-agents point back at it.
            self._stand_ins[id(value)] = clone = self._copy_of_agent(value)
            return _set_attributes(clone, self.changes(children_of(clone)))
        if not (changed := self.changes(children_of(value))):
            return value
        if isinstance(value, BaseTool):
            return self._copy_of_tool(value, changed)
        if isinstance(value, BaseModel):
            return _set_attributes(value.model_copy(), changed)
        items = children_of(value) | changed
        return items if type(value) is dict else type(value)(items.values())

    def _copy_of_agent(self, agent: BaseAgent) -> BaseAgent:
        """Return a shallow copy. The caller then replaces its children with their stand-ins."""
        return agent.model_copy()

    def _copy_of_tool(self, tool: BaseTool, changed: dict[str, Any]) -> BaseTool:
        return deriving.overlay(tool, changed)


def _set_attributes(part: BaseModel, changed: dict[str, Any]) -> BaseModel:
    """Set fields and private attributes of a pydantic model in place, without validation."""
    private = part.__pydantic_private__ or {}
    for name, item in changed.items():
        (private if name in private else vars(part))[name] = item
    return part
