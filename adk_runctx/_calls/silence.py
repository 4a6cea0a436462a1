"""The timeout on a model that sends nothing."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio

from .._runtime.loops import on_asyncio


@asynccontextmanager
async def fail_after_silence(seconds: float | None) -> AsyncIterator[Callable[[], None]]:
    """Raise a `TimeoutError` after `seconds`. Calling what it yields starts them again."""
    if seconds is None:
        yield lambda: None
    elif on_asyncio():
        # Cancel scopes must close in the reverse order of opening, and a model may keep one open
        # across a `yield`, past the end of this block. asyncio's timeout has no such rule.
        async with asyncio.timeout(seconds) as timeout:

            def restart() -> None:
                if not timeout.expired():
                    timeout.reschedule(anyio.current_time() + seconds)

            yield restart
    else:  # trio has only cancel scopes, and itself forbids a `yield` inside one.
        with anyio.fail_after(seconds) as scope:
            yield lambda: setattr(scope, "deadline", anyio.current_time() + seconds)
