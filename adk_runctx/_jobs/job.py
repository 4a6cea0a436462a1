"""`Job`: an optimization whose unit of work is one case."""

# Annotations are not postponed here: msgspec would look them up in the public module.
import copy
import os
import random
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.optimization.data_types import OptimizerResult, UnstructuredSamplingResult
from google.adk.optimization.sampler import Sampler
from msgspec import Struct

from .._adk.metering.samplers import local_evals_in
from .._adk.optimizers.governing import govern
from .._adk.optimizers.job_hooks import FIRST_DRAW
from .._adk.seams.optimizers import config_of
from .._core import arguments
from .._core.errors import OptimizationFailedError, OptimizationStopped
from .._core.records import Observer
from .._core.values import OptimizationBudgets
from .._runtime.capabilities import require_support
from .._runtime.context import OptimizationRunContext, run_of
from .._runtime.log import logger
from .._runtime.observers import checked_observers
from .cases.case_sampler import CaseSampler
from .identity import identity_of
from .job_run import JobRun, Settings
from .plan import CASES_FOR_AN_ESTIMATE, kind_of
from .reading import BadInput
from .receipt import Estimate, Receipt, RootLimits
from .reporting.report import report_of
from .storage import formats
from .storage.folder import CannotWrite, Folder, JobStorage
from .storage.standing import Standing


class JobResult(Struct, frozen=True, kw_only=True):
    """What a job found, and what that cost. A notebook shows it as the HTML report."""

    best_agent: LlmAgent
    """The best of all the job's runs, or the seed if nothing beat it."""
    result: OptimizerResult[Any]
    """The optimizer's own result, or its partial one after a stop."""
    receipt: Receipt
    """What all the job's runs spent and found."""
    _standing: Standing | None = None

    def _repr_html_(self) -> str | None:
        try:
            from .reporting.page import part_of_a_page
        except ImportError:
            logger.warning("to see a JobResult as a report, install the 'cli' extra of adk-runctx")
            return None
        return part_of_a_page(report_of(self.receipt), self._standing)


