"""`optimize` and `compare`: all that the commands of those names do, without a terminal.

Each loads the user's files, runs a job and reports on it. Loading finds a mistake in a flag or a
file before ADK is imported, which takes seconds. That is why `jobs` is imported only afterwards.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio

from .._cases.files import read_config
from .._cases.loading import Project, load_project
from .._cases.split import NO_SPLIT
from .._core.errors import OptimizationBudgetExceeded, OptimizationStopped, refusal_in
from .._record.receipt import Estimate
from .._report.gates import failed_gates
from .._report.summary import Summary
from .._runtime.context import OptimizationRunContext
from .options import Options

if TYPE_CHECKING:
    from .._job.results import ComparisonResult, JobResult
    from .plan import RunPlan


class Outcome(NamedTuple):
    """What came of a call. After a dry run it has only the `plan`."""

    plan: RunPlan
    result: JobResult | ComparisonResult | Estimate | None = None
    stop: OptimizationStopped | TimeoutError | None = None
    """What ended the run early, if anything did."""
    summary: Summary | None = None
    """All that is shown of a job's result."""
    failed_gates: list[str] | None = None
    """Why each gate failed. It is `None` with no gate, or with no complete result to judge."""


async def optimize(
    options: Options, context: OptimizationRunContext, on_start: Callable[[RunPlan], object]
) -> Outcome:
    """Search for a better prompt and test it, or only check or estimate that job."""
    path = options.optimizer_config_file_path
    optimizer_config = read_config(path) if path else {}
    project = await _load(options, options.split)
    from .jobs import job_for

    job, plan = job_for(options, project, optimizer_config)
    if options.dry_run:
        return Outcome(plan)
    on_start(plan)
    if not options.estimate:
        return await _reported(job.run(context), options, plan)
    try:
        with anyio.fail_after(options.timeout):
            return Outcome(plan, await job.estimate())
    except (OptimizationStopped, TimeoutError) as stop:
        return Outcome(plan, stop=stop)


async def compare(
    options: Options, context: OptimizationRunContext, on_start: Callable[[RunPlan], object]
) -> Outcome:
    """Run the agent and a changed copy on the same cases, or only check that comparison."""
    project = await _load(options, NO_SPLIT if options.cases else None)
    from .jobs import comparison_for

    comparison, plan = comparison_for(options, project)
    if options.dry_run:
        return Outcome(plan)
    on_start(plan)
    return await _reported(comparison.run(context), options, plan)


async def _load(options: Options, split: Any) -> Project:
    columns: dict[str, list[str]] = {}
    for role, name in options.column:
        columns.setdefault(role, []).append(name)
    return await load_project(
        options.agent_dir,
        options.sampler_config_file_path,
        validation_eval_set=options.eval_set,
        test_eval_set=options.test_set,
        cases=options.cases,
        columns=columns,
        metrics=dict(options.metric),
        rubrics=options.rubric,
        judge_model=options.judge_model,
        split=split,
    )


async def _reported(
    run: Awaitable[JobResult | ComparisonResult], options: Options, plan: RunPlan
) -> Outcome:
    """Await a run. The gates judge it if nothing but the job's own limits has cut it short."""
    from .._job.budget import is_job_refusal
    from .._job.results import summary_of

    stop, is_judged = None, options.has_a_gate
    try:
        done = await run
    except OptimizationStopped as error:
        stop, done, refusal = error, error.partial_result, refusal_in(error)
        is_own = refusal is None or is_job_refusal(refusal)
        is_judged &= isinstance(error, OptimizationBudgetExceeded) and is_own
    summary, failures = summary_of(done), None
    if is_judged and summary.record:
        failures = failed_gates(summary.record, options.gates)
    return Outcome(plan, done, stop, summary, failures)
