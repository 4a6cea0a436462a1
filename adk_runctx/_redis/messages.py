"""What `batch.lua` is sent, and what it answers. Token counts travel as decimal strings."""

import re
from typing import Literal

from msgspec import Struct, structs

from .._budgets.terms import RootTerms

_LIMITS = re.compile(r"max_model_calls=(\d+|None) max_total_tokens=(\d+|None)( hard)?")


def limits_text(terms: RootTerms) -> str:
    hard = " hard" if terms.is_hard else ""
    return f"max_model_calls={terms.max_calls} max_total_tokens={terms.max_tokens}{hard}"


def terms_in(text: str, before: RootTerms) -> RootTerms:
    """Return the terms that were `before`, with the limits in `text`."""
    if (match := _LIMITS.match(text)) is None:
        raise ValueError(f"its limits cannot be read: {text!r}")
    calls, tokens = (None if each == "None" else int(each) for each in match.group(1, 2))
    return structs.replace(before, max_calls=calls, max_tokens=tokens, is_hard=bool(match[3]))


class State(Struct, frozen=True):
    """A root's first and current limits, its period, and its count of writes."""

    first: str
    current: str
    epoch: str = ""
    revision: int = 0
    expiry: str = ""


class Holder(State, frozen=True, kw_only=True):
    """The newest state that one `RootBudget` has seen. A mere reader has no limits."""

    key: int
    """Its place among the script's keys, from 1."""
    ttl: int
    """In milliseconds, or 0."""
    knows_ttl: bool
    """If not, it must not start a period, which would then be of the wrong length."""


class Operation(Struct):
    kind: Literal["admit", "overdraft", "resize", "close", "make", "set_limits", "usage"]
    id: str
    """Of the call. It stays in the hash while the call is open."""
    stage: str = ""
    in_flight: str = "0"
    kept: str = "0"
    charges: list[tuple[str, bool]] = []
    """The tokens for each holder, and whether they are verified. With none, a close releases."""
    limits: dict[str, str] = {}
    holders: list[int] = []
    """The places of its chain among the batch's holders, from 1."""


class Request(Struct):
    holders: list[Holder]
    operations: list[Operation]
    stale_after: int
    """The age in milliseconds from which nobody waits for a reservation."""


class Report(Struct, frozen=True):
    fields: dict[str, str]
    in_flight: str


class Answer(Struct, frozen=True):
    status: Literal["ok", "refused", "format", "limits", "lost", "expired"]
    position: int
    found: str = ""
    report: Report | None = None


class Reply(Struct, frozen=True):
    now: int
    answers: list[Answer | None]
    states: list[State | None]
