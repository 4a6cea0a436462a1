"""What `optimize` and `compare` share: running a job to its end, and printing what came of it."""

import asyncio
import dataclasses
import itertools
import os
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, NamedTuple, TextIO, TypeVar

import rich.console  # noqa: F401 - for the progress. A missing extra is named before any work.

from .._adk.seams.evaluation import local_eval_config
from .._cases.loading import Project, metrics_file_of
from .._cases.origin import samplers_for
from .._core.errors import (
    BadInput,
    OptimizationStopped,
    RootBudgetExceeded,
    SafeToQuoteError,
    causes,
    refusal_in,
)
from .._core.observer_events import RunStarted
from .._core.values import OptimizationBudgets, RunStatus
from .._folder import formats
from .._folder.history import History
from .._folder.journal import read_journal
from .._folder.setup import Setup
from .._folder.storage import CannotWrite, earlier_file_in, make_private_folder
from .._job.budget import is_job_refusal
from .._job.phase import setup_in
from .._job.results import ComparisonResult, JobResult, summary_of
from .._report import gates
from .._report.summary import read_summary
from .._runtime.context import OptimizationRunContext, run_of
from .._runtime.files import FolderInUse
from .._runtime.terminal import one_line, print_note
from . import signals
from .limits import limits_for
from .options import Options
from .report import report_text
from .result import result_lines
from .shared_budgets import SharedBudgets

R = TypeVar("R", JobResult, ComparisonResult)

_EXIT_STATUS = {
    RunStatus.COMPLETED: 0,
    RunStatus.FAILED: 1,
    RunStatus.BUDGET_EXCEEDED: 3,
    RunStatus.CANCELLED: 4,
}
_CONCURRENCY = 4
_LEFTOVER_WAIT_SECONDS = 5


class Output(NamedTuple):
    """What a command prints to stdout, and how it exits."""

    lines: list[str]
    exit_status: int


class Command(ABC, Generic[R]):
    """Runs a job or a comparison."""

    def __init__(self, options: Options, project: Project, folder: str) -> None:
        self.options, self.project, self.folder = options, project, folder
        budgets = OptimizationBudgets(
            max_model_calls=options.max_model_calls,
            max_provider_reported_tokens=options.max_provider_reported_tokens,
            require_verified_usage=options.require_verified_usage,
        )
        self.context = OptimizationRunContext(
            budgets, timeout=options.timeout, cancel_grace=options.cancel_grace
        )
        path, given = options.started_in / folder, (project.sampler, project.test_sampler)
        self.setup = Setup()
        with suppress(
            BadInput
        ):  # The run says what is wrong with the folder, once it has the lock.
            self.setup = setup_in(path, *given, project.agent)
        sampler, test, _ = samplers_for(self.setup, *given, project.agent)
        self.planned = dataclasses.replace(project, sampler=sampler, test_sampler=test)  # type: ignore[arg-type]
        """The project with the split and the models that the folder keeps."""
        limits, self._note_on_limits = limits_for(options, self.setup, path)
        parallelism = local_eval_config(project.sampler).parallelism
        self.settings: dict[str, Any] = options.job_settings | {
            **limits,
            "folder": path,
            "concurrency": options.job_settings["concurrency"] or parallelism or _CONCURRENCY,
            "app": project.app,
            "progress": True,
            "observers": [self._print_folder],
        }
        """The keywords that a `Job` and a `Comparison` both take."""

    @abstractmethod
    async def run(self) -> R: ...

    @abstractmethod
    def plan(self) -> list[str]:
        """Finish checking the input, and return the lines that describe the run."""

    def extra_lines(self, done: R) -> list[str]:
        """Return what this command prints after the result."""
        return []

    def execute(
        self, loop: asyncio.AbstractEventLoop, stdout: TextIO, shared: SharedBudgets
    ) -> int:
        """Run, print the result and return the exit status."""
        if self.options.dry_run:
            print(*self.plan(), *filter(None, [self._note_on_limits]), sep="\n", file=stdout)
            return 0
        if self.options.cases is not None:
            for line in self.plan():
                print(line, file=sys.stderr)
        task = loop.create_task(self.output())
        while not task.done():
            try:
                loop.run_until_complete(asyncio.wait([task]))
            except (SystemExit, KeyboardInterrupt) as error:  # A tool raised it, out of the loop.
                if run_of(self.context).is_attached:
                    run_of(self.context).record_error(error)
                self.context.request_cancel("exit", grace=0)
        loop.run_until_complete(_end_leftover_tasks())  # Their calls are charged as they end.
        is_delivered = loop.run_until_complete(shared.deliver_charges())
        if not is_delivered:
            loop.run_until_complete(_end_leftover_tasks())
        try:
            output: Output = task.result()
        except FolderInUse as error:
            raise BadInput(str(error)) from error
        with suppress(OSError):  # a closed pipe changes nothing about how the run ended
            print("\n".join(output.lines), file=stdout, flush=True)
        return output.exit_status or (0 if is_delivered else 1)

    async def output(self) -> Output:
        """Run, and turn every way of ending into an `Output`."""
        signals.cancel_on_signal(self.context)
        try:
            done = await self.run()
        except OptimizationStopped as stop:
            return self._result(stop.partial_result, exit_status_after(stop), refusal_in(stop))
        except (BadInput, FolderInUse):
            raise
        except BaseException as error:  # The job has written its files on this way out too.
            print_note(f"error: the run was ended by {type(error).__name__}")
            summary = read_summary(self.settings["folder"])
            return Output([report_text(summary), f"Files: {one_line(self.folder)}"], 1)
        return self._result(done, 0, None)

    def _print_folder(self, record: object) -> None:
        if isinstance(record, RunStarted):
            print_note(f"writing to {self.folder}")
            if self._note_on_limits:
                print_note(self._note_on_limits)

    def _result(self, done: R, status: int, refusal: RootBudgetExceeded | None) -> Output:
        """Word the result. A gate decides the exit status, unless something cut the run short."""
        summary = summary_of(done)
        config = metrics_file_of(self.project)
        lines = result_lines(summary, done.receipt, self.options, self.folder, refusal, config)
        lines += self.extra_lines(done)
        met_own_limit = status == _EXIT_STATUS[RunStatus.BUDGET_EXCEEDED] and (
            refusal is None or is_job_refusal(refusal)
        )
        if self.options.has_a_gate and summary.record and (status == 0 or met_own_limit):
            failures = gates.failed_gates(
                summary.record, self.options.require, self.options.max_worse_cases
            )
            if failures is not None:
                lines += [f"Gate failed: {each}" for each in failures] or ["Gate passed."]
                status = gates.FAILED if failures else 0
        return Output(lines, status)


