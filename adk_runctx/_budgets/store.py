"""What the library asks of a place that keeps root budgets' counts. None of it is public."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from msgspec import Struct

from .._core.outcome import Outcome
from .._core.values import RootUsage
from .terms import RootTerms
from .waiting_room import WaitingRoom

STALE_HOLD_SECONDS = 600
"""An older reservation stays held, but its worker has most likely died."""


class Counter(Protocol):
    """One root's counts in a store."""

    terms: RootTerms
    """With the limits as they were last seen."""
    waiting_room: WaitingRoom

    @property
    def key(self) -> Hashable:
        """Equal for two counters only if they stand for the same counts."""

    @property
    def group(self) -> Hashable:
        """Equal for counters that their store can change together, in one atomic step."""

    async def usage(self) -> RootUsage: ...

    async def set_limits(self, changes: Mapping[str, int | None]) -> None:
        """`changes` are by the names of the fields of `RootTerms`."""


C = TypeVar("C", bound=Counter)


class Hold(Struct, frozen=True):
    """The tokens that one call has reserved, in each of its hard counters."""

    in_flight: int = 0
    """For requests under way. Most of it will come back, so other calls may wait for it."""
    kept: int = 0
    """For the call's earlier attempts."""

    @property
    def total(self) -> int:
        return self.in_flight + self.kept


NO_HOLD = Hold()


class Refused(Struct, frozen=True):
    position: int
    """Which of the counters refused."""
    usage: RootUsage
    tokens_in_flight: int = 0
    """The part of its reserved tokens that is worth waiting for."""


class Ticket(Protocol):
    """One admitted call's place in the counters that admitted it. It is closed once."""

    async def resize(self, hold: Hold) -> Refused | None:
        """Replace the call's hold, in all counters or in none. Only a larger one can be refused."""

    async def charge(self, outcomes: Sequence[Outcome], stays_reserved: int = 0) -> None:
        """Settle the call. Each counter has its own outcome, in the order of admission.

        The answer is paid for, so this never fails. A store that cannot do it now does it later.
        """

    async def release(self) -> None:
        """Take back an admission whose request was never sent."""


class Store(Protocol[C]):
    """A cancel must never leave an operation of a store, or of its tickets, half done."""

    def open(self, terms: RootTerms) -> C: ...

    async def admit(
        self, counters: Sequence[C], stage: str, *, reserve: int = 0, overdraft: bool = False
    ) -> Ticket | Refused:
        """Count a call in all of `counters`, which are of one group, or in none.

        Each hard one must have room to `reserve` that many tokens. An `overdraft` waives the
        token limits of the others.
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
