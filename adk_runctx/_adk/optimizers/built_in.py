"""ADK's three optimizers, each taking a run context."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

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
from ..seams.gepa import GepaParts, GepaRootParts
from ..seams.optimizers import init_with_model
from .gepa_driver import GepaDriver
from .governing import GovernedRun, govern, supervisor_of, unscored_result
from .simple_driver import SimpleDriver

R = TypeVar("R", bound=OptimizerResult[Any])


class _RunContextMixin:
    """What the three optimizers add to ADK's classes, apart from `optimize`."""

    def __init__(self, config: Any, *, model: BaseLlm | None) -> None:
        if model is None:
            super().__init__(config)  # type: ignore[call-arg]  # ADK's class is next in the MRO.
        else:
            init_with_model(self, config, model)

    @property
    def capabilities(self) -> OptimizerCapabilities:
        """What this optimizer does with a run context."""
        return OptimizerCapabilities(
            accepts_run_context=True,
            optimizer_calls_observable=True,
            logical_call_limit_enforced=True,
            reported_token_limit_enforced=True,
            cooperative_cancellation=True,
        )


class SimplePromptOptimizer(_RunContextMixin, adk_simple.SimplePromptOptimizer):
    """ADK's `SimplePromptOptimizer`, which can also run in a job or under a run context.

    Args:
        config: ADK's own config for it.
        model: A model to write the proposals, in place of the one that `config` names.
    """

    def __init__(
        self, config: adk_simple.SimplePromptOptimizerConfig, *, model: BaseLlm | None = None
    ) -> None:
        super().__init__(config, model=model)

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

        async def body(run: GovernedRun) -> OptimizerResult[AgentWithScores]:
            return await SimpleDriver(run, self, initial_agent).optimize(sampler)

        return await _govern_search(OptimizerResult, initial_agent, run_context, body)


class GEPARootAgentPromptOptimizer(_RunContextMixin, adk_prompt.GEPARootAgentPromptOptimizer):
    """ADK's `GEPARootAgentPromptOptimizer`, which can also run in a job or under a run context.

    Args:
        config: ADK's own config for it.
        model: A model to write the proposals, in place of the one that `config` names.
    """

    def __init__(
        self, config: adk_prompt.GEPARootAgentPromptOptimizerConfig, *, model: BaseLlm | None = None
    ) -> None:
        super().__init__(config, model=model)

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
        result = await _govern_gepa(self, GepaParts, initial_agent, sampler, run_context)
        return cast(adk_prompt.GEPARootAgentPromptOptimizerResult, result)


class GEPARootAgentOptimizer(_RunContextMixin, adk_root.GEPARootAgentOptimizer):
    """ADK's `GEPARootAgentOptimizer`, which can also run in a job or under a run context.

    Args:
        config: ADK's own config for it.
        model: A model to write the proposals, in place of the one that `config` names.
    """

    def __init__(
        self, config: adk_root.GEPARootAgentOptimizerConfig, *, model: BaseLlm | None = None
    ) -> None:
        super().__init__(config, model=model)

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
        result = await _govern_gepa(self, GepaRootParts, initial_agent, sampler, run_context)
        return cast(adk_root.GEPARootAgentOptimizerResult, result)


async def _govern_gepa(
    optimizer: object,
    parts: type[GepaParts],
    agent: LlmAgent,
    sampler: Sampler[UnstructuredSamplingResult],
    context: OptimizationRunContext,
) -> Any:
    """Run either GEPA optimizer under a run context. `parts` holds what differs between them."""

    async def body(run: GovernedRun) -> Any:
        await stagger_across_loop_turns()  # Setting up and starting a thread block the loop.
        await supervisor_of(run).before_operation()
        return await GepaDriver(run, optimizer, parts, agent).optimize(sampler)

    return await _govern_search(parts.result_type, agent, context, body)


async def _govern_search(
    result_type: type[R],
    agent: LlmAgent,
    context: OptimizationRunContext,
    body: Callable[[GovernedRun], Awaitable[R]],
) -> R:
    """Run `body` with `govern`. The partial result is the initial agent until `body` sets one."""

    async def keep_results(run: GovernedRun) -> R:
        run.keep(unscored_result(result_type, agent))
        result = await body(run)
        run.keep(result)
        return result

    try:
        return await govern(context, keep_results)
    except OptimizationStopped as stop:
        if stop.partial_result is None:  # cancelled before the body could start
            stop.partial_result = unscored_result(result_type, agent)
        raise
