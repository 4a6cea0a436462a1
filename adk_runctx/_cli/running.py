"""Runs a job in a terminal: signals, the event loop and the exit status."""

import asyncio
import dataclasses
import sys
from contextlib import AsyncExitStack, closing, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from .._api.options import Options
from .._api.running import Outcome, run_job
from .._api.shared_budgets import budgets_named
from .._cases.files import load_dotenv
from .._core.errors import (
    BadInput,
    OptimizationStopped,
    RootBudgetExceeded,
    SafeToQuoteError,
    causes,
)
from .._core.values import RunStatus
from .._folder.storage import CannotWrite
from .._report.summary import read_summary
from .._report.text import report_text
from .._runtime.context import OptimizationRunContext, run_of
from .._runtime.files import FolderInUse
from .._runtime.terminal import one_line, print_note
from . import signals
from .logs import set_up_logging
from .output_dir import chosen_folder, remove_if_unused
from .result import is_judged, outcome_lines

_EXIT_STATUS = {RunStatus.BUDGET_EXCEEDED: 3, RunStatus.CANCELLED: 4}
_GATE_FAILED = 5
_LEFTOVER_WAIT_SECONDS = 5


def run_command(**flags: Any) -> int:
    """Run the job that the flags describe, print what came of it, and return the exit status."""
    options = Options.from_flags(**flags, progress=True)
    set_up_logging(options.log_level)
    if options.budget:  # The address of Redis may be in there.
        load_dotenv(options.agent_dir)
    stdout, context = sys.stdout, options.new_context()
    # The agent's code and some model clients print, and their text is not the result.
    # `asyncio.Runner` would end by waiting for threads that may be stuck.
    with (
        redirect_stdout(sys.stderr),
        closing(asyncio.new_event_loop()) as loop,
        chosen_folder(options) as output_dir,
    ):
        signals.exit_on_signal(lambda: remove_if_unused(options, output_dir))
        redis = AsyncExitStack()
        try:  # Unlike a function's caller, we can end the agent's tasks before the last charges.
            shared = loop.run_until_complete(
                redis.enter_async_context(budgets_named(options.budget))
            )
            with shared.bind():
                task = loop.create_task(_lines_and_status(options, output_dir, context))
            _run_to_its_end(task, context)
            is_delivered = loop.run_until_complete(shared.deliver_charges())
            loop.run_until_complete(_end_leftover_tasks())
            lines, status = task.result()
        finally:
            loop.run_until_complete(redis.aclose())
    with suppress(OSError):  # A closed pipe changes nothing about how the run ended.
        print("\n".join(lines), file=stdout, flush=True)
    return status or (0 if is_delivered else 1)


def _run_to_its_end(task: "asyncio.Task[Any]", context: OptimizationRunContext) -> None:
    loop = task.get_loop()
    while not task.done():
        try:
            loop.run_until_complete(asyncio.wait([task]))
        except (SystemExit, KeyboardInterrupt) as error:  # A tool raised it, out of the loop.
            if run_of(context).is_attached:
                run_of(context).record_error(error)
            context.request_cancel("exit", grace=0)
    loop.run_until_complete(_end_leftover_tasks())  # Their calls are charged as they end.


async def _lines_and_status(
    options: Options, output_dir: Path | None, context: OptimizationRunContext
) -> tuple[list[str], int]:
    """Turn every way of ending, but for bad input, into what to print and how to exit."""
    try:
        in_the_folder = dataclasses.replace(options, output_dir=output_dir)
        outcome = await run_job(in_the_folder, context, lambda: signals.cancel_on_signal(context))
    except FolderInUse as error:
        raise BadInput(str(error)) from error
    except BaseException as error:
        if not run_of(context).is_attached:
            if isinstance(error, ImportError):
                problem = "this command needs the 'cli' extra of adk-runctx"
                raise BadInput(f"{problem}; missing: {error.name or error.__cause__}") from error
            raise
        # The job has written its files on this way out too.
        print_note(f"error: the run was ended by {type(error).__name__}")
        summary = read_summary(options.started_in / str(output_dir))
        return [report_text(summary), f"Files: {one_line(str(output_dir))}"], 1
    return outcome_lines(outcome, options, str(output_dir)), _exit_status(outcome)


def _exit_status(outcome: Outcome) -> int:
    """Also print a stop's cause to stderr. A gate that could judge decides."""
    stop = outcome.stop
    if is_judged(outcome):
        return 0 if outcome.result.passed else _GATE_FAILED
    if stop is None:
        return 0
    for cause in causes(stop):
        if not isinstance(cause, OptimizationStopped | SafeToQuoteError | RootBudgetExceeded):
            # Its text may quote a prompt, so the receipt does not have it.
            print_note(f"error: {type(cause).__name__}: {cause}")
            break
    run = stop.snapshot
    if isinstance(stop.__cause__, CannotWrite) or run.run_status not in _EXIT_STATUS:
        return 1
    if run.run_status is RunStatus.CANCELLED and run.cancel_reason in signals.EXIT_STATUS:
        return signals.EXIT_STATUS[run.cancel_reason]
    return _EXIT_STATUS[run.run_status]


async def _end_leftover_tasks() -> None:
    """Cancel the tasks that the agent's code or a model client left running."""
    if leftovers := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in leftovers:
            task.cancel()
        await asyncio.wait(leftovers, timeout=_LEFTOVER_WAIT_SECONDS)