class Job:
    """An optimization in which each case is run, retried, counted and saved on its own.

    Args:
        optimizer: Any that accepts a run context. Only the built-in ones can resume.
        agent: The seed, whose instruction is to be improved. It is not changed.
        sampler: Any that can score one case at a time. The job meters it.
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
        optimizer: Any,
        agent: LlmAgent,
        sampler: Sampler[UnstructuredSamplingResult],
        *,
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
        if not isinstance(agent, LlmAgent):
            raise TypeError(f"agent must be an LlmAgent; got {type(agent).__name__}")
        if not callable(getattr(sampler, "sample_and_score", None)):
            raise TypeError(f"sampler must be a Sampler; got {type(sampler).__name__}")
        if app is not None and not isinstance(app, App):
            raise TypeError(f"app must be an App or None; got {type(app).__name__}")
        if app is not None and not local_evals_in(sampler):
            raise ValueError("app needs a LocalEvalSampler; another sampler runs the agent itself")
        self._settings = Settings(
            optimizer=optimizer,
            agent=agent,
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
        settings = self._settings
        if run_context is None:
            budgets = OptimizationBudgets(on_budget_exceeded="return_partial")
            run_context = OptimizationRunContext(budgets)
        run = run_of(run_context)
        require_support(settings.optimizer, run)
        run.require_unused(self)

        async def optimize(sampler: CaseSampler) -> Any:
            return await settings.optimizer.optimize(
                settings.agent, sampler, run_context=run_context
            )

        storage, job_run = await self._begin(run_context, is_estimate=False)
        try:
            result = await job_run.perform(optimize)
        except OptimizationStopped as stop:
            stop.partial_result, problems = await _conclude(storage, job_run, stop.partial_result)
            if not isinstance(stop, OptimizationFailedError):
                _raise_if_unwritten(problems, stop.partial_result)
            raise
        except BaseException as error:
            done, _ = await _conclude(storage, job_run, job_run.kept_result())
            if isinstance(error, CannotWrite):  # before the optimizer could start
                _raise_if_unwritten([error], done)
            raise
        done, problems = await _conclude(storage, job_run, result)
        _raise_if_unwritten(problems, done)
        return done

    async def estimate(self) -> Estimate:
        """Run at most five of the seed's cases, and work out from them what the job will cost.

        The job keeps those cases, and counts them against its limits. It needs a built-in
        optimizer. Whatever stops it is raised as it is from `run`, a budget too.
        """
        if kind_of(self._settings.optimizer) is None:
            name = type(self._settings.optimizer).__name__
            raise ValueError(f"only a built-in optimizer's cost can be estimated; got {name}")
        context = OptimizationRunContext()
        storage, job_run = await self._begin(context, is_estimate=True)

        async def run_cases(sampler: CaseSampler) -> None:
            async def body(run: Any) -> None:
                example_set, ids = await self._seeds_first_batch(storage)
                # With their data, since we cannot know whether the optimizer will want it.
                await run.sampler(sampler).sample_and_score(
                    self._settings.agent, example_set, ids[:CASES_FOR_AN_ESTIMATE], True
                )

            await govern(context, body)

        try:
            await job_run.perform(run_cases)
        finally:
            last_lines = [*job_run.accounts.unwritten, job_run.last_line()]
            _log(await storage.close({}, last_lines))
        if (estimate := job_run.estimate()) is None:
            raise ValueError("there is no case to estimate from: the seed's first batch is empty")
        return estimate

    async def _begin(
        self, context: OptimizationRunContext, *, is_estimate: bool
    ) -> tuple[JobStorage, JobRun]:
        settings = self._settings
        storage = self._in_memory if self._folder is None else Folder(self._folder)
        parts = settings.optimizer, settings.agent, settings.sampler, settings.app
        await storage.open(partial(identity_of, *parts))
        try:
            if storage.history.runs and kind_of(settings.optimizer) is None:
                raise BadInput(
                    f"this job has run before, and {type(settings.optimizer).__name__} cannot "
                    "resume, as only the built-in optimizers can: use a new Job and folder"
                )
            return storage, JobRun(settings, storage, run_of(context), is_estimate=is_estimate)
        except BaseException:
            await storage.close({}, ())
            raise

    async def _seeds_first_batch(self, storage: JobStorage) -> tuple[str, list[str]]:
        optimizer, sampler = self._settings.optimizer, self._settings.sampler
        train, validation = sampler.get_train_example_ids(), sampler.get_validation_example_ids()
        if kind_of(optimizer) != "simple":  # ADK tells GEPA's sets apart by their ids alone.
            return "train" if set(validation) <= set(train) else "validation", validation
        if storage.saved.get(FIRST_DRAW) is None:
            # What Simple would draw now, without using up the numbers that it draws from.
            chance = random.Random()
            chance.setstate(random.getstate())
            size = min(config_of(optimizer).batch_size, len(train))
            await storage.saved.put(FIRST_DRAW, chance.sample(train, size))
        return "train", storage.saved.get(FIRST_DRAW)


async def _conclude(
    storage: JobStorage, job_run: JobRun, result: Any
) -> tuple[JobResult, list[CannotWrite]]:
    """Write the files and let go of the folder. Nothing here waits before the writing starts."""
    files: dict[str, bytes] = {}
    last_line = job_run.last_line()
    try:
        best = job_run.scoreboard.best_agent(result)
        receipt = await job_run.receipt(last_line.why)
        files = job_run.scoreboard.files(best) | {formats.RECEIPT: formats.as_json(receipt)}
    finally:
        problems = await storage.close(files, [*job_run.accounts.unwritten, last_line])
    _log(problems)
    standing = copy.deepcopy(job_run.scoreboard.standing)  # The job's next run changes its own.
    return JobResult(best_agent=best, result=result, receipt=receipt, _standing=standing), problems


def _log(problems: list[CannotWrite]) -> None:
    for message in dict.fromkeys(map(str, problems)):
        logger.error("%s", message)


def _raise_if_unwritten(problems: list[CannotWrite], done: JobResult) -> None:
    if problems:
        raise OptimizationFailedError(str(problems[0]), done.receipt.run, done) from problems[0]
