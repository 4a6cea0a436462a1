"""Reaches the budgets in Redis, and charges those that `--budget` names."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from typing import TYPE_CHECKING

import anyio
from msgspec import Struct

from .._budgets.root import RootBudget, bound_chain, budget_of
from .._core.errors import BadInput, RootStoreError
from .._runtime.log import logger
from .._runtime.loops import on_asyncio

if TYPE_CHECKING:
    from .._budgets.redis.directory import Directory, Entry

URL_VARIABLE = "ADK_RUNCTX_REDIS_URL"
_SECONDS_TO_DELIVER = 5


@asynccontextmanager
async def connected() -> AsyncIterator[Directory]:
    """Yield the budgets of the Redis that the environment names, and close the client after."""
    if not on_asyncio():
        raise BadInput("a budget in Redis needs asyncio: on trio, bind a RootBudget in memory")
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
        with anyio.CancelScope(shield=True):
            await directory.close()


class SharedBudgets(Struct, frozen=True):
    """The budgets that one command charges, which may be none."""

    directory: Directory | None = None
    entries: Sequence[Entry] = ()
    chain: RootBudget | None = None

    def bind(self) -> AbstractContextManager[object]:
        """A job that starts in this block takes the budgets for the ancestors of its own."""
        return self.chain.bind() if self.chain else nullcontext()

    async def deliver_charges(self) -> bool:
        """Return whether Redis has them all. If not, say so."""
        if self.directory is None:
            return True
        with anyio.move_on_after(_SECONDS_TO_DELIVER):
            await self.directory.deliver_charges(self.entries[0])
            return True
        names = ", ".join(repr(entry.name) for entry in self.entries)
        logger.error(
            f"could not deliver every charge to Redis in {_SECONDS_TO_DELIVER} seconds, so "
            f"the counts of {names} may be off by this run's last calls. The job's own are right"
        )
        return False


@asynccontextmanager
async def budgets_named(names: Sequence[str]) -> AsyncIterator[SharedBudgets]:
    """Find these budgets, and join them in one chain, under any budget that is bound."""
    if not names:
        yield SharedBudgets()
        return
    async with connected() as directory:
        entries, root = [], next(iter(bound_chain()), None)
        for name in dict.fromkeys(names):
            if (entry := await directory.find(name)) is None:
                raise BadInput(
                    f"there is no budget {name!r} in Redis: `adk-runctx budget show` lists "
                    "those that there are, and `adk-runctx budget set` makes one"
                )
            entries.append(entry)
            root = directory.root(entry, parent=root)
        yield SharedBudgets(directory, entries, budget_of(root) if root else None)


@asynccontextmanager
async def charging(names: Sequence[str]) -> AsyncIterator[None]:
    """Charge these budgets in the block, and see that Redis has the charges after it."""
    async with budgets_named(names) as shared:
        try:
            with shared.bind():
                yield
        finally:
            with anyio.CancelScope(shield=True):
                await shared.deliver_charges()
