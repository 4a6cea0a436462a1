"""`Job`: an optimization whose unit of work is one case."""

from collections.abc import Iterable
from functools import partial
from typing import Unpack

from google.adk.optimization.data_types import UnstructuredSamplingResult
from google.adk.optimization.sampler import Sampler
from google.adk.workflow import BaseNode

from .._adk.optimizers.table import built_in_of, rewrites_several_agents
from .._adk.targets import Targets
from .._adk.tree import checked_root
from .._cases.seen_cases import add_search
from .._core import arguments
from .._core.rewrite_rules import RewriteRules, require_feasible, require_room_for_prohibitions
from .._record.receipt import Estimate
from .._record.verdict import has_lost_its_test
from .._runtime.context import OptimizationRunContext, phase_of, require_support, run_of
from .estimate import run_first_cases
from .estimator import CostEstimator
from .results import JobResult
from .search import Search
from .search_work import Optimizer, SearchArguments, prepare_search
from .session import context_or_default, open_session
from .settings import Keywords, Settings, check_sampler
from .tested_search import search_and_test
from .work import check_without_running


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
        settings: The `folder`, limits such as `max_total_tokens`, and how cases run, such as
            `concurrency`. `Keywords` describes each.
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
        **settings: Unpack[Keywords],
    ) -> None:
        self._settings = Settings(sampler, **settings)
        several = rewrites_several_agents(optimizer)
        checked = Targets(checked_root("agent", agent), targets, rewrites_several_agents=several)
        if test is not None:
            check_sampler("test", test, self._settings.app)
        if rounds is not None:
            rounds = arguments.count("rounds", rounds, at_least=0)
            _require_built_in(optimizer, "rounds needs a built-in optimizer")
        if rewrite is not None:
            _check_rewrite(rewrite, optimizer, checked)
            if not self._settings.storage().may_hold_a_job:  # Paid work must always resume.
                require_room_for_prohibitions(rewrite, checked.texts)
        self._optimizer = optimizer
        search = SearchArguments(optimizer, checked, test, rewrite, rounds)
        self._prepare = partial(prepare_search, search, self._settings)

    async def run(self, run_context: OptimizationRunContext | None = None) -> JobResult:
        """Run the job, or resume from where its last run stopped.

        It returns and raises as `optimize` does under `run_context`, with a `JobResult` as the
        result and as a stop error's `partial_result`. With no context, a budget stop returns.
        A folder that is in use, damaged or another job's is a `ValueError`, with nothing spent.
        """
        context = context_or_default(run_context)
        require_support(self._optimizer, run := run_of(context))
        run.require_unused(self)
        async with open_session(self._settings, run, self._prepare) as (session, work):
            if work.test is None:
                search = Search(session, work, context)
                await session.attempt(search.run)
            else:
                search = Search(session, work, phase_of(context, keeps_the_ledger=True))
                await session.attempt(partial(search_and_test, search, session, work, context))
            best, record, (seed,) = search.decide_winner(), work.record, work.agents
            if has_lost_its_test(record):
                best = seed
            elif best is not seed and record.best is not record.seed:
                add_search(best, getattr(self._settings.path, "name", "memory"), record)
            result_with = partial(JobResult, best_agent=best, result=search.result())
            return await session.conclude(search.record_ending(), result_with)

    async def estimate(self, run_context: OptimizationRunContext | None = None) -> Estimate:
        """Run at most five of the seed's cases, and work out from them what the job will cost.

        The job keeps those cases, and counts them against its limits. It needs a built-in
        optimizer. Whatever stops it is raised as it is from `run`, a budget too.
        """
        _require_built_in(self._optimizer, "only a built-in optimizer's cost can be estimated")
        context = OptimizationRunContext() if run_context is None else run_context
        run_of(context).require_unused(self)
        async with open_session(self._settings, run_of(context), self._prepare) as (session, work):
            estimator = CostEstimator(work.size, work.record, work.examples.block)
            first_cases = partial(run_first_cases, session, work, context, estimator)
            await session.attempt(first_cases, is_estimate=True)
            session.end("only an estimate was made")
        if (estimate := estimator.estimate()) is None:
            raise ValueError("there is no case to estimate from: the seed's first batch is empty")
        return estimate


def check_input_of(job: Job) -> None:
    """Make the checks with which `run` starts, for a dry run."""
    check_without_running(job._prepare, job._settings)


def _require_built_in(optimizer: Optimizer, problem: str) -> None:
    if built_in_of(optimizer) is None:
        raise ValueError(f"{problem}; got {type(optimizer).__name__}")


def _check_rewrite(rules: object, optimizer: Optimizer, targets: Targets) -> None:
    if not isinstance(rules, RewriteRules):
        raise TypeError(f"rewrite must be a RewriteRules or None; got {type(rules).__name__}")
    _require_built_in(optimizer, "rewrite needs a built-in optimizer")
    require_feasible(rules, targets.texts)
