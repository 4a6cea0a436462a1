"""One try of one case: what its model calls did, and what came of it."""

from __future__ import annotations

import asyncio
import math
import traceback
from enum import StrEnum
from typing import Any, NamedTuple

from msgspec import Struct, structs, to_builtins

from ..._budgets.root import bound_keys
from ..._core.answers import Answers
from ..._core.errors import SafeToQuoteError, causes
from ..._core.faults import Fault, fault_of, likely_cause
from ..._core.outcome import Outcome
from ..._core.values import CallStatus, RunStatus
from ..._runtime.batch import Batch, BatchAbandoned
from ..._runtime.inherited import inherited
from ..._runtime.loops import on_asyncio
from ..._runtime.run import Run
from ..metering.agents import ADVISOR_STAGE, AGENT_STAGE
from ..metering.steps import Step

_BLOCKS = {"SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "IMAGE_SAFETY"}


class CaseError(StrEnum):
    """Why a case has no true score. It is saved as 0."""

    CALL_FAILED = "call_failed"
    NO_VERDICT = "no_verdict"
    PROVIDER_FAULT = "provider_fault"
    AGENT_RAISED = "agent_raised"
    BAD_SCORE = "bad_score"
    CUT_OFF_BY_CAP = "cut_off_by_cap"
    TIMED_OUT = "timed_out"
    SIMULATED_USER_FAILED = "simulated_user_failed"

    @property
    def description(self) -> str:
        return {
            CaseError.NO_VERDICT: "no metric gave a verdict, as when a judge cannot be understood",
            CaseError.CUT_OFF_BY_CAP: "an answer was cut off at our cap, so raise output_cap",
            CaseError.TIMED_OUT: "a case ran past case_timeout, so raise that or find what hangs",
            CaseError.SIMULATED_USER_FAILED: "the simulated user gave no message",
            CaseError.AGENT_RAISED: "the agent raised an error, so check its tools and callbacks",
            CaseError.BAD_SCORE: "the sampler gave no score, or one that is not finite",
        }.get(self, "a model call failed")


class CaseResult(Struct, frozen=True, kw_only=True):
    score: float = 0.0
    data: Any = None
    """The sampler's `data` for this case alone."""
    error: CaseError | None = None
    detail: str = ""
    """Of a failed call: its stage, error type and code. Never a provider's own words."""
    failed_model: str | None = None
    """The model of that call."""
    failure: str = ""
    """The metrics that failed, and a block or a cut-off, in words that quote no answer."""
    lacks_a_verdict: bool = False
    """Whether at least one metric gave none."""
    skipped_metrics: int = 0
    """How many were not judged, since another had failed the case."""
    calls: int = 0
    tokens: int = 0
    agent_tokens: int | None = None
    """Of the agent and its advisors alone. `None` unless each of their calls reported a total."""
    reused_calls: int = 0
    """What the verdicts that it reused would have cost."""
    reused_tokens: int = 0
    answered_by: tuple[str | None, ...] = ()
    """The models that it is known to reach."""
    steps: dict[str, list[Step]] = {}
    """Each agent that took part. A target's steps are listed if the case's data was asked for."""
    occurrence: int = 1
    """The number at the end of its key in the saved work."""

    def as_saved(self) -> dict[str, Any]:
        """The sampler's data may hold anything, and is left as it is."""
        fields = structs.asdict(self) | {"steps": to_builtins(self.steps)}
        del fields["occurrence"]
        return fields

    @property
    def cause(self) -> str:
        """Why it errored, in words."""
        return self.detail or (self.error.description if self.error else "")

    @property
    def why_it_failed(self) -> str:
        return self.cause if self.error else self.failure


class FailedCall(NamedTuple):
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
    """Cases cannot be evaluated for now. That must never become a score."""

    def __init__(self, message: str, call: FailedCall | None = None) -> None:
        super().__init__(message)
        if call is not None:
            self.error_code, self.__cause__ = call.outcome.error_code, call.outcome.cause


class CountingBatch(Batch):
    """Adds up the model calls that are made inside it."""

    def __init__(self) -> None:
        super().__init__(bound_keys())
        self.calls = 0
        self.tokens = 0
        self.was_cut_off_by_us = False
        self.answered_by: set[str | None] = set()
        self.failed_call: FailedCall | None = None
        """The first that failed for good."""

    def record_call(self, stage: str, model: str | None, outcome: Outcome) -> None:
        self.calls += 1
        self.tokens += outcome.charged_tokens
        self.was_cut_off_by_us |= outcome.was_cut_off_by_us
        if fault := fault_of(outcome):
            self.failed_call = self.failed_call or FailedCall(stage, model, fault, outcome)
        elif outcome.cause is None:
            self.answered_by.add(model)


class CaseScope(CountingBatch):
    """The batch around one case. It hears what the sampler would swallow."""

    def __init__(self, run: Run, case_id: str, *, may_reuse_verdicts: bool) -> None:
        super().__init__()
        self.case_id = case_id
        self.may_reuse_verdicts = may_reuse_verdicts
        self.reused_calls = self.reused_tokens = 0
        self.reused_models: set[str | None] = set()
        self.needs_every_metric = True
        self.needs_answers = False
        self.has_timed_out = False
        # Only a `LocalEvalSampler` lets us see these eight.
        self.answers: Answers | None = None
        self.agents_error: str | None = None
        self.failed_metrics: list[str] = []
        self.simulated_user_failed = False
        self.skipped_metrics = 0
        self.agent_raised = False
        self.has_no_verdict = False
        self.lacks_a_verdict = False
        self._run = run
        self._agents_calls: list[Outcome] = []
        self._agents_tasks: set[asyncio.Task[Any]] = set()
        self._waits: list[None] = []  # A list, as any thread may add to it.
        self._why_unfinished = ""

    def record_call(self, stage: str, model: str | None, outcome: Outcome) -> None:
        super().record_call(stage, model, outcome)
        if stage in (AGENT_STAGE, ADVISOR_STAGE):
            self._agents_calls.append(outcome)
        if stage == AGENT_STAGE and on_asyncio() and (task := asyncio.current_task()):
            self._agents_tasks.add(task)
        if fault := fault_of(outcome):
            if fault.is_fatal:
                call = FailedCall(stage, model, fault, outcome)
                self._run.record_error(EvaluationOutage(str(call), call))
        elif outcome.cause is None:
            if stage == AGENT_STAGE:
                self._why_unfinished = self._why_unfinished or _why_unfinished(outcome)
        elif self.has_timed_out and model not in self.answered_by:  # The model may be what hangs.
            silent = FailedCall(stage, model, Fault.SERVER_ERROR, outcome)
            self.failed_call = self.failed_call or silent

    def wait_began(self) -> None:
        self._waits.append(None)

    def wait_ended(self) -> None:
        self._waits.pop()

    @property
    def is_kept_waiting(self) -> bool:
        """Whether it waits for the job: for a retry, a turn, room, or another case's vote."""
        return bool(self._waits)

    @property
    def is_given_up(self) -> bool:
        """Whether its further calls are refused. After a rejection it goes on, for its data."""
        call = self.failed_call
        return self.has_timed_out or (call is not None and call.fault is not Fault.BAD_REQUEST)

    def discard(self, fault: Exception) -> None:
        super().discard(fault)
        if not isinstance(fault, BatchAbandoned):
            self._run.record_error(fault)  # at once, so that no other case starts or waits

    def refusal(self) -> Exception | None:
        ending = self._run.ending
        # After a cancel, a case in flight may finish within the grace.
        if self.is_given_up or (ending is not None and ending.status is not RunStatus.CANCELLED):
            return super().refusal() or BatchAbandoned("this case will not be scored")
        return super().refusal()

    def result(self, score: float | None, data: Any) -> CaseResult:
        """Put the sampler's answer together with what happened on the way to it."""
        error, calls = self._error(score), self._agents_calls
        failed = self.failed_metrics and f"failed {', '.join(self.failed_metrics)}"
        is_known = calls and all(call.is_verified for call in calls)
        return CaseResult(
            score=0.0 if error or score is None else float(score),
            data=data,
            error=error,
            detail=str(self.failed_call or ""),
            failed_model=self.failed_call.model if self.failed_call else None,
            failure="; ".join(each for each in (self._why_unfinished, failed) if each),
            lacks_a_verdict=self.lacks_a_verdict,
            skipped_metrics=self.skipped_metrics,
            calls=self.calls,
            tokens=self.tokens,
            agent_tokens=sum(call.charged_tokens for call in calls) if is_known else None,
            reused_calls=self.reused_calls,
            reused_tokens=self.reused_tokens,
            answered_by=tuple(self.answered_by | self.reused_models),
        )

    def record_error(self, error: Exception) -> None:
        """The sampler has raised this."""
        self.agent_raised |= _came_through_an_agent(error)

    @property
    def has_gone_wrong(self) -> bool:
        """If so, an error that the sampler raises is this case's own, and not the sampler's."""
        return self._error_whatever_the_score() is not None or self.agent_raised

    def _error_whatever_the_score(self) -> CaseError | None:
        if self.has_timed_out:
            return CaseError.TIMED_OUT
        if call := self.failed_call:
            return CaseError.PROVIDER_FAULT if call.fault.is_transient else CaseError.CALL_FAILED
        if self.was_cut_off_by_us:
            return CaseError.CUT_OFF_BY_CAP
        if self.simulated_user_failed:
            return CaseError.SIMULATED_USER_FAILED
        # A tool that awaits a cancelled task ends its agent's task, which nobody asked to cancel.
        # ADK takes that for the end of the turn.
        if any(task.cancelled() and not task.cancelling() for task in self._agents_tasks):
            return CaseError.AGENT_RAISED
        return None

    def _error(self, score: float | None) -> CaseError | None:
        if error := self._error_whatever_the_score():
            return error
        is_a_score = score is not None and math.isfinite(score)
        if is_a_score and self._why_unfinished:  # That is the prompt's doing.
            return None
        if self.agent_raised:
            return CaseError.AGENT_RAISED
        if self.has_no_verdict:
            return CaseError.NO_VERDICT
        return None if is_a_score else CaseError.BAD_SCORE


def current_case() -> CaseScope | None:
    return next((b for b in reversed(inherited().batches) if isinstance(b, CaseScope)), None)


def _why_unfinished(answered: Outcome) -> str:
    if "MAX_TOKENS" in (answered.finish_reason, answered.error_code):
        return "the answer was cut off at the model's limit on output tokens"
    if answered.error_code in _BLOCKS:
        return f"the provider blocked the answer ({answered.error_code})"
    return f"the model gave no whole answer ({answered.error_code})" if answered.error_code else ""


def _came_through_an_agent(error: BaseException) -> bool:
    frames = (frame for each in causes(error) for frame, _ in traceback.walk_tb(each.__traceback__))
    modules = (str(frame.f_globals.get("__name__")) for frame in frames)
    return any(name.startswith(("google.adk.agents.", "google.adk.runners")) for name in modules)
