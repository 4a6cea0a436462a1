"""Reaches the budgets in Redis, and charges those that `--budget` names."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from msgspec import Struct

from .._budgets.root import budget_of
from .._core.errors import BadInput, RootStoreError
from .._runtime.terminal import print_note

if TYPE_CHECKING:
    from .._budgets.redis.directory import Directory, Entry

URL_VARIABLE = "ADK_RUNCTX_REDIS_URL"
_SECONDS_TO_DELIVER = 5


@contextmanager
def connected(loop: asyncio.AbstractEventLoop) -> Iterator[Directory]:
    """Yield the budgets of the Redis that the environment names, and close the client after."""
    try:
        from .._budgets.redis.directory import Directory, client_for
    except ImportError as error:
        raise BadInput(
            f"shared budgets need the 'redis' extra of adk-runctx; missing: {error.name or error}"
        ) from error
    forms = "redis://USER:PASSWORD@HOST:PORT/DB, rediss://... or unix:///PATH"
    if not (url := os.environ.get(URL_VARIABLE, "").strip()):
        raise BadInput(f"shared budgets are kept in Redis: set {URL_VARIABLE} to {forms}")
    if (client := client_for(url)) is None:
        raise BadInput(
            f"{URL_VARIABLE} is not of the form {forms}. "
            "In a password, percent-encode all but letters and digits"
        )
    directory = Directory(client)
    try:
        yield directory
    except RootStoreError as error:  # During a job, it ends the run instead.
        raise BadInput(f"{error} (the address is from {URL_VARIABLE})") from error
    finally:
        loop.run_until_complete(directory.close())


def checked_name(name: str) -> str:
    if not name:
        raise ValueError("a budget's name cannot be empty")
    return name


class SharedBudgets(Struct, frozen=True):
    """The budgets that one command charges, which may be none."""

    directory: Directory | None = None
    entries: Sequence[Entry] = ()

    async def deliver_charges(self) -> bool:
        """Return whether Redis has them all. If not, say so, and leave tasks that go on trying."""
        if self.directory is None:
            return True
        delivery = asyncio.create_task(self.directory.deliver_charges(self.entries[0]))
        if (await asyncio.wait([delivery], timeout=_SECONDS_TO_DELIVER))[0]:
            delivery.result()
            return True
        names = ", ".join(repr(entry.name) for entry in self.entries)
        print_note(
            f"error: could not deliver every charge to Redis in {_SECONDS_TO_DELIVER} seconds, so "
            f"the counts of {names} may be off by this run's last calls. The job's own are right"
        )
        return False


@contextmanager
def charging(names: Sequence[str], loop: asyncio.AbstractEventLoop) -> Iterator[SharedBudgets]:
    """Bind these budgets as one chain, which a job takes for the ancestors of its own."""
    if not names:
        yield SharedBudgets()
        return
    with connected(loop) as directory:
        entries, root = [], None
        for name in dict.fromkeys(names):
            if (entry := loop.run_until_complete(directory.find(name))) is None:
                raise BadInput(
                    f"there is no budget {name!r} in Redis: `adk-runctx budget show` lists "
                    "those that there are, and `adk-runctx budget set` makes one"
                )
            entries.append(entry)
            root = directory.root(entry, parent=root)
        assert root is not None
        with budget_of(root).bind():
            yield SharedBudgets(directory, entries)
