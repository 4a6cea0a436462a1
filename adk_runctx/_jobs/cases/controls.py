"""Tells an outage from an error of the case, by running control cases.

Theory of operation. Neither a status code nor a message says what is to blame for an error: a 400
can be a spent account, and a 429 one oversized request. So each error has a *suspect*, which is the
dependency that may be down. To test the suspect we run a *control*: a case that has worked before,
with the candidate that it worked with. A control that succeeds, and uses the suspect, *clears* it:
the errors are then the cases' errors, and can be saved. Otherwise the run fails with an
`EvaluationOutage`, and the errors are not saved. A control is paid for, but never scored.

The status code decides only if no other case uses the model that failed.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple

from msgspec import structs

from ..._adk.evaluation.case_scope import CaseError, CaseResult, EvaluationOutage
from ..._core.candidates import ExampleSet
from ..._core.faults import Fault
from ..._runtime.run import Run
from .case_limiter import CaseLimiter
from .case_runner import Case, CaseAttempt, CaseRunner

_MAX_CONTROLS = 3  # for one check of one suspect
# After this many errors with no success between them, a suspect is checked in mid-batch.
_QUICK_ERRORS_BEFORE_CHECK = 25
_SLOW_ERRORS_BEFORE_CHECK = 3
_SLOW_ERRORS = (CaseError.PROVIDER_FAULT, CaseError.TIMED_OUT)  # Each costs retries or a timeout.


class Confirmation(Enum):
    """What `Controls.confirm_case_errors` found, if it was not an outage."""

    CONFIRMED = auto()
    AFTER_A_FAILED_CONTROL = auto()
    """Confirmed, but a model call of a control failed too, so an outage may have just ended."""
    INTERRUPTED = auto()
    """The run began to stop before the errors could be confirmed."""


class _Dependency(NamedTuple):
    """Something that cases need in order to work: one model, or the setup as a whole."""

    kind: Literal["model", "setup"]
    name: str | None = None

    @classmethod
    def suspect_of(cls, error: CaseAttempt) -> _Dependency:
        """Return the dependency that may have caused this error."""
        return cls("model", error.failed_call.model) if error.failed_call else cls("setup")

    def worked_in(self, result: CaseResult) -> bool:
        """Whether the case used this dependency, and ended without an error."""
        return result.error is None and (self.kind == "setup" or self.name in result.answered_by)

    def failed_in(self, result: CaseResult) -> bool:
        """Whether the case's error came from this very dependency."""
        is_same_model = self.kind == "model" and self.name == result.failed_model
        return is_same_model and result.has_a_failed_call

    def is_cleared_by(self, controls: Iterable[CaseResult]) -> bool:
        return any(map(self.worked_in, controls))


