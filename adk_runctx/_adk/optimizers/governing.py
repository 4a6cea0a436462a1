"""`govern`: what any optimizer needs in order to honour a run context."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.optimization.data_types import AgentWithScores, SamplingResultT
from google.adk.optimization.sampler import Sampler

from ..._core.errors import OptimizationBudgetExceeded, OptimizationStopped
from ..._core.normalize import stage_name
from ..._runtime.context import OptimizationRunContext, run_of
from ..._runtime.supervisor import Supervisor
from ..metering import models
from ..metering.clients import uses_adk_client
from ..metering.requests import Responses, Send
from .governed_sampler import GovernedSampler
from .host import host_of

T = TypeVar("T")
L = TypeVar("L", bound=BaseLlm)


class GovernedRun:
    """The argument of `govern`'s body, which supplies governed models and samplers."""

    def __init__(self, context: OptimizationRunContext) -> None:
        self._supervisor = Supervisor(run_of(context))
        self._partial_result: Any = None

    def model(self, llm: L, *, stage: str) -> L:
        """Return a copy of `llm` whose calls are admitted, recorded and stopped by this run.

        Each call is read to its end and settled before its first response is handed over.
        """
        return governed_model(self._supervisor, llm, stage_name(stage))

    def sampler(self, sampler: Sampler[SamplingResultT]) -> Sampler[SamplingResultT]:
        """Return a sampler that observes a stop around each call, and whose errors end the run."""
        return GovernedSampler(self._supervisor, sampler, returns_scores_after_cancel=False)

    def keep(self, partial_result: object) -> None:
        """Set what the caller gets if the run stops from here on."""
        self._partial_result = partial_result
        host_of(self._supervisor.run).keep(partial_result)


def governed_model(
    supervisor: Supervisor, llm: L, stage: str, *, accepts_any_answer: bool = False
) -> L:
    """Return a copy of `llm` whose calls the run admits and records.

    With `accepts_any_answer`, a truncated answer is not an error, and an answer that arrives after
    a stop is still returned. A job needs both: it rejects the first itself, and saves the second.
    """
    models.check_model(llm)
    run, needs_asyncio = supervisor.run, uses_adk_client(llm)

    async def route(governed: BaseLlm, request: LlmRequest, stream: bool, send: Send) -> Responses:
        await supervisor.before_operation()
        call, send_once = models.call_for(
            llm, request, stream, send, stage, run=run, accepts_unfinished=accepts_any_answer
        )
        try:
            responses = await supervisor.perform(partial(call.collect, send_once), needs_asyncio)
        except OptimizationStopped:
            if not (accepts_any_answer and call.late_answer):
                raise
            responses = call.late_answer  # The stop is raised again before the next operation.
        for response in responses:
            yield response

    return models.routed(llm, route)


def unscored_result(result_type: type[Any], agent: LlmAgent) -> Any:
    """Wrap one agent in a result, with no score.

    This skips pydantic's validation: it must succeed even if the run is about to reject the agent.
    """
    best = AgentWithScores.model_construct(optimized_agent=agent, overall_score=None)
    return result_type.model_construct(optimized_agents=[best])


def supervisor_of(run: GovernedRun) -> Supervisor:
    return run._supervisor


async def govern(
    run_context: OptimizationRunContext | None, body: Callable[[GovernedRun], Awaitable[T]]
) -> T:
    """Await `body(run)` as one governed run, and end that run on every way out.

    A stop error carries what `run.keep` was last given. Under `return_partial`, a budget stop
    returns that instead, provided that something was kept.

    Args:
        run_context: An unused context. `None` stands for a new one with no limits.
        body: Your optimizer's work. It gets its models and samplers from the `GovernedRun`.
    """
    context = OptimizationRunContext() if run_context is None else run_context
    run = GovernedRun(context)
    results: list[T] = []

    async def run_body() -> None:
        results.append(await body(run))

    try:
        await run._supervisor.supervise(run_body)
    except OptimizationStopped as stop:
        # A body can return and still be stopped, as when a cancel races its success.
        has_only_a_result = results and run._partial_result is None
        kept: T | None = results[0] if has_only_a_result else run._partial_result
        stop.partial_result = kept
        returns_partial = run_of(context).budgets.on_budget_exceeded == "return_partial"
        if returns_partial and isinstance(stop, OptimizationBudgetExceeded) and kept is not None:
            return kept
        raise
    return results[0]
