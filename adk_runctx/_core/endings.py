"""Every way a run can end, with its message. `ledger` decides which one wins."""

from typing import final

from msgspec import Struct, structs

from . import errors
from .faults import is_raised_by_custom_model, likely_cause
from .normalize import error_code_of, error_type_of
from .outcome import Outcome
from .values import CallStatus, ModelCallEvent, OptimizationRunSnapshot, RunStatus

# The values of `cancel_reason` that the library sets itself.
NATIVE_CANCEL = "native"  # The event loop cancelled the task: `Task.cancel()`, a scope or Ctrl-C.
DEADLINE = "deadline"  # The context's timeout ran out.
STOP_FILE = "stop_file"  # GEPA found `gepa.stop` in its `run_dir`.


@final
class Ending(Struct, frozen=True):
    """How a run ended: its status, and what its snapshot and its stop error say about why."""

    status: RunStatus
    error_class: type[errors.OptimizationStopped] = errors.OptimizationStopped
    message: str = ""
    exceeded_limit: str | None = None
    sequence: int | None = None
    error_code: str | None = None
    error_type: str | None = None
    cause: BaseException | None = None
    cancel_reason: str | None = None

    def error(self, snapshot: OptimizationRunSnapshot) -> errors.OptimizationStopped:
        """Build the stop error to raise for this ending."""
        error = self.error_class(self.message, snapshot)
        error.__cause__ = self.cause
        return error


COMPLETED = Ending(RunStatus.COMPLETED)


def cancelled(reason: str) -> Ending:
    message = f"the run was cancelled: {reason}"
    return Ending(
        RunStatus.CANCELLED, errors.OptimizationCancelledError, message, cancel_reason=reason
    )


def _over_budget(
    limit: str, message: str, sequence: int | None = None, cause: BaseException | None = None
) -> Ending:
    error_class = errors.OptimizationBudgetExceeded
    return Ending(RunStatus.BUDGET_EXCEEDED, error_class, message, limit, sequence, cause=cause)


def out_of_calls(limit: int) -> Ending:
    """The ending for a call that `max_model_calls` refuses."""
    message = f"call {limit + 1} was refused: max_model_calls is {limit}"
    return _over_budget("max_model_calls", message)


def no_tokens() -> Ending:
    """The ending for the first call of a run whose token limit is 0."""
    message = "call 1 was refused: max_provider_reported_tokens is 0"
    return _over_budget("max_provider_reported_tokens", message)


def out_of_tokens(limit: int, total: int, sequence: int) -> Ending:
    """The ending for call `sequence`, which took the run's tokens over the limit."""
    message = (
        f"call {sequence} brought the reported tokens to {total}: "
        f"max_provider_reported_tokens is {limit}"
    )
    return _over_budget("max_provider_reported_tokens", message, sequence)


def job_out_of_tokens(limit: int, charged: int) -> Ending:
    """The ending for a job that finished its work, but went over its own token limit."""
    message = f"the job was charged {charged} tokens: max_total_tokens is {limit}"
    return _over_budget("root_budget", message)


def no_budget_for_a_test() -> Ending:
    """The ending for a job whose search found a winner, but left too little to test it."""
    return _over_budget("root_budget", "the job's limit leaves too little for the test")


def unverified(sequence: int) -> Ending:
    """The ending for a call with no token total, where the budgets require one."""
    message = f"call {sequence} reported no token total: require_verified_usage is set"
    return _over_budget("require_verified_usage", message, sequence)


def call_failed(call: ModelCallEvent, outcome: Outcome) -> Ending:
    """The ending for a call that settled as `provider_error` or `aborted`."""
    by_provider = call.status is CallStatus.PROVIDER_ERROR
    what = "failed at the provider" if by_provider else "was aborted"
    if by_provider and is_raised_by_custom_model(outcome):
        what = "failed"
    details = " ".join(filter(None, (call.error_type, call.error_code))) or "no details"
    if advice := likely_cause(outcome):
        details += f": {advice}"
    return Ending(
        RunStatus.FAILED,
        errors.OptimizationProviderError if by_provider else errors.OptimizationFailedError,
        f"call {call.sequence} ({call.stage}) {what}: {details}",
        sequence=call.sequence,
        error_code=call.error_code,
        error_type=call.error_type,
        cause=outcome.cause,
    )


def failed(
    error_type: str | None, details: str | None = None, cause: BaseException | None = None
) -> Ending:
    """The ending for a failure. `details` go into the message, so they must not quote a prompt."""
    message = f"the run failed: {details or error_type or 'no details'}"
    error_class = errors.OptimizationFailedError
    return Ending(RunStatus.FAILED, error_class, message, error_type=error_type, cause=cause)


def left_open(count: int) -> Ending:
    """The ending for an optimizer that returned without settling all of its calls."""
    return failed("OpenModelCall", f"it finished with {count} of its model calls still open")


def raised(error: BaseException) -> Ending:
    """The ending for an exception that did not come from the optimizer's model."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    if refusal := errors.refusal_in(error):
        return _over_budget("root_budget", str(refusal), cause=refusal)
    if isinstance(error, errors.SafeToQuoteError):
        explained = failed(error_type_of(error), str(error), error)
        return structs.replace(explained, error_code=error_code_of(error))
    return failed(error_type_of(error), cause=error)
