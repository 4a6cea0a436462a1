"""The two kinds of run that a `Job` has: its search, and an estimate of that search's cost."""

import math
import random
import time
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from google.adk.agents import LlmAgent
from google.adk.optimization.data_types import OptimizerResult
from google.adk.workflow import BaseNode
from msgspec import structs

from .._adk.evaluation.case_scope import CaseResult
from .._adk.evaluation.copies import CaseIndex
from .._adk.evaluation.fingerprint import settings_of
from .._adk.metering.samplers import AnySampler
from .._adk.optimizers.governing import GovernedRun, govern
from .._adk.optimizers.table import built_in_of
from .._adk.prompts import prompts_of, tree_with
from .._adk.seams.optimizers import config_of, with_config
from .._adk.targets import Targets
from .._cases.origin import Samplers
from .._cases.seen_cases import add_search, searches_behind
from .._core.candidates import ExampleSet, Prompts
from .._core.endings import COMPLETED
from .._core.errors import BadInput, OptimizationStopped
from .._core.rewrite_rules import NO_RULES, identity_of
from .._core.values import RunStatus
from .._folder.best_files import Files
from .._folder.history import History
from .._folder.setup import Setup
from .._record.receipt import Cost, Estimate, ScoreBasis
from .._record.record import SIDES, JobRecord, TargetSpec, Title
from .._record.spend import total
from .._record.verdict import has_lost_its_test
from .._runtime.context import OptimizationRunContext
from .._runtime.inherited import inheriting
from .._runtime.log import logger
from .batches.case_runner import CaptureOptions, Case
from .batches.job_sampler import JobSampler
from .budget_for_test import MAX_SHARE_OF_A_LIMIT
from .estimator import CASES_FOR_AN_ESTIMATE, CostEstimator, adjusted
from .identity import Identity
from .optimizer_defaults import borrow_for, make_room_for
from .phase import JobRun, RunKind
from .results import JobResult
from .search_host import JobHost
from .settings import Settings

R = TypeVar("R")

# These config fields set the search's length, its log and its transport. They do not affect what
# it finds, so they may change between runs.
_MAY_CHANGE = {
    "max_metric_calls": True,
    "num_iterations": True,
    "run_dir": True,
    "model_configuration": {"http_options"},
}
_COMPLETION_REASONS: dict[str | None, str] = {
    "perfect_score": "a prompt passed every validation case",
    "rejected_proposals": "the optimizer's model stopped giving usable proposals",
    "rounds": "the search used all of its rounds",
}


class Optimizer(Protocol):
    """Any optimizer that a job accepts."""

    @property
    def optimize(self) -> Callable[..., Awaitable[Any]]:
        """Takes the agent, the sampler and `run_context=`."""


class SearchPlan(NamedTuple):
    """The arguments of a `Job` that a `Comparison` does not have."""

    optimizer: Optimizer
    targets: Targets
    test: AnySampler | None
    rounds: int | None


