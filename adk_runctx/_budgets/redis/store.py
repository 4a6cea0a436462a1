"""The store protocol, on Redis.

A root is one hash, and every change to it is made by `batch.lua`. Each call has a random id that
stays in the hash while the call is open, so an operation that is sent twice counts once. That makes
it safe to send again whatever Redis did not confirm.

Each counter remembers the newest state that Redis has shown it. If Redis later shows an older one,
it has lost data. Starting again from zero would overspend, so the counter raises instead. A
new counter for that root has no such memory, so there the store can only warn.

On one server a whole chain is one operation. In a cluster its roots lie in different slots, so
each is a group of its own and has its own `Batcher`.
"""

from __future__ import annotations

import asyncio
import hashlib
import secrets
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from importlib import resources
from typing import Any
from weakref import WeakValueDictionary

import msgspec
from redis.asyncio import RedisCluster
from redis.exceptions import NoScriptError

from ..._core.errors import RootStoreError, SafeToQuoteError
from ..._core.outcome import Outcome
from ..._core.values import RootUsage
from ..._runtime.log import logger
from ..._runtime.loops import on_asyncio
from ..store import STALE_HOLD_SECONDS, Hold, Refused, Ticket
from ..terms import RootTerms, Tally
from ..waiting_room import WaitingRoom
from .batcher import Batcher, PendingOperation, SilenceTimeout
from .messages import (
    Answer,
    Holder,
    Operation,
    Reply,
    Report,
    Request,
    State,
    format_limits,
    parse_limits,
)

_SCRIPT = resources.files(__package__).joinpath("batch.lua").read_bytes()
_SCRIPT_DIGEST = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()
KEY_PREFIX = b"adk_runctx:root:"
_DAMAGED = "its hash in Redis is damaged. Delete that key, and make the budget again"
_MAX_REMEMBERED_ROOTS = 10_000
_MAX_CONCURRENT_ROUND_TRIPS = 16  # A cluster's client raises if it runs out of connections.
_POLL_SECONDS = 0.05
# Redis cannot tell a dead worker from a slow call. Counting a slow one early does little harm, as
# its request is about to be charged, and the charge then replaces the estimate.
_OVERDUE_SECONDS = 30


class OtherLimits(SafeToQuoteError, ValueError):
    """A `RootBudget` was given other limits than Redis has under its name."""


