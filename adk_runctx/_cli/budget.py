"""`budget set` and `budget show`. They make no model call, and do not import ADK."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from datetime import UTC, datetime
from typing import TYPE_CHECKING, TypeVar

import click
import msgspec

from .._api.options import HARD_NEEDS_A_LIMIT, budget_name
from .._api.shared_budgets import URL_VARIABLE, connected
from .._budgets.terms import RootTerms
from .._core.errors import BadInput, RootStoreError
from .._runtime.terminal import escape_controls, table
from .logs import set_up_logging
from .options import JSON_FLAG, count, echo_json

if TYPE_CHECKING:
    from .._budgets.redis.directory import Directory, Entry

T = TypeVar("T")

_HEADINGS = ("budget", "calls", "limit", "tokens", "limit", "reserved", "")


@click.group(invoke_without_command=True, epilog=f"The address of Redis is in {URL_VARIABLE}.")
@click.pass_context
def budget(context: click.Context) -> None:
    """Make and list the budgets that jobs share with --budget."""
    set_up_logging("WARNING")
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@budget.command("set")
@click.argument("name", type=budget_name)
@click.option("--max-total-calls", type=count, metavar="N", help="Limit the calls of all jobs.")
@click.option("--max-total-tokens", type=count, metavar="N", help="Limit their tokens.")
@click.option("--hard", is_flag=True, help="Make a new budget's token limit a ceiling.")
def set_(name: str, max_total_calls: int | None, max_total_tokens: int | None, hard: bool) -> None:
    """Make the budget NAME, or change its limits. Its counts, and a limit left out, stay."""
    wanted = RootTerms(name, max_total_calls, max_total_tokens, hard)
    entry = _in_redis(lambda directory: _make_or_change(directory, wanted))
    click.echo(_table([entry]))


@budget.command()
@click.argument("prefix", default="")
@JSON_FLAG
def show(prefix: str, as_json: bool) -> None:
    """List the budgets whose names start with PREFIX, with their limits and usage."""
    entries = _in_redis(lambda directory: directory.entries(prefix))
    if as_json:
        echo_json([_for_scripts(entry) for entry in entries])
    elif entries:
        click.echo(_table(entries))
    else:
        click.echo(f"No budget's name starts with {prefix!r}." if prefix else "No budgets.")


def _in_redis(action: Callable[[Directory], Awaitable[T]]) -> T:
    async def act() -> T:
        async with connected() as directory:
            return await action(directory)

    with closing(asyncio.new_event_loop()) as loop:
        return loop.run_until_complete(act())


async def _make_or_change(directory: Directory, wanted: RootTerms) -> Entry:
    """Make the budget if it is new, and set the limits that were given."""
    name = wanted.name or ""
    if (entry := await directory.find(name)) is None:
        if wanted.is_hard and wanted.max_tokens is None:
            raise BadInput(HARD_NEEDS_A_LIMIT)
        await directory.make(wanted)
        entry = await directory.find(name)
    if entry is None:
        raise RootStoreError(f"{wanted} was removed as soon as it was made")
    counter = entry.counter
    if wanted.is_hard and not counter.terms.is_hard:
        raise BadInput(
            f"{wanted} is not hard, and that is fixed when a budget is made: "
            "leave out --hard, or choose another name"
        )
    # Setting a limit to what it is would still mark the root as changed, and stop its key expiring.
    changes = {
        field: limit
        for field in ("max_calls", "max_tokens")
        if (limit := getattr(wanted, field)) not in (None, getattr(counter.terms, field))
    }
    if not changes:
        return entry
    await counter.set_limits(changes)
    return msgspec.structs.replace(entry, usage=await counter.usage())


def _end_of_the_period(entry: Entry) -> str | None:
    if not (expiry := entry.counter.seen.expiry):
        return None
    return datetime.fromtimestamp(int(expiry) // 1000, UTC).isoformat()


def _for_scripts(entry: Entry) -> dict[str, object]:
    terms = entry.counter.terms
    return {
        "name": entry.name,
        "max_total_calls": terms.max_calls,
        "max_total_tokens": terms.max_tokens,
        "hard": terms.is_hard,
        "period_ends": _end_of_the_period(entry),
        "usage": entry.usage,
    }


def _table(entries: Sequence[Entry]) -> str:
    lines = table([_HEADINGS, *map(_row, entries)], "<>>>>><")
    return "\n".join(line.rstrip() for line in lines)


def _row(entry: Entry) -> tuple[str, ...]:
    terms, usage, end = entry.counter.terms, entry.usage, _end_of_the_period(entry)
    calls = usage.started_calls, terms.max_calls
    tokens = usage.charged_tokens, terms.max_tokens, usage.reserved_tokens
    unsettled = usage.started_calls - usage.settled_calls
    remarks = {
        "hard": terms.is_hard,
        "spent": usage.exhausted,
        f"{unsettled:,} unsettled": unsettled,
        f"{usage.unverified_calls:,} unverified": usage.unverified_calls,
        f"until {end}": end,
    }
    return (
        escape_controls(entry.name).replace("\n", r"\n").replace("\t", r"\t"),
        *("none" if number is None else f"{number:,}" for number in (*calls, *tokens)),
        ", ".join(remark for remark, applies in remarks.items() if applies),
    )
