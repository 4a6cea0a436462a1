"""`Job`: an optimization whose unit of work is one case."""

import os
from collections.abc import Iterable

from google.adk.apps import App
from google.adk.optimization.data_types import UnstructuredSamplingResult
from google.adk.optimization.sampler import Sampler
from google.adk.workflow import BaseNode

from .._adk.optimizers.table import built_in_of, rewrites_several_agents
from .._adk.targets import Targets
from .._adk.tree import checked_root
from .._cases.origin import Samplers, samplers_for
from .._core import arguments
from .._core.observer_events import Observer
from .._core.rewrite_rules import RewriteRules, require_feasible, require_room_for_prohibitions
from .._folder.setup import Setup
from .._record.receipt import Estimate
from .._runtime.context import OptimizationRunContext, require_support, run_of
from .._runtime.run import Run
from .phase import MakeKind, R, check_input, context_or_default, run_job
from .results import JobResult
from .search import EstimateRun, Optimizer, SearchPlan, SearchRun
from .settings import Settings, check_sampler
from .tested_search import TestedSearchRun


class Job:
    """An optimization in which each case is run, retried, counted and saved on its own.

    Args:
        optimizer: Any that accepts a run context. Only the built-in ones can resume.
        agent: The seed: an agent or a workflow, with all that it holds. It is not changed.
        sampler: Any that can score one case at a time. The job meters it.
        targets: The names of the agents whose instructions are rewritten, or `"*"` for all. By
            default the root, or all if that is no `LlmAgent`. Several need a GEPA optimizer.
        test: A sampler whose validation cases the search never sees. Afterwards the seed and the
            best prompt are compared on them, in the same folder and budget.
        rewrite: Guidance, a length limit and passages to keep for each rewritten text, and whether
            the optimizer is told why a case failed. It needs a built-in optimizer.
        rounds: End the search after this many proposals. It may be raised between runs.
        folder: Where the saved work, the receipt and the best prompt go. With `None` nothing is
            written, and the work is kept in this object.
        max_total_calls: A limit on all model calls, over all runs of the job.
        max_total_tokens: The same for tokens. The job passes it by at most one call.
        hard: Whether the token limit is a ceiling that is never passed. Each request then reserves
            the most that it can cost before it is sent.
        output_cap: Under a hard limit, the most tokens for an answer that has no cap of its own.
        concurrency: How many cases may be in flight.
        retries: How often a call is tried again after a 408, 429, 5xx or a lost connection.
        case_timeout: How many seconds a case may run, the job's own waits aside, before it errors.
        reuse_verdicts: Whether a judge's vote is reused when the same request comes up again.
        allow_changed_code: Whether to resume after a change to your source files, for a fix that
            changes no answer.
        app: An `App` whose plugins a `LocalEvalSampler` is to run the agent with.
        progress: Whether to show progress on stderr.
        observers: Callables that hear of every call, and of the run's start, batches and end.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        agent: BaseNode,
        sampler: Sampler[UnstructuredSamplingResult],
        *,
        targets: Iterable[str] | None = None,
        test: Sampler[UnstructuredSamplingResult] | None = None,
        rewrite: RewriteRules | None = None,
        rounds: int | None = None,
        folder: str | os.PathLike[str] | None = None,
        max_total_calls: int | None = None,
        max_total_tokens: int | None = None,
        hard: bool = False,
        output_cap: int | None = None,
        concurrency: int = 4,
        retries: int = 8,
        case_timeout: float | None = None,
        reuse_verdicts: bool = True,
        allow_changed_code: bool = False,
        app: App | None = None,
        progress: bool = False,
        observers: Iterable[Observer] = (),
    ) -> None:
        self._settings = Settings.from_arguments(locals())
        several = rewrites_several_agents(optimizer)
        checked = Targets(checked_root("agent", agent), targets, rewrites_several_agents=several)
        if test is not None:
            check_sampler("test", test, app)
        if rounds is not None:
            rounds = arguments.count("rounds", rounds, at_least=0)
            _require_built_in(optimizer, "rounds needs a built-in optimizer")
        if rewrite is not None:
            _check_rewrite(rewrite, optimizer, checked)
            if not self._settings.storage().may_hold_a_job:  # Paid work must always resume.
                require_room_for_prohibitions(rewrite, checked.texts)
        self._search = SearchPlan(optimizer, checked, test, rounds)

    async def run(self, run_context: OptimizationRunContext | None = None) -> JobResult:
        """Run the job, or resume from where its last run stopped.

        It returns and raises as `optimize` does under `run_context`, with a `JobResult` as the
        result and as a stop error's `partial_result`. With no context, a budget stop returns.
        A folder that is in use, damaged or another job's is a `ValueError`, with nothing spent.
        """
        run_context = context_or_default(run_context)
        run = run_of(run_context)
        require_support(self._search.optimizer, run)
        run.require_unused(self)
        return await self._run(self._kind_of_run(run_context), run)

    async def estimate(self) -> Estimate:
        """Run at most five of the seed's cases, and work out from them what the job will cost.

        The job keeps those cases, and counts them against its limits. It needs a built-in
        optimizer. Whatever stops it is raised as it is from `run`, a budget too.
        """
        _require_built_in(
            self._search.optimizer, "only a built-in optimizer's cost can be estimated"
        )
        context = OptimizationRunContext()

        def make(setup: Setup) -> EstimateRun:
            return EstimateRun(self._search, self._settings, context, setup, self._samplers(setup))

        estimate = await self._run(make, run_of(context))
        if estimate is None:
            raise ValueError("there is no case to estimate from: the seed's first batch is empty")
        return estimate

    def _kind_of_run(self, context: OptimizationRunContext) -> MakeKind[JobResult]:
        def make(setup: Setup) -> SearchRun:
            search, samplers = self._search, self._samplers(setup)
            kind = SearchRun if samplers.test is None else TestedSearchRun
            return kind(search, self._settings, context, setup, samplers)

        return make

    def _samplers(self, setup: Setup) -> Samplers:
        search = self._search
        return samplers_for(setup, self._settings.sampler, search.test, search.targets.root)

    async def _run(self, make: MakeKind[R], run: Run) -> R:
        search = self._search
        return await run_job(make, self._settings, run, search.targets.root, search.test)


def check_input_of(job: Job, setup: Setup) -> None:
    """Make the checks with which `run` starts, for a dry run."""
    check_input(job._kind_of_run(OptimizationRunContext()), job._settings, setup)


def settings_of(job: Job) -> Settings:
    return job._settings


def _require_built_in(optimizer: Optimizer, problem: str) -> None:
    if built_in_of(optimizer) is None:
        raise ValueError(f"{problem}; got {type(optimizer).__name__}")


def _check_rewrite(rules: object, optimizer: Optimizer, targets: Targets) -> None:
    if not isinstance(rules, RewriteRules):
        raise TypeError(f"rewrite must be a RewriteRules or None; got {type(rules).__name__}")
    _require_built_in(optimizer, "rewrite needs a built-in optimizer")
    require_feasible(rules, targets.texts)
