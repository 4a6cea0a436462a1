"""Estimates a call's tokens from the size of its text, for a provider that does not report them."""

from typing import Protocol

from .._core.errors import is_raised_by_this_library
from .._core.outcome import Outcome

BYTES_IN_A_TOKEN = 4


class CallSize(Protocol):
    """Measures one call's request and responses. It never raises."""

    @property
    def request_bytes(self) -> int: ...

    @property
    def output_cap(self) -> int | None:
        """The request's own limit on the tokens of its answer."""

    def response_bytes(self, response: object) -> int: ...


def tokens_in(size: int) -> int:
    """Return about how many tokens a text of `size` bytes has."""
    return -(-size // BYTES_IN_A_TOKEN)


def estimate_unreported(outcome: Outcome, size: CallSize, answer_bytes: int) -> int:
    """Return about how many tokens a request that was sent cost, beyond those that it reported."""
    was_refused = outcome.cause is not None and is_raised_by_this_library(outcome.cause)
    if outcome.was_declined or was_refused:
        return 0
    prompt = outcome.usage.prompt_token_count or tokens_in(size.request_bytes)
    answer = outcome.usage.candidates_token_count or 0
    if outcome.usage_is_lower_bound or not answer:
        answer = max(answer, tokens_in(answer_bytes))
    return max(prompt + answer - outcome.charged_tokens, 0)
