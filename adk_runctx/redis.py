"""A root budget shared by processes and hosts, through Redis. Needs the `redis` extra.

Theory of operation. A root is one hash, and every operation is one run of `_redis.lua`, which
takes a whole chain of roots at once. Each call has a random id that stays in the hash while the
call is open, so an operation that is sent twice counts once. That makes it safe to keep a charge
or release that Redis did not confirm as a debt, and to send it again before the next admission.

Each counter remembers the newest state that Redis has shown it. If Redis later shows less, it has
lost data, and starting again from zero would overspend. The counter then fails instead.
"""

from __future__ import annotations

import asyncio
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import suppress
from importlib import resources
from typing import Any, NamedTuple, TypeVar

try:
    from redis.asyncio import Redis
except ImportError as error:
    raise ImportError("adk_runctx.redis needs redis-py: install the 'redis' extra") from error

from ._budgets.store import PublicStore, Refused, Ticket
from ._budgets.terms import RootTerms, Tally
from ._core import arguments
from ._core.errors import Explained, RootStoreError
from ._core.outcome import Outcome
from ._core.values import RootUsage
from ._runtime.loops import in_a_task_of_its_own, on_asyncio

__all__ = ["RedisStore"]

T = TypeVar("T")

_SCRIPT = resources.files(__package__).joinpath("_redis.lua").read_text(encoding="utf-8")
_MAX_TTL = 100 * 365 * 86400


class RedisStore(PublicStore):
    """Keeps root budgets in Redis, by name. It works on asyncio only.

    With a `ttl`, a root's counts expire that many seconds after its first call. An operation
    that takes longer than `timeout` seconds raises `RootStoreError`.
    """

    def __init__(self, client: Redis, *, ttl: float | None = None, timeout: float = 2.0) -> None:
        if not isinstance(client, Redis):
            kind = f"{type(client).__module__}.{type(client).__name__}"
            raise TypeError(f"client must be a redis.asyncio.Redis; got {kind}")
        ttl = arguments.seconds("ttl", ttl)
        if ttl is not None and not 0.001 <= ttl <= _MAX_TTL:
            raise ValueError(f"ttl must be from a millisecond to 100 years, or None; got {ttl}")
        if not arguments.seconds("timeout", timeout):
            raise ValueError(f"timeout must be more than 0 seconds; got {timeout}")
        super().__init__(_Store(client, ttl, timeout))


class _Call(NamedTuple):
    id: str
    stage: str


class _Charge(NamedTuple):
    tokens: int = 0
    is_verified: bool = False


class _Seen(NamedTuple):
    """A root's period, its count of writes, and the end of its period."""

    epoch: str = ""
    revision: int = 0
    expiry: str = ""


