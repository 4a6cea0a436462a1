"""One governed run from the command line, and the files that it leaves."""

from __future__ import annotations

import asyncio
import json
import sys
from contextlib import closing, redirect_stdout, suppress
from functools import partial
from importlib import metadata
from typing import Any

import msgspec

from .._adk.metering.samplers import metered_sampler
from .._adk.seams import skills_of
from .._budgets.root import RootBudget
from .._core.errors import Explained, OptimizationStopped, RootBudgetExceeded
from .._core.values import OptimizationRunSnapshot, RunStatus
from .._runtime.context import OptimizationRunContext, run_of
from . import formats, outcome, report, signals
from .inputs.project import Project, load_project
from .options import Options
from .outage import OutageGuard
from .output_dir import OutputDir
from .progress import Progress
from .terminal import note, one_line

_EXIT_STATUS = {
    RunStatus.COMPLETED: 0,
    RunStatus.FAILED: 1,
    RunStatus.BUDGET_EXCEEDED: 3,
    RunStatus.CANCELLED: 4,
}
_LEFTOVER_WAIT_SECONDS = 5


def optimize(options: Options) -> int:
    stdout = sys.stdout
    # The agent's code and some model clients print, and their text is not the result.
    # `asyncio.Runner` would end by waiting for threads that may be stuck.
    with redirect_stdout(sys.stderr), closing(asyncio.new_event_loop()) as loop:
        paths = options.sampler_config_file_path, options.optimizer_config_file_path
        loading = load_project(options.agent_dir, options.optimizer, *paths)
        job = _Job(options, loop.run_until_complete(loading))
        note(f"writing to {job.folder.name}")
        with job.progress.shown():
            result, why = job.run_to_its_end(loop)
        found = outcome.outcome_of(job.agent, result, job.progress.scores if job.simple else None)
        receipt = loop.run_until_complete(job.receipt(found, why))
        saved = _save(job.folder, found, receipt)

        sections = [outcome.render(found, receipt), report.render(report.report_of(receipt))]
        if options.print_detailed_results:
            sections.insert(1, json.dumps(found.details, indent=2, default=repr))
        files = one_line(job.folder.name)
        with suppress(OSError):  # a closed pipe changes nothing about how the run ended
            print("\n\n".join(sections), f"Files: {files}", sep="\n", file=stdout, flush=True)
    return _exit_status(receipt.run) if saved else 1


class _Job:
    def __init__(self, options: Options, project: Project) -> None:
        self.agent = project.agent
        self.simple = options.optimizer == "simple"
        self._options = options
        self._optimizer = project.optimizer
        self._sampler = OutageGuard(metered_sampler(project.sampler))
        validation_ids = None if self.simple else project.sampler.get_validation_example_ids()
        self.progress = Progress(options.budgets, options.root_limits, validation_ids)
        self._run = OptimizationRunContext(
            options.budgets,
            timeout=options.timeout,
            cancel_grace=options.cancel_grace,
            observers=[self.progress.observe],
        )
        signals.cancel_on_signal(self._run, self.progress.announce)
        self.folder = OutputDir(options.output_dir, options.started_in)
        self._root = RootBudget(
            max_model_calls=options.max_total_calls,
            max_total_tokens=options.max_total_tokens,
            observers=[self.folder.observe, self.progress.observe, self._sampler.observe],
        )

    def run_to_its_end(self, loop: asyncio.AbstractEventLoop) -> tuple[Any, str]:
        """Return the result, or the partial one, and why the run ended."""
        task = loop.create_task(self._optimize())
        while not task.done():
            try:
                loop.run_until_complete(task)
            except (SystemExit, KeyboardInterrupt) as error:  # a tool's; it stops asyncio's loop
                run_of(self._run).record_error(error)
                self._run.request_cancel("exit", grace=0)
        return task.result()

    async def _optimize(self) -> tuple[Any, str]:
        try:
            with self._root.bind():
                result = await self._optimizer.optimize(
                    self.agent, self._sampler, run_context=self._run
                )
        except OptimizationStopped as stop:
            cause = stop.__cause__
            if cause is not None and not isinstance(cause, Explained | RootBudgetExceeded):
                note(f"error: {type(cause).__name__}: {cause}")  # it may quote a prompt
            if isinstance(cause, RootBudgetExceeded):  # here the root's call limit has another name
                return stop.partial_result, str(stop).replace("max_model_calls", "max_total_calls")
            return stop.partial_result, str(stop)
        except BaseException as error:  # the files must be written on this way out too
            return None, f"the run was ended by {type(error).__name__}"
        finally:
            await _end_leftover_tasks()
        return result, "the optimizer finished"

    async def receipt(self, found: outcome.Outcome, why: str) -> formats.Receipt:
        return formats.Receipt(
            format_version=formats.FORMAT_VERSION,
            optimizer=self._options.optimizer,
            why=why,
            baseline_score=found.baseline_score,
            best_score=found.best_score,
            score_basis="training_batch" if self.simple else "validation",
            validation_score=found.validation_score,
            usage_coverage=self.progress.spend.coverage(),
            spend=self.progress.spend.rows(),
            root_limits=self._options.root_limits,
            root=await self._root.usage(),
            run=self._run.snapshot(),
            versions={
                name: metadata.version(name) for name in ("adk-runctx", "google-adk", "gepa")
            },
        )


async def _end_leftover_tasks() -> None:
    """`LocalEvalSampler`'s tasks outlive a cancel. Their calls must settle before we count."""
    if leftovers := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in leftovers:
            task.cancel()
        await asyncio.wait(leftovers, timeout=_LEFTOVER_WAIT_SECONDS)


def _save(folder: OutputDir, found: outcome.Outcome, receipt: formats.Receipt) -> bool:
    """Write all that can be written, and say whether that was everything."""
    files = {
        formats.BEST_PROMPT: str(found.best.instruction).encode(errors="backslashreplace"),
        formats.RECEIPT: msgspec.json.format(msgspec.json.encode(receipt)) + b"\n",
    }
    if receipt.optimizer == "gepa-root" and (skills := skills_of(found.best)):
        files[formats.BEST_SKILLS] = json.dumps(skills, indent=2).encode() + b"\n"
    ending = formats.RunEndedLine(run_status=receipt.run.run_status, why=receipt.why)
    steps = {name: partial(folder.write, name, content) for name, content in files.items()}
    steps[formats.JOURNAL] = partial(folder.append, ending)
    saved = True
    for name, step in steps.items():
        try:
            step()
        except OSError as error:
            note(f"error: cannot write {folder.path / name}: {error.strerror}")
            saved = False
    return saved


def _exit_status(run: OptimizationRunSnapshot) -> int:
    status = _EXIT_STATUS[run.run_status or RunStatus.FAILED]
    if run.run_status is RunStatus.CANCELLED:
        return signals.EXIT_STATUS.get(run.cancel_reason or "", status)
    return status
