"""What stands for a call between its admission and its settlement, and the events made of it."""

from msgspec import Struct

from .outcome import Outcome
from .values import ModelCallEvent, UsageCoverage

# Looking a member up on its enum is slow enough to show in the cost of a call.
_VERIFIED = UsageCoverage.VERIFIED


class ModelCallHandle(Struct, frozen=True, eq=False, gc=False):
    """Stands for one admitted call. Give it back to the context that made it, once."""

    _sequence: int
    _stage: str
    _model: str | None
    _start_time: float


def open_event(handle: ModelCallHandle) -> ModelCallEvent:
    return ModelCallEvent(handle._sequence, handle._stage, handle._model, handle._start_time)


def settled_event(handle: ModelCallHandle, end_time: float, outcome: Outcome) -> ModelCallEvent:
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
