"""One attempt of a call: one invocation of the model, and what its responses report.

Responses are read by attribute name, so that this layer does not import ADK.
"""

from msgspec import Struct, structs

from .._core.error_details import FAILED_ANSWER, body_error_code_of
from .._core.normalize import attribute, error_code_of, error_type_of, identifier, model_name
from .._core.outcome import Outcome
from .._core.usage import NO_USAGE, Usage, read_usage
from .._core.values import CallStatus
from .call_size import CallSize, estimate_unreported

_ORDINARY_FINISHES = (None, "STOP", "FINISH_REASON_UNSPECIFIED")
# A wrapper may pass on the usage of an earlier chunk, but hardly of one further back than this.
_REPORTS_KEPT = 64


class Attempt(Struct, eq=False, kw_only=True):
    """Collects the responses to one invocation of a model into an `Outcome`.

    Args:
        accepts_unfinished: Count an answer that was cut off or blocked as completed. Some clients
            give such an answer an error code, and others do not.
        added_cap: The cap on output tokens that a hard budget added to the request, if any.
        expects_finish_reason: Treat a stream that ends with no finish reason as broken, and its
            usage as a lower bound. A Gemini stream that is cut between two chunks raises nothing.
    """

    accepts_unfinished: bool = False
    added_cap: int | None = None
    expects_finish_reason: bool = False

    sent: CallSize | None = None
    """Measures the request and its answer. It is set once the model has the request."""
    earlier_reports: tuple[int, ...] = ()
    """The token count of each usage report that a later chunk replaced."""
    _has_output: bool = False
    _usage: Usage = NO_USAGE
    _model_version: str | None = None
    _finish_reason: str | None = None
    _error_code: str | None = None
    _body_error_code: str | None = None
    _streamed_bytes: int = 0
    _whole_bytes: int = 0  # A whole response repeats the partial ones before it.
    _outcome: Outcome | None = None

    def record_response(self, response: object) -> None:
        """Take in one response. A field that it leaves empty keeps its earlier value."""
        usage = read_usage(attribute(response, "usage_metadata"))
        if usage is not NO_USAGE:  # Usage is cumulative, so the last report counts.
            if self._usage is not NO_USAGE:
                self.earlier_reports = (*self.earlier_reports[-_REPORTS_KEPT:], self._usage.tokens)
            self._usage = usage
        version, finish = attribute(response, "model_version"), attribute(response, "finish_reason")
        self._model_version = model_name(version) or self._model_version
        self._finish_reason = identifier(finish) or self._finish_reason
        self._record_error_code(response)
        if self.sent is not None and attribute(response, "partial"):
            self._streamed_bytes += self.sent.response_bytes(response)
        elif self.sent is not None and usage.total_token_count is None:
            self._whole_bytes += self.sent.response_bytes(response)

    def _record_error_code(self, response: object) -> None:
        code = identifier(attribute(response, "error_code"))
        if code and (failure := identifier(body_error_code_of(response))):
            self._body_error_code = failure
        elif self.accepts_unfinished and code in (self._finish_reason, "MAX_TOKENS"):
            # The code only says why the answer ended early, so it is kept as the finish reason.
            self._finish_reason, code = code or self._finish_reason, None
        self._error_code = self._error_code or code
        self._has_output |= code is None

    def record_end(self) -> None:
        """Note that the model has sent its last response."""
        status = CallStatus.PROVIDER_ERROR if self._error_code else CallStatus.COMPLETED
        has_ending = self._finish_reason or self._error_code not in (None, FAILED_ANSWER)
        is_complete = bool(has_ending) or not self.expects_finish_reason
        self._outcome = self._build_outcome(status, is_complete=is_complete)

    def record_interruption(self, status: CallStatus, error: BaseException) -> None:
        """Note that an error, a cancellation or an early close came before the last response."""
        self._outcome = self._build_outcome(status, is_complete=False, error=error)

    @property
    def outcome(self) -> Outcome:
        """How the attempt ended. Until it ends, how it would end if it were cancelled now."""
        return self._outcome or self._build_outcome(CallStatus.CANCELLED, is_complete=False)

    @property
    def has_ended(self) -> bool:
        return self._outcome is not None

    @property
    def has_failed(self) -> bool:
        """Whether it is already certain that the attempt gives no usable answer."""
        broke_off = self._outcome is not None and self._outcome.status is not CallStatus.COMPLETED
        return broke_off or bool(self._error_code) or self._finish_reason not in _ORDINARY_FINISHES

    def _build_outcome(
        self, status: CallStatus, *, is_complete: bool, error: BaseException | None = None
    ) -> Outcome:
        code, error_type = self._error_code, None
        if isinstance(error, Exception):
            code, error_type = code or error_code_of(error), error_type_of(error)
        outcome = Outcome(
            status,
            self._usage,
            self._model_version,
            self._finish_reason,
            code,
            error_type,
            usage_is_lower_bound=not is_complete and self._usage is not NO_USAGE,
            cause=error,
            hit_added_cap=bool(self.added_cap) and "MAX_TOKENS" in (self._finish_reason, code),
            had_output=self._has_output,
            body_error_code=self._body_error_code,
            added_cap=self.added_cap,
        )
        if self.sent is None or outcome.is_verified:
            return outcome
        if self._outcome is not None:  # A cancel during the wait for a retry costs nothing more.
            return structs.replace(outcome, estimated_tokens=self._outcome.estimated_tokens)
        answer = max(self._streamed_bytes, self._whole_bytes)
        estimate = estimate_unreported(outcome, self.sent, answer)
        return structs.replace(outcome, estimated_tokens=estimate)
