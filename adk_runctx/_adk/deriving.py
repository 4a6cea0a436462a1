"""Changes the behaviour of one pydantic object, and leaves its class alone.

ADK picks behaviour with `isinstance` checks on models and agents, so a plain wrapper would
change the requests that it sends. An instance of a derived class passes those checks.
"""

from __future__ import annotations

import functools
from typing import Any, TypeVar

from pydantic import BaseModel

M = TypeVar("M", bound=BaseModel)

_STATE = ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")


@functools.lru_cache(maxsize=256)
def _derived(base: type[Any], mixin: type) -> type[Any]:
    namespace = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "model_config": {"defer_build": True},
    }
    metaclass: Any = type(base)
    derived: type[Any] = metaclass(base.__name__, (mixin, base), namespace)
    return derived


def view(original: M, mixin: type) -> M:
    """Return an object that shares all of `original`'s state, with `mixin`'s methods on top."""
    base = type(original)
    return _recast(original, base if issubclass(base, mixin) else _derived(base, mixin))


def plain(derived: M) -> M:
    """Undo `view`."""
    return _recast(derived, type(derived).__bases__[1])


def _recast(original: M, cls: type[M]) -> M:
    twin = object.__new__(cls)
    for slot in _STATE:
        object.__setattr__(twin, slot, getattr(original, slot))
    return twin
