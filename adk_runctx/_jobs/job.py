"""`Job`: an optimization whose unit of work is one case."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from google.adk.apps import App
from google.adk.optimization.data_types import UnstructuredSamplingResult
from google.adk.optimization.sampler import Sampler
from google.adk.workflow import BaseNode

from .._adk.metering.samplers import local_evals_in
from .._adk.optimizers.table import built_in_of, is_gepa
from .._adk.targets import Targets
from .._core import arguments
from .._core.records import Observer
from .._core.values import OptimizationBudgets
from .._runtime.capabilities import require_support
from .._runtime.context import OptimizationRunContext, run_of
from .._runtime.observers import checked_observers
from .job_run import Settings, run_job
from .receipt import Estimate, RootLimits
from .results import JobResult as JobResult
from .searching import Estimating, Optimizer, Search
from .storage.folder import Folder, JobStorage


class Job:
    """An optimization in which each case is run, retried, counted and saved on its own.

    Args:
        optimizer: Any that accepts a run context. Only the built-in ones can resume.
        agent: The seed: an agent or a workflow, with all that it holds. It is not changed.
        sampler: Any that can score one case at a time. The job meters it.
        targets: The names of the agents whose instructions are rewritten, or `"*"` for all. By
            default the root, or all if that is no `LlmAgent`. Several need a GEPA optimizer.
        folder: Where the saved work, the receipt and the best prompt go. With `None` nothing is
            written, and the work is kept in this object.
        max_total_calls: A limit on all model calls, over all runs of the job.
        max_total_tokens: The same for tokens. Calls in flight can take the job past it.
        hard: Whether the token limit is a ceiling that is never passed. Each request then reserves
            the most that it can cost before it is sent.
        concurrency: How many cases may be in flight.
        retries: How often a call is tried again after a 408, 429, 5xx or a lost connection.
        reuse_verdicts: Whether a judge's vote is reused when the same request comes up again.
        app: An `App` whose plugins a `LocalEvalSampler` is to run the agent with.
        progress: Whether to show progress on stderr.
        observers: Callables that hear of every call, and of the run's start, batches and end.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        agent: BaseNode,
        sampler: Sampler[UnstructuredSamplingResult],
        *,
        targets: Iterable[str] | None = None,
        folder: str | os.PathLike[str] | None = None,
        max_total_calls: int | None = None,
        max_total_tokens: int | None = None,
        hard: bool = False,
        concurrency: int = 4,
        retries: int = 8,
        reuse_verdicts: bool = True,
        app: App | None = None,
        progress: bool = False,
        observers: Iterable[Observer] = (),
    ) -> None:
        if not isinstance(agent, BaseNode):
            raise TypeError(f"agent must be an agent or a workflow; got {type(agent).__name__}")
        if not callable(getattr(sampler, "sample_and_score", None)):
            raise TypeError(f"sampler must be a Sampler; got {type(sampler).__name__}")
        if app is not None and not isinstance(app, App):
            raise TypeError(f"app must be an App or None; got {type(app).__name__}")
        if app is not None and not local_evals_in(sampler):
            raise ValueError("app needs a LocalEvalSampler; another sampler runs the agent itself")
        self._optimizer = optimizer
        self._targets = Targets(agent, targets, is_gepa=is_gepa(optimizer))
        self._settings = Settings(
            sampler=sampler,
            limits=RootLimits(
                max_total_calls=arguments.limit("max_total_calls", max_total_calls),
                max_total_tokens=arguments.limit("max_total_tokens", max_total_tokens),
                hard=arguments.hardness(hard, max_total_tokens),
            ),
            concurrency=arguments.count("concurrency", concurrency, at_least=1),
            retries=arguments.count("retries", retries, at_least=0),
            reuse_verdicts=reuse_verdicts,
            app=app,
            progress=progress,
            observers=checked_observers(observers),
        )
        # Absolute, because the agent's code may change directory.
        self._folder = None if folder is None else Path(folder).absolute()
        self._in_memory = JobStorage()

    async def run(self, run_context: OptimizationRunContext | None = None) -> JobResult:
        """Run the job, or carry on from where its last run stopped.

        It returns and raises as `optimize` does under `run_context`, with a `JobResult` as the
        result and as a stop error's `partial_result`. With no context, a budget stop returns.
        A folder that is in use, damaged or another job's is a `ValueError`, with nothing spent.
        """
        if run_context is None:
            budgets = OptimizationBudgets(on_budget_exceeded="return_partial")
            run_context = OptimizationRunContext(budgets)
        run = run_of(run_context)
        require_support(self._optimizer, run)
        run.require_unused(self)
        search = Search(self._optimizer, self._targets, self._settings, run_context)
        return await run_job(search, self._settings, self._storage(), run)

    async def estimate(self) -> Estimate:
        """Run at most five of the seed's cases, and work out from them what the job will cost.

        The job keeps those cases, and counts them against its limits. It needs a built-in
        optimizer. Whatever stops it is raised as it is from `run`, a budget too.
        """
        if built_in_of(self._optimizer) is None:
            name = type(self._optimizer).__name__
            raise ValueError(f"only a built-in optimizer's cost can be estimated; got {name}")
        context = OptimizationRunContext()
        estimating = Estimating(self._optimizer, self._targets, self._settings, context)
        estimate = await run_job(estimating, self._settings, self._storage(), run_of(context))
        if estimate is None:
            raise ValueError("there is no case to estimate from: the seed's first batch is empty")
        return estimate

    def _storage(self) -> JobStorage:
        return self._in_memory if self._folder is None else Folder(self._folder)
