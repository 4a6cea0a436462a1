"""`optimize`: builds a `Job` on a loaded project, and prints what came of it."""

from __future__ import annotations

import asyncio
import json
from contextlib import suppress
from typing import NamedTuple, TextIO

import rich.console  # noqa: F401 - for the progress. A missing extra is named before any work.
from google.adk.agents import LlmAgent
from google.adk.workflow import BaseNode

from .._adk.optimizers.table import built_in_named
from .._adk.seams.evaluation import local_eval_config
from .._adk.targets import Targets
from .._core.errors import OptimizationStopped, RootBudgetExceeded, SafeToQuoteError, causes
from .._core.records import RunStarted
from .._core.values import OptimizationRunSnapshot, RunStatus
from .._jobs.job import Job, JobResult
from .._jobs.reading import BadInput
from .._jobs.reporting.report import read_report, report_of
from .._jobs.storage.folder import CannotWrite
from .._jobs.terminal import note
from .._project.loading import Project
from .._project.optimizer_config import build_optimizer
from .._project.prompt_files import with_prompts
from .._runtime.context import OptimizationRunContext, run_of
from .._runtime.files import FolderInUse
from . import report, result_text, signals
from .options import Options
from .output_dir import choose_folder

_EXIT_STATUS = {
    RunStatus.COMPLETED: 0,
    RunStatus.FAILED: 1,
    RunStatus.BUDGET_EXCEEDED: 3,
    RunStatus.CANCELLED: 4,
}
_DEFAULT_CONCURRENCY = 4
_LEFTOVER_WAIT_SECONDS = 5


class _Output(NamedTuple):
    lines: list[str]
    exit_status: int


def optimize(
    options: Options,
    project: Project,
    optimizer_config: object,
    loop: asyncio.AbstractEventLoop,
    stdout: TextIO,
) -> int:
    command = _Command(options, project, optimizer_config)
    try:
        output = command.run_to_its_end(loop)
    except FolderInUse as error:
        raise BadInput(str(error)) from error
    with suppress(OSError):  # a closed pipe changes nothing about how the run ended
        print(*output.lines, sep="\n", file=stdout, flush=True)
    return output.exit_status


def _stand_in_for(seed: BaseNode, options: Options) -> LlmAgent:
    """Refuse bad targets before a folder is made."""
    is_gepa = built_in_named(options.optimizer).gepa_parts is not None
    stand_in = Targets(seed, options.target or None, is_gepa=is_gepa).stand_in()
    if not isinstance(stand_in.instruction, str):
        raise BadInput(
            f"the root agent in {options.agent_dir} has no text instruction to rewrite: "
            "name another agent with --target"
        )
    return stand_in


class _Command:
    def __init__(self, options: Options, project: Project, optimizer_config: object) -> None:
        self._options = options
        self._seed = project.agent
        if options.prompts is not None:
            self._seed = with_prompts(project.agent, options.started_in / options.prompts)
        stand_in = _stand_in_for(self._seed, options)
        kind, path = options.optimizer, options.optimizer_config_file_path
        optimizer = build_optimizer(
            kind, optimizer_config, path, stand_in, project.sampler, options.started_in
        )
        parallelism = getattr(local_eval_config(project.sampler), "parallelism", None)  # newer ADKs
        self._context = OptimizationRunContext(
            options.budgets, timeout=options.timeout, cancel_grace=options.cancel_grace
        )
        self._folder = choose_folder(options)
        self._job = Job(
            optimizer,
            self._seed,
            project.sampler,
            targets=options.target or None,
            folder=options.started_in / self._folder,
            max_total_calls=options.max_total_calls,
            max_total_tokens=options.max_total_tokens,
            hard=options.hard,
            concurrency=options.concurrency or parallelism or _DEFAULT_CONCURRENCY,
            retries=options.retries,
            output_cap=options.output_cap,
            case_timeout=options.case_timeout,
            reuse_verdicts=not options.no_reuse_verdicts,
            app=project.app,
            progress=True,
            observers=[self._say_where],
        )

    def run_to_its_end(self, loop: asyncio.AbstractEventLoop) -> _Output:
        task = loop.create_task(self._estimate() if self._options.estimate else self._run())
        while not task.done():
            try:
                loop.run_until_complete(asyncio.wait([task]))
            except (SystemExit, KeyboardInterrupt) as error:  # a tool's; it stops asyncio's loop
                if run_of(self._context).is_attached:
                    run_of(self._context).record_error(error)
                self._context.request_cancel("exit", grace=0)
        loop.run_until_complete(_end_leftover_tasks())
        return task.result()

    def _say_where(self, record: object) -> None:
        if isinstance(record, RunStarted):
            note(f"writing to {self._folder}")

    async def _run(self) -> _Output:
        signals.cancel_on_signal(self._context)
        try:
            done = await self._job.run(self._context)
        except OptimizationStopped as stop:
            _note_cause(stop)
            lines = self._result_lines(stop.partial_result)
            is_unwritten = isinstance(stop.__cause__, CannotWrite)
            return _Output(lines, 1 if is_unwritten else _exit_status(stop.snapshot))
        except (BadInput, FolderInUse):
            raise
        except BaseException as error:  # The job has written its files on this way out too.
            note(f"error: the run was ended by {type(error).__name__}")
            summary = read_report(self._options.started_in / self._folder)
            return _Output([report.render(summary), result_text.files_line(self._folder)], 1)
        return _Output(self._result_lines(done), 0)

    async def _estimate(self) -> _Output:
        files = result_text.files_line(self._folder)
        try:
            async with asyncio.timeout(self._options.timeout):
                return _Output([result_text.render_estimate(await self._job.estimate()), files], 0)
        except OptimizationStopped as stop:
            _note_cause(stop)
            return _Output([f"No estimate: {stop}", files], _exit_status(stop.snapshot))
        except TimeoutError:
            return _Output(["No estimate: the deadline came first", files], 4)

    def _result_lines(self, done: JobResult) -> list[str]:
        receipt = done.receipt
        lines = [result_text.render(self._seed, done.best_agent, receipt), ""]
        if self._options.print_detailed_results:
            details = getattr(done.result, "gepa_result", None)
            lines += [json.dumps(details, indent=2, default=repr), ""]
        return [
            *lines,
            report.render(report_of(receipt)),
            *result_text.how_to_carry_on(receipt, self._options, self._folder),
            result_text.files_line(self._folder),
        ]


def _note_cause(stop: OptimizationStopped) -> None:
    """An error's own words may quote a prompt, so they go to stderr and not into the receipt."""
    for cause in causes(stop):
        if not isinstance(cause, OptimizationStopped | SafeToQuoteError | RootBudgetExceeded):
            note(f"error: {type(cause).__name__}: {cause}")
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
