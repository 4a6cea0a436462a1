"""A root budget shared by processes and hosts, through Redis. Needs the `redis` extra."""

try:
    from redis.asyncio import Redis, RedisCluster
except ImportError as error:
    raise ImportError("adk_runctx.redis needs redis-py: install the 'redis' extra") from error

from ._budgets.redis.store import Store
from ._budgets.store import PublicStore
from ._budgets.terms import RootTerms
from ._core import arguments
from ._core.values import RootUsage

__all__ = ["RedisStore"]

_MAX_TTL = 100 * 365 * 86400


class RedisStore(PublicStore):
    """Keeps root budgets in Redis or a Redis Cluster, by name. It works on asyncio only.

    Args:
        client: An asyncio client. It stays yours to close.
        ttl: How many seconds after a root's first call its counts start again. `None` is never.
        timeout: How many seconds Redis may be silent. After that no call starts, and each raises
            `RootStoreError`.
    """

    def __init__(
        self, client: Redis | RedisCluster, *, ttl: float | None = None, timeout: float = 2.0
    ) -> None:
        if not isinstance(client, Redis | RedisCluster):
            kind = f"{type(client).__module__}.{type(client).__name__}"
            raise TypeError(f"client must be a redis.asyncio.Redis or RedisCluster; got {kind}")
        ttl = arguments.seconds("ttl", ttl)
        if ttl is not None and not 0.001 <= ttl <= _MAX_TTL:
            raise ValueError(f"ttl must be from a millisecond to 100 years, or None; got {ttl}")
        timeout = arguments.positive_seconds("timeout", timeout)
        self._redis = Store(client, ttl, timeout)
        super().__init__(self._redis)

    async def usage(self, name: str) -> RootUsage | None:
        """Return what the root of this name has counted, or `None` if there is no such root."""
        if not isinstance(name, str):
            raise TypeError(f"name must be a string; got {type(name).__name__}")
        return await self._redis.open(RootTerms(name, None, None)).usage_by_name()

    async def flush(self) -> None:
        """Wait until every pending charge has reached Redis. Do this before shutting down.

        This keeps waiting while Redis is down, so put a timeout around it.
        """
        await self._redis.flush()
