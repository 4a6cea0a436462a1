"""The store protocol, on Redis.

Theory of operation. A root is one hash, and every change to it is made by `batch.lua`. Each call
has a random id that stays in the hash while the call is open, so an operation that is sent twice
counts once. That makes it safe to send again whatever Redis did not confirm.

Each counter remembers the newest state that Redis has shown it. If Redis later shows less, it has
lost data, and starting again from zero would overspend. The counter then fails instead.

On one server a whole chain is one operation. In a cluster its roots lie in different slots, so
each is a group of its own and has a lane of its own.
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

from .._budgets.store import STALE_HOLD_SECONDS, Hold, Refused, Ticket
from .._budgets.terms import RootTerms, Tally
from .._budgets.waiting_room import WaitingRoom
from .._core.errors import RootStoreError, SafeToQuoteError
from .._core.outcome import Outcome
from .._core.values import RootUsage
from .._runtime.log import logger
from .._runtime.loops import on_asyncio
from .lane import Lane, Parcel, SilenceTimeout
from .messages import (
    Answer,
    Holder,
    Operation,
    Reply,
    Report,
    Request,
    State,
    limits_text,
    terms_in,
)

_SCRIPT = resources.files(__package__).joinpath("batch.lua").read_bytes()
_SCRIPT_DIGEST = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()
KEY_PREFIX = b"adk_runctx:root:"
_ROOTS_REMEMBERED = 10_000
_ROUND_TRIPS_AT_ONCE = 16  # in a cluster, whose client raises if it runs out of connections
_SECONDS_BETWEEN_LOOKS = 0.05


class OtherLimits(SafeToQuoteError, ValueError):
    """Two holders of one name disagree on its limits."""


class Store:
    def __init__(self, client: Any, ttl: float | None, timeout: float) -> None:
        self.client = client
        self.is_cluster = isinstance(client, RedisCluster)
        self.waiting_rooms: WeakValueDictionary[bytes, WaitingRoom] = WeakValueDictionary()
        self._ttl_milliseconds = 0 if ttl is None else round(ttl * 1000)
        self._timeout = timeout
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lanes: dict[Hashable, Lane] = {}
        self._connections = asyncio.Semaphore(_ROUND_TRIPS_AT_ONCE)
        # By key, oldest first. A `RootBudget` that was built for one request has seen nothing.
        self._periods_seen: dict[bytes, State] = {}

    def open(self, terms: RootTerms) -> Counter:
        if not terms.name:
            raise ValueError("a RootBudget in a RedisStore needs a name")
        return Counter(self, terms, terms.name, self._ttl_milliseconds)

    async def admit(
        self, counters: Sequence[Counter], stage: str, *, reserve: int = 0, overdraft: bool = False
    ) -> Ticket | Refused:
        ticket = _Ticket(self, counters, secrets.token_hex(16), stage)
        admission = Operation("overdraft" if overdraft else "admit", ticket.id, stage, str(reserve))
        parcel = self.post(admission, counters)
        try:
            await parcel.wait()
        except BaseException:
            if parcel.answer is None:
                await ticket.release()
            raise
        if parcel.failure is not None:  # It may have gone through, and no request will follow.
            self.post(Operation("close", ticket.id, stage), counters)
        return _refusal_in(parcel) or ticket

    def post(self, operation: Operation, counters: Sequence[Counter]) -> Parcel:
        self._check_the_loop(counters[0])
        group = counters[0].group
        if group not in self._lanes:
            self._lanes[group] = Lane(self._round_trip, partial(self._lanes.pop, group))
        parcel = Parcel(operation, counters, must_land=operation.kind == "close")
        self._lanes[group].post(parcel)
        return parcel

    async def ask(self, operation: Operation, counters: Sequence[Counter]) -> Answer | None:
        parcel = self.post(operation, counters)
        await parcel.wait()
        return _checked_answer(parcel)

    async def flush(self) -> None:
        while tasks := [lane.task for lane in self._lanes.values() if lane.task]:
            await asyncio.wait(tasks)

    def _check_the_loop(self, counter: Counter) -> None:
        if not on_asyncio():
            raise RootStoreError("RedisStore works on asyncio only")
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise counter.failure(
                "its Redis client belongs to another event loop. Build a client and a RedisStore "
                "in each loop"
            )

    async def _round_trip(self, parcels: list[Parcel]) -> None:
        places: dict[Counter, int] = {}
        for parcel in parcels:
            chain = [places.setdefault(each, len(places) + 1) for each in parcel.counters]
            parcel.operation.holders = chain
        keys: dict[bytes, int] = {}
        holders = [
            Holder(
                *msgspec.structs.astuple(counter.seen),
                key=keys.setdefault(counter.redis_key, len(keys) + 1),
                ttl=counter.ttl_milliseconds,
                knows_ttl=counter.knows_ttl,
            )
            for counter in places
        ]
        operations = [parcel.operation for parcel in parcels]
        request = Request(holders, operations, STALE_HOLD_SECONDS * 1000)
        reply = await self._run_script(list(keys), msgspec.json.encode(request))
        for counter, state in zip(places, reply.states, strict=True):
            if state is not None:
                counter.see(state)
                self._warn_if_it_began_again(counter, state, reply.now)
        for parcel, answer in zip(parcels, reply.answers, strict=True):
            parcel.answer = answer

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

    def _warn_if_it_began_again(self, counter: Counter, state: State, now: int) -> None:
        before = self._periods_seen.pop(counter.redis_key, None)
        if before and before.epoch != state.epoch and now < int(before.expiry or now + 1):
            logger.warning(
                f"Redis has lost the counts of {counter.terms}, so its limits start again from "
                "zero: turn on persistence, and do not let Redis evict these keys"
            )
        if state.epoch:
            self._periods_seen[counter.redis_key] = state
        if len(self._periods_seen) > _ROOTS_REMEMBERED:
            del self._periods_seen[next(iter(self._periods_seen))]


class _Ticket(msgspec.Struct, frozen=True):
    store: Store
    counters: Sequence[Counter]
    id: str
    stage: str

    async def resize(self, hold: Hold) -> Refused | None:
        operation = Operation("resize", self.id, self.stage, str(hold.in_flight), str(hold.kept))
        parcel = self.store.post(operation, self.counters)
        await parcel.wait()
        return _refusal_in(parcel)

    async def charge(self, outcomes: Sequence[Outcome], stays_reserved: int = 0) -> None:
        charges = [(str(outcome.charged_tokens), outcome.is_verified) for outcome in outcomes]
        await self._close(
            Operation("close", self.id, self.stage, "0", str(stays_reserved), charges)
        )

    async def release(self) -> None:
        await self._close(Operation("close", self.id, self.stage))

    async def _close(self, operation: Operation) -> None:
        parcel = self.store.post(operation, self.counters)
        await parcel.wait()
        if parcel.failure is not None:
            logger.warning("a call will be settled once Redis is back: %s", parcel.failure)


class Counter:
    def __init__(self, store: Store, terms: RootTerms, name: str, ttl_milliseconds: int) -> None:
        self.terms = terms
        self.ttl_milliseconds = ttl_milliseconds
        self.knows_ttl = True
        self.redis_key = KEY_PREFIX + name.encode("utf-8", "surrogatepass")
        self.key: Hashable = (id(store.client), name)
        self.group: Hashable = (store, name) if store.is_cluster else store
        self.waiting_room = store.waiting_rooms.setdefault(
            self.redis_key, WaitingRoom(_SECONDS_BETWEEN_LOOKS)
        )
        self.seen = State(first=limits_text(terms), current=limits_text(terms))
        self._store = store

    async def usage(self) -> RootUsage:
        return self.usage_in(await self._report())

    async def usage_for_a_reader(self) -> RootUsage | None:
        """For a counter that knows only its name. It takes on the root's limits and ttl."""
        self.seen = State(first="", current="")
        report = await self._report()
        self.ttl_milliseconds = int(report.fields.get("period") or report.fields.get("ttl") or 0)
        self.knows_ttl = bool(self.ttl_milliseconds) or not self.seen.expiry
        return self.usage_in(report) if self.seen.epoch else None

    async def _report(self) -> Report:
        answer = await self._store.ask(Operation("usage", ""), [self])
        assert answer is not None
        assert answer.report is not None
        return answer.report

    async def set_limits(self, changes: Mapping[str, int | None]) -> None:
        limits = {name: str(limit) for name, limit in changes.items()}
        await self._store.ask(Operation("set_limits", secrets.token_hex(16), limits=limits), [self])

    def see(self, state: State) -> None:
        if state.current != self.seen.current:
            self.terms = terms_in(state.current, self.terms)
        if state.epoch:
            self.seen = state

    def usage_in(self, report: Report) -> RootUsage:
        tallies: dict[str, Tally] = defaultdict(Tally)
        for field, value in report.fields.items():
            column, _, stage = field.partition(":")
            if stage and column in Tally.__struct_fields__:
                setattr(tallies[stage], column, int(value))
        return self.terms.usage(tallies, int(report.fields.get("reserved", 0)))

    def failure(self, what: str) -> RootStoreError:
        return RootStoreError(f"{self.terms} cannot be counted: {what}")


def _refusal_in(parcel: Parcel) -> Refused | None:
    if (answer := _checked_answer(parcel)) is None:
        return None
    assert answer.report is not None
    usage = parcel.counters[answer.position].usage_in(answer.report)
    return Refused(answer.position, usage, int(answer.report.in_flight))


def _checked_answer(parcel: Parcel) -> Answer | None:
    answer, error = parcel.answer, parcel.failure
    counter: Counter = parcel.counters[0 if answer is None else answer.position]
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
    if answer.status == "expired":
        raise counter.failure(
            "its period has ended, and an older adk-runctx did not record its ttl. "
            "A RootBudget with that ttl starts the next period"
        )
    raise counter.failure(
        "Redis has lost counts that it held before. To go on from what it holds now, "
        "build a new RootBudget"
    )
