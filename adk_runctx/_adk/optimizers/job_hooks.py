"""How a job steers a built-in optimizer. Outside a job there are no hooks, and it acts as ADK's."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.optimization.data_types import UnstructuredSamplingResult
from google.adk.optimization.sampler import Sampler

from ..._runtime.inherited import inherited
from ..._runtime.run import Run
from ..._runtime.saved import Occurrences, SavedWork
from ..metering.samplers import SamplerWrapper
from .proposals import Proposals

FIRST_DRAW = Occurrences().next("draw")


@dataclass
class JobHooks:
    run: Run
    saved: SavedWork
    is_replaying: bool
    """Whether there is saved work. A checkpoint would then skip what the replay counts on."""
    scores_are_pass_or_fail: bool
    proposals: Proposals = field(init=False)
    found_a_perfect_candidate: bool = False
    is_scoring_a_minibatch: bool = False
    """With few cases, a minibatch can have the same ids as the validation set."""
    kept_result: Any = None
    """The optimizer's partial result, for a way out on which no stop error carries it."""

    def __post_init__(self) -> None:
        self.proposals = Proposals(self.saved)

    def note_validation(self, scores: Iterable[float]) -> None:
        if self.scores_are_pass_or_fail and all(score == 1 for score in scores):
            self.found_a_perfect_candidate = True

    @property
    def search_is_over(self) -> bool:
        return self.found_a_perfect_candidate or self.proposals.have_dried_up


def hooks_for(run: Run) -> JobHooks | None:
    """A run that a job's sampler or agent starts inherits the job's hooks, but is not the job."""
    hooks: JobHooks | None = inherited().job_hooks
    return hooks if hooks is not None and hooks.run is run else None


class SavedDraws(SamplerWrapper[UnstructuredSamplingResult]):
    """Simple draws its batches at random. This saves each draw, and repeats it in a replay."""

    def __init__(self, inner: Sampler[UnstructuredSamplingResult], saved: SavedWork) -> None:
        super().__init__(inner)
        self._saved = saved
        self._occurrences = Occurrences()

    async def sample_and_score(
        self,
        candidate: LlmAgent,
        example_set: Any = "validation",
        batch: list[str] | None = None,
        capture_full_eval_data: bool = False,
    ) -> UnstructuredSamplingResult:
        if batch is not None:
            key = self._occurrences.next("draw")
            if self._saved.get(key) is None:
                await self._saved.put(key, batch)
            batch = self._saved.get(key)
        return await self._inner.sample_and_score(
            candidate, example_set, batch, capture_full_eval_data
        )
