"""One invocation of a model, and what its responses say about it.

Responses are read by attribute name, so that this layer needs no ADK.
"""

from __future__ import annotations

from .._core.evidence import failure_shown_by
from .._core.normalize import attribute, error_code_of, error_type_of, identifier, model_name
from .._core.outcome import Outcome
from .._core.usage import NO_USAGE, read_usage
from .._core.values import CallStatus

_ORDINARY_FINISHES = (None, "STOP", "FINISH_REASON_UNSPECIFIED")
_REPORTS_KEPT = 64  # A wrapper does not read further ahead of the chunk that it passes on.


class Attempt:
    """Collects the responses to one invocation of a model into an `Outcome`.

    Some clients give an error code to an answer that was cut off or blocked, and others do not.
    With `accepts_unfinished`, such an answer completes the attempt on every client.

    Gemini's chunks carry a running total, and a stream that is cut between two of them raises
    nothing. With `expects_a_finish_reason`, an end without one counts as such a break.
    """

    def __init__(
        self,
        *,
        accepts_unfinished: bool = False,
        our_cap: int | None = None,
        expects_a_finish_reason: bool = False,
    ) -> None:
        self._expects_a_finish_reason = expects_a_finish_reason
        self._has_begun_to_answer = False
        self._our_cap = our_cap
        self._accepts_unfinished = accepts_unfinished
        self._usage = NO_USAGE
        self.earlier_reports: tuple[int, ...] = ()
        """The tokens of each report that a later chunk replaced."""
        self._model_version: str | None = None
        self._finish_reason: str | None = None
        self._error_code: str | None = None
        self._failure_code: str | None = None
        self._outcome: Outcome | None = None

    def record_response(self, response: object) -> None:
        """Normalize what a response says. A chunk that says nothing erases nothing."""
        usage = read_usage(attribute(response, "usage_metadata"))
        if usage is not NO_USAGE:  # Usage is cumulative, so the last report counts.
            if self._usage is not NO_USAGE:
                self.earlier_reports = (*self.earlier_reports[-_REPORTS_KEPT:], self._usage.tokens)
            self._usage = usage
        version, finish = attribute(response, "model_version"), attribute(response, "finish_reason")
        self._model_version = model_name(version) or self._model_version
        self._finish_reason = identifier(finish) or self._finish_reason
        code = identifier(attribute(response, "error_code"))
        if code and (failure := identifier(failure_shown_by(response))):
            self._failure_code = failure
        elif self._accepts_unfinished and code in (self._finish_reason, "MAX_TOKENS"):
            self._finish_reason, code = code or self._finish_reason, None
        self._error_code = self._error_code or code
        self._has_begun_to_answer |= code is None

    def reach_end(self) -> None:
        """The model has sent its last response."""
        status = CallStatus.PROVIDER_ERROR if self._error_code else CallStatus.COMPLETED
        has_an_ending = self._finish_reason or self._error_code
        is_whole = bool(has_an_ending) or not self._expects_a_finish_reason
        self._outcome = self._outcome_as(status, is_whole=is_whole)

    def break_off(self, status: CallStatus, error: BaseException) -> None:
        """An error, a cancellation or an early close came before the last response."""
        self._outcome = self._outcome_as(status, is_whole=False, error=error)

    @property
    def outcome(self) -> Outcome:
        """How it ended or, until it has, how it would end if it were cancelled now."""
        return self._outcome or self._outcome_as(CallStatus.CANCELLED, is_whole=False)

    @property
    def has_ended(self) -> bool:
        return self._outcome is not None

    @property
    def has_failed(self) -> bool:
        """Whether it is known by now that no usable answer will come of it."""
        broke_off = self._outcome is not None and self._outcome.status is not CallStatus.COMPLETED
        return broke_off or bool(self._error_code) or self._finish_reason not in _ORDINARY_FINISHES

    def _outcome_as(
        self, status: CallStatus, *, is_whole: bool, error: BaseException | None = None
    ) -> Outcome:
        code, kind = self._error_code, None
        if isinstance(error, Exception):
            code, kind = code or error_code_of(error), error_type_of(error)
        return Outcome(
            status,
            self._usage,
            self._model_version,
            self._finish_reason,
            code,
            kind,
            usage_is_lower_bound=not is_whole and self._usage is not NO_USAGE,
            cause=error,
            was_cut_off_by_us=bool(self._our_cap) and "MAX_TOKENS" in (self._finish_reason, code),
            had_begun_to_answer=self._has_begun_to_answer,
            failure_code=self._failure_code,
            our_cap=self._our_cap,
        )