class _OptimizerRun(RunKind[R]):
    """What a search and its estimate share: the identity, the record and the cost estimator."""

    def __init__(
        self,
        search: SearchPlan,
        settings: Settings,
        context: OptimizationRunContext,
        setup: Setup,
        samplers: Samplers,
    ) -> None:
        self._search = search
        self._optimizer = optimizer = search.optimizer
        self._targets = targets = search.targets
        self._seed = targets.root
        self.sampler = sampler = samplers.sampler
        self.test = samplers.test
        self.setup = structs.replace(setup, split=samplers.split)
        self.agents = [targets.root]
        self.context = context
        self._built_in = built_in = built_in_of(optimizer)
        self._name = built_in.name if built_in else type(optimizer).__name__
        self._train = sampler.get_train_example_ids()
        self._validation = ids = list(dict.fromkeys(sampler.get_validation_example_ids()))
        self._validates_on_training_cases = bool(ids) and set(ids) <= set(self._train)
        self._plan = optimizer_settings = None
        if built_in is not None:
            targets.require_text_instruction()
            config, model = config_of(optimizer).model_copy(), None
            if setup.borrows_models and "optimizer_model" not in config.model_fields_set:
                model = borrow_for(config, targets.root)
            if search.rounds is not None:
                make_room_for(search.rounds, built_in, config, len(ids))
            self._optimizer = with_config(optimizer, config, model)
            test_cases = len(self.test.get_validation_example_ids()) if self.test else 0
            plan = built_in.plan(config, len(self._train), len(self._validation))
            one_round = plan.seed if built_in.compares_on_training_batches else plan.candidate
            self._plan = adjusted(plan, search.rounds, one_round, len(SIDES) * test_cases)
            self.planned_cases = None if self.is_estimate else self._plan.whole
            # The model is named even where it is the default, since a later ADK may have another.
            optimizer_settings = [config.optimizer_model, settings_of(config, exclude=_MAY_CHANGE)]
        parts = {
            "the optimizer": self._name,
            "the optimizer's settings": optimizer_settings,
            "the targets": None if targets.is_root_only else targets.names,
            "the rewrite rules": identity_of(settings.rewrite or NO_RULES),
        }
        self.identity = Identity(
            self._seed, sampler, settings.app, parts, self.example_sets, self.test
        )
        seed = self.identity.seed
        longest = max((seed.agents.get(name, seed.prompt) for name in targets.names), key=len)
        self._estimator = CostEstimator(self._plan, longest)

    def new_record(self, history: History) -> JobRecord:
        if history.runs and self._built_in is None:
            raise BadInput(
                f"this job has run before, and {self._name} cannot resume, as only the built-in "
                "optimizers can: use a new Job and folder"
            )
        basis: ScoreBasis = "training" if self._validates_on_training_cases else "validation"
        if self._built_in and self._built_in.compares_on_training_batches:
            basis = "training_batch"
        trained_on = CaseIndex.of(self.sampler, "train").all_keys()
        validation = CaseIndex.of(self.sampler, "validation")
        seen = trained_on.union(validation.all_keys(), *searches_behind(self._seed).values())
        root = self._seed.name if isinstance(self._seed, LlmAgent) else None
        return JobRecord(
            seed_prompts=self.identity.seed,
            score_basis=basis,
            validation_ids=self._validation,
            target_spec=TargetSpec(self._targets.names, root, self._targets.is_the_default),
            case_digests=sorted(seen),
            trained_on=[each for each in self._validation if trained_on & validation.keys_of(each)],
            duplicates=validation.duplicates(self._validation),
            title=Title(self._seed.name, self._name, time.time()),
            is_built_in=self._built_in is not None,
        )


