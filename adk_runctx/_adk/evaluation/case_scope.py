"""One attempt at one case: `CaseScope` collects what happens, and gives a frozen `CaseResult`.

A sampler returns a bare score, and usually scores a failure as 0. The scope therefore encloses the
sampler call, and is told of each model call, timeout and exception, and of each dependency that
worked or failed. Code that runs for the case finds the scope with `current_case()`.

To add a kind of case error, add a row to `CaseError`, and call `CaseScope.record_error` with it
where the failure is detected.
"""

import asyncio
import math
import traceback
from enum import StrEnum
from typing import Any, Final, Literal, NamedTuple, Self, TypeVar, cast

from msgspec import Struct, structs, to_builtins

from ..._budgets.root import bound_keys
from ..._core.answers import Answers, truncate
from ..._core.candidates import OUTAGE
from ..._core.errors import SafeToQuoteError, causes
from ..._core.faults import Fault, fault_of, likely_cause
from ..._core.masking import Secrets, mask
from ..._core.outcome import Outcome
from ..._core.tool_errors import is_an_outage
from ..._core.values import CallStatus, RunStatus
from ..._runtime.batch import Batch, BatchAbandoned, CallCounter
from ..._runtime.inherited import inherited
from ..._runtime.loops import on_asyncio
from ..._runtime.masked_logs import secrets_of_case
from ..._runtime.run import Run
from ..metering.agents import ADVISOR_STAGE, AGENT_STAGE
from ..metering.steps import Step

T = TypeVar("T")

