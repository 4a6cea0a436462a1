"""The roots in one Redis, for a user who knows their names but not their limits."""

from __future__ import annotations

import asyncio
import secrets
from contextlib import suppress
from typing import ClassVar, cast

from msgspec import Struct
from redis.asyncio import Redis
from redis.exceptions import RedisError

from .._budgets.root import Root
from .._budgets.terms import RootTerms
from .._core.errors import RootStoreError
from .._core.values import RootUsage
from .._runtime.log import logger
from .lane import SilenceTimeout
from .messages import Operation
from .store import KEY_PREFIX, Counter, OtherLimits, Store

_SECONDS_OF_SILENCE = 2.0


class _TermsAtAShell(RootTerms, frozen=True):
    CALL_LIMIT: ClassVar[str] = "max_total_calls"


class Entry(Struct, frozen=True):
    """A root as it was found. Its counter is a holder of it, under its current limits."""

    name: str
    counter: Counter
    usage: RootUsage


class Directory:
    """It owns the client. Whatever goes wrong with Redis is a `RootStoreError`."""

    def __init__(self, client: Redis) -> None:
        self._client = client
        self._store = Store(client, None, _SECONDS_OF_SILENCE)

    async def find(self, name: str) -> Entry | None:
        counter = self._store.open(_TermsAtAShell(name, None, None))
        usage = await counter.usage_for_a_reader()
        return None if usage is None else Entry(name, counter, usage)

    async def make(self, terms: RootTerms) -> None:
        """If someone else has just made a root of this name, theirs stays as it is."""
        with suppress(OtherLimits):
            making = Operation("make", secrets.token_hex(16))
            await self._store.ask(making, [self._store.open(terms)])

    async def entries(self, prefix: str) -> list[Entry]:
        """Return the roots whose names start so, in order. An unreadable one is warned about."""
        names = sorted(name for name in await self._names() if name and name.startswith(prefix))
        entries = []
        for found in await asyncio.gather(*map(self.find, names), return_exceptions=True):
            if isinstance(found, RootStoreError) and found.__cause__ is None:  # Redis did answer.
                logger.warning("%s", found)
            elif isinstance(found, BaseException):
                raise found
            elif found is not None:
                entries.append(found)
        return entries

    def root(self, entry: Entry, parent: Root | None) -> Root:
        return Root(self._store, entry.counter, parent, ())

    async def deliver_charges(self, entry: Entry) -> None:
        """Wait until Redis has all that it is owed, for any root. While it is down, wait on."""
        with suppress(RootStoreError):  # Any operation starts a lane again that was cancelled.
            await entry.counter.usage()
        await self._store.flush()

    async def close(self) -> None:
        with suppress(RedisError, OSError):
            async with asyncio.timeout(_SECONDS_OF_SILENCE):
                await self._client.aclose()

    async def _names(self) -> set[str]:
        keys: set[bytes] = set()
        cursor = 0
        try:
            while True:
                async with SilenceTimeout(_SECONDS_OF_SILENCE):
                    cursor, some = await self._client.scan(cursor, KEY_PREFIX + b"*", count=1000)
                keys.update(cast("list[bytes]", some))
                if cursor == 0:
                    break
        except (RedisError, OSError) as error:
            why = str(error) or f"Redis did not answer in {_SECONDS_OF_SILENCE:g} seconds"
            raise RootStoreError(f"the budgets cannot be listed: {why}") from error
        names = set()
        for key in keys:
            with suppress(UnicodeError):  # No holder has written such a key.
                names.add(key.removeprefix(KEY_PREFIX).decode("utf-8", "surrogatepass"))
        return names
