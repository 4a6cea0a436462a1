"""Root budgets, and the context variable that says which one a call charges."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .._core import arguments
from .._core.records import Observer, checked_observers
from .._core.values import RootUsage
from .._runtime import batch
from .counter import Counter, MemoryCounter, RootTerms, Store

_bound: ContextVar[RootBudget | None] = ContextVar("adk_runctx.root", default=None)


class RootBudget:
    """One counter for every metered model call made while it is bound.

    The call limit is exact. Once the charged tokens reach their limit no further call is
    admitted, and calls in flight finish and are charged. `None` is unlimited.
    """

    def __init__(
        self,
        *,
        max_model_calls: int | None = None,
        max_total_tokens: int | None = None,
        name: str | None = None,
        store: Store | None = None,
        observers: Iterable[Observer] = (),
    ) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string or None; got {type(name).__name__}")
        if store is not None and not hasattr(store, "_open"):
            raise TypeError(
                f"store must be an adk_runctx.redis.RedisStore or None; got {type(store).__name__}"
            )
        self._terms = RootTerms(
            name,
            arguments.limit("max_model_calls", max_model_calls),
            arguments.limit("max_total_tokens", max_total_tokens),
        )
        self._counter: Counter = (
            MemoryCounter(self._terms) if store is None else store._open(self._terms)
        )
        self._observers = checked_observers(observers)
        self._id = uuid.uuid4().hex
        self._sequence = itertools.count(1)

    @contextmanager
    def bind(self) -> Iterator[RootBudget]:
        """Charge this root, in place of any other, in this block and in tasks started from it."""
        token = _bound.set(self)
        try:
            with batch.detached():
                yield self
        finally:
            _bound.reset(token)

    async def usage(self) -> RootUsage:
        """Return what has been counted so far."""
        return await self._counter.usage()


def current_root() -> RootBudget | None:
    """Return the bound root budget, if there is one."""
    return _bound.get()
