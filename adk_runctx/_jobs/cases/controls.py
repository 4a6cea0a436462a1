"""Tells the provider's trouble from a case's own, by running a control.

Theory of operation. No status and no message says whose fault an error is: a 400 can be a spent
account, and a 429 one oversized request. So we run a *control*: a case, under a candidate for which
it is known to work. If that succeeds now, and the model that failed answers it, the errors are the
cases' own. If not, the run fails and they are not saved. A control is paid for, but never scored.

Only where no other case reaches the model do we go by the status.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs

from ..._adk.evaluation.case_scope import CaseError, CaseResult, EvaluationOutage
from ..._core.candidates import ExampleSet
from ..._core.faults import Fault
from ..._runtime.run import Run
from .case_limiter import CaseLimiter
from .case_runner import Case, CaseAttempt, CaseRunner

_CONTROLS = 3
# After so many errors with no success between them, a control does not wait for the batch's end.
_QUICK_ERRORS_BEFORE_A_LOOK = 25
_SLOW_ERRORS_BEFORE_A_LOOK = 3


class _Suspect(NamedTuple):
    """What a control clears: the model of a failed call or, if none failed, the whole set-up."""

    is_a_model: bool = False
    model: str | None = None

    @classmethod
    def of(cls, error: CaseAttempt) -> _Suspect:
        return cls(True, error.failed_call.model) if error.failed_call else cls()

    def is_cleared_by(self, result: CaseResult) -> bool:
        return result.error is None and (not self.is_a_model or self.model in result.answered_by)


class Controls:
    def __init__(
        self,
        runner: CaseRunner,
        places: CaseLimiter,
        run: Run,
        ids_in: Callable[[ExampleSet], list[str]],
        *,
        earlier_runs: int,
    ) -> None:
        self.met_trouble = False
        """Whether a control had to be passed over when errors were last cleared."""
        self._ids_in = ids_in
        self._runner = runner
        self._places = places
        self._run = run
        self._earlier_runs = earlier_runs
        # By the case's set and id, and the models that it reached. The latest is last.
        self._working: dict[object, CaseAttempt] = {}
        self._have_answered: set[str | None] = set()
        self._ids_that_failed_on: defaultdict[str | None, set[str]] = defaultdict(set)
        self._errors_since_a_success: dict[_Suspect, list[CaseAttempt]] = {}
        self._looks: Counter[_Suspect] = Counter()

    def record_attempt(self, tried: CaseAttempt) -> None:
        """Hear of a case that was run or replayed."""
        case, result = tried.case, tried.result
        self._have_answered.update(result.answered_by)
        if result.detail:
            self._ids_that_failed_on[result.failed_model].add(case.id)
        if result.error is None:
            key = case.example_set, case.id, frozenset(result.answered_by)
            self._working.pop(key, None)
            self._working[key] = tried
            for suspect in [s for s in self._errors_since_a_success if s.is_cleared_by(result)]:
                del self._errors_since_a_success[suspect]

    def suspect(self, error: CaseAttempt) -> None:
        self._errors_since_a_success.setdefault(_Suspect.of(error), []).append(error)

    async def confirm_case_errors(self, errors: list[CaseAttempt]) -> bool:
        """Raise an `EvaluationOutage` if any of them may not be. After a stop, return False."""
        self._errors_since_a_success.clear()
        self._looks.clear()
        controls: list[CaseResult] = []  # One may clear several suspects.
        for suspect, error in {_Suspect.of(each): each for each in errors}.items():
            if not any(map(suspect.is_cleared_by, controls)):
                controls += await self._run_until_cleared(suspect, self._to_try(error))
            if any(map(suspect.is_cleared_by, controls)):
                continue
            if self._run.is_stopping:
                return False
            failed_there_too = any(c.detail and c.failed_model == suspect.model for c in controls)
            is_down = failed_there_too or self._has_a_control(suspect)
            for each in (each for each in errors if _Suspect.of(each) == suspect):
                if is_down or not self._is_its_own_by_status(each):
                    raise self._outage(each)
        self.met_trouble = any(each.detail for each in controls)
        return True

    async def look_out_for_an_outage(self, untried: Callable[[], list[Case]]) -> None:
        """Raise an `EvaluationOutage` in mid-batch, so that not every case has to meet it."""
        for suspect, errors in list(self._errors_since_a_success.items()):
            error = errors[-1]
            is_slow = error.result.error in (CaseError.PROVIDER_FAULT, CaseError.TIMED_OUT)
            enough = _SLOW_ERRORS_BEFORE_A_LOOK if is_slow else _QUICK_ERRORS_BEFORE_A_LOOK
            if len(errors) < enough * 2 ** self._looks[suspect]:
                continue
            self._looks[suspect] += 1
            if self._has_a_control(suspect):
                results = await self._run_until_cleared(suspect, self._known_to_work(error))
                is_down = not any(map(suspect.is_cleared_by, results))
            elif suspect.is_a_model and not self._is_its_own_by_status(error):
                # Nothing is known to work yet, but the batch may merely begin with its bad cases.
                cases = [case for case in untried() if case.candidate is error.case.candidate]
                results = await self._run_until_cleared(suspect, cases[::-1])
                failed = [each for each in results if each.detail]
                is_down = len(failed) == _CONTROLS
            else:
                continue
            if is_down and not self._run.is_stopping:
                raise self._outage(error)

    def _has_a_control(self, suspect: _Suspect) -> bool:
        return any(suspect.is_cleared_by(each.result) for each in self._working.values())

    def _to_try(self, error: CaseAttempt) -> list[Case]:
        """Before a quick refusal fails the run, look among the cases that have not been run."""
        call, known = error.failed_call, self._known_to_work(error)
        if known or call is None or call.fault.is_transient or self._is_its_own_by_status(error):
            return known
        have_run = {each.case.id for each in self._working.values()}
        have_run |= self._ids_that_failed_on[call.model]
        ids = (each for each in self._ids_in(error.case.example_set) if each not in have_run)
        return [structs.replace(error.case, id=each) for each in ids]

    def _known_to_work(self, error: CaseAttempt) -> list[Case]:
        """Those that are most like the error come first, and then the latest."""
        suspect, reached = _Suspect.of(error), set(error.result.answered_by)
        working = list(reversed(self._working.values()))
        found = [each for each in working if suspect.is_cleared_by(each.result)]
        # A judge that was skipped may be the model that we look for.
        found = found or [each for each in working if each.result.skipped_metrics]
        found.sort(key=lambda each: len(reached.difference(each.result.answered_by)))
        return [each.case for each in found]

    async def _run_until_cleared(self, suspect: _Suspect, cases: list[Case]) -> list[CaseResult]:
        different: dict[object, Case] = {}
        for case in cases:
            different.setdefault((case.example_set, case.id), case)
        cases, results = list(different.values()), []
        # Each run has other second choices, since controls can go bad too.
        skip = 1 + (_CONTROLS - 1) * self._earlier_runs % max(len(cases) - 1, 1)
        for case in [*cases[:1], *cases[skip:], *cases[1:skip]][:_CONTROLS]:
            async with self._places.taken():
                if self._run.is_stopping:
                    break
                tried = await self._runner.run(case, is_a_control=True)
            if tried is not None:
                self.record_attempt(tried)
                results.append(tried.result)
                if suspect.is_cleared_by(tried.result):
                    break
        return results

    def _is_its_own_by_status(self, error: CaseAttempt) -> bool:
        if (call := error.failed_call) is None or call.fault is not Fault.BAD_REQUEST:
            return False
        return call.model in self._have_answered or len(self._ids_that_failed_on[call.model]) < 2

    def _outage(self, error: CaseAttempt) -> EvaluationOutage:
        if self._has_a_control(_Suspect.of(error)):
            evidence = "Cases that worked before fail now too"
        elif call := error.failed_call:
            evidence = f"No case has worked on the model {call.model!r}"
        else:
            evidence = "No case has worked yet"
        message = f"{error.result.cause}. {evidence}, so case {error.case.id!r} was not scored"
        return EvaluationOutage(message, error.failed_call)
