"""The store in memory. It keeps four numbers for each stage, and nothing for each call.

No method ever suspends, so none can be cancelled and any event loop can call them.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Hashable, Sequence

from msgspec import structs

from .._core.normalize import MAX_COUNT
from .._core.outcome import Outcome
from .._core.values import RootUsage
from .store import Refused, Ticket
from .terms import RootTerms, Tally


class MemoryCounter:
    def __init__(self, terms: RootTerms, lock: threading.Lock) -> None:
        self.terms = terms
        self.key: Hashable = object()
        self.started = 0
        self.charged = 0
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self._lock = lock

    def carry_over(self, stage: str, counted: Tally) -> None:
        """Before its first call, add what an earlier process counted."""
        pairs = zip(structs.astuple(self.tallies[stage]), structs.astuple(counted), strict=True)
        self.tallies[stage] = Tally(*map(sum, pairs))
        self.started += counted.started
        self.charged = min(self.charged + counted.charged, MAX_COUNT)

    async def usage(self) -> RootUsage:
        with self._lock:
            return self.terms.usage(self.tallies)


class MemoryStore:
    """Serves one root and its descendants. They share a lock, which makes admission atomic."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def open(self, terms: RootTerms) -> MemoryCounter:
        return MemoryCounter(terms, self._lock)

    async def admit(
        self, counters: Sequence[MemoryCounter], stage: str, *, overdraft: bool = False
    ) -> Ticket | Refused:
        with self._lock:
            for position, counter in enumerate(counters):
                terms = counter.terms
                out_of_tokens = terms.tokens_spent(counter.charged) and not overdraft
                if out_of_tokens or terms.calls_spent(counter.started):
                    return Refused(position, terms.usage(counter.tallies))
            for counter in counters:
                counter.started += 1
                counter.tallies[stage].started += 1
        return _MemoryTicket(counters, stage, self._lock)


class _MemoryTicket:
    def __init__(self, counters: Sequence[MemoryCounter], stage: str, lock: threading.Lock) -> None:
        self._counters = counters
        self._stage = stage
        self._lock = lock

    async def charge(self, outcomes: Sequence[Outcome]) -> None:
        with self._lock:
            for counter, outcome in zip(self._counters, outcomes, strict=True):
                tally, tokens = counter.tallies[self._stage], outcome.charged_tokens
                tally.settled += 1
                tally.charged += tokens
                tally.unverified += 0 if outcome.is_verified else 1
                counter.charged = min(counter.charged + tokens, MAX_COUNT)

    async def release(self) -> None:
        with self._lock:
            for counter in self._counters:
                counter.started -= 1
                counter.tallies[self._stage].started -= 1
