"""The sampler that a job hands to an optimizer."""

from collections.abc import Awaitable, Callable
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.optimization.data_types import UnstructuredSamplingResult

from ..._adk.evaluation.case_scope import CaseResult
from ..._adk.metering.samplers import AnySampler, SamplerWrapper, ids_in
from ..._adk.optimizers.examples import NO_EXAMPLES, Examples
from ..._core.candidates import ExampleSet

# Takes the arguments of `sample_and_score`, and returns each case's result by its id.
ScoreCases = Callable[[LlmAgent, ExampleSet, list[str], bool], Awaitable[dict[str, CaseResult]]]


class JobSampler(SamplerWrapper[UnstructuredSamplingResult]):
    """Has the ids and attributes of the user's sampler, `inner`, but runs cases with `score`.

    It hides the cases that `examples` has withdrawn, from training only while the job `is_quoting`.
    """

    def __init__(
        self,
        inner: AnySampler,
        score: ScoreCases,
        examples: Examples = NO_EXAMPLES,
        is_quoting: Callable[[], bool] = bool,
    ) -> None:
        super().__init__(inner)
        self._score = score
        self._examples = examples
        self._is_quoting = is_quoting

    def get_train_example_ids(self) -> list[str]:
        ids = self._inner.get_train_example_ids()
        return self._examples.without(ids) if self._is_quoting() else ids

    def get_validation_example_ids(self) -> list[str]:
        return self._examples.without(self._inner.get_validation_example_ids())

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
        by_id = {key: value for each in data for key, value in each.items() if key in results}
        return UnstructuredSamplingResult.model_construct(
            scores={case_id: result.score for case_id, result in results.items()},
            data=_merged(data) | by_id if data else None,
        )


def _merged(values: list[Any]) -> Any:
    """Combine the data of single cases into that of their batch, and lose none of it.

    Dicts are merged by key, and lists are joined. Other values are listed, unless all are equal.
    """
    first = values[0]
    if len(values) == 1:
        return first
    if all(isinstance(each, dict) for each in values):
        by_key: dict[Any, list[Any]] = {}
        for key, value in (item for each in values for item in each.items()):
            by_key.setdefault(key, []).append(value)
        return {key: _merged(found) for key, found in by_key.items()}
    if all(isinstance(each, list) for each in values):
        return [item for each in values for item in each]
    is_plain = all(isinstance(each, str | int | float | None) for each in values)
    return first if is_plain and len(set(values)) == 1 else values
