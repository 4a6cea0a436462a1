"""ADK's three optimizers, each taking a run context."""

from typing import Any, ClassVar, Generic, TypeVar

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
from ..metering.samplers import AnySampler
from ..seams.gepa import GepaParts, GepaSkillParts
from ..seams.optimizers import init_with_model
from .gepa_driver import GepaDriver
from .governing import GovernedRun, govern, supervisor_of, unscored_result
from .host import host_of
from .simple_driver import SimpleDriver

C = TypeVar("C")
R = TypeVar("R", bound=OptimizerResult[Any])


class _TakesRunContext(Generic[C, R]):
    """What the three optimizers add to ADK's classes, each of which is next in the MRO."""

    _gepa_parts: ClassVar[type[GepaParts] | None] = None

    def __init__(self, config: C, *, model: BaseLlm | None = None) -> None:
        if model is None:
            super().__init__(config)  # type: ignore[call-arg]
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

    async def optimize(
        self,
        initial_agent: LlmAgent,
        sampler: Sampler[UnstructuredSamplingResult],
        *,
        run_context: OptimizationRunContext | None = None,
    ) -> R:
        """Search for a better prompt for `initial_agent`, as scored by `sampler`.

        `run_context` limits, records and cancels the run, and a stop raises an
        `OptimizationStopped`. Without one, this is ADK's own method.
        """
        if run_context is None:
            return await super().optimize(initial_agent, sampler)  # type: ignore[misc, no-any-return]
        parts = self._gepa_parts
        unscored = unscored_result(parts.result_type if parts else OptimizerResult, initial_agent)

        async def body(run: GovernedRun) -> R:
            run.keep(unscored)
            host = host_of(supervisor_of(run).run)
            await host.before_search(initial_agent, run.sampler(sampler))
            result: R = await self._search(run, initial_agent, sampler)
            run.keep(result)
            host.after_search()
            return result

        try:
            return await govern(run_context, body)
        except OptimizationStopped as stop:
            if stop.partial_result is None:  # cancelled before the body could start
                stop.partial_result = unscored
            raise

    async def _search(self, run: GovernedRun, agent: LlmAgent, sampler: AnySampler) -> Any:
        if self._gepa_parts is None:
            return await SimpleDriver(run, self, agent).optimize(sampler)
        await stagger_across_loop_turns()  # Setting up and starting a thread block the loop.
        await supervisor_of(run).before_operation()
        return await GepaDriver(run, self, self._gepa_parts, agent).optimize(sampler)


class SimplePromptOptimizer(
    _TakesRunContext[adk_simple.SimplePromptOptimizerConfig, OptimizerResult[AgentWithScores]],
    adk_simple.SimplePromptOptimizer,
):
    """ADK's `SimplePromptOptimizer`, which can also run in a job or under a run context.

    Args:
        config: ADK's own config for it.
        model: A model to write the proposals, in place of the one that `config` names.
    """


class GEPARootAgentPromptOptimizer(
    _TakesRunContext[
        adk_prompt.GEPARootAgentPromptOptimizerConfig, adk_prompt.GEPARootAgentPromptOptimizerResult
    ],
    adk_prompt.GEPARootAgentPromptOptimizer,
):
    """ADK's `GEPARootAgentPromptOptimizer`, which can also run in a job or under a run context.

    Args:
        config: ADK's own config for it.
        model: A model to write the proposals, in place of the one that `config` names.
    """

    _gepa_parts = GepaParts


class GEPARootAgentOptimizer(
    _TakesRunContext[adk_root.GEPARootAgentOptimizerConfig, adk_root.GEPARootAgentOptimizerResult],
    adk_root.GEPARootAgentOptimizer,
):
    """ADK's `GEPARootAgentOptimizer`, which can also run in a job or under a run context.

    Args:
        config: ADK's own config for it.
        model: A model to write the proposals, in place of the one that `config` names.
    """

    _gepa_parts = GepaSkillParts
