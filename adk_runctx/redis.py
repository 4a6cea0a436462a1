"""A root budget shared by processes and hosts, through Redis. Needs the `redis` extra."""

from __future__ import annotations

import asyncio
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from importlib import resources
from typing import Any, NamedTuple, TypeVar

try:
    from redis.asyncio import Redis
except ImportError as error:
    raise ImportError("adk_runctx.redis needs redis-py: install the 'redis' extra") from error

from ._budgets.counter import Counter, RootTerms
from ._core import arguments
from ._core.errors import Explained, RootStoreError
from ._core.values import RootUsage
from ._runtime.loops import drain, on_asyncio

__all__ = ["RedisStore"]

T = TypeVar("T")

_SCRIPT = resources.files(__package__).joinpath("_redis.lua").read_text(encoding="utf-8")
_COLUMNS = ("started", "settled", "charged", "unverified")
_MAX_TTL = 100 * 365 * 86400


class RedisStore:
    """Keeps root budgets in Redis, by name. It works on asyncio only.

    With a `ttl`, a root's counts expire that many seconds after its first call. An operation
    that takes longer than `timeout` seconds raises `RootStoreError`.
    """

    def __init__(self, client: Redis, *, ttl: float | None = None, timeout: float = 2.0) -> None:
        if not isinstance(client, Redis):
            kind = f"{type(client).__module__}.{type(client).__name__}"
            raise TypeError(f"client must be a redis.asyncio.Redis; got {kind}")
        self._ttl = arguments.seconds("ttl", ttl)
        if self._ttl is not None and not 0.001 <= self._ttl <= _MAX_TTL:
            raise ValueError(f"ttl must be from a millisecond to 100 years, or None; got {ttl}")
        self._timeout = arguments.seconds("timeout", timeout)
        if not self._timeout:
            raise ValueError(f"timeout must be more than 0 seconds; got {timeout}")
        self._script = client.register_script(_SCRIPT)
        self._loop: asyncio.AbstractEventLoop | None = None
        # A full pool raises instead of waiting, and the client may have other users.
        self._connections = asyncio.Semaphore(
            min(client.connection_pool.max_connections // 2, 32) or 1
        )
        # Charges and releases that Redis has not confirmed, by key. They go before any admission,
        # and live here because a `RootBudget` may be built for a single request.
        self._owed: dict[bytes, dict[_Ticket, tuple[str, int, bool]]] = {}

    def _open(self, terms: RootTerms) -> Counter:
        if not terms.name:
            raise ValueError("a RootBudget in a RedisStore needs a name")
        return _RedisCounter(self, terms, terms.name)


class _Ticket(NamedTuple):
    id: str
    stage: str


_NO_CALL = _Ticket("", "")


class _RedisCounter:
    def __init__(self, store: RedisStore, terms: RootTerms, name: str) -> None:
        self._store = store
        self._terms = terms
        self._key = b"adk_runctx:root:" + name.encode("utf-8", "surrogatepass")
        calls, tokens = terms.max_calls, terms.max_tokens
        self._limits = f"max_model_calls={calls} max_total_tokens={tokens}"
        ttl = None if store._ttl is None else round(store._ttl * 1000)
        self._settings = [
            self._limits,
            *("" if n is None else str(n) for n in (calls, tokens, ttl)),
        ]
        # The newest epoch, revision and expiry that Redis has shown. If it later shows less,
        # it has lost data, and starting again from zero would overspend.
        self._seen: tuple[str, int, str] = ("", 0, "")

    async def admit(self, stage: str, *, overdraft: bool = False) -> _Ticket:
        ticket = _Ticket(uuid.uuid4().hex, stage)
        admitted = False

        async def operation() -> RootUsage | None:
            nonlocal admitted
            await self._pay_up()
            try:
                status, fields = await self._ask("overdraft" if overdraft else "admit", ticket)
            except Explained:
                raise
            except BaseException:  # it may have gone through, and no request will follow
                self._owe(ticket, "release", 0, False)
                raise
            admitted = status == "ok"
            return None if admitted else self._usage(fields)

        try:
            refused_at = await self._finish(operation)
        except BaseException:
            if admitted:  # but the caller was cancelled in the meantime
                await self.release(ticket)
            raise
        if refused_at is not None:
            raise self._terms.refusal(refused_at)
        return ticket

    async def release(self, ticket: _Ticket) -> None:
        with suppress(RootStoreError):  # it stays owed
            await self._close(ticket, "release", 0, False)

    async def charge(self, ticket: _Ticket, tokens: int, *, verified: bool) -> None:
        await self._close(ticket, "charge", tokens, verified)

    async def usage(self) -> RootUsage:
        async def operation() -> RootUsage:
            await self._pay_up()
            _, fields = await self._ask("usage", _NO_CALL)
            return self._usage(fields)

        return await self._finish(operation)

    async def _close(self, ticket: _Ticket, op: str, tokens: int, verified: bool) -> None:
        paid = False

        async def operation() -> None:
            nonlocal paid
            await self._ask(op, ticket, tokens, verified)
            paid = True

        try:
            await self._finish(operation)
        finally:
            if not paid:
                self._owe(ticket, op, tokens, verified)

    def _owe(self, ticket: _Ticket, op: str, tokens: int, verified: bool) -> None:
        self._store._owed.setdefault(self._key, {})[ticket] = (op, tokens, verified)

    async def _pay_up(self) -> None:
        while owed := self._store._owed.get(self._key):
            ticket, (op, tokens, verified) = next(iter(owed.items()))
            await self._ask(op, ticket, tokens, verified)
            owed.pop(ticket, None)
        self._store._owed.pop(self._key, None)

    async def _finish(self, operation: Callable[[], Awaitable[T]]) -> T:
        """Run `operation` to its end or its timeout. A cancel is put off until then."""
        if not on_asyncio():
            raise RootStoreError("RedisStore works on asyncio only")
        store, timeout = self._store, self._store._timeout
        store._loop = store._loop or asyncio.get_running_loop()
        if store._loop is not asyncio.get_running_loop():
            raise self._failure(
                "its Redis client belongs to another event loop. Build a client and a RedisStore "
                "in each loop"
            )

        async def bounded() -> T:
            try:
                async with asyncio.timeout(timeout), store._connections:
                    return await operation()
            except TimeoutError as error:
                late = f"Redis did not answer in {timeout:g} seconds, or the event loop was blocked"
                raise self._failure(late) from error
            except Explained:
                raise
            except Exception as error:
                raise self._failure(f"{type(error).__name__}: {error}") from error

        # A task of its own is the only shield that `Task.cancel()` does not pierce.
        task = asyncio.create_task(bounded())
        ended: Future[None] = Future()
        task.add_done_callback(lambda _: ended.set_result(None))
        if interruption := await drain(ended):
            if not task.cancelled():
                task.exception()  # so that asyncio does not report it as never retrieved
            raise interruption
        return task.result()

    async def _ask(
        self, op: str, ticket: _Ticket, tokens: int = 0, verified: bool = False
    ) -> tuple[str, list[Any]]:
        values: list[Any] = [op, *self._settings, *self._seen, *ticket, str(tokens), int(verified)]
        status, *rest = await self._store._script(keys=[self._key], args=values)
        status = _text(status)
        if status == "limits":
            raise _OtherLimits(
                f"{self._terms} is held with {_text(rest[0])}, so it cannot be used with "
                f"{self._limits}: give it the same limits, or another name"
            )
        if status == "format":
            raise self._failure(f"it is stored in format {_text(rest[0])!r}, and we read format 1")
        if status == "lost":
            raise self._failure(
                "Redis has lost counts that it held before. To go on from what it holds now, "
                "build a new RootBudget"
            )
        epoch, revision, expiry, fields = _text(rest[0]), int(rest[1]), _text(rest[2]), rest[3]
        if epoch and (epoch != self._seen[0] or revision > self._seen[1]):
            self._seen = (epoch, revision, expiry)
        return status, fields

    def _usage(self, fields: list[Any]) -> RootUsage:
        tallies: dict[str, list[int]] = defaultdict(lambda: [0, 0, 0, 0])
        for field, value in zip(fields[::2], fields[1::2], strict=True):
            column, _, stage = _text(field).partition(":")
            if stage and column in _COLUMNS:
                tallies[stage][_COLUMNS.index(column)] = int(value)
        return self._terms.usage(tallies)

    def _failure(self, what: str) -> RootStoreError:
        return RootStoreError(f"{self._terms} cannot be counted: {what}")


class _OtherLimits(Explained, ValueError):
    """Two holders of one name disagree on its limits."""


def _text(value: bytes | str) -> str:
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else value
