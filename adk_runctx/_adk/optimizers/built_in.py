"""ADK's three optimizers, each taking a run context."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.optimization import gepa_root_agent_optimizer as adk_root
from google.adk.optimization import gepa_root_agent_prompt_optimizer as adk_prompt
from google.adk.optimization import simple_prompt_optimizer as adk_simple
from google.adk.optimization.data_types import (
    AgentWithScores,
    OptimizerResult,
    UnstructuredSamplingResult,
)
from google.adk.optimization.sampler import Sampler

from ..._core.errors import OptimizationStopped
from ..._core.values import OptimizerCapabilities
from ..._runtime.context import OptimizationRunContext
from ..._runtime.loops import stagger_across_loop_turns
from ..metering.requests import private_copy
from ..seams.gepa import GepaParts, GepaRootParts
from ..seams.optimizers import adopt_model, config_of
from .gepa_driver import GepaDriver
from .governing import GovernedRun, govern, supervisor_of
from .simple_driver import SimpleDriver

R = TypeVar("R", bound=OptimizerResult[Any])

_CAPABILITIES = OptimizerCapabilities(
    accepts_run_context=True,
    optimizer_calls_observable=True,
    logical_call_limit_enforced=True,
    reported_token_limit_enforced=True,
    cooperative_cancellation=True,
)


class _Governable:
    @property
    def capabilities(self) -> OptimizerCapabilities:
        """What this optimizer does with a run context."""
        return _CAPABILITIES


class SimplePromptOptimizer(_Governable, adk_simple.SimplePromptOptimizer):
    """ADK's `SimplePromptOptimizer`, which can also run in a job or under a run context.

    Args:
        config: ADK's own config for it.
        model: A model to write the proposals, in place of the one that `config` names.
    """

    def __init__(
        self, config: adk_simple.SimplePromptOptimizerConfig, *, model: BaseLlm | None = None
    ) -> None:
        if model is None:
            super().__init__(config)
        else:
            adopt_model(self, config, model)

    async def optimize(
        self,
        initial_agent: LlmAgent,
        sampler: Sampler[UnstructuredSamplingResult],
        *,
        run_context: OptimizationRunContext | None = None,
    ) -> OptimizerResult[AgentWithScores]:
        """Search for a better prompt for `initial_agent`, as scored by `sampler`.

        `run_context` limits, records and cancels the run, and a stop raises an
        `OptimizationStopped`. Without one, this is ADK's own method.
        """
        if run_context is None:
            return await super().optimize(initial_agent, sampler)

        async def body(run: GovernedRun) -> Any:
            def keep(best: LlmAgent) -> None:
                run.keep(_unscored(OptimizerResult, best))

            return await SimpleDriver(supervisor_of(run), self, initial_agent, keep).optimize(
                sampler
            )

        return await _govern_from(OptimizerResult, initial_agent, run_context, body)


class GEPARootAgentPromptOptimizer(_Governable, adk_prompt.GEPARootAgentPromptOptimizer):
    """ADK's `GEPARootAgentPromptOptimizer`, which can also run in a job or under a run context.

    Args:
        config: ADK's own config for it.
        model: A model to write the proposals, in place of the one that `config` names.
    """

    def __init__(
        self, config: adk_prompt.GEPARootAgentPromptOptimizerConfig, *, model: BaseLlm | None = None
    ) -> None:
        if model is None:
            super().__init__(config)
        else:
            adopt_model(self, config, model)

    async def optimize(
        self,
        initial_agent: LlmAgent,
        sampler: Sampler[UnstructuredSamplingResult],
        *,
        run_context: OptimizationRunContext | None = None,
    ) -> adk_prompt.GEPARootAgentPromptOptimizerResult:
        """Search for a better prompt for `initial_agent`, as scored by `sampler`.

        `run_context` limits, records and cancels the run, and a stop raises an
        `OptimizationStopped`. Without one, this is ADK's own method.
        """
        if run_context is None:
            return await super().optimize(initial_agent, sampler)
        result_type = adk_prompt.GEPARootAgentPromptOptimizerResult
        return await _gepa(self, GepaParts, result_type, initial_agent, sampler, run_context)


class GEPARootAgentOptimizer(_Governable, adk_root.GEPARootAgentOptimizer):
    """ADK's `GEPARootAgentOptimizer`, which can also run in a job or under a run context.

    Args:
        config: ADK's own config for it.
        model: A model to write the proposals, in place of the one that `config` names.
    """

    def __init__(
        self, config: adk_root.GEPARootAgentOptimizerConfig, *, model: BaseLlm | None = None
    ) -> None:
        if model is None:
            super().__init__(config)
        else:
            adopt_model(self, config, model)

    async def optimize(
        self,
        initial_agent: LlmAgent,
        sampler: Sampler[UnstructuredSamplingResult],
        *,
        run_context: OptimizationRunContext | None = None,
    ) -> adk_root.GEPARootAgentOptimizerResult:
        """Search for a better prompt for `initial_agent`, as scored by `sampler`.

        `run_context` limits, records and cancels the run, and a stop raises an
        `OptimizationStopped`. Without one, this is ADK's own method.
        """
        if run_context is None:
            return await super().optimize(initial_agent, sampler)
        parts, result_type = GepaRootParts, adk_root.GEPARootAgentOptimizerResult
        return await _gepa(self, parts, result_type, initial_agent, sampler, run_context)


async def _gepa(
    optimizer: object,
    parts: type[GepaParts],
    result_type: type[R],
    agent: LlmAgent,
    sampler: Sampler[UnstructuredSamplingResult],
    context: OptimizationRunContext,
) -> R:
    async def body(run: GovernedRun) -> R:
        await stagger_across_loop_turns()  # Setting up and starting a thread block the loop.
        await supervisor_of(run).before_operation()
        config = private_copy(config_of(optimizer))
        return await GepaDriver(run, parts(optimizer), config, agent, result_type).optimize(sampler)

    return await _govern_from(result_type, agent, context, body)


async def _govern_from(
    result_type: type[R],
    agent: LlmAgent,
    context: OptimizationRunContext,
    body: Callable[[GovernedRun], Awaitable[R]],
) -> R:
    """`govern`, with the initial agent as the partial result until there is a better one."""

    async def keeping(run: GovernedRun) -> R:
        run.keep(_unscored(result_type, agent))
        result = await body(run)
        run.keep(result)
        return result

    try:
        return await govern(context, keeping)
    except OptimizationStopped as stop:
        if stop.partial_result is None:  # cancelled before the body could start
            stop.partial_result = _unscored(result_type, agent)
        raise


def _unscored(result_type: type[R], agent: LlmAgent) -> R:
    # Not validated: this must not fail, even for a run that is about to fail on a bad agent.
    best = AgentWithScores.model_construct(optimized_agent=agent, overall_score=None)
    return result_type.model_construct(optimized_agents=[best])
