"""A sampler whose calls a governed run can stop, and whose errors end that run."""

from __future__ import annotations

import math
import warnings
from typing import Any

from google.adk.optimization.data_types import SamplingResultT
from google.adk.optimization.sampler import Sampler

from ..._budgets.root import bound_chain, bound_keys
from ..._core.observer_events import BatchScored
from ..._runtime.batch import Batch
from ..._runtime.log import logger
from ..._runtime.observers import notify
from ..._runtime.run import Run
from ..._runtime.sampler_calls import sampler_call
from ..._runtime.supervisor import Supervisor
from ..metering import samplers


class GovernedSampler(samplers.SamplerWrapper[SamplingResultT]):
    """Wraps a sampler: checks for a stop around each call, and reports scores to observers.

    With `returns_scores_after_cancel`, scores that arrive after a cancel are still returned. They
    are paid for, and ADK's loops can use them before the next check stops the run.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        inner: Sampler[SamplingResultT],
        *,
        returns_scores_after_cancel: bool,
    ) -> None:
        super().__init__(inner)
        self._supervisor = supervisor
        self._returns_scores_after_cancel = returns_scores_after_cancel
        self._is_first_batch = True
        self._needs_asyncio = bool(samplers.local_evals_in(inner))

    async def sample_and_score(self, *args: Any, **kwargs: Any) -> SamplingResultT:
        supervisor, run = self._supervisor, self._supervisor.run

        async def sample() -> SamplingResultT:
            with sampler_call(Batch(bound_keys())) as batch:
                result = await self._inner.sample_and_score(*args, **kwargs)
            if self._is_first_batch:
                self._is_first_batch = False
                _warn_if_unmetered(self._inner, batch)
            return result

        await supervisor.before_operation()
        try:
            result = await supervisor.perform(sample, self._needs_asyncio)
        except Exception as error:
            run.record_error(error)
            run.raise_if_stopped()
            raise
        await supervisor.raise_if_interrupted()
        if run.observers:
            example_set = args[1] if len(args) > 1 else kwargs.get("example_set", "validation")
            _report_scores(run, example_set, result)
        if not self._returns_scores_after_cancel:
            run.raise_if_stopped()
        return result


def _warn_if_unmetered(sampler: object, first_batch: Batch) -> None:
    """Warn if a root budget has a limit but may not be counting the sampler's model calls.

    Evaluation is most of the spend, so such a limit would give little protection.
    """
    if not any(root.counter.terms.has_a_limit for root in bound_chain()):
        return
    # `LocalEvalSampler` builds its own judges, which are unmetered even if the agent is metered.
    may_be_unmetered = not first_batch.saw_a_call or samplers.local_evals_in(sampler)
    if may_be_unmetered and not samplers.is_metered(sampler):  # A metered one checks itself.
        warnings.warn(
            "the bound root budget has a limit, but cannot see the model calls of this run's "
            f"{type(sampler).__name__}: pass metered_sampler(sampler) to the optimizer",
            stacklevel=2,
        )


def _report_scores(run: Run, example_set: str, result: Any) -> None:
    """Send the run's observers a `BatchScored` for a sampler's result."""
    try:
        scores = dict(result.scores)
        mean = float(sum(scores.values()) / len(scores)) if scores else math.nan
    except Exception:  # The optimizer decides whether malformed scores fail the run.
        logger.debug("a sampler's scores could not be read for the observers", exc_info=True)
        return
    record = BatchScored(
        run_id=run.id,
        example_set=example_set,
        example_ids=tuple(scores),
        mean_score=mean if math.isfinite(mean) else None,
    )
    notify(run.observers, record)
