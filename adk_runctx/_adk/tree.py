"""Lists and copies agent trees, with one traversal for both.

ADK's `clone()` follows only `sub_agents`, but tools, workflows and custom agents hold agents and
models elsewhere too. So `children_of` follows every attribute of a tool or a *part* (an agent, a
workflow's node or edge, or the like), and every item of the containers between them. It enters any
other object, such as a dataclass, only if that is a *holder*: a short search finds an agent, a tool
or a model in it. So the walk stays out of a client or a tool's data. What only a toolset or a
function's code can reach is not found.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from types import MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any, TypeGuard, TypeVar

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.tools.base_tool import BaseTool
from google.adk.workflow import BaseNode
from pydantic import BaseModel

from . import deriving

N = TypeVar("N", bound=BaseNode)

# A larger container is assumed to be a tool's data. Searching it on every request would be slow.
_MAX_CONTAINER_SIZE = 1000
# How far the search of a possible holder goes: its depth, and the objects at each level.
_HOLDER_DEPTH, _HOLDER_WIDTH = 3, 100
_SCALARS = frozenset({type(None), str, bytes, bool, int, float})
_MAPPINGS = (dict, MappingProxyType)
_CONTAINERS = (*_MAPPINGS, list, tuple, set, frozenset, deque)
# A copy of an object of these libraries, such as a queue or a toolset, would behave differently.
_NOT_HOLDERS = sys.stdlib_module_names - {"collections", "types"} | {"google", "adk_runctx"}
_INTERFACES = ("abc", "typing")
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
    cls: Any = type(value)
    return _is_class_of_parts(cls)


@functools.lru_cache(maxsize=1024)
def _is_class_of_parts(cls: type) -> bool:
    modules = (base.__module__ for base in cls.__mro__)
    return issubclass(cls, BaseModel) and any(m.startswith(_PACKAGES_OF_PARTS) for m in modules)


@functools.lru_cache(maxsize=1024)
def _is_class_of_holders(cls: Any) -> bool:
    """Whether the class is plain enough for its objects to be searched and copied."""
    if hasattr(cls, "__del__"):  # A discarded copy would close what the original still uses.
        return False
    is_plain = cls is SimpleNamespace or cls.__new__ is object.__new__
    bases = (base for base in cls.__mro__[:-1] if base.__module__ not in _INTERFACES)
    return is_plain and _NOT_HOLDERS.isdisjoint(b.__module__.partition(".")[0] for b in bases)


def children_of(value: Any) -> dict[Any, Any]:
    """Return what `value` directly holds, by attribute name, dict key or index."""
    cls: Any = type(value)
    children = _contents_of(value)
    is_holder = _is_class_of_holders(cls)
    if not (is_holder or len(children) > _HOLDER_WIDTH) or _leads_to_a_wanted_object(children):
        return children
    if is_holder:
        return {}
    # The objects of a long list are taken for records, so one search stands for all of them.
    data = set(filter(_is_class_of_holders, set(map(type, children.values()))))
    return {key: item for key, item in children.items() if type(item) not in data}


def _leads_to_a_wanted_object(children: dict[Any, Any]) -> bool:
    """Whether a short search finds an agent, a tool or a model among or below these objects."""
    level = list(children.values())
    for _ in range(_HOLDER_DEPTH):
        if any(map(_is_wanted_class, set(map(type, level)))):
            return True
        inner = (_contents_of(each).values() for each in level if type(each) not in _SCALARS)
        level = list(islice(chain.from_iterable(inner), _HOLDER_WIDTH))
    return False


@functools.lru_cache(maxsize=1024)
def _is_wanted_class(cls: type) -> bool:
    return issubclass(cls, BaseNode | BaseTool | BaseLlm)


def _contents_of(value: Any) -> dict[Any, Any]:
    """Return the items or the attributes of `value`, or nothing if it must not be entered."""
    cls: Any = type(value)  # `isinstance` would wake a lazy proxy.
    if issubclass(cls, _CONTAINERS):
        items = value.items() if issubclass(cls, _MAPPINGS) else enumerate(value)
        return dict(items) if len(value) <= _MAX_CONTAINER_SIZE else {}
    if is_a_part(value) or (_is_class_of_holders(cls) and issubclass(cls, BaseModel)):
        return {name: item for state in states_of(value) for name, item in state.items()}
    if _is_class_of_holders(cls) or issubclass(cls, BaseTool):
        names = (*(vars(value) if cls.__dictoffset__ else ()), *_slots_of(cls))
        return {name: getattr(value, name, None) for name in names}
    return {}


@functools.lru_cache(maxsize=1024)
def _slots_of(cls: type) -> list[str]:
    members = (item for base in cls.__mro__ for item in vars(base).items())
    slots = (name for name, member in members if type(member) is MemberDescriptorType)
    return [name for name in slots if not name.startswith(("__", "_adk_runctx"))]


def states_of(model: BaseModel) -> list[dict[str, Any]]:
    """Return the dicts that hold a pydantic model's fields, private attributes and extras."""
    return [vars(model), model.__pydantic_private__ or {}, model.__pydantic_extra__ or {}]


