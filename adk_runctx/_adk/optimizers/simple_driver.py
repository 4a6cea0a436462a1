"""Runs ADK's `SimplePromptOptimizer` under a run context."""

import math
from functools import partial
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.optimization.data_types import AgentWithScores, OptimizerResult
from google.adk.optimization.simple_prompt_optimizer import SimplePromptOptimizer

from ..._core.candidates import ExampleSet, Purpose
from ..metering.requests import private_copy
from ..metering.samplers import AnySampler, SamplerWrapper
from ..seams.optimizers import SimpleParts, config_of
from .governed_sampler import GovernedSampler
from .governing import GovernedRun, governed_model, supervisor_of, unscored_result
from .host import EvaluationReason, SearchHost, TextToRewrite, host_of


class _HostBatchSampler(SamplerWrapper[Any]):
    """Lets the host replace each random batch, so that a resumed job gets the same cases."""

    def __init__(self, inner: AnySampler, host: SearchHost) -> None:
        super().__init__(inner)
        self._host = host

    async def sample_and_score(  # type: ignore[override]
        self, agent: LlmAgent, example_set: ExampleSet, batch: list[str], **options: bool
    ) -> Any:
        batch = await self._host.draw(batch)
        return await self._inner.sample_and_score(agent, example_set, batch, **options)


class SimpleDriver:
    """One run of ADK's own loop, with its three steps wrapped: propose, score and validate.

    The run keeps the best agent so far, before each proposal and the final validation.
    """

    def __init__(self, run: GovernedRun, optimizer: object, seed: LlmAgent) -> None:
        self._run = run
        self._supervisor = supervisor = supervisor_of(run)
        self._seed = seed
        self._host = host = host_of(supervisor.run)
        config = private_copy(config_of(optimizer))
        self._adk_steps = SimpleParts(optimizer, config)
        llm, stage = self._adk_steps.llm, "candidate_generation"
        config.model_configuration = host.model_configuration(llm, config)
        self._llm = governed_model(
            supervisor, llm, stage, accepts_any_answer=host.accepts_any_answer
        )
        # Why the next batch is scored. It is `None` in a round that has no proposal.
        self._reason: EvaluationReason | None = EvaluationReason(Purpose.TRAINING)

    async def optimize(self, sampler: AnySampler) -> OptimizerResult[AgentWithScores]:
        sampler = GovernedSampler(self._supervisor, sampler, returns_scores_after_cancel=True)
        optimizer = self._adk_steps.with_steps(self._propose, self._score, self._validate)
        return await SimplePromptOptimizer.optimize(optimizer, self._seed, sampler)

    async def _propose(self, best: LlmAgent, best_score: float) -> object:
        """Return a new instruction or, if there is none, the best agent's unchanged."""
        self._run.keep(unscored_result(OptimizerResult, best))
        ask = partial(self._adk_steps.propose, best=best, best_score=best_score)
        to_rewrite, text = TextToRewrite(str(best.instruction), str(self._seed.instruction)), None
        if not self._host.should_end_search:
            text = await self._host.propose(self._llm, ask, to_rewrite)
        self._reason = None if text is None else EvaluationReason(Purpose.TRIAL, best)
        return best.instruction if text is None else text

    async def _score(self, agent: LlmAgent, sampler: AnySampler, ids: list[str]) -> Any:
        """Score an agent on a random batch.

        ADK's loop cannot skip a round, so one with no proposal gets the lowest score, unevaluated.
        """
        if self._reason is None:
            return -math.inf
        with self._host.evaluating(self._reason):
            score = await self._adk_steps.score(agent, _HostBatchSampler(sampler, self._host), ids)
        return score - handicap if (handicap := self._host.handicap(agent)) else score

    async def _validate(self, best: LlmAgent, sampler: AnySampler) -> Any:
        self._run.keep(unscored_result(OptimizerResult, best))
        with self._host.evaluating(EvaluationReason(Purpose.VALIDATION)):
            return await self._adk_steps.validate(best, sampler)