@dataclass(eq=False)
class Controls:
    """Remembers which cases have worked in a run, and runs them as controls when others error."""

    runner: CaseRunner
    limiter: CaseLimiter
    run: Run
    ids_in: Callable[[ExampleSet], list[str]]
    earlier_runs: int

    def __post_init__(self) -> None:
        # Attempts with no error, latest last. The key is the set, the id and the models used.
        self._known_good: dict[object, CaseAttempt] = {}
        self._models_that_answered: set[str | None] = set()
        self._failed_ids_by_model: defaultdict[str | None, set[str]] = defaultdict(set)
        # For each suspect: its errors since it last worked, and its checks in this batch.
        self._error_streaks: defaultdict[_Dependency, list[CaseAttempt]] = defaultdict(list)
        self._checks_made: Counter[_Dependency] = Counter()

    def record_attempt(self, attempt: CaseAttempt) -> None:
        """Learn what works from a case that was run or replayed, or from a control."""
        case, result = attempt.case, attempt.result
        self._models_that_answered.update(result.answered_by)
        if result.has_a_failed_call:
            self._failed_ids_by_model[result.failed_model].add(case.id)
        if result.error is None:
            key = case.example_set, case.id, frozenset(result.answered_by)
            self._known_good.pop(key, None)  # so that it moves to the end
            self._known_good[key] = attempt
            for suspect in [each for each in self._error_streaks if each.worked_in(result)]:
                del self._error_streaks[suspect]

    def record_unconfirmed_error(self, error: CaseAttempt) -> None:
        """Count a new error towards the next `check_for_outage`."""
        self._error_streaks[_Dependency.suspect_of(error)].append(error)

    async def confirm_case_errors(self, errors: list[CaseAttempt]) -> Confirmation:
        """At the end of a batch, raise an `EvaluationOutage` unless the cases are to blame."""
        self._error_streaks.clear()
        self._checks_made.clear()
        by_suspect: defaultdict[_Dependency, list[CaseAttempt]] = defaultdict(list)
        for error in errors:
            by_suspect[_Dependency.suspect_of(error)].append(error)
        controls: list[CaseResult] = []  # One control may clear several suspects.
        for suspect, its_errors in by_suspect.items():
            if not suspect.is_cleared_by(controls):
                controls += await self._run_controls(suspect, self._pick_controls(its_errors[-1]))
            if not suspect.is_cleared_by(controls):
                if self.run.is_stopping:
                    return Confirmation.INTERRUPTED
                self._raise_unless_status_blames_cases(suspect, its_errors, controls)
        if any(control.has_a_failed_call for control in controls):
            return Confirmation.AFTER_A_FAILED_CONTROL
        return Confirmation.CONFIRMED

    def _raise_unless_status_blames_cases(
        self, suspect: _Dependency, errors: list[CaseAttempt], controls: list[CaseResult]
    ) -> None:
        """Decide on a suspect that no control cleared. If no case has used it, go by status."""
        is_down = self._has_worked(suspect) or any(map(suspect.failed_in, controls))
        for error in errors:
            if is_down or not self._status_blames_case(error):
                raise self._outage(error)

    async def check_for_outage(self, waiting: Callable[[], list[Case]]) -> None:
        """In mid-batch, raise an `EvaluationOutage` before the `waiting` cases all meet it."""
        for suspect, streak in list(self._error_streaks.items()):
            latest = streak[-1]
            is_slow = latest.result.error in _SLOW_ERRORS
            threshold = _SLOW_ERRORS_BEFORE_CHECK if is_slow else _QUICK_ERRORS_BEFORE_CHECK
            if len(streak) >= threshold * 2 ** self._checks_made[suspect]:  # Each check doubles it.
                self._checks_made[suspect] += 1
                if await self._is_down(suspect, latest, waiting) and not self.run.is_stopping:
                    raise self._outage(latest)

    async def _is_down(
        self, suspect: _Dependency, error: CaseAttempt, waiting: Callable[[], list[Case]]
    ) -> bool:
        """Run controls in mid-batch. If they prove nothing, the end of the batch decides."""
        if self._has_worked(suspect):
            controls = await self._run_controls(suspect, self._known_good_cases(error))
            return not suspect.is_cleared_by(controls)
        if suspect.kind == "setup" or self._status_blames_case(error):
            return False
        # No case is known to work yet, but the batch may merely begin with its bad cases.
        # So try those at its end.
        cases = [case for case in waiting() if case.candidate is error.case.candidate]
        controls = await self._run_controls(suspect, cases[::-1])
        return sum(control.has_a_failed_call for control in controls) == _MAX_CONTROLS

    def _has_worked(self, suspect: _Dependency) -> bool:
        return any(suspect.worked_in(each.result) for each in self._known_good.values())

    def _pick_controls(self, error: CaseAttempt) -> list[Case]:
        """Pick control cases for this error: known good ones, or else cases not yet run.

        Cases not yet run are a last resort, before an error that is not transient fails the run.
        """
        call, known_good = error.failed_call, self._known_good_cases(error)
        if known_good or call is None or call.fault.is_transient or self._status_blames_case(error):
            return known_good
        already_run = {each.case.id for each in self._known_good.values()}
        already_run |= self._failed_ids_by_model[call.model]
        ids = (each for each in self.ids_in(error.case.example_set) if each not in already_run)
        return [structs.replace(error.case, id=case_id) for case_id in ids]

    def _known_good_cases(self, error: CaseAttempt) -> list[Case]:
        """Return the cases that worked with this error's suspect.

        Cases that used most of the same models come first, and among equals the latest.
        """
        suspect, models_used = _Dependency.suspect_of(error), set(error.result.answered_by)
        latest_first = list(reversed(self._known_good.values()))
        found = [each for each in latest_first if suspect.worked_in(each.result)]
        # The suspect may be the judge of a metric that was skipped. A control skips none.
        found = found or [each for each in latest_first if each.result.skipped_metrics]
        found.sort(key=lambda each: len(models_used.difference(each.result.answered_by)))
        return [each.case for each in found]

    async def _run_controls(self, suspect: _Dependency, cases: list[Case]) -> list[CaseResult]:
        """Run a few of these cases, one at a time, until one clears the suspect."""
        results = []
        for case in self._shortlist(cases):
            async with self.limiter.slot():
                if self.run.is_stopping:
                    break
                attempt = await self.runner.run(case, is_control=True)
            if attempt is not None:
                self.record_attempt(attempt)
                results.append(attempt.result)
                if suspect.worked_in(attempt.result):
                    break
        return results

    def _shortlist(self, cases: list[Case]) -> list[Case]:
        """Return the first case, and then others that change with each resume of the job.

        A control can itself go bad, and must not fail every run.
        """
        distinct: dict[object, Case] = {}
        for case in cases:
            distinct.setdefault((case.example_set, case.id), case)
        cases = list(distinct.values())
        first, others = cases[:1], cases[1:]
        start = (_MAX_CONTROLS - 1) * self.earlier_runs % max(len(others), 1)
        return [*first, *others[start:], *others[:start]][:_MAX_CONTROLS]

    def _status_blames_case(self, error: CaseAttempt) -> bool:
        """Whether the error is a rejected request, such as a 400, that points at the case.

        It does not if the model has rejected two different cases, and has never answered.
        """
        if (call := error.failed_call) is None or call.fault is not Fault.BAD_REQUEST:
            return False
        has_answered = call.model in self._models_that_answered
        return has_answered or len(self._failed_ids_by_model[call.model]) < 2

    def _outage(self, error: CaseAttempt) -> EvaluationOutage:
        if self._has_worked(_Dependency.suspect_of(error)):
            evidence = "Cases that worked before fail now too"
        elif call := error.failed_call:
            evidence = f"No case has worked on the model {call.model!r}"
        else:
            evidence = "No case has worked yet"
        message = f"{error.result.error_text}. {evidence}, so case {error.case.id!r} was not scored"
        return EvaluationOutage(message, error.failed_call)
