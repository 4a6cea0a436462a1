"""`govern`: what any optimizer needs in order to honour a run context."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.optimization.data_types import SamplingResultT
from google.adk.optimization.sampler import Sampler

from ..._budgets.root import current_root
from ..._calls.call import ModelCall
from ..._core.errors import OptimizationBudgetExceeded, OptimizationStopped
from ..._core.normalize import stage_name
from ..._core.records import BatchScored, logger, notify
from ..._runtime import batch
from ..._runtime.capabilities import checked_context
from ..._runtime.context import OptimizationRunContext
from ..._runtime.supervisor import Supervisor
from ..metering import models, samplers

T = TypeVar("T")
L = TypeVar("L", bound=BaseLlm)


class GovernedRun:
    """What `govern` hands to its body."""

    def __init__(self, context: OptimizationRunContext) -> None:
        self._supervisor = Supervisor(context)
        self._kept: Any = None

    def model(self, llm: L, *, stage: str) -> L:
        """Return a copy of `llm` whose calls are admitted, recorded and stopped by this run.

        Each call is read to its end and settled before its first response is handed over.
        """
        stage = stage_name(stage)
        supervisor = self._supervisor

        async def route(
            governed: BaseLlm, request: LlmRequest, stream: bool, send: models.Send
        ) -> models.Responses:
            await supervisor.before_operation()
            call = ModelCall(stage, models.requested_model(llm, request), run=supervisor.context)
            for response in await self._run(lambda: call.collect(send), models.needs_asyncio(llm)):
                yield response

        return models.routed(llm, route)

    def sampler(self, sampler: Sampler[SamplingResultT]) -> Sampler[SamplingResultT]:
        """Return a sampler that observes a stop around each call, and whose errors end the run."""
        return _GovernedSampler(self, sampler, stop_after=True)

    def keep(self, partial_result: object) -> None:
        """Set what the caller gets if the run stops from here on."""
        self._kept = partial_result

    def _patient_sampler(self, sampler: Sampler[SamplingResultT]) -> Sampler[SamplingResultT]:
        """Like `sampler`, but it hands over the scores that came in after a cancel.

        They are paid for, and ADK's loops can commit them before the next boundary stops them.
        """
        return _GovernedSampler(self, sampler, stop_after=False)

    async def _run(self, operation: Callable[[], Awaitable[T]], needs_asyncio: bool) -> T:
        if needs_asyncio:
            return await self._supervisor.asyncio_host.run(operation)
        return await operation()


class _GovernedSampler(samplers.SamplerWrapper[SamplingResultT]):
    def __init__(
        self, run: GovernedRun, inner: Sampler[SamplingResultT], *, stop_after: bool
    ) -> None:
        super().__init__(inner)
        self._run = run
        self._stop_after = stop_after

    async def sample_and_score(self, *args: Any, **kwargs: Any) -> SamplingResultT:
        supervisor = self._run._supervisor
        context = supervisor.context

        async def sample() -> SamplingResultT:
            with batch.sampler_call(current_root()):
                return await self._inner.sample_and_score(*args, **kwargs)

        await supervisor.before_operation()
        try:
            result = await self._run._run(sample, samplers.needs_asyncio(self._inner))
        except Exception as error:
            context._record_error(error)
            context.raise_if_stopped()
            raise
        await supervisor.raise_if_cut_off()
        if context._observers:
            example_set = args[1] if len(args) > 1 else kwargs.get("example_set", "validation")
            _report_scores(context, example_set, result)
        if self._stop_after:
            context.raise_if_stopped()
        return result


def _report_scores(context: OptimizationRunContext, example_set: str, result: Any) -> None:
    try:
        scores = dict(result.scores)
        mean = float(sum(scores.values()) / len(scores)) if scores else math.nan
    except Exception:  # whether that is a failure is for the optimizer to say
        logger.debug("a sampler's scores could not be read for the observers", exc_info=True)
        return
    record = BatchScored(
        run_id=context._run_id,
        example_set=example_set,
        example_ids=tuple(scores),
        mean_score=mean if math.isfinite(mean) else None,
    )
    notify(context._observers, record)


async def govern(
    run_context: OptimizationRunContext | None, body: Callable[[GovernedRun], Awaitable[T]]
) -> T:
    """Await `body(run)` as one governed run, and end that run on every way out.

    A stop error carries what `run.keep` was last given. Under `return_partial`, a budget stop
    returns that instead, provided that something was kept. `None` stands for a new context
    with no limits.
    """
    context = OptimizationRunContext() if run_context is None else checked_context(run_context)
    run = GovernedRun(context)
    results: list[T] = []

    async def run_body() -> None:
        results.append(await body(run))

    try:
        await run._supervisor.run(run_body)
    except OptimizationStopped as stop:
        # A body can return and still be stopped, as when a cancel races its success.
        partial: T | None = results[0] if results and run._kept is None else run._kept
        stop.partial_result = partial
        forgiven = context._budgets.on_budget_exceeded == "return_partial"
        if forgiven and isinstance(stop, OptimizationBudgetExceeded) and partial is not None:
            return partial
        raise
    return results[0]