class _Store:
    def __init__(self, client: Redis, ttl: float | None, timeout: float) -> None:
        self._ttl_milliseconds = None if ttl is None else round(ttl * 1000)
        self._timeout = timeout
        self.client = client
        self._script = client.register_script(_SCRIPT)
        self._loop: asyncio.AbstractEventLoop | None = None
        # A full pool raises instead of waiting, and the client may have other users.
        self._connections = asyncio.Semaphore(
            min(client.connection_pool.max_connections // 2, 32) or 1
        )
        # By key. They live here because a `RootBudget` may be built for a single request.
        self._debts: dict[bytes, dict[_Call, tuple[str, _Charge]]] = {}

    def open(self, terms: RootTerms) -> _Counter:
        if not terms.name:
            raise ValueError("a RootBudget in a RedisStore needs a name")
        return _Counter(self, terms, terms.name, self._ttl_milliseconds)

    async def admit(
        self, counters: Sequence[_Counter], stage: str, *, overdraft: bool = False
    ) -> Ticket | Refused:
        call = _Call(uuid.uuid4().hex, stage)
        ticket = _Ticket(self, counters, call)
        admitted = False

        async def operation() -> Refused | None:
            nonlocal admitted
            await self._pay_debts(counters)
            try:
                usages = await self._ask("overdraft" if overdraft else "admit", call, counters)
            except Explained:
                raise
            except BaseException:  # it may have gone through, and no request will follow
                self._owe("release", call, counters, [_Charge()] * len(counters))
                raise
            refusals = [Refused(place, usage) for place, usage in enumerate(usages) if usage]
            admitted = not refusals
            return refusals[0] if refusals else None

        try:
            return await self._finish(operation, counters[0]) or ticket
        except BaseException:
            if admitted:  # but the caller was cancelled in the meantime
                await ticket.release()
            raise

    async def usage_of(self, counter: _Counter) -> RootUsage:
        async def operation() -> RootUsage:
            await self._pay_debts([counter])
            (usage,) = await self._ask("usage", _Call("", ""), [counter])
            return usage or counter.terms.usage({})

        return await self._finish(operation, counter)

    async def close(
        self, op: str, call: _Call, counters: Sequence[_Counter], charges: Sequence[_Charge]
    ) -> None:
        """Charge or release a call. If that is not confirmed, it is owed."""
        paid = False

        async def operation() -> None:
            nonlocal paid
            await self._ask(op, call, counters, charges)
            paid = True

        try:
            await self._finish(operation, counters[0])
        finally:
            if not paid:
                self._owe(op, call, counters, charges)

    def _owe(
        self, op: str, call: _Call, counters: Sequence[_Counter], charges: Sequence[_Charge]
    ) -> None:
        for counter, charge in zip(counters, charges, strict=True):
            self._debts.setdefault(counter.redis_key, {})[call] = (op, charge)

    async def _pay_debts(self, counters: Sequence[_Counter]) -> None:
        for counter in counters:
            while debts := self._debts.get(counter.redis_key):
                call, (op, charge) = next(iter(debts.items()))
                await self._ask(op, call, [counter], [charge])
                debts.pop(call, None)
            self._debts.pop(counter.redis_key, None)

    async def _finish(self, operation: Callable[[], Awaitable[T]], counter: _Counter) -> T:
        """Run `operation` to its end or its timeout. A cancel is put off until then."""
        if not on_asyncio():
            raise RootStoreError("RedisStore works on asyncio only")
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop():
            raise counter.failure(
                "its Redis client belongs to another event loop. Build a client and a RedisStore "
                "in each loop"
            )

        async def bounded() -> T:
            try:
                async with asyncio.timeout(self._timeout), self._connections:
                    return await operation()
            except TimeoutError as error:
                raise counter.failure(
                    f"Redis did not answer in {self._timeout:g} seconds, "
                    "or the event loop was blocked"
                ) from error
            except Explained:
                raise
            except Exception as error:
                raise counter.failure(f"{type(error).__name__}: {error}") from error

        return await in_a_task_of_its_own(bounded(), interruptible=False)

    async def _ask(
        self, op: str, call: _Call, counters: Sequence[_Counter], charges: Sequence[_Charge] = ()
    ) -> list[RootUsage | None]:
        """Run the script. A root's usage comes back if it was asked for, or if it refused."""
        values: list[Any] = [op, *call]
        for counter, charge in zip(counters, charges or [_Charge()] * len(counters), strict=True):
            values += counter.script_arguments(charge)
        rows = await self._script(keys=[counter.redis_key for counter in counters], args=values)
        return [counter.read_row(*row) for counter, row in zip(counters, rows, strict=True)]


class _Ticket(NamedTuple):
    store: _Store
    counters: Sequence[_Counter]
    call: _Call

    async def charge(self, outcomes: Sequence[Outcome]) -> None:
        charges = [_Charge(outcome.charged_tokens, outcome.is_verified) for outcome in outcomes]
        await self.store.close("charge", self.call, self.counters, charges)

    async def release(self) -> None:
        nothing = [_Charge()] * len(self.counters)
        with suppress(RootStoreError):  # it stays owed
            await self.store.close("release", self.call, self.counters, nothing)


class _Counter:
    def __init__(self, store: _Store, terms: RootTerms, name: str, ttl: int | None) -> None:
        self.terms = terms
        self.redis_key = b"adk_runctx:root:" + name.encode("utf-8", "surrogatepass")
        self.key: Hashable = (id(store.client), name)
        self._store = store
        self._limits = f"max_model_calls={terms.max_calls} max_total_tokens={terms.max_tokens}"
        self._numbers = ["" if n is None else n for n in (terms.max_calls, terms.max_tokens, ttl)]
        self._seen = _Seen()

    async def usage(self) -> RootUsage:
        return await self._store.usage_of(self)

    def script_arguments(self, charge: _Charge) -> list[Any]:
        return [self._limits, *self._numbers, *self._seen, charge.tokens, int(charge.is_verified)]

    def read_row(
        self, status: Any, found: Any, epoch: Any, revision: Any, expiry: Any, fields: list[Any]
    ) -> RootUsage | None:
        status = _text(status)
        if status == "limits":
            raise _OtherLimits(
                f"{self.terms} is held with {_text(found)}, so it cannot be used with "
                f"{self._limits}: give it the same limits, or another name"
            )
        if status == "format":
            raise self.failure(f"it is stored in format {_text(found)!r}, and we read format 1")
        if status == "lost":
            raise self.failure(
                "Redis has lost counts that it held before. To go on from what it holds now, "
                "build a new RootBudget"
            )
        seen = _Seen(_text(epoch), int(revision), _text(expiry))
        if seen.epoch and (seen.epoch != self._seen.epoch or seen.revision > self._seen.revision):
            self._seen = seen
        return self._usage_in(fields) if fields or status == "refused" else None

    def failure(self, what: str) -> RootStoreError:
        return RootStoreError(f"{self.terms} cannot be counted: {what}")

    def _usage_in(self, fields: list[Any]) -> RootUsage:
        tallies: dict[str, Tally] = defaultdict(Tally)
        for field, value in zip(fields[::2], fields[1::2], strict=True):
            column, _, stage = _text(field).partition(":")
            if stage and column in Tally.__struct_fields__:
                setattr(tallies[stage], column, int(value))
        return self.terms.usage(tallies)


class _OtherLimits(Explained, ValueError):
    """Two holders of one name disagree on its limits."""


def _text(value: bytes | str) -> str:
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else value