class SearchRun(_OptimizerRun[JobResult]):
    """Runs the optimizer, with a sampler whose cases the job runs, saves and replays."""

    _host: JobHost | None = None
    _result: Any = None
    _has_warned_of_its_limit = False

    async def execute(self, job: JobRun) -> None:
        self._host = host = JobHost(job, self._targets, self._search.rounds)
        agent, sampler = self._targets.agent_for_optimizer(), JobSampler(job.sampler, host.score)
        try:
            with inheriting(host=host, reason=None):
                host.keep(await self._optimizer.optimize(agent, sampler, run_context=self.context))
        except OptimizationStopped as stop:
            host.keep(stop.partial_result)
            raise

    def case_ended(self, job: JobRun, case: Case, result: CaseResult) -> None:
        is_new_estimate = self._estimator.add(result)
        if is_new_estimate and len(job.record.candidates) == 1:
            self._warn_if_the_limit_is_too_low(job)

    def test_cost(self, job: JobRun) -> Cost:
        """Return what testing a winner is likely to cost."""
        return Cost()

    def completion_reason(self) -> str:
        return _COMPLETION_REASONS.get(self._ended_by(), "the optimizer finished")

    def decide_winner(self, job: JobRun) -> BaseNode:
        """Put the optimizer's choice in the record, and return the best agent."""
        host = self._host or JobHost(job, self._targets)
        self._result = self._with_whole_trees(host.result)
        job.update_record(chosen=self._named_winner(job.record, self._result))
        return self.agent_with(job.record.best_prompts, _ranked(self._result) + host.evaluated)

    async def finish(self, job: JobRun, why: str) -> tuple[JobResult, Files]:
        best, host = self.decide_winner(job), self._host or JobHost(job, self._targets)
        record, rejected = job.record, host.proposals.rejected.most_common()
        record.was_cut_short = host.is_scoring_a_proposal
        record.rejected_proposals = {str(reason): count for reason, count in rejected}
        record.restored_prohibitions = list(host.proposals.restored)
        record.skipped_rounds = host.proposals.skipped_rounds
        record.ended_by = self._ended_by() if job.run.ending is COMPLETED else None
        needed = self._estimator.next_candidate(record)
        record.next_candidate = needed and needed + self._test_cost_after(job, needed)
        if has_lost_its_test(record):
            best = self._seed
        elif best is not self._seed and record.best is not record.seed:
            add_search(best, (job.settings.folder or Path("memory")).name, record)
        receipt, files = await job.session.receipt_and_files(why)
        done = JobResult(
            best_agent=best,
            result=self._result,
            receipt=receipt,
            _record=record,
            _answers=job.storage.answers,
        )
        return done, files

    def _test_cost_after(self, job: JobRun, search: Cost) -> Cost:
        """Return what a test will hold back once the limits are raised to pay for `search`.

        A test that was cut to its share of a limit grows with that limit.
        """
        test, limits = self.test_cost(job), job.settings.limits
        spent, share = total(job.storage.history.spend.rows()), MAX_SHARE_OF_A_LIMIT

        unreported = job.storage.history.estimated_tokens

        def raised(cost: int, limit: int | None, rest: int) -> int:
            was_cut = limit is not None and cost >= limit * share
            return max(cost, math.ceil(rest * share / (1 - share))) if cost and was_cut else cost

        return Cost(
            raised(test.calls, limits.max_total_calls, spent.started_calls + search.calls),
            raised(
                test.tokens,
                limits.max_total_tokens,
                spent.charged_tokens + unreported + search.tokens,
            ),
        )

    def _ended_by(self) -> str | None:
        """Name the condition or the setting that ends a built-in search which nothing stops."""
        if self._built_in is None or self._host is None:
            return None
        if self._host.found_a_perfect_candidate:
            return "perfect_score"
        if self._host.proposals.is_stalled:
            return "rejected_proposals"
        if self._host.rounds_left == 0:
            return "rounds"
        return (
            "num_iterations" if self._built_in.compares_on_training_batches else "max_metric_calls"
        )

    def _warn_if_the_limit_is_too_low(self, job: JobRun) -> None:
        """Warn, once, if a limit cannot pay for the seed, one validated candidate and the test."""
        estimate = self._estimator.estimate()
        if estimate is None or self._has_warned_of_its_limit:
            return
        needed = estimate.seed + estimate.candidate + self.test_cost(job)
        and_test = " and testing it" if self.test else ""
        for unit, need, limit in (
            ("calls", needed.calls, job.settings.limits.max_total_calls),
            ("tokens", needed.tokens, job.settings.limits.max_total_tokens),
        ):
            if limit is not None and limit < need:
                self._has_warned_of_its_limit = True
                logger.warning(
                    f"max_total_{unit} is {limit:,}, but scoring the seed and validating one "
                    f"candidate{and_test} takes about {need:,} {unit}, if no verdict is reused"
                )

    def _with_whole_trees(self, result: Any) -> Any:
        """The optimizer saw only the targets, so put each agent of its result back in the tree."""
        if self._targets.is_root_only or not isinstance(result, OptimizerResult):
            return result
        agents = [
            each.model_copy(
                update={"optimized_agent": self._targets.tree_for(each.optimized_agent)}
            )
            for each in result.optimized_agents
        ]
        return result.model_copy(update={"optimized_agents": agents})

    def _named_winner(self, record: JobRecord, result: object) -> Prompts | None:
        """Return the prompts that the optimizer picked, unless the record's scores decide.

        A custom optimizer may have its own reasons, so its choice counts. Its scores never do.
        """
        offered = getattr(result, "optimized_agents", ())
        if not offered:
            return None
        claims_no_score = all(each.overall_score is None for each in offered)
        if claims_no_score and record.best.compared.score is not None:
            return None  # It named no winner, and the record has one.
        winner = prompts_of(_ranked(result)[0])
        if self._built_in and record.has(winner):
            return None  # A built-in optimizer goes by the same scores as the record.
        return winner

    def agent_with(self, prompts: Prompts, known: Iterable[BaseNode] = ()) -> BaseNode:
        """Return an agent with these prompts. A `known` one is preferred: it may differ further."""
        same = (agent for agent in (*known, self._seed) if prompts_of(agent) == prompts)
        return next(same, None) or tree_with(self._seed, prompts)


