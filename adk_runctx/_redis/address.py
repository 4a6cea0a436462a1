"""Makes a client from a URL, and keeps the URL's password out of every error."""

from __future__ import annotations

from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import Redis
from redis.exceptions import RedisError

# A server that does not know a command repeats its arguments after these words, even AUTH's.
_BEFORE_AN_ECHO = ", with args beginning with"


class _DiscreetClient(Redis):
    async def execute_command(self, *arguments: Any, **options: Any) -> Any:
        try:
            return await super().execute_command(*arguments, **options)  # type: ignore[no-untyped-call]
        except RedisError as error:
            text = str(error).partition(_BEFORE_AN_ECHO)[0]
            if password := self.connection_pool.connection_kwargs.get("password"):
                text = text.replace(password, "***")
            error.args = (text,)
            raise error from None


def client_for(url: str) -> Redis | None:
    """Return `None` if the URL is not valid. A parser's reasons would quote parts of it."""
    try:
        parts = urlsplit(url)
        # A bare / ? or # in a password ends it early, and its pieces are taken for the address.
        if "#" in url or "@" in parts.path + parts.query:
            return None
        if not (parts.path if parts.scheme == "unix" else parts.hostname):
            return None  # redis-py would try localhost.
        client: Redis = _DiscreetClient.from_url(url, protocol=2)  # which Redis 5 speaks too
        pool = client.connection_pool
        pool.connection_kwargs["decode_responses"] = False
        pool.connection_class(**pool.connection_kwargs)  # It refuses an unknown option.
    except (ValueError, TypeError, RedisError):
        return None
    return client
