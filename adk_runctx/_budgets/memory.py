"""The in-memory store. It keeps four numbers for each stage, and nothing for a settled call.

No method ever suspends, so none can be cancelled and any event loop can call them.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from time import monotonic

from msgspec import Struct, structs

from .._core.errors import RootBudgetExceeded
from .._core.normalize import MAX_COUNT
from .._core.outcome import Outcome
from .._core.values import RootUsage
from .store import NO_HOLD, STALE_HOLD_SECONDS, Hold, Refused, Ticket
from .terms import RootTerms, Tally
from .waiting_room import WaitingRoom


class MemoryCounter:
    """One root budget's counts, in memory. It implements `Counter`."""

    def __init__(self, terms: RootTerms, lock: threading.Lock) -> None:
        self.terms = terms
        self.key: Hashable = object()
        self.group: Hashable = lock
        self.waiting_room = WaitingRoom(poll_seconds=1)
        self.started = 0
        self.charged = 0
        self.reserved = 0
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self.tickets_in_flight: set[_MemoryTicket] = set()
        self._lock = lock

    def carry_over(self, stage: str, earlier: Tally) -> None:
        """Add the counts of a job's earlier runs. Call this before the first admission."""
        pairs = zip(structs.astuple(self.tallies[stage]), structs.astuple(earlier), strict=True)
        self.tallies[stage] = Tally(*map(sum, pairs))
        self.started += earlier.started
        self.charged = min(self.charged + earlier.charged, MAX_COUNT)

    async def usage(self) -> RootUsage:
        with self._lock:
            return self.terms.usage(self.tallies, self.reserved)

    async def set_limits(self, changes: Mapping[str, int | None]) -> None:
        with self._lock:
            self.terms = structs.replace(self.terms, **changes)

    def add_reserved(self, tokens: int) -> None:
        with self._lock:
            self.reserved += tokens

    def is_out_of_tokens(self, more: int = 0) -> bool:
        """Whether the token limit is reached, or would be after `more`."""
        return self.terms.tokens_spent(self.charged + self.reserved + more)

    def refusal_for_tokens(self) -> RootBudgetExceeded | None:
        """Return the error for a further request of an admitted call, if the tokens are spent."""
        with self._lock:
            if not self.is_out_of_tokens():
                return None
            usage = self.terms.usage(self.tallies, self.reserved)
            return self.terms.refusal(usage, 0, 0, "", is_ancestor=False)

    def has_room_for(self, tokens: int) -> bool:
        """Whether `tokens` more can be reserved. The caller must hold the lock."""
        return self.terms.has_room_for(self.charged + self.reserved + tokens)

    def refused(self, position: int) -> Refused:
        """Describe a refusal by this counter. The caller must hold the lock."""
        stale_before = monotonic() - STALE_HOLD_SECONDS
        in_flight = sum(
            each.hold.in_flight for each in self.tickets_in_flight if each.held_since > stale_before
        )
        return Refused(position, self.terms.usage(self.tallies, self.reserved), in_flight)


class MemoryStore:
    """A `Store` for one root and its descendants. Their shared lock makes admission atomic."""

    outlives_a_kill = False

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def open(self, terms: RootTerms) -> MemoryCounter:
        return MemoryCounter(terms, self._lock)

    async def admit(
        self,
        counters: Sequence[MemoryCounter],
        stage: str,
        *,
        reserve: int = 0,
        estimate: int = 0,
        overdraft: bool = False,
    ) -> Ticket | Refused:
        ticket = _MemoryTicket(counters, stage, self._lock)
        with self._lock:
            for position, counter in enumerate(counters):
                terms = counter.terms
                if terms.is_hard:
                    out_of_tokens = not counter.has_room_for(reserve)
                else:
                    out_of_tokens = counter.is_out_of_tokens() and not overdraft
                if out_of_tokens or terms.calls_spent(counter.started):
                    return counter.refused(position)
            for counter in counters:
                counter.started += 1
                counter.tallies[stage].started += 1
            if reserve:
                ticket.replace_hold(Hold(reserve))
        return ticket


class _MemoryTicket(Struct, eq=False):
    """One admitted call in a `MemoryStore`. It implements `Ticket`."""

    _counters: Sequence[MemoryCounter]
    _stage: str
    _lock: threading.Lock
    hold: Hold = NO_HOLD
    held_since: float = 0.0

    async def resize(self, hold: Hold) -> Refused | None:
        with self._lock:
            increase = hold.total - self.hold.total
            for position, counter in enumerate(self._counters):
                if increase > 0 and counter.terms.is_hard and not counter.has_room_for(increase):
                    return counter.refused(position)
            self.replace_hold(hold)
        return None

    async def charge(self, outcomes: Sequence[Outcome], stays_reserved: int = 0) -> None:
        with self._lock:
            for counter, outcome in zip(self._counters, outcomes, strict=True):
                tally, tokens = counter.tallies[self._stage], outcome.charged_tokens
                tally.settled += 1
                tally.charged += tokens
                tally.unverified += 0 if outcome.is_verified else 1
                counter.charged = min(counter.charged + tokens, MAX_COUNT)
                if not counter.terms.is_hard:
                    counter.reserved += outcome.estimated_tokens
            if self.hold is not NO_HOLD:
                self.replace_hold(Hold(kept=stays_reserved))

    async def release(self) -> None:
        with self._lock:
            for counter in self._counters:
                counter.started -= 1
                counter.tallies[self._stage].started -= 1
            self.replace_hold(NO_HOLD)

    def replace_hold(self, hold: Hold) -> None:
        """Set this call's reserved tokens in each hard counter. The caller must hold the lock."""
        for counter in self._counters:
            if counter.terms.is_hard:
                counter.reserved += hold.total - self.hold.total
                if hold.in_flight:
                    counter.tickets_in_flight.add(self)
                else:
                    counter.tickets_in_flight.discard(self)
        self.hold, self.held_since = hold, monotonic()
