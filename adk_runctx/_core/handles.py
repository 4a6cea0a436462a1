"""What stands for a call between its admission and its settlement, and how it ended."""

from msgspec import Struct

from . import normalize
from .values import CallStatus, ModelCallEvent


class ModelCallHandle(Struct, frozen=True, eq=False, gc=False):
    """Stands for one admitted call. Give it back to the context that made it, once."""

    _sequence: int
    _stage: str
    _model: str | None
    _start_time: float


class Fault(Struct, frozen=True):
    """An `error_type` of our own, which also fixes the call's status and the ending's cause."""

    status: CallStatus
    error_type: str | None
    cause: BaseException | None = None


def outcome_of(
    error_code: object, error_type: object, cancelled: bool
) -> tuple[CallStatus, str | None, str | None, BaseException | None]:
    code = normalize.identifier(error_code)
    if type(error_type) is Fault:
        return error_type.status, code, error_type.error_type, error_type.cause
    kind = normalize.identifier(error_type)
    status = CallStatus.PROVIDER_ERROR if code or kind else CallStatus.COMPLETED
    return CallStatus.CANCELLED if cancelled else status, code, kind, None


def event_of(handle: ModelCallHandle, *outcome: object) -> ModelCallEvent:
    opening = (handle._sequence, handle._stage, handle._model, handle._start_time)
    return ModelCallEvent(*opening, *outcome)  # type: ignore[arg-type]
