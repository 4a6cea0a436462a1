"""`Outcome`: the one form in which the ledger and the roots learn how a call ended."""

from collections.abc import Sequence

from msgspec import Struct, structs

from .error_details import made_no_connection, response_status
from .normalize import MAX_COUNT
from .usage import NO_USAGE, Usage, summed
from .values import CallStatus


class Outcome(Struct, frozen=True):
    """How an attempt or a whole call ended, and what it used.

    Every field is already normalized, so nothing that takes an outcome can fail on it.
    """

    status: CallStatus
    usage: Usage = NO_USAGE
    model_version: str | None = None
    finish_reason: str | None = None
    error_code: str | None = None
    error_type: str | None = None
    usage_is_lower_bound: bool = False
    """Whether more may have been spent than `usage` says, as when a stream broke."""
    cause: BaseException | None = None
    """What was raised. It becomes a stop error's `__cause__`, and is never part of an event."""
    tokens_without_total: int = 0
    """When `usage` sums several reports: the tokens to charge for those that had no total."""
    hit_added_cap: bool = False
    """Whether the answer was cut off at `added_cap`."""
    had_output: bool = False
    """Whether any response without an error code arrived."""
    body_error_code: str | None = None
    """The provider's code for a failure that it reported in the body of a 200 response."""
    added_cap: int | None = None
    """The cap on output tokens that a hard budget added to the request, if any."""
    estimated_tokens: int = 0
    """About how many tokens may have been billed beyond `charged_tokens`, going by the text."""

    @property
    def charged_tokens(self) -> int:
        """The tokens that a root budget is charged."""
        reported = self.usage.total_token_count or self.usage.tokens
        return min(reported + self.tokens_without_total, MAX_COUNT)

    @property
    def spent_tokens(self) -> int:
        """The tokens that count against an ordinary limit: the charged and the estimated ones."""
        return self.charged_tokens + self.estimated_tokens

    @property
    def is_verified(self) -> bool:
        """Whether the provider reported a final total, so that all of the spend is known."""
        return self.usage.total_token_count is not None and not self.usage_is_lower_bound

    @property
    def was_declined(self) -> bool:
        """Whether the provider declined the request or never got it, and so billed nothing.

        The codes 408 and 500 prove nothing, since LiteLLM gives them to a timeout and to a lost
        connection. So a 500 counts only as the response's own HTTP status. A 502 or a 504 never
        counts, because the gateway that sent it may hide a finished answer.
        """
        if self.had_output or self.usage != NO_USAGE:
            return False
        code, error = self.error_code or "", self.cause
        if code == "503" or (len(code) == 3 and code.startswith("4") and code != "408"):
            return True
        return error is not None and (response_status(error) == 500 or made_no_connection(error))

    def with_usage_of(self, parts: Sequence["Outcome"]) -> "Outcome":
        """Return this outcome with the summed usage of `parts` in place of its own."""
        billed = [part for part in parts if not part.was_declined]
        usage = summed([part.usage for part in billed])
        return structs.replace(
            self,
            usage=usage,
            hit_added_cap=any(part.hit_added_cap for part in (self, *parts)),
            usage_is_lower_bound=usage != NO_USAGE and not all(p.is_verified for p in billed),
            tokens_without_total=max(sum(p.charged_tokens for p in billed) - usage.tokens, 0),
            estimated_tokens=sum(part.estimated_tokens for part in parts),
        )
