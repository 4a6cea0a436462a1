"""The tokens that an attempt reserves under a hard budget, and how many of them it gives back."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from .._core.outcome import Outcome


class TokensNeeded(NamedTuple):
    """The tokens that a hard budget must have room for before an attempt starts."""

    own: int = 0
    for_inner_call: int = 0
    """An inner call may not wait for tokens, so a wrapper also asks for its first inner call's."""

    @property
    def total(self) -> int:
        return self.own + self.for_inner_call


class CostBound(Struct):
    """An upper bound on the cost of one attempt of a call."""

    tokens_needed: Callable[[], TokensNeeded]
    """Sizes the request as it is now, or raises a `ValueError` if its size cannot be known."""
    added_cap: int | None
    """The cap on output tokens that the hard budget adds, if the request has none of its own."""
    advice: Callable[[], str]
    """Tells the user of a refused call how to make its reservation smaller."""
    model_class: type
    last_request: object
    """The request, as it was last handed to the model."""

    def covers(self, inner: CostBound) -> bool:
        """Whether an inner call is this very request, passing through a second metered layer."""
        return inner.last_request is self.last_request and inner.model_class is self.model_class


def unreported_tokens(outcome: Outcome, reserved: int) -> int:
    """Return how many of an attempt's `reserved` tokens may have been spent without a report."""
    if outcome.is_verified or outcome.was_declined:
        return 0
    return max(reserved - outcome.charged_tokens, 0)