def exit_status_after(stop: OptimizationStopped) -> int:
    """Print the stop's cause to stderr, and return the exit status for it."""
    for cause in causes(stop):
        if not isinstance(cause, OptimizationStopped | SafeToQuoteError | RootBudgetExceeded):
            # Its text may quote a prompt, so the receipt does not have it.
            print_note(f"error: {type(cause).__name__}: {cause}")
            break
    if isinstance(stop.__cause__, CannotWrite):
        return 1
    run = stop.snapshot
    if run.run_status is RunStatus.CANCELLED and run.cancel_reason in signals.EXIT_STATUS:
        return signals.EXIT_STATUS[run.cancel_reason]
    return _EXIT_STATUS[run.run_status or RunStatus.FAILED]


async def _end_leftover_tasks() -> None:
    """Cancel the tasks that the agent's code or a model client left running."""
    if leftovers := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in leftovers:
            task.cancel()
        await asyncio.wait(leftovers, timeout=_LEFTOVER_WAIT_SECONDS)


@contextmanager
def chosen_folder(options: Options) -> Iterator[str]:
    """Yield the folder's name, relative to where the command started.

    A new folder is made at once, to claim its name, and is removed if nothing is written to it.
    """
    if options.output_dir is not None:
        _check_output_dir(options.started_in / options.output_dir, options)
        yield str(options.output_dir)
    elif options.dry_run:
        yield ""
    else:
        name = _new_folder(options.started_in)
        try:
            yield name
        finally:
            with suppress(OSError):
                if os.listdir(path := options.started_in / name) == [formats.GITIGNORE]:
                    (path / formats.GITIGNORE).unlink()
                    path.rmdir()


def _check_output_dir(path: Path, options: Options) -> None:
    if path.exists() and not path.is_dir():
        raise BadInput(f"{path} is not a folder: choose another --output-dir")
    name = earlier_file_in(path)
    if name and not (options.resume or options.estimate or _holds_only_estimates(path, name)):
        can_resume = (path / formats.SAVED_WORK).exists()
        remedy = "add --resume to continue it, or " if can_resume else ""
        raise BadInput(
            f"{path} already holds {name} from an earlier run: {remedy}choose another --output-dir"
        )


def _holds_only_estimates(path: Path, earlier_file: str) -> bool:
    if earlier_file != formats.JOURNAL or not (path / formats.SAVED_WORK).exists():
        return False
    return History(read_journal(path / formats.JOURNAL)).runs == 0


def _new_folder(base: Path) -> str:
    name = stem = time.strftime("adk-runctx-%Y%m%d-%H%M%S")
    numbers = itertools.count(2)
    while True:
        try:
            make_private_folder(base / name)
            return name
        except FileExistsError:
            name = f"{stem}-{next(numbers)}"
        except OSError as error:
            raise BadInput(f"cannot write to {base}: {error.strerror}") from error
