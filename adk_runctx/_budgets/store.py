"""What the library asks of a place that keeps root budgets' counts. None of it is public."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, Protocol, TypeVar

from msgspec import Struct

from .._core.outcome import Outcome
from .._core.values import RootUsage
from .terms import RootTerms


class Counter(Protocol):
    """One root's counts in a store."""

    terms: RootTerms

    @property
    def key(self) -> Hashable:
        """Equal for two counters only if they stand for the same counts."""

    async def usage(self) -> RootUsage: ...


C = TypeVar("C", bound=Counter)


class Ticket(Protocol):
    """One admitted call's place in the counters that admitted it. It is closed once."""

    async def charge(self, outcomes: Sequence[Outcome]) -> None:
        """Settle the call. Each counter has its own outcome, in the order of admission."""

    async def release(self) -> None:
        """Take back an admission whose request was never sent."""


class Refused(Struct, frozen=True):
    position: int
    """Which of the counters refused."""
    usage: RootUsage


class Store(Protocol[C]):
    """A cancel must never leave an operation of a store, or of its tickets, half done."""

    def open(self, terms: RootTerms) -> C: ...

    async def admit(
        self, counters: Sequence[C], stage: str, *, overdraft: bool = False
    ) -> Ticket | Refused:
        """Count a call in all of `counters` or in none, in one atomic step.

        An `overdraft` waives the token limits.
        """


class PublicStore:
    """The base of what users pass as `store=`. It keeps the protocol out of their sight."""

    def __init__(self, store: Store[Any]) -> None:
        self._store = store


def store_behind(public: object) -> Store[Any]:
    if not isinstance(public, PublicStore):
        raise TypeError(
            f"store must be an adk_runctx.redis.RedisStore or None; got {type(public).__name__}"
        )
    return public._store
