"""Makes one attempt at one case, by calling the sampler with that case alone."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import anyio.lowlevel
from google.adk.agents import LlmAgent
from google.adk.workflow import BaseNode
from msgspec import Struct

from ..._adk.evaluation.case_scope import CaseError, CaseResult, CaseScope, FailedCall
from ..._adk.evaluation.watched_tree import watched_tree
from ..._adk.metering.samplers import AnySampler, local_evals_in
from ..._adk.metering.steps import StepLog
from ..._core.answers import Answers
from ..._core.candidates import ExampleSet
from ..._runtime.batch import BatchAbandoned
from ..._runtime.inherited import inheriting
from ..._runtime.run import Run
from ..._runtime.sampler_calls import sampler_call
from ..settings import Settings
from .case_timer import CaseTimer


class CaptureOptions(Struct, frozen=True):
    """What to collect from a case besides its score."""

    data: bool = False
    """Whether to ask the sampler for its full evaluation data."""
    every_metric: bool = True
    """If false, evaluation stops at the first metric that scores the case 0."""
    traced_agents: Mapping[str, str] = {}
    """The agents whose steps are logged, by name, each with its instruction template."""
    answers: bool = True
    """Whether to save the case's answers, tool calls and verdicts."""
    head_starts: Mapping[str, int] | None = None
    """If given, a judge's vote may end early. A case's head start is 1 for yes and -1 for no."""


class Case(Struct, frozen=True):
    """One example, to be run with one candidate."""

    candidate: BaseNode
    example_set: ExampleSet
    id: str
    capture: CaptureOptions
    batch_key: str
    """Identifies the candidate and the example set, in the keys of saved work."""


class CaseAttempt(NamedTuple):
    """A case and what came of running it. A replayed case has no `failed_call` or `answers`."""

    case: Case
    result: CaseResult
    failed_call: FailedCall | None = None
    answers: Answers | None = None


@dataclass(eq=False)
class CaseRunner:
    """Runs single cases, each in a `CaseScope` and under the case timeout.

    `on_slow` is called with the id and the seconds of a case that takes far longer than the others.
    """

    _sampler: AnySampler
    _run: Run
    _settings: Settings
    _on_slow: Callable[[str, float], object]

    def __post_init__(self) -> None:
        self.unfinished: list[str] = []
        """The ids of the cases in flight, and of those that a stop has cut off."""
        on_slow = self._on_slow if self._settings.progress else None
        self._timer = CaseTimer(self._settings.case_timeout, on_slow)
        # An adapted `LocalEvalSampler` watches the agent that it runs, which may be another.
        self._watches_candidate = not local_evals_in(self._sampler)

    async def run(self, case: Case, *, is_control: bool = False) -> CaseAttempt | None:
        """Attempt the case. Return `None` if it errored during a stop, which may be the cause.

        A control has to reach every judge, so it skips no metric and reuses no verdict.
        """
        head_starts = case.capture.head_starts
        scope = CaseScope(
            self._run,
            case.id,
            every_metric=case.capture.every_metric or is_control,
            answers=case.capture.answers and not is_control,
            reuse_verdicts=self._settings.reuse_verdicts and not is_control,
            head_start=None if head_starts is None else head_starts.get(case.id, 0),
        )
        step_log, score, data = StepLog(case.capture.traced_agents), None, None
        unfinished = [] if is_control else self.unfinished
        unfinished.append(case.id)
        async with self._timer.timing(scope):
            try:
                with (
                    sampler_call(scope),
                    inheriting(case=scope, batch_key=case.batch_key, step_log=step_log),
                ):
                    score, data = await self._sample(case, scope)
            except BatchAbandoned:
                if not scope.is_abandoned:
                    raise
        attempt = CaseAttempt(case, *scope.finish(score, data, step_log.steps))
        if attempt.result.error and self._run.is_stopping:
            return None
        unfinished.remove(case.id)
        return attempt

    async def _sample(self, case: Case, scope: CaseScope) -> tuple[float | None, Any]:
        """Return the sampler's score and data. Raise its exception unless the case explains it."""
        score = data = None
        candidate = watched_tree(case.candidate) if self._watches_candidate else case.candidate
        try:
            answer = await self._sampler.sample_and_score(
                cast(LlmAgent, candidate), case.example_set, [case.id], case.capture.data
            )
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) is None or task.cancelling():
                raise
            # Nobody cancelled this task, so the agent must have awaited a cancelled one.
            scope.record_error(CaseError.AGENT_RAISED)
        except Exception as error:
            if not scope.record_exception(error):
                raise
        else:
            score, data = answer.scores.get(case.id), answer.data
        # A sampler that swallowed its cancellation has made up a score.
        await anyio.lowlevel.checkpoint_if_cancelled()
        return score, data
