"""All that one run of a job holds open: its folder, budget, retries and progress.

Every run has the same three steps:

    async with open_session(settings, run, prepare) as (session, work):
        await session.attempt(...)          # Keeps whatever is raised.
        return await session.conclude(...)  # Builds the result, after a stop too.

Leaving the block writes the files, and then raises what `attempt` kept.
"""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from importlib import metadata
from typing import TypeVar

from msgspec import structs

from .._adk.evaluation.votes import Votes
from .._calls.retries import RetryPolicy
from .._core import endings
from .._core.errors import (
    BadInput,
    OptimizationBudgetExceeded,
    OptimizationCancelledError,
    OptimizationFailedError,
    OptimizationProviderError,
    OptimizationStopped,
)
from .._core.observer_events import CallSettled, CallStarted, Observer, Record, RunStarted
from .._core.values import OptimizationBudgets, RunStatus
from .._folder import formats
from .._folder.best_files import Files, best_files
from .._folder.journal import RunEndedLine, RunStartedLine
from .._folder.scores_file import files_of
from .._folder.setup import Setup
from .._folder.storage import CannotWrite, JobStorage
from .._record.findings import findings_of
from .._record.gates import failed_gates
from .._record.receipt import Receipt, Savings, UnfitProposals, Versions
from .._runtime.context import OptimizationRunContext
from .._runtime.inherited import inheriting
from .._runtime.log import logger
from .._runtime.observers import notify
from .._runtime.run import Run
from .budget import JobBudget, is_an_own_limit
from .progress import Progress
from .settings import Settings
from .work import Work, check_cases, setup_of, setup_to_store

R = TypeVar("R")
W = TypeVar("W", bound=Work)

# If a file cannot be written, the caller gets that failure in place of one of these stops.
_OUTRANKED_BY_A_WRITE_FAILURE = (
    OptimizationBudgetExceeded | OptimizationCancelledError | OptimizationProviderError
)


def context_or_default(context: OptimizationRunContext | None) -> OptimizationRunContext:
    """Return the caller's context, or else one under which a budget stop returns."""
    returning = OptimizationBudgets(on_budget_exceeded="return_partial")
    return OptimizationRunContext(returning) if context is None else context


@asynccontextmanager
async def open_session(
    settings: Settings, run: Run, prepare: Callable[[Setup], W]
) -> AsyncIterator[tuple["Session", W]]:
    """Lock the folder, and `prepare` the work for its setup. Bad input changes nothing."""
    storage, work = settings.storage(), None
    if not storage.may_hold_a_job:  # Bad input must not leave a new folder behind.
        check_cases(work := prepare(Setup()), settings)
    await storage.open()
    try:
        if work is None or storage.digests:
            setup = setup_of(settings.path, storage.digests, storage.setup, settings.sampler)
            check_cases(work := prepare(setup), settings)
        setup = setup_to_store(work, settings, storage.digests)
        await storage.begin(work.identity.digests, work.identity.seed, setup)
        if storage.history.runs and not work.record.is_built_in:
            raise BadInput(
                f"this job has run before, and {work.record.title.optimizer} cannot resume, as "
                "only the built-in optimizers can: use a new Job and folder"
            )
        work.record.changed_code, work.record.gates = setup.changed_code, settings.gates
        storage.record = work.record = work.record.continuing(storage.record)
        session = Session(settings, storage, run, work)
    except BaseException:
        await storage.close({}, ())
        raise
    try:
        yield session, work
    finally:
        failures = await session.close()
    session.raise_how_it_ended(failures)


