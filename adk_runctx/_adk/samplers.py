"""Samplers that wrap another, and `metered_sampler`."""

from __future__ import annotations

from typing import Any

from google.adk.agents import LlmAgent
from google.adk.optimization.data_types import SamplingResultT
from google.adk.optimization.sampler import Sampler

from .._accounting import batch
from .agents import metered_tree
from .local_eval import is_local_eval, with_metered_evaluation


class SamplerWrapper(Sampler[SamplingResultT]):
    """Passes on everything but `sample_and_score`."""

    def __init__(self, inner: Sampler[SamplingResultT]) -> None:
        self._inner = inner

    def get_train_example_ids(self) -> list[str]:
        return self._inner.get_train_example_ids()

    def get_validation_example_ids(self) -> list[str]:
        return self._inner.get_validation_example_ids()

    def __getattr__(self, name: str) -> Any:
        return getattr(super().__getattribute__("_inner"), name)


def needs_asyncio(sampler: object) -> bool:
    while isinstance(sampler, SamplerWrapper):
        sampler = sampler._inner
    return is_local_eval(sampler)


class _MeteredSampler(SamplerWrapper[SamplingResultT]):
    async def sample_and_score(
        self, candidate: LlmAgent, *args: Any, **kwargs: Any
    ) -> SamplingResultT:
        with batch.sampler_call():
            return await self._inner.sample_and_score(metered_tree(candidate), *args, **kwargs)


def metered_sampler(sampler: Sampler[SamplingResultT]) -> Sampler[SamplingResultT]:
    """Return a sampler whose model calls charge the bound root.

    It meters the candidate's agent tree and, around a `LocalEvalSampler`, the judges and
    simulated users. If the root refuses any call of a batch, the whole batch raises
    `RootBudgetExceeded`, even if `sampler` swallowed the refusal.
    """
    if not callable(getattr(sampler, "sample_and_score", None)):
        raise TypeError(f"expected a Sampler; got {type(sampler).__name__}")
    return _MeteredSampler(with_metered_evaluation(sampler) if is_local_eval(sampler) else sampler)
