"""Fails a run whose evaluations cannot work."""

from __future__ import annotations

from typing import Any

from google.adk.agents import LlmAgent
from google.adk.optimization.data_types import UnstructuredSamplingResult
from google.adk.optimization.sampler import Sampler

from .._adk.metering.samplers import SamplerWrapper
from .._core.errors import Explained
from .._core.records import CallSettled
from .._core.values import CallStatus, ModelCallEvent


class EvaluationOutage(Explained):
    """A batch's scores are all 0, and not because of the prompt."""


class OutageGuard(SamplerWrapper[UnstructuredSamplingResult]):
    """ADK scores a failed example as 0, and the optimizer would go on against those zeros.

    It must also observe the root. The optimizers sample one batch at a time.
    """

    def __init__(self, inner: Sampler[UnstructuredSamplingResult]) -> None:
        super().__init__(inner)
        self._seen_seed = False
        self._calls: dict[str, list[ModelCallEvent]] = {}

    def observe(self, record: object) -> None:
        if isinstance(record, CallSettled):
            self._calls.setdefault(record.call.stage, []).append(record.call)

    async def sample_and_score(
        self,
        candidate: LlmAgent,
        example_set: Any = "validation",
        batch: list[str] | None = None,
        capture_full_eval_data: bool = False,
    ) -> UnstructuredSamplingResult:
        is_seed, self._seen_seed, self._calls = not self._seen_seed, True, {}
        capture = capture_full_eval_data or is_seed
        result = await self._inner.sample_and_score(candidate, example_set, batch, capture)
        for stage, calls in self._calls.items():
            if all(map(_failed, calls)):
                cause = " ".join(filter(None, (calls[-1].error_type, calls[-1].error_code)))
                raise EvaluationOutage(f"all {len(calls)} {stage} calls of a batch failed: {cause}")
        # Only the seed is held to this. A rewritten prompt can break the agent, and so earn its 0.
        if is_seed and not any(result.scores.values()) and not _has_a_verdict(result):
            raise EvaluationOutage(
                f"none of the seed's {len(result.scores)} cases could be evaluated: "
                "the agent or every metric raised an error"
            )
        return result


def _has_a_verdict(result: UnstructuredSamplingResult) -> bool:
    return any(
        metric["eval_status"] in ("PASSED", "FAILED")
        for case in (result.data or {}).values()
        for invocation in case["invocations"]
        for metric in invocation["eval_metric_results"]
    )


def _failed(call: ModelCallEvent) -> bool:
    # A blocked or cut-off answer carries an error code too, but it is the prompt's doing.
    answered = call.error_type is None and call.total_tokens is not None
    return call.status is not CallStatus.COMPLETED and not answered
