"""Tells an outage from an error of the case, by running control cases.

Neither a status code nor a message says what is to blame for an error: a 400
can be a spent account, and a 429 one oversized request. So each error has a *suspect*, which is the
dependency that may be down: a model, a toolset, a connection, a remote agent or a metric. To test
the suspect we run a *control*: a case that has worked before, with the candidate that it worked
with. A control that succeeds, and uses the suspect, *clears* it: the errors are then the cases'
errors, and can be saved. Otherwise the run fails with an `EvaluationOutage`, and the errors are not
saved. A control is paid for, but never scored.

If no other case has used the suspect, `_blames_case` decides without a control.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto

from msgspec import structs

from ..._adk.evaluation.case_scope import CaseError, CaseResult, Dependency, EvaluationOutage
from ..._core.candidates import ExampleSet
from ..._core.faults import Fault
from ..._runtime.run import Run
from .case_limiter import CaseLimiter
from .case_runner import Case, CaseAttempt, CaseRunner

_MAX_CONTROLS = 3  # for one check of one suspect
# After this many errors with no success between them, a suspect is checked in mid-batch.
_QUICK_ERRORS_BEFORE_CHECK = 25
_SLOW_ERRORS_BEFORE_CHECK = 3
# Each of these costs retries, a timeout or a whole conversation.
_SLOW_ERRORS = (CaseError.PROVIDER_FAULT, CaseError.TIMED_OUT, CaseError.DEPENDENCY_FAILED)
_SETUP = Dependency("setup")


class Confirmation(Enum):
    """What `Controls.confirm_case_errors` found, if it was not an outage."""

    CONFIRMED = auto()
    AFTER_A_FAILED_CONTROL = auto()
    """Confirmed, but a dependency failed in a control too, so an outage may have just ended."""
    INTERRUPTED = auto()
    """The run began to stop before the errors could be confirmed."""


def _suspect_of(error: CaseAttempt) -> Dependency:
    """Return the dependency that may have caused this error."""
    return error.result.what_failed or _SETUP


def _is_cleared(suspect: Dependency, results: Iterable[CaseResult]) -> bool:
    """Whether one of these cases used the suspect, and ended without an error."""
    return any(not r.error and (suspect == _SETUP or suspect in r.what_worked) for r in results)


def _may_use(result: CaseResult, suspect: Dependency) -> bool:
    """Whether a case could use the suspect as a control, although its result does not list it."""
    if result.skipped_metrics and suspect.kind in ("model", "metric"):
        return True  # A control skips no metric, and so no judge.
    return result.used is None and suspect.kind != "model"


@dataclass(eq=False)
class Controls:
    """Remembers which cases have worked in a run, and runs them as controls when others error."""

    runner: CaseRunner
    limiter: CaseLimiter
    run: Run
    ids_in: Callable[[ExampleSet], list[str]]
    earlier_runs: int

    def __post_init__(self) -> None:
        # Attempts with no error, latest last. The key is the set, the id and what the case used.
        self._known_good: dict[object, CaseAttempt] = {}
        self._models_that_answered: set[str | None] = set()
        self._failed_ids: defaultdict[Dependency, set[str]] = defaultdict(set)
        # For each suspect: its errors since it last worked, and its checks in this batch.
        self._error_streaks: defaultdict[Dependency, list[CaseAttempt]] = defaultdict(list)
        self._checks_made: Counter[Dependency] = Counter()

    def record_attempt(self, attempt: CaseAttempt) -> None:
        """Learn what works from a case that was run or replayed, or from a control."""
        case, result = attempt.case, attempt.result
        self._models_that_answered.update(result.answered_by)
        if result.what_failed:
            self._failed_ids[result.what_failed].add(case.id)
        if result.error is None:
            key = case.example_set, case.id, result.what_worked
            self._known_good.pop(key, None)  # so that it moves to the end
            self._known_good[key] = attempt
            for suspect in [each for each in self._error_streaks if _is_cleared(each, [result])]:
                del self._error_streaks[suspect]

    def record_unconfirmed_error(self, error: CaseAttempt) -> None:
        """Count a new error towards the next `check_for_outage`."""
        self._error_streaks[_suspect_of(error)].append(error)

    async def confirm_case_errors(self, errors: list[CaseAttempt]) -> Confirmation:
        """At the end of a batch, raise an `EvaluationOutage` unless the cases are to blame."""
        self._error_streaks.clear()
        self._checks_made.clear()
        by_suspect: defaultdict[Dependency, list[CaseAttempt]] = defaultdict(list)
        for error in errors:
            by_suspect[_suspect_of(error)].append(error)
        controls: list[CaseResult] = []  # One control may clear several suspects.
        for suspect, its_errors in by_suspect.items():
            if not _is_cleared(suspect, controls):
                controls += await self._run_controls(suspect, self._pick_controls(its_errors[-1]))
            if not _is_cleared(suspect, controls):
                if self.run.is_stopping:
                    return Confirmation.INTERRUPTED
                self._raise_unless_cases_are_to_blame(suspect, its_errors, controls)
        if any(control.error and control.what_failed for control in controls):
            return Confirmation.AFTER_A_FAILED_CONTROL
        return Confirmation.CONFIRMED

    def _raise_unless_cases_are_to_blame(
        self, suspect: Dependency, errors: list[CaseAttempt], controls: list[CaseResult]
    ) -> None:
        """Decide on a suspect that no control cleared."""
        is_down = self._has_worked(suspect) or any(c.what_failed == suspect for c in controls)
        for error in errors:
            if is_down or not self._blames_case(error):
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
        self, suspect: Dependency, error: CaseAttempt, waiting: Callable[[], list[Case]]
    ) -> bool:
        """Run controls in mid-batch. If they prove nothing, the end of the batch decides."""
        if self._has_worked(suspect):
            controls = await self._run_controls(suspect, self._known_good_cases(error))
            return not _is_cleared(suspect, controls)
        if suspect == _SETUP or self._blames_case(error):
            return False
        # No case is known to work yet, but the batch may merely begin with its bad cases.
        # So try those at its end.
        cases = [case for case in waiting() if case.candidate is error.case.candidate]
        controls = await self._run_controls(suspect, cases[::-1])
        return sum(bool(c.error and c.what_failed) for c in controls) == _MAX_CONTROLS

    def _has_worked(self, suspect: Dependency) -> bool:
        return _is_cleared(suspect, (each.result for each in self._known_good.values()))

    def _pick_controls(self, error: CaseAttempt) -> list[Case]:
        """Pick control cases for this error: known good ones, or else cases not yet run.

        Cases not yet run are a last resort, before an error that is not transient fails the run.
        """
        suspect, known_good = _suspect_of(error), self._known_good_cases(error)
        is_transient = error.failed_call and error.failed_call.fault.is_transient
        if known_good or suspect == _SETUP or is_transient or self._blames_case(error):
            return known_good
        already_run = {each.case.id for each in self._known_good.values()}
        already_run |= self._failed_ids[suspect]
        ids = (each for each in self.ids_in(error.case.example_set) if each not in already_run)
        return [structs.replace(error.case, id=case_id) for case_id in ids]

    def _known_good_cases(self, error: CaseAttempt) -> list[Case]:
        """Return the cases that worked with this error's suspect.

        Cases that used most of the same dependencies come first, and among equals the latest.
        """
        suspect, used = _suspect_of(error), error.result.what_worked
        latest_first = list(reversed(self._known_good.values()))
        found = [each for each in latest_first if _is_cleared(suspect, [each.result])]
        found = found or [each for each in latest_first if _may_use(each.result, suspect)]
        found.sort(key=lambda each: len(used - each.result.what_worked))
        return [each.case for each in found]

    async def _run_controls(self, suspect: Dependency, cases: list[Case]) -> list[CaseResult]:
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
                if _is_cleared(suspect, results):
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

    def _blames_case(self, error: CaseAttempt) -> bool:
        """Whether an error with no control is the case's, and not an outage.

        It is if no other case has failed on the suspect. A model must also have rejected the
        request, as with a 400, and then it is enough that the model has ever answered.
        """
        suspect, call = _suspect_of(error), error.failed_call
        if suspect == _SETUP or (call and call.fault is not Fault.BAD_REQUEST):
            return False
        has_answered = call is not None and call.model in self._models_that_answered
        return has_answered or len(self._failed_ids[suspect]) < 2

    def _outage(self, error: CaseAttempt) -> EvaluationOutage:
        if self._has_worked(suspect := _suspect_of(error)):
            evidence = "Cases that worked before fail now too"
        elif suspect != _SETUP:
            evidence = f"No case has worked with {suspect if error.failed_call else 'it'}"
        else:
            evidence = "No case has worked yet"
        message = f"{error.result.error_text}. {evidence}, so case {error.case.id!r} was not scored"
        return EvaluationOutage(message, error.failed_call)
