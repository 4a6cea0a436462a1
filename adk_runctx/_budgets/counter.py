"""A root budget's arithmetic, the protocol of its stores, and the store in memory."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from msgspec import Struct

from .._core.errors import RootBudgetExceeded
from .._core.normalize import MAX_COUNT, Count
from .._core.values import RootUsage, StageUsage


def charge_for(prompt: Count, output: Count, total: Count) -> int:
    """Return the reported total, or else the prompt and output counts that are known."""
    return total or min((prompt or 0) + (output or 0), MAX_COUNT)


class RootTerms(Struct, frozen=True):
    """A root's name and limits."""

    name: str | None
    max_calls: int | None
    max_tokens: int | None

    def calls_spent(self, started: int) -> bool:
        return self.max_calls is not None and started >= self.max_calls

    def tokens_spent(self, charged: int) -> bool:
        return self.max_tokens is not None and charged >= self.max_tokens

    def usage(self, tallies: Mapping[str, Sequence[int]]) -> RootUsage:
        """Sum up each stage's started, settled, token and unverified counts."""
        stages = tuple(
            StageUsage(
                stage=stage,
                started_calls=started,
                settled_calls=settled,
                charged_tokens=min(tokens, MAX_COUNT),
                unverified_calls=unverified,
            )
            for stage, (started, settled, tokens, unverified) in sorted(tallies.items())
            if started
        )
        started = sum(stage.started_calls for stage in stages)
        charged = min(sum(stage.charged_tokens for stage in stages), MAX_COUNT)
        return RootUsage(
            started_calls=started,
            settled_calls=sum(stage.settled_calls for stage in stages),
            charged_tokens=charged,
            unverified_calls=sum(stage.unverified_calls for stage in stages),
            exhausted=self.calls_spent(started) or self.tokens_spent(charged),
            stages=stages,
        )

    def refusal(self, usage: RootUsage) -> RootBudgetExceeded:
        if self.calls_spent(usage.started_calls):
            figure = f"{usage.started_calls} calls started, max_model_calls is {self.max_calls}"
        else:
            figure = f"{usage.charged_tokens} tokens charged, max_total_tokens is {self.max_tokens}"
        return RootBudgetExceeded(f"{self} refused a call: {figure}", usage)

    def __str__(self) -> str:
        return "the root budget" if self.name is None else f"root budget {self.name!r}"


class Counter(Protocol):
    """One root's counts. A cancel must never leave one of these operations half done."""

    async def admit(self, stage: str, *, overdraft: bool = False) -> Any:
        """Count a call and return its ticket, or raise. `overdraft` waives the token limit."""

    async def release(self, ticket: Any) -> None:
        """Take back an admission whose request was never sent."""

    async def charge(self, ticket: Any, tokens: int, *, verified: bool) -> None: ...

    async def usage(self) -> RootUsage: ...


class Store(Protocol):
    def _open(self, terms: RootTerms) -> Counter: ...


class MemoryCounter:
    """Keeps four numbers for each stage, and nothing for each call.

    No method ever suspends, so none can be cancelled and any event loop can call them.
    """

    def __init__(self, terms: RootTerms) -> None:
        self._terms = terms
        self._lock = threading.Lock()
        self._started = 0
        self._charged = 0
        self._tallies: dict[str, list[int]] = {}

    async def admit(self, stage: str, *, overdraft: bool = False) -> list[int]:
        terms = self._terms
        with self._lock:
            if terms.calls_spent(self._started) or (
                terms.tokens_spent(self._charged) and not overdraft
            ):
                raise terms.refusal(terms.usage(self._tallies))
            tally = self._tallies.setdefault(stage, [0, 0, 0, 0])
            tally[0] += 1
            self._started += 1
        return tally

    async def release(self, ticket: list[int]) -> None:
        with self._lock:
            ticket[0] -= 1
            self._started -= 1

    async def charge(self, ticket: list[int], tokens: int, *, verified: bool) -> None:
        with self._lock:
            ticket[1] += 1
            ticket[2] += tokens
            ticket[3] += not verified
            self._charged = min(self._charged + tokens, MAX_COUNT)

    async def usage(self) -> RootUsage:
        with self._lock:
            return self._terms.usage(self._tallies)
