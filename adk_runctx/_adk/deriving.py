"""Builds objects that share another's state but behave differently, without changing it.

ADK picks behaviour with `isinstance` checks on models, agents and tools, so a plain wrapper would
change the requests that it sends. An instance of a derived class passes those checks.
"""

from __future__ import annotations

import functools
from typing import Any, TypeVar, cast

from pydantic import BaseModel

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)

_SLOTS = ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")


def _subclass(*bases: type[Any], **namespace: Any) -> type[Any]:
    """Create a subclass that has the name and module of its last base."""
    base = bases[-1]
    namespace.update(__module__=base.__module__, __qualname__=base.__qualname__)
    if hasattr(base, "__del__"):  # The state is the original's, so only the original may close it.
        namespace["__del__"] = lambda self: None
    metaclass: Any = type(base)
    return cast(type[Any], metaclass(base.__name__, bases, namespace))


@functools.lru_cache(maxsize=256)
def _with_mixin(base: type[Any], mixin: type) -> type[Any]:
    """Return a picklable subclass of a pydantic model, with `mixin`'s methods first."""

    def reduce(self: BaseModel, protocol: int) -> tuple[Any, ...]:
        # Pickle cannot find the derived class by name, so `_blank` builds it again.
        return _blank, recipe, self.__getstate__()

    recipe = (*getattr(vars(base).get("__reduce_ex__"), "recipe", (base,)), mixin)
    vars(reduce)["recipe"] = recipe  # for a view of this view
    return _subclass(mixin, base, model_config={"defer_build": True}, __reduce_ex__=reduce)


def _blank(base: type[M], *mixins: type) -> M:
    """Return an uninitialized instance of `base` with `mixins`. Pickles refer to this name."""
    for mixin in mixins:
        base = base if issubclass(base, mixin) else _with_mixin(base, mixin)
    return object.__new__(base)


def view(original: M, mixin: type) -> M:
    """Return a pydantic model that shares `original`'s state, with `mixin`'s methods on top."""
    derived = _blank(type(original), mixin)
    for slot in _SLOTS:
        object.__setattr__(derived, slot, getattr(original, slot))
    return derived


@functools.lru_cache(maxsize=256)
def _with_overrides(base: type[Any], names: tuple[str, ...]) -> type[Any]:
    """Return a subclass that keeps the named attributes outside the shared `__dict__`."""

    def overridden(name: str) -> property:
        def assign(self: Any, value: object) -> None:
            vars(self)[name] = self._adk_runctx_overrides[name] = value

        return property(lambda self: self._adk_runctx_overrides[name], assign)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        # A copy or a pickle shares no state anyway, so it can be of the plain class.
        state = self.__getstate__()  # An `McpToolset` leaves out its log's stream.
        state = state if isinstance(state, dict) else vars(self)
        return object.__new__, (base,), state | self._adk_runctx_overrides

    properties = {name: overridden(name) for name in names}
    return _subclass(base, __slots__=("_adk_runctx_overrides",), __reduce_ex__=reduce, **properties)


def overlay(original: T, overrides: dict[str, Any]) -> T:
    """Return a plain object that shares `original`'s state, except for some attributes.

    Unlike with a copy, whatever a tool or sampler counts or caches still reaches the original.
    """
    base: Any = type(original)
    if "_adk_runctx_overrides" in vars(base):
        base, overrides = base.__base__, original._adk_runctx_overrides | overrides  # type: ignore[attr-defined]
    derived: T = object.__new__(_with_overrides(base, tuple(overrides)))
    object.__setattr__(derived, "__dict__", vars(original))
    object.__setattr__(derived, "_adk_runctx_overrides", overrides)
    return derived
