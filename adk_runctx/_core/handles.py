"""The handle of an admitted call, and the functions that build the call's events from it."""

from msgspec import Struct

from .outcome import Outcome
from .values import ModelCallEvent, UsageCoverage

# Looking up an enum member is slow enough to show in the overhead of a call.
_VERIFIED = UsageCoverage.VERIFIED


class ModelCallHandle(Struct, frozen=True, eq=False, gc=False):
    """Identifies one admitted call. Settle it once, with the context that made it."""

    _sequence: int
    _stage: str
    _model: str | None
    _start_time: float


def open_event(handle: ModelCallHandle) -> ModelCallEvent:
    """Return the event of a call that has started and not yet ended."""
    return ModelCallEvent(handle._sequence, handle._stage, handle._model, handle._start_time)


def settled_event(handle: ModelCallHandle, end_time: float, outcome: Outcome) -> ModelCallEvent:
    """Return the event of a call that has ended."""
    usage = outcome.usage
    return ModelCallEvent(
        handle._sequence,
        handle._stage,
        handle._model,
        handle._start_time,
        end_time,
        outcome.status,
        outcome.model_version,
        outcome.finish_reason,
        outcome.error_code,
        outcome.error_type,
        _VERIFIED if usage.total_token_count else usage.coverage,
        usage.prompt_token_count,
        usage.candidates_token_count,
        usage.thoughts_token_count,
        usage.cached_content_token_count,
        usage.tool_use_prompt_token_count,
        usage.total_token_count,
    )