_BLOCK_CODES = {"SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "IMAGE_SAFETY"}


class CaseError(StrEnum):
    """Why a case has no real score. Each row has the stored value and the text that users read.

    The rows are in order of precedence: a case that met several errors gets the first.
    """

    TIMED_OUT = "timed_out", "a case ran past case_timeout, so raise that or find what hangs"
    DEPENDENCY_FAILED = "dependency_failed", "a toolset, a connection or a remote agent failed"
    PROVIDER_FAULT = "provider_fault", "a model call failed"  # with a transient error
    CALL_FAILED = "call_failed", "a model call failed"  # with any other error
    CUT_OFF_BY_CAP = "cut_off_by_cap", "an answer was cut off at our cap, so raise output_cap"
    SIMULATED_USER_FAILED = "simulated_user_failed", "the simulated user gave no message"
    AGENT_RAISED = "agent_raised", "the agent raised an error, so check its tools and callbacks"
    NO_VERDICT = "no_verdict", "a metric gave no verdict, or none applies to the case"
    BAD_SCORE = "bad_score", "the sampler gave no score, or one that is not finite"

    description: str

    def __new__(cls, value: str, description: str) -> Self:
        self = str.__new__(cls, value)
        self._value_, self.description = value, description
        return self


class Dependency(NamedTuple):
    """Something that cases need in order to work. It is stored, and `str()` names it for users.

    A `"connection"` is that of a toolset's tools, or of one tool. `"setup"` is all the rest.
    """

    kind: Literal[
        "model", "toolset", "connection", "remote agent", "code executor", "metric", "setup"
    ]
    name: str | None = None

    @classmethod
    def metric(cls, name: str) -> Self:
        return cls("metric", name)

    def __str__(self) -> str:
        if self.kind in ("model", "metric", "remote agent"):
            return f"the {self.kind} {self.name!r}"
        return f"the {'connection of' if self.kind == 'connection' else self.kind} {self.name}"


class CaseResult(Struct, frozen=True, kw_only=True):
    """The score of one case, with its cost and any error. The field names are stored keys."""

    score: float = 0.0
    """It is saved as 0 if the case errored."""
    data: Any = None
    """The sampler's `data` for this case alone."""
    error: CaseError | None = None
    detail: str = ""
    """Which model call or other dependency failed, and how. It never quotes a server."""
    failed_model: str | None = None
    """The model, if `detail` describes a call."""
    failed_dependency: Dependency | None = None
    """Any other dependency that failed. A metric may have, in a case that another one failed."""
    used: tuple[Dependency, ...] | None = None
    """What worked throughout the case, models aside. An earlier release's case has `None`."""
    failure: str = ""
    """Which metrics failed, and whether an answer was blocked or cut off. It quotes no answer."""
    lacks_a_verdict: bool = False
    """Whether at least one metric gave no verdict."""
    had_a_tool_error: bool = False
    """Whether a tool answered with an error, which the agent saw, in a case that was scored."""
    failed_tool_calls: tuple[str, ...] = ()
    """A digest of the name and arguments of each tool call that raised, or answered with an error.
    One that never returned counts too, unless an equal call had worked. `OUTAGE` is among them if
    an error said that something was down.
    """
    good_tool_calls: tuple[str, ...] = ()
    """The same for the calls that succeeded."""
    time_limit: float = 0
    """The seconds that the case was allowed, if it timed out."""
    skipped_metrics: int = 0
    """How many metrics were not evaluated, because another had already failed the case."""
    calls: int = 0
    tokens: int = 0
    agent_tokens: int | None = None
    """The tokens of the agent and its advisors alone. `None` unless each call reported a total."""
    reused_calls: int = 0
    """With `reused_tokens`, what the judges' verdicts that the case reused would have cost."""
    reused_tokens: int = 0
    answered_by: tuple[str | None, ...] = ()
    """The models that answered the case's calls, or that gave a verdict which it reused."""
    steps: dict[str, list[Step]] = {}
    """Has a key for each agent that took part. Steps are listed only for the traced agents."""
    occurrence: int = 1
    """1 the first time that the job asks for this case with this candidate, then 2, and so on."""

    def as_saved(self) -> dict[str, Any]:
        """Return the fields to store. `data` may hold anything, and is left as it is."""
        fields = structs.asdict(self)
        fields |= to_builtins({k: fields[k] for k in ("steps", "failed_dependency", "used")})
        del fields["occurrence"]  # It is part of the key.
        return fields

    @property
    def what_failed(self) -> Dependency | None:
        """The model or other dependency that failed first."""
        model = Dependency("model", self.failed_model) if self.detail else None
        return self.failed_dependency or model

    @property
    def what_worked(self) -> frozenset[Dependency]:
        """The models that answered, and the other dependencies that worked."""
        models = (Dependency("model", name) for name in self.answered_by)
        return frozenset((*models, *(self.used or ())))

    @property
    def error_text(self) -> str:
        """Why the case errored, in words."""
        return self.detail or (self.error.description if self.error else "")

    @property
    def why_it_failed(self) -> str:
        """Why the case errored or failed, in words. It is empty if neither is known."""
        return self.error_text if self.error else self.failure


class FailedCall(NamedTuple):
    """A model call that failed, after any retries. `str()` describes it for users."""

    stage: str
    model: str | None
    fault: Fault
    outcome: Outcome

    def __str__(self) -> str:
        if self.outcome.status is CallStatus.CANCELLED:
            return f"a call of the {self.stage} had no answer within case_timeout, so raise that"
        cause = " ".join(filter(None, (self.outcome.error_type, self.outcome.error_code)))
        text = f"a call of the {self.stage} failed with {cause}: {likely_cause(self.outcome)}"
        return f"{text}; its retries are used up" if self.fault.is_transient else text


class EvaluationOutage(SafeToQuoteError):
    """Cases cannot be evaluated for now. This fails the run, so that it never becomes a score."""

    def __init__(self, message: str, call: FailedCall | None = None) -> None:
        super().__init__(message)
        if call is not None:
            self.error_code, self.__cause__ = call.outcome.error_code, call.outcome.cause


class LocalEvalReport(Struct, frozen=True, kw_only=True):
    """What a `LocalEvalSampler` knows about a case beyond its score. Other samplers give none."""

    failed_metrics: list[str] | None
    """`None` unless ADK marked the case as failed."""
    metrics_at_zero: list[str]
    """Those that failed with no partial credit, so that no other verdict can change the score."""
    skipped_metrics: int
    lacks_a_verdict: bool
    answers: Answers | None


class CaseScope(Batch):
    """The batch around one attempt at a case. Call the `record_` methods, and then `finish`."""

    def __init__(
        self,
        run: Run,
        case_id: str,
        *,
        every_metric: bool,
        answers: bool,
        reuse_verdicts: bool,
        head_start: int | None = None,
    ) -> None:
        super().__init__(bound_keys())
        self.case_id: Final = case_id
        self.needs_every_metric: Final = every_metric
        self.head_start: Final = head_start
        self.needs_answers: Final = answers
        self.may_reuse_verdicts: Final = reuse_verdicts
        self.secrets: Final = Secrets()
        """Those in the case's errors. They are hidden in all that leaves the case."""
        self._run = run
        self._spent = CallCounter()
        self._reused = CallCounter()
        self._errors: set[CaseError] = set()
        self._failed_call: FailedCall | None = None  # the first one
        self._used: set[Dependency] = set()
        self._failures: dict[Dependency, str] = {}  # each with its reason, earliest first
        self._undecided_metrics: set[str] = set()
        self._started_tool_calls: set[str] = set()
        self._failed_tool_calls: set[str] = set()
        self._good_tool_calls: set[str] = set()
        self._time_limit = 0.0
        self._agent_calls: list[Outcome] = []
        self._agent_tasks: set[asyncio.Task[Any]] = set()
        self._agent_error_message: str | None = None
        self._raised: list[tuple[BaseException, str | None]] = []  # each with its tool, if any
        self._why_incomplete = ""  # for the agent's first answer that was blocked or cut off
        self._reports: list[LocalEvalReport] = []  # A wrapping sampler may run the case many times.

    def record_call(self, stage: str, model: str | None, outcome: Outcome) -> None:
        self._spent.record_call(stage, model, outcome)
        if outcome.cause is not None:
            self.secrets.find_in_error(list(causes(outcome.cause)))
        if outcome.hit_added_cap:
            self.record_error(CaseError.CUT_OFF_BY_CAP)
        if stage in (AGENT_STAGE, ADVISOR_STAGE):
            self._agent_calls.append(outcome)
        if stage == AGENT_STAGE and on_asyncio() and (task := asyncio.current_task()):
            self._agent_tasks.add(task)
        if fault := fault_of(outcome):
            self._record_failed_call(FailedCall(stage, model, fault, outcome))
        elif outcome.cause is None:
            if stage == AGENT_STAGE:
                self._why_incomplete = self._why_incomplete or _why_incomplete(outcome)
        elif self.has_timed_out and model not in self._spent.answered_by:
            # The timeout interrupted a model that had never answered, which may be what hangs.
            self._record_failed_call(FailedCall(stage, model, Fault.SERVER_ERROR, outcome))

    def _record_failed_call(self, call: FailedCall) -> None:
        if self._failed_call is None:
            self._failed_call = call
            is_transient = call.fault.is_transient
            self.record_error(CaseError.PROVIDER_FAULT if is_transient else CaseError.CALL_FAILED)
        if call.fault.is_fatal:
            self._run.record_error(EvaluationOutage(str(call), call))

    def record_error(self, error: CaseError) -> None:
        """The case has met this error. `finish` picks one if there are several."""
        self._errors.add(error)

    def record_use(self, dependency: Dependency) -> None:
        """A dependency other than a model has worked."""
        self._used.add(dependency)

    def record_failure(self, dependency: Dependency, reason: str) -> None:
        """A dependency other than a model has failed. `reason` must not quote a server.

        Whether a metric's failure is an error depends on the other metrics' verdicts.
        """
        self._failures.setdefault(dependency, reason)
        if dependency.kind != "metric" and self._failed_call is None:
            self.record_error(CaseError.DEPENDENCY_FAILED)

    def record_undecided_metric(self, name: str) -> None:
        """Whatever status ADK gives this metric, its missing verdicts could have passed it."""
        self._undecided_metrics.add(name)

    def record_timeout(self, seconds: float) -> None:
        self._time_limit = seconds
        self.record_error(CaseError.TIMED_OUT)

    def record_tool_call(self, call: str) -> None:
        """A tool call starts. `call` is the digest of its name and arguments."""
        self._started_tool_calls.add(call)

    def record_tool_result(self, call: str, *, is_an_error: bool) -> None:
        (self._failed_tool_calls if is_an_error else self._good_tool_calls).add(call)

    def record_raised(self, error: BaseException, tool: str | None = None) -> None:
        """A tool or an agent has raised. Something further out may yet handle the exception."""
        self.secrets.find_in_error(list(causes(error)))
        self._raised.append((error, tool))
        if any(map(is_an_outage, causes(error))):
            self.record_outage()

    def record_outage(self) -> None:
        """Something that the agent's own code needs was down, whatever the agent asked of it."""
        self._failed_tool_calls.add(OUTAGE)

    def record_exception(self, exception: Exception) -> bool:
        """The sampler has raised. Return whether an error of the case explains the exception."""
        if _came_through_an_agent(exception):
            self.record_error(CaseError.AGENT_RAISED)
        return self._decide_error(score=None) not in (CaseError.NO_VERDICT, CaseError.BAD_SCORE)

    def record_agent_error_message(self, message: str) -> None:
        """Keep the text of what the agent raised, unless it is a server's: it may quote a key."""
        self.secrets.find_in_error(message)
        if self._failed_call is None and not self._failures:
            self._agent_error_message = truncate(mask(message))

    def record_reused_verdict(
        self, calls: int, tokens: int, models: tuple[str | None, ...]
    ) -> None:
        """The case has used a judge's saved verdict, whose vote had this cost and these models."""
        self._reused.calls += calls
        self._reused.tokens += tokens
        self._reused.answered_by.update(models)

    def record_local_eval(self, report: LocalEvalReport) -> None:
        """A `LocalEvalSampler` has evaluated the case."""
        self._reports.append(report)
        has_failed = not self._undecided_metrics.issuperset(report.metrics_at_zero)
        if self._has_an_unjudged_metric and not has_failed:
            self.record_error(CaseError.NO_VERDICT)

    @property
    def _has_an_unjudged_metric(self) -> bool:
        return any(each.kind == "metric" for each in self._failures)

    @property
    def has_timed_out(self) -> bool:
        return CaseError.TIMED_OUT in self._errors

    @property
    def is_abandoned(self) -> bool:
        """Whether the attempt has failed, so that its further model calls are refused.

        After a rejected request the case goes on, since the optimizer can learn from its data.
        """
        call = self._failed_call
        has_failed = call is not None and call.fault is not Fault.BAD_REQUEST
        return has_failed or self.has_timed_out

    def discard(self, error: Exception) -> None:
        super().discard(error)
        if not isinstance(error, BatchAbandoned):
            self._run.record_error(error)  # at once, so that no other case starts or waits

    def refusal(self) -> Exception | None:
        ending = self._run.ending
        # After a cancel, a case in flight may finish within the grace period.
        if self.is_abandoned or (ending is not None and ending.status is not RunStatus.CANCELLED):
            return super().refusal() or BatchAbandoned("this case will not be scored")
        return super().refusal()

    def finish(
        self, score: float | None, data: Any, steps: dict[str, list[Step]]
    ) -> tuple[CaseResult, FailedCall | None, Answers | None]:
        """Combine the sampler's score and data with all that was recorded."""
        error = self._decide_error(score)
        dependency = self._dependency_to_blame(error)
        failed_call = None if dependency else self._failed_call
        detail = f"{dependency} failed ({self._failures[dependency]})" if dependency else ""
        lacks_a_verdict = any(report.lacks_a_verdict for report in self._reports)
        unanswered = self._started_tool_calls - self._good_tool_calls if error else set()
        self.secrets.find_in_data(data)
        data, steps = self.secrets.hidden_in((data, steps))
        result = CaseResult(
            score=0.0 if error or score is None else float(score),
            data=data,
            error=error,
            detail=str(failed_call or detail),
            failed_model=failed_call.model if failed_call else None,
            failed_dependency=dependency,
            used=tuple(sorted(self._used - self._failures.keys())),
            failure=self._describe_failure(),
            lacks_a_verdict=lacks_a_verdict or self._has_an_unjudged_metric,
            had_a_tool_error=bool(self._failed_tool_calls - {OUTAGE}) and error is None,
            failed_tool_calls=tuple(sorted(self._failed_tool_calls | unanswered)),
            good_tool_calls=tuple(sorted(self._good_tool_calls)),
            time_limit=self._time_limit,
            skipped_metrics=sum(report.skipped_metrics for report in self._reports),
            calls=self._spent.calls,
            tokens=self._spent.tokens,
            agent_tokens=_total_tokens(self._agent_calls),
            reused_calls=self._reused.calls,
            reused_tokens=self._reused.tokens,
            answered_by=tuple(self._spent.answered_by | self._reused.answered_by),
            steps=steps,
        )
        return result, failed_call, self._answers()

    def _dependency_to_blame(self, error: CaseError | None) -> Dependency | None:
        """Return the first dependency to fail, unless a model call or another error came first."""
        if CaseError.DEPENDENCY_FAILED in self._errors:
            return next(each for each in self._failures if each.kind != "metric")
        return next(iter(self._failures), None) if error in (None, CaseError.NO_VERDICT) else None

    def _decide_error(self, score: float | None) -> CaseError | None:
        """Return the error that the case gets, or `None` if its score stands."""
        errors = self._errors.copy()
        if score is None or not math.isfinite(score):
            errors.add(CaseError.BAD_SCORE)
        elif self._why_incomplete and not (score > 0 and self._has_an_unjudged_metric):
            # A blocked or cut-off answer counts against the prompt, as does what follows from it.
            errors -= {CaseError.AGENT_RAISED, CaseError.NO_VERDICT}
        # A tool that awaits a cancelled task ends its agent's task, which nobody asked to cancel.
        # ADK takes that for the end of the turn.
        if any(task.cancelled() and not task.cancelling() for task in self._agent_tasks):
            errors.add(CaseError.AGENT_RAISED)
        return next((error for error in CaseError if error in errors), None)

    def _describe_failure(self) -> str:
        failures = [r.failed_metrics for r in self._reports if r.failed_metrics is not None]
        metrics = f"failed {', '.join(failures[-1])}" if failures and failures[-1] else ""
        return "; ".join(filter(None, (self._why_incomplete, metrics)))

    def _answers(self) -> Answers | None:
        if not self._reports or (answers := self._reports[-1].answers) is None:
            return None
        reused = bool(self._reused.calls or self._reused.answered_by)
        answers = structs.replace(answers, reused_a_verdict=reused)
        if (message := self._agent_error_message) is None:
            return answers
        error, tool = self._what_the_agent_raised()
        kind = None if error is None else type(error).__name__
        return structs.replace(answers, error_message=message, error_type=kind, error_tool=tool)

    def _what_the_agent_raised(self) -> tuple[BaseException | None, str | None]:
        """Return the last exception as it was first seen, before anything wrapped it."""
        chain = list(map(id, causes(self._raised[-1][0]))) if self._raised else []
        return next((each for each in self._raised if id(each[0]) in chain), (None, None))


def current_case() -> CaseScope | None:
    """Return the scope of the case that this task works for, if any."""
    return cast(CaseScope | None, inherited().case)


def without_secrets(value: T) -> T:
    """Hide in `value` the secrets in the errors of the case that this task works for."""
    return secrets_of_case().hidden_in(value)


def _total_tokens(calls: list[Outcome]) -> int | None:
    """Return `None` unless there were calls, and the provider reported a total for each."""
    is_known = calls and all(call.is_verified for call in calls)
    return sum(call.charged_tokens for call in calls) if is_known else None


def _why_incomplete(answer: Outcome) -> str:
    """Say why the model stopped short of a whole answer. The text is empty if it did not."""
    if "MAX_TOKENS" in (answer.finish_reason, answer.error_code):
        return "the answer was cut off at the model's limit on output tokens"
    if answer.error_code in _BLOCK_CODES:
        return f"the provider blocked the answer ({answer.error_code})"
    return f"the model gave no whole answer ({answer.error_code})" if answer.error_code else ""


def _came_through_an_agent(error: BaseException) -> bool:
    """Whether the traceback of the error, or of a cause, passes through ADK's agents or runner."""
    frames = (frame for each in causes(error) for frame, _ in traceback.walk_tb(each.__traceback__))
    modules = (str(frame.f_globals.get("__name__")) for frame in frames)
    return any(name.startswith(("google.adk.agents.", "google.adk.runners")) for name in modules)