class Store:
    """Implements the `Store` protocol on one Redis client, within one asyncio loop."""

    outlives_a_kill = True

    def __init__(self, client: Any, ttl: float | None, timeout: float) -> None:
        self.client = client
        self.is_cluster = isinstance(client, RedisCluster)
        self.waiting_rooms: WeakValueDictionary[bytes, WaitingRoom] = WeakValueDictionary()
        self._ttl_milliseconds = 0 if ttl is None else round(ttl * 1000)
        self._timeout = timeout
        self._loop: asyncio.AbstractEventLoop | None = None
        self._batchers: dict[Hashable, Batcher] = {}
        self._connections = asyncio.Semaphore(_MAX_CONCURRENT_ROUND_TRIPS)
        # The last state of each root, by key, least recently used first. A `RootBudget` that is
        # built for each request has no history of its own, so this is what notices lost data.
        self._last_states: dict[bytes, State] = {}

    def open(self, terms: RootTerms) -> Counter:
        if not terms.name:
            raise ValueError("a RootBudget in a RedisStore needs a name")
        return Counter(self, terms, terms.name, self._ttl_milliseconds)

    async def admit(
        self,
        counters: Sequence[Counter],
        stage: str,
        *,
        reserve: int = 0,
        estimate: int = 0,
        overdraft: bool = False,
    ) -> Ticket | Refused:
        ticket = _Ticket(self, counters, secrets.token_hex(16), stage)
        admission = Operation(
            "overdraft" if overdraft else "admit",
            ticket.id,
            stage,
            str(reserve),
            estimate=str(estimate),
        )
        pending = self.post(admission, counters)
        try:
            await pending.wait()
        except BaseException:
            if pending.answer is None:
                await ticket.release()
            raise
        if pending.failure is not None:  # Redis may have counted the call, so release it.
            self.post(Operation("close", ticket.id, stage), counters)
        return _refusal_of(pending) or ticket

    def post(self, operation: Operation, counters: Sequence[Counter]) -> PendingOperation:
        """Queue an operation on these counters, without waiting for it."""
        self._check_event_loop(counters[0])
        group = counters[0].group
        if group not in self._batchers:
            self._batchers[group] = Batcher(self._round_trip, partial(self._batchers.pop, group))
        pending = PendingOperation(operation, counters)
        self._batchers[group].post(pending)
        return pending

    async def ask(self, operation: Operation, counters: Sequence[Counter]) -> Answer | None:
        """Send an operation and return its answer. Raise if it failed."""
        pending = self.post(operation, counters)
        await pending.wait()
        return _checked_answer(pending)

    async def flush(self) -> None:
        """Wait until every queued operation and every undelivered charge has reached Redis."""
        while tasks := [batcher.task for batcher in self._batchers.values() if batcher.task]:
            await asyncio.wait(tasks)

    def _check_event_loop(self, counter: Counter) -> None:
        if not on_asyncio():
            raise RootStoreError("RedisStore works on asyncio only")
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise counter.failure(
                "its Redis client belongs to another event loop. Build a client and a RedisStore "
                "in each loop"
            )

    async def _round_trip(self, batch: list[PendingOperation]) -> None:
        """Run the script on a batch. Then update each counter's state and set each answer."""
        # The script calls a counter a holder. It refers to holders and keys by index, from 1.
        holder_indexes: dict[Counter, int] = {}
        for pending in batch:
            pending.operation.holders = [
                holder_indexes.setdefault(each, len(holder_indexes) + 1)
                for each in pending.counters
            ]
        keys: dict[bytes, int] = {}
        holders = [
            Holder(
                *msgspec.structs.astuple(counter.seen),
                key=keys.setdefault(counter.redis_key, len(keys) + 1),
                ttl=counter.ttl_milliseconds,
            )
            for counter in holder_indexes
        ]
        operations = [pending.operation for pending in batch]
        request = Request(holders, operations, STALE_HOLD_SECONDS * 1000, _OVERDUE_SECONDS * 1000)
        reply = await self._run_script(list(keys), msgspec.json.encode(request))
        for counter, state in zip(holder_indexes, reply.states, strict=True):
            if state is not None:
                counter.update_state(state)
                self._warn_if_counts_were_lost(counter, state, reply.now)
        for pending, answer in zip(batch, reply.answers, strict=True):
            pending.answer = answer

    async def _run_script(self, keys: list[bytes], request: bytes) -> Reply:
        try:
            async with self._connections, SilenceTimeout(self._timeout):
                try:
                    raw = await self.client.evalsha(_SCRIPT_DIGEST, len(keys), *keys, request)
                except NoScriptError:
                    raw = await self.client.eval(_SCRIPT, len(keys), *keys, request)
        except TimeoutError as error:
            raise TimeoutError(f"Redis did not answer in {self._timeout:g} seconds") from error
        text = raw if isinstance(raw, str) else raw.decode(errors="replace")
        return msgspec.json.decode(text, type=Reply)

    def _warn_if_counts_were_lost(self, counter: Counter, state: State, now: int) -> None:
        """Warn if a root has started a new period before its last one was due to end."""
        before = self._last_states.pop(counter.redis_key, None)
        if (
            before
            and before.epoch != state.epoch
            and (not before.expiry or now < int(before.expiry))
        ):
            logger.warning(
                f"Redis has lost the counts of {counter.terms}, so its limits start again from "
                "zero: turn on persistence, and do not let Redis evict these keys"
            )
        if state.epoch:
            self._last_states[counter.redis_key] = state
        if len(self._last_states) > _MAX_REMEMBERED_ROOTS:
            del self._last_states[next(iter(self._last_states))]


class _Ticket(msgspec.Struct, frozen=True):
    """One admitted call in Redis. It implements `Ticket`."""

    store: Store
    counters: Sequence[Counter]
    id: str
    stage: str

    async def resize(self, hold: Hold) -> Refused | None:
        operation = Operation("resize", self.id, self.stage, str(hold.in_flight), str(hold.kept))
        pending = self.store.post(operation, self.counters)
        await pending.wait()
        return _refusal_of(pending)

    async def charge(self, outcomes: Sequence[Outcome], stays_reserved: int = 0) -> None:
        charges = [
            (str(each.charged_tokens), each.is_verified, str(each.estimated_tokens))
            for each in outcomes
        ]
        operation = Operation("close", self.id, self.stage, "0", str(stays_reserved), charges)
        await self._close(operation)

    async def release(self) -> None:
        await self._close(Operation("close", self.id, self.stage))

    async def _close(self, operation: Operation) -> None:
        pending = self.store.post(operation, self.counters)
        await pending.wait()
        if pending.failure is not None:
            logger.warning("a call will be settled once Redis is back: %s", pending.failure)


