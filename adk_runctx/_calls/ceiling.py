"""What a call under a hard budget reserves, and how much of that it gives back."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from .._core.evidence import http_status_behind, made_no_connection
from .._core.outcome import Outcome
from .._core.usage import NO_USAGE


class Need(NamedTuple):
    """The tokens that an attempt asks for."""

    own: int = 0
    for_an_inner_call: int = 0
    """A wrapper's first inner call may not wait for room, so the wrapper waits for it."""

    @property
    def total(self) -> int:
        return self.own + self.for_an_inner_call


class CostCeiling(Struct):
    """The most that one attempt of a call can cost."""

    need: Callable[[], Need]
    """Raises a `ValueError` if that cannot be known. A last round makes it smaller."""
    our_cap: int | None
    """The cap on the answer's length, if it was we who set it."""
    advice: str
    """Tells the user of a refused call how to make its need smaller."""
    model_class: type
    last_request: object
    """The request, as it was last handed to the model."""

    def covers(self, inner: CostCeiling) -> bool:
        """Whether a call inside this one is the same request, passing a second meter."""
        return inner.last_request is self.last_request and inner.model_class is self.model_class


def unaccounted_for(outcome: Outcome, reserved: int) -> int:
    """Return how much of an attempt's reservation may have been spent without being reported."""
    if outcome.is_verified or outcome.was_declined or _failed_unbilled(outcome):
        return 0
    return max(reserved - outcome.charged_tokens, 0)


def _failed_unbilled(outcome: Outcome) -> bool:
    """Whether it made no connection, or got a 500 as its HTTP status before any output.

    A 502 or a 504 is not like a 500: the gateway that sent it may hide a finished answer.
    """
    error = outcome.cause
    if error is None or outcome.had_begun_to_answer or outcome.usage != NO_USAGE:
        return False
    return http_status_behind(error) == 500 or made_no_connection(error)
