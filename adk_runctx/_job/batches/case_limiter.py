"""Decides how many cases are in flight.

A budget stop wastes all that the unfinished cases have spent. So under a limit, a case starts
beside others only if the remaining budget is likely to finish them all. One case may always run,
so that the run is ended by the budget, and not by this estimate.
"""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property

import anyio

from ..._adk.evaluation.case_scope import CaseResult
from ..._budgets.root import Root, bound_chain
from ..._core.observer_events import CallSettled, CallStarted
from ..._record.receipt import Cost
from ..._record.record import mean
from ..._runtime.batch import CallCounter
from ..._runtime.sampler_calls import listening

# Until a case has ended, each is taken to be a very costly one, but a few may always run.
_UNKNOWN_COST = Cost(calls=100, tokens=100_000)
_LEAST_CONCURRENCY_WHILE_COST_IS_UNKNOWN = 4
_COST_WINDOW = 32  # The cost of a case is estimated from this many recent ones.
_COST_MARGIN = 1.25  # Cases differ, and the first to end are the cheap ones.


class CaseLimiter:
    """Gives cases up to `concurrency` slots, and fewer when a budget is nearly spent."""

    def __init__(self, concurrency: int) -> None:
        self.concurrency = concurrency
        self._in_flight: list[CallCounter] = []  # what each running case has spent so far
        self._recent_costs: deque[Cost] = deque(maxlen=_COST_WINDOW)
        self._reserved_by_call: dict[int | None, int] = {}
        self._largest_reservation = 0
        self._slot_freed: anyio.Event | None = None

    @cached_property
    def _queue(self) -> anyio.Lock:
        """Lets one case at a time wait for a slot. Built lazily, on the loop that runs cases."""
        return anyio.Lock(fast_acquire=True)

    def record_attempt(self, result: CaseResult) -> None:
        """Learn what a case costs. Reused verdicts count, as the next case may find none."""
        if result.error is None:
            cost = Cost(result.calls + result.reused_calls, result.tokens + result.reused_tokens)
            self._recent_costs.append(cost)

    def observe(self, event: object) -> None:
        """As an observer of the job's budget, track the tokens that evaluation calls reserve."""
        if isinstance(event, CallSettled):
            self._reserved_by_call.pop(event.call_id, None)
        elif isinstance(event, CallStarted) and not event.in_ledger:
            self._reserved_by_call[event.call_id] = event.reserved_tokens
            self._largest_reservation = max(self._largest_reservation, event.reserved_tokens)

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Wait for a slot, and hold it while one case runs."""
        async with self._queue:
            while True:
                self._slot_freed = slot_freed = anyio.Event()
                if not self._in_flight or await self._may_start_another():
                    break
                await slot_freed.wait()
            self._in_flight.append(spent := CallCounter())
        try:
            with listening(spent):
                yield
        finally:
            self._in_flight.remove(spent)
            self._slot_freed.set()

    async def _may_start_another(self) -> bool:
        if len(self._in_flight) >= self.concurrency:
            return False
        if (
            not self._recent_costs
            and len(self._in_flight) < _LEAST_CONCURRENCY_WHILE_COST_IS_UNKNOWN
        ):
            return True
        for root in bound_chain():
            if root.counter.terms.has_a_limit and not await self._can_afford_another(root):
                return False
        return True

    async def _can_afford_another(self, root: Root) -> bool:
        """Whether this budget is likely to cover a new case, and the rest of those in flight."""
        usage, terms = await root.counter.usage(), root.counter.terms
        costs = self._recent_costs or [_UNKNOWN_COST]
        calls = mean([cost.calls for cost in costs]) * _COST_MARGIN
        tokens = mean([cost.tokens for cost in costs]) * _COST_MARGIN
        calls += sum(max(calls - spent.calls, 0) for spent in self._in_flight)
        tokens += sum(max(tokens - spent.tokens, 0) for spent in self._in_flight)
        if root.is_hard:
            # This job's reservations will be released, but its last request needs room for one.
            ours = sum(self._reserved_by_call.copy().values())  # Any thread may observe a call.
            tokens += max(usage.reserved_tokens - ours, 0) + self._largest_reservation
        else:
            tokens += usage.reserved_tokens
        has_calls = terms.max_calls is None or usage.started_calls + calls <= terms.max_calls
        return has_calls and terms.has_room_for(usage.charged_tokens + round(tokens))
