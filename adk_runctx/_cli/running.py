"""What `optimize` and `compare` share: running a job to its end, and printing what came of it."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TextIO, TypeVar

import rich.console  # noqa: F401 - for the progress. A missing extra is named before any work.

from .._adk.seams.evaluation import local_eval_config
from .._core.errors import (
    BadInput,
    OptimizationStopped,
    RootBudgetExceeded,
    SafeToQuoteError,
    causes,
    refusal_in,
)
from .._core.observer_events import RunStarted
from .._core.values import OptimizationRunSnapshot, RunStatus
from .._jobs.reporting.report import read_report
from .._jobs.results import ComparisonResult, JobResult, report_on
from .._jobs.storage.folder import CannotWrite
from .._jobs.terminal import print_note
from .._project.loading import Project
from .._runtime.context import OptimizationRunContext, run_of
from .._runtime.files import FolderInUse
from . import report, result_text, signals
from .options import Options
from .output_dir import choose_folder
from .shared_budgets import SharedBudgets

R = TypeVar("R", JobResult, ComparisonResult)

_EXIT_STATUS = {
    RunStatus.COMPLETED: 0,
    RunStatus.FAILED: 1,
    RunStatus.BUDGET_EXCEEDED: 3,
    RunStatus.CANCELLED: 4,
}
_DEFAULT_CONCURRENCY = 4
_LEFTOVER_WAIT_SECONDS = 5


class Output(NamedTuple):
    lines: list[str]
    exit_status: int


class Command(ABC, Generic[R]):
    """Building one chooses the folder, so a subclass checks its input first."""

    def __init__(self, options: Options, project: Project) -> None:
        self.options = options
        self.context = OptimizationRunContext(
            options.budgets, timeout=options.timeout, cancel_grace=options.cancel_grace
        )
        self.folder = choose_folder(options)
        parallelism = getattr(local_eval_config(project.sampler), "parallelism", None)  # newer ADKs
        self.settings: dict[str, Any] = {
            "folder": options.started_in / self.folder,
            "max_total_calls": options.max_total_calls,
            "max_total_tokens": options.max_total_tokens,
            "hard": options.hard,
            "output_cap": options.output_cap,
            "concurrency": options.concurrency or parallelism or _DEFAULT_CONCURRENCY,
            "retries": options.retries,
            "case_timeout": options.case_timeout,
            "reuse_verdicts": not options.no_reuse_verdicts,
            "app": project.app,
            "progress": True,
            "observers": [self._say_where],
        }
        """The keywords that a `Job` and a `Comparison` both take."""

    @abstractmethod
    async def run(self) -> R: ...

    @abstractmethod
    def lines_above_the_report(self, done: R) -> list[str]: ...

    def carry_out(
        self, loop: asyncio.AbstractEventLoop, stdout: TextIO, shared: SharedBudgets
    ) -> int:
        """Run, print the result and return the exit status."""
        task = loop.create_task(self.output())
        while not task.done():
            try:
                loop.run_until_complete(asyncio.wait([task]))
            except (SystemExit, KeyboardInterrupt) as error:  # a tool's; it stops asyncio's loop
                if run_of(self.context).is_attached:
                    run_of(self.context).record_error(error)
                self.context.request_cancel("exit", grace=0)
        loop.run_until_complete(_end_leftover_tasks())  # Their calls are charged as they end.
        is_delivered = loop.run_until_complete(shared.deliver_charges())
        if not is_delivered:
            loop.run_until_complete(_end_leftover_tasks())
        try:
            lines, status = task.result()
        except FolderInUse as error:
            raise BadInput(str(error)) from error
        with suppress(OSError):  # a closed pipe changes nothing about how the run ended
            print(*lines, result_text.files_line(self.folder), sep="\n", file=stdout, flush=True)
        return status if status or is_delivered else 1

    async def output(self) -> Output:
        signals.cancel_on_signal(self.context)
        try:
            done = await self.run()
        except OptimizationStopped as stop:
            status = exit_status_after(stop)
            return Output(self._result_lines(stop.partial_result, refusal_in(stop)), status)
        except (BadInput, FolderInUse):
            raise
        except BaseException as error:  # The job has written its files on this way out too.
            print_note(f"error: the run was ended by {type(error).__name__}")
            return Output([report.render(read_report(self.settings["folder"]))], 1)
        return Output(self._result_lines(done), 0)

    def _say_where(self, record: object) -> None:
        if isinstance(record, RunStarted):
            print_note(f"writing to {self.folder}")

    def _result_lines(self, done: R, refusal: RootBudgetExceeded | None = None) -> list[str]:
        return [
            *self.lines_above_the_report(done),
            report.render(report_on(done)),
            *result_text.how_to_carry_on(done.receipt, self.options, self.folder, refusal),
            *result_text.how_to_settle_it(done.receipt, self.options, self.folder),
        ]


def exit_status_after(stop: OptimizationStopped) -> int:
    """Return it, having named the stop's cause on stderr."""
    _note_cause(stop)
    return 1 if isinstance(stop.__cause__, CannotWrite) else _exit_status(stop.snapshot)


def _note_cause(stop: OptimizationStopped) -> None:
    """An error's own words may quote a prompt, so they go to stderr and not into the receipt."""
    for cause in causes(stop):
        if not isinstance(cause, OptimizationStopped | SafeToQuoteError | RootBudgetExceeded):
            print_note(f"error: {type(cause).__name__}: {cause}")
            return


async def _end_leftover_tasks() -> None:
    """Those that the agent's code or a model's client started and left."""
    if leftovers := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in leftovers:
            task.cancel()
        await asyncio.wait(leftovers, timeout=_LEFTOVER_WAIT_SECONDS)


def _exit_status(run: OptimizationRunSnapshot) -> int:
    status = _EXIT_STATUS[run.run_status or RunStatus.FAILED]
    if run.run_status is RunStatus.CANCELLED:
        return signals.EXIT_STATUS.get(run.cancel_reason or "", status)
    return status
