"""Runs one try of one case, and keeps its time."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import anyio
import anyio.lowlevel
from google.adk.agents import LlmAgent
from google.adk.workflow import BaseNode
from msgspec import Struct, structs

from ..._adk.evaluation.case_scope import CaseResult, CaseScope, FailedCall
from ..._adk.metering.samplers import AnySampler
from ..._adk.metering.steps import StepLog
from ..._core.answers import Answers
from ..._core.candidates import ExampleSet, case_key
from ..._runtime.batch import BatchAbandoned
from ..._runtime.run import Run
from ..._runtime.sampler_calls import sampler_call
from ..settings import Settings
from .case_timer import CaseTimer


class CaptureOptions(Struct, frozen=True):
    """What is asked of a case beside its score."""

    data: bool = False
    """Whether the sampler is asked for its full data."""
    every_metric: bool = True
    """If not, it is judged only until one metric has failed it."""
    steps_of: Mapping[str, str] = {}
    """The agents whose steps are noted, each with its instruction as it is written."""
    answers: bool = True
    """Whether what is behind its score is saved."""


class Case(Struct, frozen=True):
    candidate: BaseNode
    example_set: ExampleSet
    id: str
    wanted: CaptureOptions
    batch_key: str
    """Stands for the candidate and the set, in the keys of saved work."""

    @property
    def key(self) -> str:
        return case_key(self.batch_key, self.id)


class CaseAttempt(NamedTuple):
    case: Case
    result: CaseResult
    failed_call: FailedCall | None = None
    answers: Answers | None = None


class CaseRunner:
    """`on_slow` gets the id and the seconds of a case that takes far longer than the others."""

    def __init__(
        self,
        sampler: AnySampler,
        run: Run,
        settings: Settings,
        on_slow: Callable[[str, float], object],
    ) -> None:
        self.unfinished: list[str] = []
        """The ids of the cases in flight, and of those that a stop has cut off."""
        self._sampler = sampler
        self._run = run
        self._reuse_verdicts = settings.reuse_verdicts
        self._timer = CaseTimer(settings.case_timeout, on_slow if settings.progress else None)

    async def run(self, case: Case, *, is_a_control: bool = False) -> CaseAttempt | None:
        """Return `None` if a stop may have spoiled the case. A control asks every judge anew."""
        may_reuse = self._reuse_verdicts and not is_a_control
        this = CaseScope(self._run, case.id, may_reuse_verdicts=may_reuse)
        this.needs_every_metric = case.wanted.every_metric or is_a_control
        this.needs_answers = case.wanted.answers and not is_a_control
        log, score, data = StepLog(case.wanted.steps_of), None, None
        unfinished = [] if is_a_control else self.unfinished
        unfinished.append(case.id)
        async with self._timer.timing(this):
            try:
                with sampler_call(this), sampler_call(log):
                    score, data = await self._sample(case, this)
            except BatchAbandoned:
                if not this.is_given_up:
                    raise
        result = structs.replace(this.result(score, data), steps=log.steps)
        if result.error and self._run.is_stopping:
            return None
        unfinished.remove(case.id)
        return CaseAttempt(case, result, this.failed_call, this.answers)

    async def _sample(self, case: Case, this: CaseScope) -> tuple[float | None, Any]:
        score = data = None
        try:
            answer = await self._sampler.sample_and_score(
                cast(LlmAgent, case.candidate), case.example_set, [case.id], case.wanted.data
            )
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) is None or task.cancelling():
                raise
            this.agent_raised = True  # Nobody cancelled us: it has awaited a cancelled task.
        except Exception as error:
            this.record_error(error)
            if not this.has_gone_wrong:
                raise
        else:
            score, data = answer.scores.get(case.id), answer.data
        # A sampler that swallowed its cancellation has made up a score.
        await anyio.lowlevel.checkpoint_if_cancelled()
        return score, data
