"""Decides how many cases are in flight.

A stop wastes all that the unfinished cases have spent. So under a limit, a case starts beside
others only if what is left is likely to finish them all. One case may always run, so that it is
the budget that ends the run, and not our guess.
"""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property

import anyio

from ..._adk.evaluation.case_scope import CaseResult, CountingBatch
from ..._budgets.root import Root, bound_chain
from ..._core.observer_events import CallSettled, CallStarted
from ..._runtime.inherited import inherited, inheriting
from ..receipt import Cost
from ..record import mean

_PLACES_WHILE_THE_COST_IS_UNKNOWN = 4
_RECENT_CASES = 32
_MARGIN = 1.25  # Cases differ, and the first to end are the cheap ones.


class CaseLimiter:
    def __init__(self, concurrency: int) -> None:
        self.concurrency = concurrency
        self._taken: list[CountingBatch] = []  # each with what its case has spent so far
        self._costs: deque[Cost] = deque(maxlen=_RECENT_CASES)
        self._reserved_by_call: dict[int | None, int] = {}
        self._largest_reservation = 0
        self._one_was_freed: anyio.Event | None = None

    @cached_property
    def _line(self) -> anyio.Lock:
        """An optimizer may score batches side by side. Built on the loop that runs the cases."""
        return anyio.Lock(fast_acquire=True)

    def record_attempt(self, case: CaseResult) -> None:
        if case.error is None:  # The next case may find no verdict to reuse.
            self._costs.append(
                Cost(case.calls + case.reused_calls, case.tokens + case.reused_tokens)
            )

    def observe(self, record: object) -> None:
        if isinstance(record, CallSettled):
            self._reserved_by_call.pop(record.call_id, None)
        elif isinstance(record, CallStarted) and not record.in_ledger:
            self._reserved_by_call[record.call_id] = record.reserved_tokens
            self._largest_reservation = max(self._largest_reservation, record.reserved_tokens)

    @asynccontextmanager
    async def taken(self) -> AsyncIterator[None]:
        """Wait for a place, and hold it for one case."""
        async with self._line:
            while True:
                self._one_was_freed = one_was_freed = anyio.Event()
                if not self._taken or await self._has_room():
                    break
                await one_was_freed.wait()
            self._taken.append(place := CountingBatch())
        try:
            with inheriting(batches=(*inherited().batches, place)):
                yield
        finally:
            self._taken.remove(place)
            self._one_was_freed.set()

    async def _has_room(self) -> bool:
        if len(self._taken) >= self.concurrency:
            return False
        limited = [root for root in bound_chain() if root.counter.terms.has_a_limit]
        if limited and not self._costs:
            return len(self._taken) < _PLACES_WHILE_THE_COST_IS_UNKNOWN
        for root in limited:
            if not await self._can_pay_for_one_more(root):
                return False
        return True

    async def _can_pay_for_one_more(self, root: Root) -> bool:
        usage, terms = await root.counter.usage(), root.counter.terms
        calls = mean([each.calls for each in self._costs]) * _MARGIN
        tokens = mean([each.tokens for each in self._costs]) * _MARGIN
        calls += sum(max(calls - place.calls, 0) for place in self._taken)
        tokens += sum(max(tokens - place.tokens, 0) for place in self._taken)
        if root.is_hard:  # Our reservations come back, but the last request needs room for one.
            ours = sum(self._reserved_by_call.copy().values())  # Any thread may observe a call.
            tokens += max(usage.reserved_tokens - ours, 0) + self._largest_reservation
        has_calls = terms.max_calls is None or usage.started_calls + calls <= terms.max_calls
        return has_calls and terms.has_room_for(usage.charged_tokens + round(tokens))
