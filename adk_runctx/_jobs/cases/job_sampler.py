"""The sampler that a job hands to an optimizer."""

from collections.abc import Awaitable, Callable

from google.adk.agents import LlmAgent
from google.adk.optimization.data_types import UnstructuredSamplingResult

from ..._adk.evaluation.case_scope import CaseResult
from ..._adk.metering.samplers import AnySampler, SamplerWrapper, ids_in
from ..._core.candidates import ExampleSet

# Takes the arguments of `sample_and_score`, and returns each case's result by its id.
ScoreCases = Callable[[LlmAgent, ExampleSet, list[str], bool], Awaitable[dict[str, CaseResult]]]


class JobSampler(SamplerWrapper[UnstructuredSamplingResult]):
    """Has the ids and attributes of the user's sampler, `inner`, but runs cases with `score`."""

    def __init__(self, inner: AnySampler, score: ScoreCases) -> None:
        super().__init__(inner)
        self._score = score

    async def sample_and_score(
        self,
        candidate: LlmAgent,
        example_set: ExampleSet = "validation",
        batch: list[str] | None = None,
        capture_full_eval_data: bool = False,
    ) -> UnstructuredSamplingResult:
        ids = list(dict.fromkeys(ids_in(self, example_set) if batch is None else batch))
        results = await self._score(candidate, example_set, ids, capture_full_eval_data)
        data = [result.data for result in results.values() if result.data is not None]
        return UnstructuredSamplingResult.model_construct(
            scores={case_id: result.score for case_id, result in results.items()},
            data={key: value for each in data for key, value in each.items()} if data else None,
        )
