"""One governed run of ADK's `SimplePromptOptimizer`. The loop is ADK's; we watch its steps."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.optimization.data_types import UnstructuredSamplingResult
from google.adk.optimization.sampler import Sampler
from google.adk.optimization.simple_prompt_optimizer import SimplePromptOptimizer

from ..._runtime.supervisor import Supervisor
from ..metering.requests import own_copy
from ..seams.optimizers import SimpleParts, config_of
from .governed_sampler import GovernedSampler
from .governing import governed_model
from .job_hooks import SavedDraws, hooks_for


class SimpleDriver:
    def __init__(
        self,
        supervisor: Supervisor,
        optimizer: object,
        seed: LlmAgent,
        on_best: Callable[[LlmAgent], None],
    ) -> None:
        self._supervisor = supervisor
        self._seed = seed
        self._on_best = on_best
        self._job_hooks = hooks_for(supervisor.run)
        self._adk = SimpleParts(optimizer, own_copy(config_of(optimizer)))
        self._llm = governed_model(
            supervisor, self._adk.llm, "candidate_generation", for_a_job=bool(self._job_hooks)
        )
        self._has_no_proposal = False

    async def optimize(self, sampler: Sampler[UnstructuredSamplingResult]) -> Any:
        sampler = GovernedSampler(self._supervisor, sampler, keeps_late_scores=True)
        if self._job_hooks is not None:
            sampler = SavedDraws(sampler, self._job_hooks.saved)
        worker = self._adk.with_steps(self._propose, self._score, self._validate)
        return await SimplePromptOptimizer.optimize(worker, self._seed, sampler)

    async def _propose(self, best: LlmAgent, best_score: float) -> Any:
        self._on_best(best)

        async def ask(llm: BaseLlm) -> str:
            return await self._adk.propose(llm, best, best_score)

        if self._job_hooks is None:
            return await ask(self._llm)
        proposed = None
        if not self._job_hooks.search_is_over:
            current, seed = str(best.instruction), str(self._seed.instruction)
            proposed = await self._job_hooks.proposals.propose(
                self._llm, ask, current=current, seed=seed
            )
        self._has_no_proposal = proposed is None
        return proposed or best.instruction

    async def _score(self, *arguments: Any) -> Any:
        """The loop cannot skip a round. One with no proposal loses, without being evaluated."""
        return -math.inf if self._has_no_proposal else await self._adk.score(*arguments)

    async def _validate(self, best: LlmAgent, sampler: object) -> Any:
        self._on_best(best)
        return await self._adk.validate(best, sampler)
