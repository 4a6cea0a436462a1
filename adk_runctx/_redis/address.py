"""Makes a client from a URL, and keeps the URL's password out of every error."""

from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import Redis
from redis.exceptions import RedisError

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