class Session:
    """Is shared by a search and its test. `run` is that of the caller's run context."""

    def __init__(self, settings: Settings, storage: JobStorage, run: Run, work: Work) -> None:
        self.settings = settings
        self.storage = storage
        self.run = run
        self.setup = work.setup
        self.record = work.record
        """That of the whole job."""
        self.votes = Votes(storage.saved)
        self.metrics_skipped = 0
        self.unfinished_cases: list[list[str]] = []
        """For each `CaseRunner`, the ids of the cases that it started and did not finish."""
        self.retries = RetryPolicy(
            settings.retries,
            run,
            lambda wait: self.progress.retry_due(wait),
            output_cap=settings.output_cap,
        )
        self.progress: Progress = Progress(
            retries=self.retries,
            history=storage.history,
            limits=settings.limits,
            concurrency=settings.concurrency,
            record=self.record,
            observers=tuple(settings.observers),
        )
        self.observers: tuple[Observer, ...] = (self.progress.observe, *settings.observers)
        self.budget = JobBudget(
            run, settings.limits, storage.history, storage.write_line, (self._notify,)
        )
        self._error: BaseException | None = None
        self._last_lines: list[RunEndedLine] = []
        self._files: Files = {}
        self._result: object = None

    async def attempt(self, work: Callable[[], Awaitable[None]], is_estimate: bool = False) -> None:
        """Do the work under the job's budget. Whatever it raises, even a cancel, is kept."""
        line = RunStartedLine(is_estimate=is_estimate)
        self.run.observers += (self._forward_run_event,)
        self.storage.history.add(line)
        try:
            self.storage.write_line(line)
            with (
                self.budget.root.bind(),
                inheriting(retry_policy=self.retries),
                self.progress.shown() if self.settings.progress else nullcontext(),
            ):
                if not is_estimate:  # If this run is killed, the old receipt would be wrong.
                    await self.storage.write({formats.RECEIPT: None})
                await work()
        except BaseException as error:
            seal_after(error, self.run)
            self._error = error
        finally:
            self.budget.close()

    def end(self, completion_reason: str) -> str:
        """Make the journal's last line, and return why the run ended."""
        ending, votes = self.run.ending, self.votes
        line = RunEndedLine(
            run_status=ending and ending.status,
            why=(ending and ending.message) or completion_reason,
            retries=self.retries.retries_sent,
            judge_calls_saved=Savings(
                max(votes.saved_by_stopping_early, 0), votes.saved_by_reuse, self.metrics_skipped
            ),
        )
        self._last_lines.append(line)
        self.storage.history.add(line)
        return line.why

    async def conclude(self, completion_reason: str, result_with: Callable[..., R]) -> R:
        """End the run, and return its result. It runs after a cancel too, so it never waits."""
        why = self.end(completion_reason)
        record, history, snapshot = self.record, self.storage.history, self.run.snapshot()
        record.killed_runs = history.killed_runs
        record.edited_files = sorted(self.storage.edited_among(best_files(record)))
        if snapshot.run_status is RunStatus.CANCELLED:
            unfinished = (case for cases in self.unfinished_cases for case in cases)
            record.cancelled_cases = list(dict.fromkeys(unfinished))
        is_complete = snapshot.run_status is RunStatus.COMPLETED
        # A search that a limit stopped before it had compared any prompt has shown nothing.
        has_compared = record.is_a_comparison or len(record.candidates) > 1
        ending = self.run.ending
        is_judged = is_complete or (has_compared and ending and is_an_own_limit(ending))
        record.failed_gates = failed_gates(record) if is_judged else None
        receipt = Receipt(
            format_version=formats.FORMAT_VERSION,
            optimizer=record.title.optimizer or "",
            why=why,
            root_limits=self.settings.limits,
            root=await self.budget.root.usage(),
            run=snapshot,
            versions=_versions(),
            unfit_proposals=UnfitProposals(**record.rejected_proposals),
            next_candidate=None if is_complete else record.next_candidate,
            **structs.asdict(history.totals()),
            **structs.asdict(findings_of(record, history.spend.rows())),
        )
        self._files = files_of(record) | {formats.RECEIPT: formats.as_json(receipt)}
        result = result_with(
            receipt=receipt,
            passed=None if record.gates is None else record.failed_gates == [],
            failed_gates=tuple(record.failed_gates or ()),
            _record=record,
            _answers=self.storage.answers,
        )
        self._result = result
        return result

    async def close(self) -> list[CannotWrite]:
        """Write the last lines and the files, and unlock the folder. Return the failed writes."""
        if not self._last_lines:  # Otherwise the run would look as if it had been killed.
            self.end("its result could not be built")
        lines = [*self.budget.unwritten, *self._last_lines]
        failures = await self.storage.close(self._files, lines)
        for message in dict.fromkeys(map(str, failures)):
            logger.error("%s", message)
        return failures

    def raise_how_it_ended(self, failures: list[CannotWrite]) -> None:
        error = self._error
        if isinstance(error, OptimizationStopped):
            error.partial_result = self._result
        if failures and isinstance(error, _OUTRANKED_BY_A_WRITE_FAILURE | None):
            error = failures[0]
        if isinstance(error, CannotWrite):
            raise OptimizationFailedError(str(error), self.run.snapshot(), self._result) from error
        if error is not None:
            raise error

    def _notify(self, event: Record) -> None:
        notify(self.observers, event)

    def _forward_run_event(self, event: Record) -> None:
        """Pass the run context's events on, except for calls, which the job's budget reports."""
        if not isinstance(event, CallStarted | CallSettled):
            self._notify(event)
        if isinstance(event, RunStarted):
            self.progress.run_started()


def seal_after(error: BaseException, run: Run) -> None:
    """Seal a run if its optimizer did not. A custom one may forget to, or may never start."""
    if run.is_sealed or isinstance(error, GeneratorExit):
        return
    if not run.is_attached:
        run.attach()
    if isinstance(error, Exception):
        run.seal(endings.raised(error))
    else:
        run.seal_as_cancelled(endings.NATIVE_CANCEL)


@functools.cache
def _versions() -> Versions:
    return Versions(*map(metadata.version, ("adk-runctx", "google-adk", "gepa")))
