"""`Comparison`: two agents on the same cases, with no search."""

from __future__ import annotations

import os
from collections.abc import Iterable

from google.adk.apps import App
from google.adk.optimization.data_types import UnstructuredSamplingResult
from google.adk.optimization.sampler import Sampler
from google.adk.workflow import BaseNode

from .._adk.tree import checked_root
from .._core import arguments
from .._core.observer_events import Observer
from .._runtime.context import OptimizationRunContext, run_of
from .comparing import Comparing
from .job_run import context_or_default, run_job
from .results import ComparisonResult
from .settings import Settings


class Comparison:
    """Runs two agents on a sampler's validation cases, and says whether one is really better.

    It has a job's budget, retries, folder, resume and stops.

    Args:
        baseline: The agent or workflow to compare with. It is not changed.
        candidate: The one whose gain is measured. It may differ in any way, or in none.
        sampler: Any that can score one case at a time. Only its validation cases are run.
        repeats: How often each agent runs each case. It may be raised between runs.
        folder: Where the saved work and the receipt go. With `None` nothing is written.
        max_total_calls: A limit on all model calls, over all runs of the comparison.
        max_total_tokens: The same for tokens. Calls in flight can pass it.
        hard: Whether the token limit is a ceiling that is never passed.
        output_cap: Under a hard limit, the most tokens for an answer that has no cap of its own.
        concurrency: How many cases may be in flight.
        retries: How often a call is tried again after a passing fault.
        case_timeout: How many seconds a case may run, our own waits aside, before it errors.
        reuse_verdicts: Whether a judge's vote is reused when the same request comes up again.
        app: An `App` whose plugins a `LocalEvalSampler` is to run both agents with.
        progress: Whether to show progress on stderr.
        observers: Callables that hear of every call, and of the run's start, batches and end.
    """

    def __init__(
        self,
        baseline: BaseNode,
        candidate: BaseNode,
        sampler: Sampler[UnstructuredSamplingResult],
        *,
        repeats: int = 1,
        folder: str | os.PathLike[str] | None = None,
        max_total_calls: int | None = None,
        max_total_tokens: int | None = None,
        hard: bool = False,
        output_cap: int | None = None,
        concurrency: int = 4,
        retries: int = 8,
        case_timeout: float | None = None,
        reuse_verdicts: bool = True,
        app: App | None = None,
        progress: bool = False,
        observers: Iterable[Observer] = (),
    ) -> None:
        self._sides = checked_root("baseline", baseline), checked_root("candidate", candidate)
        self._repeats = arguments.count("repeats", repeats, at_least=1)
        self._notes: list[str] = []
        self._settings = Settings.checked(
            sampler,
            folder=folder,
            max_total_calls=max_total_calls,
            max_total_tokens=max_total_tokens,
            hard=hard,
            output_cap=output_cap,
            concurrency=concurrency,
            retries=retries,
            case_timeout=case_timeout,
            reuse_verdicts=reuse_verdicts,
            app=app,
            progress=progress,
            observers=observers,
        )

    async def run(self, run_context: OptimizationRunContext | None = None) -> ComparisonResult:
        """Run the comparison, or carry on from where it stopped. It ends as `Job.run` does.

        After a stop, the scores and the gain rest on the cases before the first unfinished one.
        """
        context = context_or_default(run_context)
        (run := run_of(context)).require_unused(self)
        work = Comparing(self._sides, self._repeats, self._settings, context, self._notes)
        return await run_job(work, self._settings, run)


def add_notes(comparison: Comparison, notes: Iterable[str]) -> None:
    """For the command, which knows where the prompts came from."""
    comparison._notes += notes