def _plain_children_of(value: Any) -> dict[Any, Any]:
    if is_a_part(value):
        return vars(value) | (value.__pydantic_private__ or {})
    is_plain = type(value) in (dict, list, tuple) or issubclass(type(value), BaseTool)
    return _contents_of(value) if is_plain else {}


def plainly_held_nodes(tree: BaseNode) -> list[BaseNode]:
    """Return the nodes that are reached through fields, tools, lists, tuples and dicts alone.

    Stored digests depend on exactly these nodes, and on their order.
    """
    return _walk(tree, _plain_children_of)


def nodes_in(tree: BaseNode) -> list[BaseNode]:
    """Return each agent and workflow node once: the `plainly_held_nodes`, and then the others."""
    others = sorted(_walk(tree, children_of), key=lambda node: node.name)  # A set has no order.
    return list({id(node): node for node in (*plainly_held_nodes(tree), *others)}.values())


def _walk(tree: BaseNode, children: Callable[[Any], dict[Any, Any]]) -> list[BaseNode]:
    seen: dict[int, object] = {}

    def visit(value: object) -> Iterator[Any]:
        if type(value) not in _SCALARS and id(value) not in seen:
            seen[id(value)] = value
            yield value
            for key, item in children(value).items():
                if key != "parent_agent":
                    yield from visit(item)

    return [each for each in visit(tree) if issubclass(type(each), BaseNode)]


def llm_agents_in(tree: BaseNode) -> list[LlmAgent]:
    return [node for node in nodes_in(tree) if isinstance(node, LlmAgent)]


class TreeCopy:
    """One copy of a tree, whose links all point into the copy. The original never changes.

    Each agent is replaced by a copy, called its *stand-in*, and so is each object from which an
    agent can be reached. Everything else is shared with the original. A subclass overrides the
    `_copy_of_*` methods or `_stand_in_for` to change how stand-ins are made.
    """

    def __init__(self) -> None:
        self._stand_ins: dict[int, Any] = {}
        self._originals: list[object] = []  # kept alive, so that no other object gets their ids
        self._unlinked: list[BaseAgent] = []  # copies that still hold the original's children
        self._is_copying = False

    def of(self, value: Any) -> Any:
        """Return the stand-in for `value`, or `value` itself if it needs none."""
        if type(value) in _SCALARS:
            return value
        if id(value) not in self._stand_ins:
            is_nested, self._is_copying = self._is_copying, True
            self._originals.append(value)
            self._stand_ins[id(value)] = value  # in case it holds itself
            self._stand_ins[id(value)] = self._stand_in_for(value)
            # Agents are linked last, since one may point back at an object that holds it.
            while self._unlinked and not is_nested:
                clone = self._unlinked.pop()
                _set_attributes(clone, self.changes(children_of(clone)))
            self._is_copying = is_nested
        return self._stand_ins[id(value)]

    def changes(self, items: dict[Any, Any]) -> dict[Any, Any]:
        """Return the stand-ins of those values in `items` that need one, under the same keys."""
        pairs = ((key, item, self.of(item)) for key, item in list(items.items()))
        return {key: new for key, old, new in pairs if new is not old}

    def _stand_in_for(self, value: Any) -> Any:
        if isinstance(value, BaseAgent):
            self._unlinked.append(clone := self._copy_of_agent(value))
            return clone
        if not (changed := self.changes(children_of(value))):
            return value
        if isinstance(value, BaseModel):
            return _set_attributes(value.model_copy(), changed)
        if isinstance(value, _CONTAINERS):
            return _container_with(value, changed)
        return self._copy_of_object(value, changed)

    def _copy_of_agent(self, agent: BaseAgent) -> BaseAgent:
        """Return a shallow copy. The caller then replaces its children with their stand-ins."""
        return agent.model_copy()

    def _copy_of_object(self, original: object, changed: dict[str, Any]) -> object:
        """Return a tool or a holder with these attributes changed, which shares all the others."""
        with suppress(Exception):  # Some classes cannot be derived from, or have no `__dict__`.
            if changed.keys() <= vars(original).keys():
                return deriving.overlay(original, changed)
        return copy_with(original, changed)


def copy_with(original: object, changed: dict[str, Any]) -> object:
    """Return a shallow copy with these attributes changed or, if that fails, the original."""
    with suppress(Exception):
        if (clone := copy.copy(original)) is not original:
            for name, item in changed.items():
                object.__setattr__(clone, name, item)  # Its class may be frozen.
            return clone
    return original


def _container_with(container: Any, changed: dict[Any, Any]) -> Any:
    """Return a container of the same class with these items changed, or else the same one."""
    cls, items = type(container), _contents_of(container) | changed
    with suppress(Exception):  # A subclass may be read-only, or take other arguments.
        if isinstance(container, tuple):
            return tuple.__new__(cls, items.values())  # A named tuple's constructor differs.
        if isinstance(container, set | frozenset | MappingProxyType):
            return cls(items if cls is MappingProxyType else items.values())
        if (clone := copy.copy(container)) is not container:
            for key, item in changed.items():
                clone[key] = item
            return clone
    return container


def _set_attributes(model: BaseModel, changed: dict[str, Any]) -> BaseModel:
    """Set attributes of a pydantic model in place, without validation."""
    for state in states_of(model):
        state.update({name: item for name, item in changed.items() if name in state})
    return model
