"""The JSON that `batch.lua` receives and returns. Token counts travel as decimal strings.

A *holder* is one `RootBudget` object; many may share a root by its name. A *period* is the time
from a root's first call until its ttl resets the counts.
"""

import re
from typing import Literal

from msgspec import Struct, structs

from ..terms import RootTerms

_LIMITS = re.compile(r"max_model_calls=(\d+|None) max_total_tokens=(\d+|None)( hard)?")


def format_limits(terms: RootTerms) -> str:
    """Return the limits as the text that is stored in a root's hash."""
    hard = " hard" if terms.is_hard else ""
    return f"max_model_calls={terms.max_calls} max_total_tokens={terms.max_tokens}{hard}"


def parse_limits(text: str, terms: RootTerms) -> RootTerms:
    """Return `terms` with its limits replaced by those in `text`."""
    if (match := _LIMITS.match(text)) is None:
        raise ValueError(f"its limits cannot be read: {text!r}")
    calls, tokens = (None if each == "None" else int(each) for each in match.group(1, 2))
    return structs.replace(terms, max_calls=calls, max_tokens=tokens, is_hard=bool(match[3]))


class State(Struct, frozen=True):
    """What a holder remembers of a root, by which the script notices lost data."""

    first: str
    """The limits that the root was created with, as `format_limits` writes them."""
    current: str
    """The limits now. They differ from `first` after `set_limits`."""
    epoch: str = ""
    """An id of the current period. It is empty if the root does not exist yet."""
    revision: int = 0
    """How many writes the root has had in this period."""
    expiry: str = ""
    """When the period ends, in Unix milliseconds. It is empty if there is no ttl."""


class Holder(State, frozen=True, kw_only=True):
    """The newest state that one `RootBudget` has seen. A lookup by name has empty limits."""

    key: int
    """The index of its root in the script's `KEYS`, from 1."""
    ttl: int
    """In milliseconds, or 0."""


class Operation(Struct):
    """One change or query, applied atomically to a chain of roots."""

    kind: Literal["admit", "overdraft", "resize", "close", "make", "set_limits", "usage"]
    id: str
    """The call's random id. It stays in the hash while the call is open."""
    stage: str = ""
    in_flight: str = "0"
    kept: str = "0"
    charges: list[tuple[str, bool, str]] = []
    """For each holder: the tokens, whether they are verified, and the estimate of any others.

    A close with none is a release.
    """
    estimate: str = "0"
    """For an admission: what each soft root reserves if the call stays open."""
    limits: dict[str, str] = {}
    holders: list[int] = []
    """The indexes of the chain's holders in `Request.holders`, from 1."""


class Request(Struct):
    """The script's input: a batch of operations, and the holders that they refer to."""

    holders: list[Holder]
    operations: list[Operation]
    stale_after: int
    """The age in milliseconds from which nobody waits for a reservation."""
    overdue_after: int
    """The age in milliseconds from which a soft root counts an open call's estimate."""


class Report(Struct, frozen=True):
    """A root's hash without its per-call fields, and the tokens held by calls in flight."""

    fields: dict[str, str]
    in_flight: str


class Answer(Struct, frozen=True):
    """The result of a usage query, or of an operation that did not succeed.

    `position` is the index in the chain of the root concerned. `found` is the stored format or
    limits that did not match.
    """

    status: Literal["ok", "refused", "format", "damaged", "limits", "lost"]
    position: int
    found: str = ""
    report: Report | None = None


class Reply(Struct, frozen=True):
    """The script's output: an answer for each operation, and a state for each holder.

    An answer of `None` means success. A state of `None` means that the holder cannot be used.
    """

    now: int
    answers: list[Answer | None]
    states: list[State | None]
