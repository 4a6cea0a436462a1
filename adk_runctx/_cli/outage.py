"""Fails a run whose evaluations cannot reach their provider."""

from __future__ import annotations

from typing import Any

from google.adk.optimization.data_types import SamplingResultT
from google.adk.optimization.sampler import Sampler

from .._accounting.errors import Explained
from .._accounting.records import CallSettled
from .._accounting.values import CallStatus, ModelCallEvent
from .._adk.samplers import SamplerWrapper


class ProviderOutage(Explained):
    """Every call that one stage made for a batch failed."""


class OutageGuard(SamplerWrapper[SamplingResultT]):
    """ADK scores a failed example as 0, and the optimizer would go on against those zeros.

    It must also observe the root. The optimizers sample one batch at a time.
    """

    def __init__(self, inner: Sampler[SamplingResultT]) -> None:
        super().__init__(inner)
        self._calls: dict[str, list[ModelCallEvent]] = {}

    def observe(self, record: object) -> None:
        if isinstance(record, CallSettled):
            self._calls.setdefault(record.call.stage, []).append(record.call)

    async def sample_and_score(self, *args: Any, **kwargs: Any) -> SamplingResultT:
        self._calls = {}
        result = await self._inner.sample_and_score(*args, **kwargs)
        for stage, calls in self._calls.items():
            if all(map(_failed, calls)):
                cause = " ".join(filter(None, (calls[-1].error_type, calls[-1].error_code)))
                raise ProviderOutage(f"all {len(calls)} {stage} calls of a batch failed: {cause}")
        return result


def _failed(call: ModelCallEvent) -> bool:
    # A blocked or cut-off answer carries an error code too, but it is the prompt's doing.
    answered = call.error_type is None and call.total_tokens is not None
    return call.status is not CallStatus.COMPLETED and not answered
