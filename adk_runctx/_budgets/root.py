"""Root budgets: limits on all metered model calls made while the budget is bound.

A root may have a parent, which must also admit each call. A root's *chain* is the root followed by
its ancestors.
"""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .._core import arguments
from .._core.observer_events import CallSettled, CallStarted, Observer, TokensHeld
from .._core.values import RootUsage
from .._runtime.inherited import inherited, inheriting
from .._runtime.observers import checked_observers
from .look_ahead import LookAhead
from .memory import MemoryStore
from .store import Counter, PublicStore, Store, store_behind
from .terms import RootTerms

_UNCHANGED: Any = ...  # the default of a limit that `set_limits` is not given


Recorder = Callable[[CallStarted | TokensHeld | CallSettled, int], object]
"""Takes an event, and the estimate that stays reserved if it is the last one of its call."""


class Root:
    """The internal object behind a `RootBudget`: its store, its counter and its chain."""

    def __init__(
        self,
        store: Store[Any],
        counter: Counter,
        parent: Root | None,
        observers: tuple[Observer, ...],
        recorder: Recorder | None = None,
        first_sequence: int = 1,
        look_ahead: LookAhead | None = None,
    ) -> None:
        """`recorder` gets each call's events before the observers, and may raise to refuse it."""
        ancestors = () if parent is None else parent.chain
        self.store = store
        self.counter = counter
        self.key = counter.key
        if any(ancestor.key == self.key for ancestor in ancestors):
            raise ValueError(f"{counter.terms} cannot be its own ancestor: give it another name")
        self.chain: tuple[Root, ...] = (self, *ancestors)
        """This root, its parent, and so on."""
        self.chain_keys = frozenset(root.key for root in self.chain)
        self.is_hard = counter.terms.is_hard
        self.chain_is_hard = any(root.is_hard for root in self.chain)
        self.observers = observers
        self.recorder = recorder
        self.look_ahead = look_ahead
        self.id = uuid.uuid4().hex
        self.sequence = itertools.count(first_sequence)


def memory_store_under(parent: Root | None) -> MemoryStore:
    """Return an ancestor's `MemoryStore`, or else a new one. Sharing it makes admission atomic."""
    stores = (ancestor.store for ancestor in (parent.chain if parent else ()))
    return next((store for store in stores if isinstance(store, MemoryStore)), MemoryStore())


class RootBudget:
    """One counter for every metered model call made while it is bound.

    Args:
        max_model_calls: No more calls than this ever start. `None` is unlimited.
        max_total_tokens: No call starts once the charged tokens reach this, with an estimate for
            calls that reported none. The calls in flight finish and are charged, so they can pass
            it. `None` is unlimited.
        hard: Whether the token limit is a ceiling that is never passed. Each request then reserves
            the most that it can cost before it is sent, and waits if that does not fit yet.
        name: What refusals call this root, and its key in a `store`.
        store: A `RedisStore`, to share the root among processes. With `None` it is in memory.
        parent: A root that must also admit each call, and is also charged for it.
        observers: Callables that get a `CallStarted` and a `CallSettled` for each call.
    """

    def __init__(
        self,
        *,
        max_model_calls: int | None = None,
        max_total_tokens: int | None = None,
        hard: bool = False,
        name: str | None = None,
        store: PublicStore | None = None,
        parent: RootBudget | None = None,
        observers: Iterable[Observer] = (),
    ) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string or None; got {type(name).__name__}")
        if parent is not None and not isinstance(parent, RootBudget):
            raise TypeError(f"parent must be a RootBudget or None; got {type(parent).__name__}")
        terms = RootTerms(
            name,
            arguments.limit("max_model_calls", max_model_calls),
            arguments.limit("max_total_tokens", max_total_tokens),
            arguments.hard_flag(hard, max_total_tokens),
        )
        parent_root = None if parent is None else parent._root
        backend = memory_store_under(parent_root) if store is None else store_behind(store)
        self._root: Root = Root(
            backend, backend.open(terms), parent_root, checked_observers(observers)
        )

    @contextmanager
    def bind(self) -> Iterator[RootBudget]:
        """Charge this root, in place of any other, in this block and in tasks started from it."""
        # A task that binds a root itself is treated as a background task: it keeps going even if
        # the sampler call that started it is interrupted.
        with inheriting(root=self, owning_batches=(), outlives_run=True):
            yield self

    async def usage(self) -> RootUsage:
        """Return what has been counted so far, the calls of descendants included."""
        return await self._root.counter.usage()

    async def set_limits(
        self, *, max_model_calls: int | None = _UNCHANGED, max_total_tokens: int | None = _UNCHANGED
    ) -> None:
        """Change the limits that are given, for every holder, from the next admission on.

        The counts stay. `None` removes a limit.
        """
        root, changes = self._root, {}
        if max_model_calls is not _UNCHANGED:
            changes["max_calls"] = arguments.limit("max_model_calls", max_model_calls)
        if max_total_tokens is not _UNCHANGED:
            changes["max_tokens"] = arguments.limit("max_total_tokens", max_total_tokens)
            arguments.hard_flag(root.is_hard, max_total_tokens)
        if changes:
            await root.counter.set_limits(changes)
            root.counter.waiting_room.wake_first()


def current_root() -> RootBudget | None:
    """Return the bound root budget, if there is one."""
    bound = inherited().root
    return bound if isinstance(bound, RootBudget) else None


def root_of(budget: RootBudget) -> Root:
    """Return the internal `Root` of a public budget."""
    return budget._root


def budget_of(root: Root) -> RootBudget:
    """Wrap a `Root` that the library built in a public `RootBudget`."""
    budget = object.__new__(RootBudget)
    budget._root = root
    return budget


def bound_chain() -> tuple[Root, ...]:
    """Return the bound root and its ancestors, in that order."""
    bound = current_root()
    return () if bound is None else bound._root.chain


def has_hard_limit() -> bool:
    """Whether the bound root or any of its ancestors has a hard token limit."""
    bound = current_root()
    return bound is not None and bound._root.chain_is_hard


def bound_keys() -> frozenset[Hashable]:
    """Return the counter keys of the bound root and its ancestors."""
    bound = current_root()
    return frozenset() if bound is None else bound._root.chain_keys
