"""All that one call of `run` or `estimate` holds open: storage, budget, retries and progress."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import metadata

from msgspec import structs

from .._adk.evaluation.votes import Votes
from .._calls.retries import RetryPolicy
from .._core import endings
from .._core.observer_events import CallSettled, CallStarted, Observer, Record
from .._core.values import RunStatus
from .._folder import formats
from .._folder.best_files import Files, best_files
from .._folder.journal import RunEndedLine, RunStartedLine
from .._folder.scores_file import files_of
from .._folder.storage import JobStorage
from .._record.findings import findings_of
from .._record.receipt import Receipt, Savings, UnfitProposals, Versions
from .._record.record import JobRecord
from .._runtime.inherited import inheriting
from .._runtime.observers import notify
from .._runtime.run import Run
from .budget import JobBudget
from .progress import Progress
from .settings import Settings


class JobSession:
    """Is shared by a search and its test. `run` is that of the caller's run context."""

    def __init__(
        self, settings: Settings, storage: JobStorage, run: Run, planned_cases: int | None
    ) -> None:
        self.settings = settings
        self.storage = storage
        self.run = run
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
            record=self.record,
            planned_cases=planned_cases,
        )
        self.observers: tuple[Observer, ...] = (*settings.observers, self.progress.observe)
        self.budget = JobBudget(
            run, settings.limits, storage.history, storage.write_line, (self._notify,)
        )

    @property
    def record(self) -> JobRecord:
        """The record of the whole job."""
        assert self.storage.record is not None
        return self.storage.record

    @contextmanager
    def started(self, *, is_estimate: bool) -> Iterator[None]:
        """Do the block's work under the job's budget. After an error, seal the run context."""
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
                yield
        except BaseException as error:
            seal_after(error, self.run)
            raise
        finally:
            self.budget.close()

    def last_journal_line(self, completion_reason: str) -> RunEndedLine:
        ending, votes = self.run.ending, self.votes
        return RunEndedLine(
            run_status=ending and ending.status,
            why=(ending and ending.message) or completion_reason,
            retries=self.retries.retries_sent,
            judge_calls_saved=Savings(
                votes.saved_by_stopping_early, votes.saved_by_reuse, self.metrics_skipped
            ),
        )

    async def receipt_and_files(self, why: str) -> tuple[Receipt, Files]:
        """Complete the record, and return the receipt and all the files of a finished run."""
        record, history, snapshot = self.record, self.storage.history, self.run.snapshot()
        record.killed_runs = history.killed_runs
        record.edited_files = sorted(self.storage.edited_among(best_files(record)))
        if snapshot.run_status is RunStatus.CANCELLED:
            unfinished = (case for cases in self.unfinished_cases for case in cases)
            record.cancelled_cases = list(dict.fromkeys(unfinished))
        is_complete = snapshot.run_status is RunStatus.COMPLETED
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
        return receipt, files_of(record) | {formats.RECEIPT: formats.as_json(receipt)}

    def _notify(self, event: Record) -> None:
        notify(self.observers, event)

    def _forward_run_event(self, event: Record) -> None:
        """Pass the run context's events on, except for calls, which the job's budget reports."""
        if not isinstance(event, CallStarted | CallSettled):
            self._notify(event)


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
