"""A root budget's limits, and the arithmetic that every store shares."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec import Struct

from .._core.errors import RootBudgetExceeded
from .._core.normalize import MAX_COUNT
from .._core.values import RootUsage, StageUsage


class Tally(Struct):
    """One stage's running counts."""

    started: int = 0
    settled: int = 0
    charged: int = 0
    unverified: int = 0


class RootTerms(Struct, frozen=True):
    """A root's name and limits."""

    name: str | None
    max_calls: int | None
    max_tokens: int | None
    is_hard: bool = False

    CALL_LIMIT: ClassVar[str] = "max_model_calls"
    """The name of `max_calls` in messages. The command line has its own name for it."""

    @property
    def has_a_limit(self) -> bool:
        return self.max_calls is not None or self.max_tokens is not None

    def calls_spent(self, started: int) -> bool:
        return self.max_calls is not None and started >= self.max_calls

    def tokens_spent(self, tokens: int) -> bool:
        """Whether a total of `tokens`, charged and reserved, has reached the limit."""
        return self.max_tokens is not None and tokens >= self.max_tokens

    def has_room_for(self, tokens: int) -> bool:
        """Whether a total of `tokens`, charged and reserved, is within the limit."""
        return self.max_tokens is None or tokens <= self.max_tokens

    def usage(self, tallies: Mapping[str, Tally], reserved: int = 0) -> RootUsage:
        """Add up the stages' counts into the public `RootUsage`."""
        stages = tuple(
            StageUsage(
                stage=stage,
                started_calls=tally.started,
                settled_calls=tally.settled,
                charged_tokens=min(tally.charged, MAX_COUNT),
                unverified_calls=tally.unverified,
            )
            for stage, tally in sorted(tallies.items())
            if tally.started
        )
        started = sum(stage.started_calls for stage in stages)
        charged = min(sum(stage.charged_tokens for stage in stages), MAX_COUNT)
        return RootUsage(
            started_calls=started,
            settled_calls=sum(stage.settled_calls for stage in stages),
            charged_tokens=charged,
            unverified_calls=sum(stage.unverified_calls for stage in stages),
            exhausted=self.calls_spent(started) or self.tokens_spent(charged + reserved),
            stages=stages,
            reserved_tokens=reserved,
        )

    def refusal(
        self, usage: RootUsage, tokens: int, in_flight: int, advice: str, *, is_ancestor: bool
    ) -> RootBudgetExceeded:
        """Build the error for a refused call that asked to reserve `tokens`.

        `in_flight` is what calls under way have reserved. `advice` says how to reserve less.
        """
        if self.calls_spent(usage.started_calls):
            limit = "max_model_calls"
            detail = f"{usage.started_calls} calls started, {self.CALL_LIMIT} is {self.max_calls}"
        elif self.is_hard:
            limit = "max_total_tokens"
            detail = (
                f"it must reserve {tokens} tokens, with {usage.charged_tokens} charged and "
                f"{usage.reserved_tokens} reserved, and {limit} is {self.max_tokens}. "
            )
            unanswered = usage.reserved_tokens - in_flight
            if unanswered > 0 and self.has_room_for(usage.charged_tokens + in_flight + tokens):
                detail += (
                    "Attempts that went unanswered or reported no usage have used up the room: "
                    f"{unanswered} tokens stay reserved for them, as they may have been billed. "
                )
            detail += advice
        else:
            limit, detail = "max_total_tokens", f"{usage.charged_tokens} tokens charged"
            if usage.reserved_tokens:
                detail += f" and {usage.reserved_tokens} estimated for calls that reported no usage"
            detail += f", {limit} is {self.max_tokens}"
        subject = "a parent root budget" if is_ancestor and self.name is None else self
        message = f"{subject} refused a call: {detail}"
        return RootBudgetExceeded(message, usage, root_name=self.name, exceeded_limit=limit)

    def __str__(self) -> str:
        return "the root budget" if self.name is None else f"root budget {self.name!r}"
