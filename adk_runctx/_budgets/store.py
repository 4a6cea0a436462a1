"""The private protocol of a store, which keeps root budgets' counts.

A `Store` opens a `Counter` for each root. Admitting a call gives a `Ticket`, which is later charged
or released. Under a hard limit the ticket also has a `Hold` of reserved tokens.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from msgspec import Struct

from .._core.outcome import Outcome
from .._core.values import RootUsage
from .terms import RootTerms
from .waiting_room import WaitingRoom

STALE_HOLD_SECONDS = 600
"""No call waits for an older hold. Its tokens stay reserved, but its worker has probably died."""


class Counter(Protocol):
    """One root's counts in a store."""

    terms: RootTerms
    """The root's name, and its limits as the store last reported them."""
    waiting_room: WaitingRoom

    @property
    def key(self) -> Hashable:
        """An identity that two counters share only if they stand for the same counts."""

    @property
    def group(self) -> Hashable:
        """An identity shared by the counters that the store can change in one atomic step."""

    async def usage(self) -> RootUsage: ...

    async def set_limits(self, changes: Mapping[str, int | None]) -> None:
        """Change some limits. The keys of `changes` are field names of `RootTerms`."""


C = TypeVar("C", bound=Counter)


class Hold(Struct, frozen=True):
    """The tokens that one call has reserved, in each of its hard counters."""

    in_flight: int = 0
    """Reserved for requests under way. Most will be given back, so other calls may wait for it."""
    kept: int = 0
    """Reserved for the call's earlier attempts, which may have been billed."""

    @property
    def total(self) -> int:
        return self.in_flight + self.kept


NO_HOLD = Hold()


class Refused(Struct, frozen=True):
    """A store's answer when a counter has no room for a call."""

    position: int
    """The index of the counter that refused."""
    usage: RootUsage
    tokens_in_flight: int = 0
    """How many of that counter's reserved tokens may be given back soon."""


class Ticket(Protocol):
    """One admitted call. It must be closed exactly once, by `charge` or `release`."""

    async def resize(self, hold: Hold) -> Refused | None:
        """Replace the call's hold, in all counters or in none. Only a larger one can be refused."""

    async def charge(self, outcomes: Sequence[Outcome], stays_reserved: int = 0) -> None:
        """Settle the call, with one outcome for each counter in the order of admission.

        For attempts whose cost is unknown, a hard counter keeps `stays_reserved` tokens reserved
        for good, and a soft one its outcome's estimate. This never fails, since the response is
        already paid for: a store that cannot record it now does so later.
        """

    async def release(self) -> None:
        """Take back an admission whose request was never sent."""


class Store(Protocol[C]):
    """Keeps root budgets' counts, and admits calls against their limits.

    A cancel must never leave an operation of a store, or of its tickets, half done.
    """

    outlives_a_kill: bool
    """Whether the counts remain when this process dies, so that `admit` needs an `estimate`."""

    def open(self, terms: RootTerms) -> C: ...

    async def admit(
        self,
        counters: Sequence[C],
        stage: str,
        *,
        reserve: int = 0,
        estimate: int = 0,
        overdraft: bool = False,
    ) -> Ticket | Refused:
        """Count a call in all of `counters`, which must share a `group`, or in none.

        Each hard counter must have room to `reserve` that many tokens. Each soft one reserves
        `estimate` if the ticket is never closed. With `overdraft`, the soft counters' token limits
        are not checked.
        """


class PublicStore:
    """The base class of what users pass as `store=`. It hides the private `Store` protocol."""

    def __init__(self, store: Store[Any]) -> None:
        self._store = store


def store_behind(public: object) -> Store[Any]:
    """Return the private `Store` inside the object that a user passed as `store=`."""
    if not isinstance(public, PublicStore):
        raise TypeError(
            f"store must be an adk_runctx.redis.RedisStore or None; got {type(public).__name__}"
        )
    return public._store
