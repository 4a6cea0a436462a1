"""Runs one case, and tells the provider's trouble from the case's own.

A 5xx or a timeout that outlasts its retries can be either. To find out, we run another case as a
control. Unless the same model answers that one, the provider is down, and the run fails with no
score given.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import cached_property
from typing import cast

import anyio
import anyio.lowlevel
from google.adk.agents import LlmAgent
from google.adk.workflow import BaseNode
from msgspec import Struct, structs

from ..._adk.evaluation.case import CaseResult, CaseTry
from ..._adk.metering.samplers import AnySampler
from ..._adk.metering.steps import StepLog
from ..._calls.retries import RetryPolicy
from ..._core.candidates import ExampleSet, Prompts, digest
from ..._runtime.inherited import inheriting
from ..._runtime.sampler_calls import sampler_call

# A control that has never run may not reach the model, or may have the same fault of its own.
_UNTRIED_CONTROLS = 10
_FAILED_CONTROLS_THAT_SHOW_AN_OUTAGE = 3
_RETRIES_OF_A_CONTROL = 2


class Wanted(Struct, frozen=True):
    """What is asked of a case beside its score."""

    data: bool = False
    """Whether the sampler is asked for its full data."""
    every_metric: bool = True
    """If not, it is judged only until one metric has failed it."""
    steps_of: Collection[str] = ()


class Case(Struct, frozen=True):
    candidate: BaseNode
    example_set: ExampleSet
    id: str
    wanted: Wanted
    batch_key: str
    """Stands for the candidate and the set, in the keys of saved work."""

    @property
    def key(self) -> str:
        return f"case:{self.batch_key}:{self.id!a}"


def batch_key(changes: Prompts, example_set: ExampleSet) -> str:
    """`changes` are from the seed. Saved work is found by this, so it must never change."""
    texts = [changes.prompt, changes.skills, *([changes.agents] if changes.agents else [])]
    return digest([texts, example_set])[:32]


class CaseRunner:
    def __init__(self, sampler: AnySampler, retries: RetryPolicy, *, reuse_verdicts: bool) -> None:
        self._sampler = sampler
        self._retries = retries
        self._run = retries.run
        self._reuse_verdicts = reuse_verdicts
        self._last_good: dict[str | None, Case] = {}  # by a model that answered it

    @cached_property
    def _checking_the_provider(self) -> anyio.Lock:
        """Built on the loop that runs the cases, which under trio may be another one."""
        return anyio.Lock()

    def note_good(self, case: Case, result: CaseResult) -> None:
        self._last_good.update(dict.fromkeys(result.answered_by, case))

    async def run(self, case: Case, others: Iterable[str]) -> CaseResult | None:
        """Return `None` if a stop may have spoiled the case. `others` are ids in its set."""
        this = CaseTry(self._run, case.id, may_reuse_verdicts=self._reuse_verdicts)
        result = await self._try(case, this)
        if this.outage and not await self._is_up(this.outage.call.model, case, others):
            self._run.record_error(this.outage)
        if result.error is None:
            self.note_good(case, result)
        return None if result.error and self._run.is_stopping else result

    async def _try(self, case: Case, this: CaseTry) -> CaseResult:
        score = data = None
        this.needs_every_metric = case.wanted.every_metric
        with sampler_call(this), sampler_call(StepLog(case.wanted.steps_of)) as log:
            try:
                answer = await self._sampler.sample_and_score(
                    cast(LlmAgent, case.candidate), case.example_set, [case.id], case.wanted.data
                )
            except Exception as error:
                this.record_error(error)
                if not this.has_gone_wrong:
                    raise
            else:
                score, data = answer.scores.get(case.id), answer.data
            # A sampler that swallowed its cancellation has made up a score.
            await anyio.lowlevel.checkpoint_if_cancelled()
        return structs.replace(this.result(score, data), steps=log.steps)

    async def _is_up(self, model: str | None, failed: Case, others: Iterable[str]) -> bool:
        impatient = self._retries.with_at_most(_RETRIES_OF_A_CONTROL)
        failures = 0
        async with self._checking_the_provider:
            for control in self._controls_for(model, failed, others):
                if self._run.is_stopping or failures == _FAILED_CONTROLS_THAT_SHOW_AN_OUTAGE:
                    break
                # No verdict is reused, so that it reaches the judge.
                this = CaseTry(self._run, control.id, may_reuse_verdicts=False)
                with inheriting(retry_policy=impatient):
                    await self._try(control, this)
                if this.outage is None and model in this.answered_by:
                    return True
                failures += this.outage is not None
        return False

    def _controls_for(self, model: str | None, failed: Case, others: Iterable[str]) -> list[Case]:
        if model in self._last_good:
            return [self._last_good[model]]
        # From the end of the set, since the cases beside this one are the likeliest to be like it.
        ids = [each for each in others if each != failed.id][::-1]
        return [structs.replace(failed, id=each) for each in ids[:_UNTRIED_CONTROLS]]