class Counter:
    """One `RootBudget`'s view of its root in Redis. It implements the `Counter` protocol."""

    def __init__(self, store: Store, terms: RootTerms, name: str, ttl_milliseconds: int) -> None:
        self.terms = terms
        self.ttl_milliseconds = ttl_milliseconds
        self.redis_key = KEY_PREFIX + name.encode("utf-8", "surrogatepass")
        self.key: Hashable = (id(store.client), name)
        """Equal for all the counters of this root on this client."""
        self.group: Hashable = (store, name) if store.is_cluster else store
        """Equal for the roots that one atomic operation can change together."""
        self.waiting_room = store.waiting_rooms.setdefault(
            self.redis_key, WaitingRoom(_POLL_SECONDS)
        )
        self.seen = State(first=format_limits(terms), current=format_limits(terms))
        self._store = store

    async def usage(self) -> RootUsage:
        return self.usage_from(await self._report())

    async def usage_by_name(self) -> RootUsage | None:
        """Look the root up by name alone, and adopt its stored limits and ttl.

        Return its usage, or `None` if there is no such root.
        """
        self.seen = State(first="", current="")
        report = await self._report()
        self.ttl_milliseconds = int(report.fields.get("period") or report.fields.get("ttl") or 0)
        return self.usage_from(report) if self.seen.epoch else None

    async def _report(self) -> Report:
        answer = await self._store.ask(Operation("usage", ""), [self])
        assert answer is not None
        assert answer.report is not None
        return answer.report

    async def set_limits(self, changes: Mapping[str, int | None]) -> None:
        limits = {name: str(limit) for name, limit in changes.items()}
        await self._store.ask(Operation("set_limits", secrets.token_hex(16), limits=limits), [self])

    def update_state(self, state: State) -> None:
        """Adopt the state that Redis has just reported, including any changed limits."""
        if state.current != self.seen.current:
            self.terms = parse_limits(state.current, self.terms)
        if state.epoch:
            self.seen = state

    def usage_from(self, report: Report) -> RootUsage:
        tallies: dict[str, Tally] = defaultdict(Tally)
        try:
            for field, value in report.fields.items():
                column, _, stage = field.partition(":")
                if stage and column in Tally.__struct_fields__:
                    setattr(tallies[stage], column, int(value))
            reserved = int(report.fields.get("reserved", 0))
        except ValueError:
            raise self.failure(_DAMAGED) from None
        return self.terms.usage(tallies, reserved)

    def failure(self, what: str) -> RootStoreError:
        """Build the error for a root that cannot be counted, with `what` as the reason."""
        return RootStoreError(f"{self.terms} cannot be counted: {what}")


def _refusal_of(pending: PendingOperation) -> Refused | None:
    """Return the refusal that an operation got, or `None` if it succeeded. Raise if it failed."""
    if (answer := _checked_answer(pending)) is None:
        return None
    assert answer.report is not None
    usage = pending.counters[answer.position].usage_from(answer.report)
    return Refused(answer.position, usage, int(answer.report.in_flight))


def _checked_answer(pending: PendingOperation) -> Answer | None:
    """Return a finished operation's answer, or raise the error that stands for its failure."""
    answer, error = pending.answer, pending.failure
    counter: Counter = pending.counters[0 if answer is None else answer.position]
    if error is not None:
        kind = "" if type(error) is TimeoutError else f"{type(error).__name__}: "
        raise counter.failure(f"{kind}{error}") from error
    if answer is None or answer.status in ("ok", "refused"):
        return answer
    if answer.status == "limits":
        raise OtherLimits(
            f"{counter.terms} is held with {answer.found}, so it cannot be used with "
            f"{counter.seen.current}: give it the same limits, or another name"
        )
    if answer.status == "format":
        raise counter.failure(f"it is stored in format {answer.found!r}, and we read format 1")
    if answer.status == "damaged":
        raise counter.failure(_DAMAGED)
    raise counter.failure(
        "Redis has lost counts that it held before. To go on from what it holds now, "
        "build a new RootBudget"
    )
