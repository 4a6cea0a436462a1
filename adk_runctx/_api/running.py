"""Takes a job from its options to its outcome.

Loading finds a mistake in a flag or a file before ADK is imported, which takes seconds. That is why
`jobs` is imported only afterwards.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from .._cases.files import read_config
from .._cases.loading import Project, load_project
from .._cases.split import NO_SPLIT
from .._core.errors import BadInput, OptimizationStopped
from .._core.observer_events import RunStarted
from .._folder import formats
from .._folder.history import History
from .._folder.journal import read_journal
from .._folder.storage import earlier_file_in
from .._runtime.context import OptimizationRunContext
from .._runtime.terminal import escape_controls
from .options import Options

if TYPE_CHECKING:
    from .plan import RunPlan


class Outcome(NamedTuple):
    """What came of a call. After a dry run it has only the `plan`."""

    plan: RunPlan
    result: Any = None
    """The job's result, also after a stop, or else its `Estimate`."""
    stop: OptimizationStopped | None = None
    """What ended the run early, if anything did."""


async def run_job(
    options: Options, context: OptimizationRunContext, on_start: Callable[[], object] = lambda: None
) -> Outcome:
    """Run the job that the options describe, or only check it or estimate its cost."""
    _check_output_dir(options)
    path = options.optimizer_config_file_path
    optimizer_config = read_config(path) if path else {}
    project = await _load(options)
    from .jobs import job_for

    notes: list[str] = []

    def print_notes(event: object) -> None:
        if isinstance(event, RunStarted):  # By now the folder has been accepted too.
            with suppress(OSError):
                print(*map(escape_controls, notes), sep="\n", file=sys.stderr)

    shows_progress = options.job_settings.get("progress")
    job, plan = job_for(options, project, optimizer_config, [print_notes] if shows_progress else [])
    if options.dry_run:
        return Outcome(plan)
    if shows_progress:
        notes += plan.lines() + [f"writing to {options.output_dir}"] * bool(options.output_dir)
    on_start()
    try:
        return Outcome(plan, await (job.estimate if options.estimate else job.run)(context))
    except OptimizationStopped as stop:
        return Outcome(plan, stop.partial_result, stop)


async def _load(options: Options) -> Project:
    columns: dict[str, list[str]] = {}
    for role, names in options.column:
        columns.setdefault(role, []).extend(names if isinstance(names, list | tuple) else [names])
    has_no_split = options.command != "optimize" and options.cases is not None
    return await load_project(
        options.agent_dir if isinstance(options.agent, str) else options.agent,
        options.sampler_config_file_path,
        validation_eval_set=options.eval_set,
        test_eval_set=options.test_set,
        cases=options.cases,
        columns=columns,
        metrics=dict(options.metric),
        rubrics=options.rubric,
        judge_model=options.judge_model,
        split=NO_SPLIT if has_no_split else options.split,
    )


def _check_output_dir(options: Options) -> None:
    """Refuse a folder that is in the way, or that holds a job which is not to be resumed."""
    if (path := options.folder) is None:
        return
    if path.exists() and not path.is_dir():
        raise BadInput(f"{path} is not a folder: choose another --output-dir")
    if not (name := earlier_file_in(path)) or options.resume or options.estimate:
        return
    can_resume = (path / formats.SAVED_WORK).exists()
    if name == formats.JOURNAL and can_resume and not History(read_journal(path / name)).runs:
        return  # It holds only estimates.
    remedy = "add --resume to continue it, or " if can_resume else ""
    raise BadInput(
        f"{path} already holds {name} from an earlier run: {remedy}choose another --output-dir"
    )
