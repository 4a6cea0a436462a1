"""Finds, lists and creates root budgets in Redis by name, for the command line."""

import asyncio
import secrets
from contextlib import suppress
from typing import Any, ClassVar
from urllib.parse import urlsplit

from msgspec import Struct
from redis.asyncio import Redis
from redis.exceptions import RedisError

from ..._core.errors import RootStoreError
from ..._core.values import RootUsage
from ..._runtime.log import logger
from ..root import Root
from ..terms import RootTerms
from .batcher import SilenceTimeout
from .messages import Operation
from .store import KEY_PREFIX, Counter, OtherLimits, Store

_SECONDS_OF_SILENCE = 2.0


class _CommandLineTerms(RootTerms, frozen=True):
    """`RootTerms` whose refusals name the call limit as the command line does."""

    CALL_LIMIT: ClassVar[str] = "max_total_calls"


class Entry(Struct, frozen=True):
    """A root budget found in Redis. Its counter has the limits that were stored there."""

    name: str
    counter: Counter
    usage: RootUsage


class Directory:
    """The root budgets in one Redis.

    It owns the client and closes it. Every Redis failure is raised as a `RootStoreError`.
    """

    def __init__(self, client: Redis) -> None:
        self._store = Store(client, None, _SECONDS_OF_SILENCE)

    async def find(self, name: str) -> Entry | None:
        counter = self._store.open(_CommandLineTerms(name, None, None))
        usage = await counter.usage_by_name()
        return None if usage is None else Entry(name, counter, usage)

    async def make(self, terms: RootTerms) -> None:
        """Create a root. If another process has just created one of this name, keep that one."""
        with suppress(OtherLimits):
            operation = Operation("make", secrets.token_hex(16))
            await self._store.ask(operation, [self._store.open(terms)])

    async def entries(self, prefix: str) -> list[Entry]:
        """Return the roots whose names start with `prefix`, sorted. Warn of unreadable ones."""
        names = sorted(name for name in await self._names() if name and name.startswith(prefix))
        entries = []
        for found in await asyncio.gather(*map(self.find, names), return_exceptions=True):
            # An error with no cause means that Redis answered, and only this key is unreadable.
            if isinstance(found, RootStoreError) and found.__cause__ is None:
                logger.warning("%s", found)
            elif isinstance(found, BaseException):
                raise found
            elif found is not None:
                entries.append(found)
        return entries

    def root(self, entry: Entry, parent: Root | None) -> Root:
        return Root(self._store, entry.counter, parent, ())

    async def deliver_charges(self, entry: Entry) -> None:
        """Wait until Redis has every pending charge, for all roots, however long it is down."""
        with suppress(RootStoreError):  # Any operation restarts a batcher that was cancelled.
            await entry.counter.usage()
        await self._store.flush()

    async def close(self) -> None:
        with suppress(RedisError, OSError):
            async with asyncio.timeout(_SECONDS_OF_SILENCE):
                await self._store.client.aclose()

    async def _names(self) -> set[str]:
        """Scan Redis for the names of all roots."""
        keys: set[bytes] = set()
        cursor = 0
        try:
            while True:
                async with SilenceTimeout(_SECONDS_OF_SILENCE):
                    cursor, page = await self._store.client.scan(
                        cursor, KEY_PREFIX + b"*", count=1000
                    )
                keys.update(page)
                if cursor == 0:
                    break
        except (RedisError, OSError) as error:
            why = str(error) or f"Redis did not answer in {_SECONDS_OF_SILENCE:g} seconds"
            raise RootStoreError(f"the budgets cannot be listed: {why}") from error
        names = set()
        for key in keys:
            with suppress(UnicodeError):  # This library never writes such a key.
                names.add(key.removeprefix(KEY_PREFIX).decode("utf-8", "surrogatepass"))
        return names


# A server that does not know a command repeats its arguments after these words, even AUTH's.
_ARGUMENTS_MARKER = ", with args beginning with"


class _RedactingClient(Redis):
    """A Redis client that removes the password from its errors' messages."""

    async def execute_command(self, *arguments: Any, **options: Any) -> Any:
        try:
            return await super().execute_command(*arguments, **options)  # type: ignore[no-untyped-call]
        except RedisError as error:
            text = str(error).partition(_ARGUMENTS_MARKER)[0]
            if password := self.connection_pool.connection_kwargs.get("password"):
                text = text.replace(password, "***")
            error.args = (text,)
            raise error from None


def client_for(url: str) -> Redis | None:
    """Build a client, or return `None` if the URL is invalid.

    No reason is given, because a parser's message could quote the password.
    """
    try:
        parts = urlsplit(url)
        # An unescaped / ? or # cuts a password short, and the rest is parsed as the address.
        if "#" in url or "@" in parts.path + parts.query:
            return None
        if not (parts.path if parts.scheme == "unix" else parts.hostname):
            return None  # redis-py would try localhost.
        client: Redis = _RedactingClient.from_url(url, protocol=2)  # which Redis 5 speaks too
        pool = client.connection_pool
        pool.connection_kwargs["decode_responses"] = False
        pool.connection_class(**pool.connection_kwargs)  # Raises for an unknown option.
    except (ValueError, TypeError, RedisError):
        return None
    return client