def _ranked(result: object) -> list[BaseNode]:
    """Return the agents of an optimizer's result, from the highest score that it claims down."""
    offered = getattr(result, "optimized_agents", ())
    ranked = sorted(
        offered, key=lambda each: (each.overall_score is None, -(each.overall_score or 0))
    )
    return [each.optimized_agent for each in ranked]


class EstimateRun(_OptimizerRun[Estimate | None]):
    """Runs a few of the cases that the search would start with, and saves them for it."""

    is_estimate = True

    async def execute(self, job: JobRun) -> None:
        async def score(
            agent: LlmAgent, example_set: ExampleSet, ids: list[str], captures_data: bool
        ) -> dict[str, CaseResult]:
            # Capture everything, since the search may later replay these cases for any purpose.
            capture = CaptureOptions(
                data=True, traced_agents=self._targets.traced_agents(self._seed)
            )
            results = await job.evaluate(job.cases(self._seed, example_set, ids, capture))
            if all(each.skipped_metrics for each in results):
                # These were replayed from a search that skipped metrics, so they understate the
                # cost. Asking for a case a second time runs it again, with every metric.
                results = await job.evaluate(job.cases(self._seed, example_set, ids, capture))
            return dict(zip(ids, results, strict=True))

        async def body(run: GovernedRun) -> None:
            example_set, ids = await self._first_batch(job)
            await run.sampler(JobSampler(job.sampler, score)).sample_and_score(
                self._targets.agent_for_optimizer(), example_set, ids[:CASES_FOR_AN_ESTIMATE]
            )

        await govern(self.context, body)

    async def _first_batch(self, job: JobRun) -> tuple[ExampleSet, list[str]]:
        """Return the set and the ids on which the search will first score the seed."""
        if job.record.compares_on_validation:  # ADK tells GEPA's sets apart by their ids alone.
            return "train" if self._validates_on_training_cases else "validation", self._validation
        # Simple draws from the global generator. A copy gives the same batch and leaves it unused.
        generator = random.Random()
        generator.setstate(random.getstate())
        batch = generator.sample(self._train, self._plan.seed if self._plan else 0)
        return "train", await JobHost(job, self._targets).draw(batch)

    def case_ended(self, job: JobRun, case: Case, result: CaseResult) -> None:
        self._estimator.add(result)

    def completion_reason(self) -> str:
        return "only an estimate was made"

    async def finish(self, job: JobRun, why: str) -> tuple[Estimate | None, Files]:
        is_complete = job.run.snapshot().run_status is RunStatus.COMPLETED
        return self._estimator.estimate() if is_complete else None, {}
