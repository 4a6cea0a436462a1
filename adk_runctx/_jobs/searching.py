"""The two kinds of run that a `Job` has: its search, and an estimate of that search."""

from __future__ import annotations

import random
import time
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

from google.adk.agents import LlmAgent
from google.adk.optimization.data_types import OptimizerResult
from google.adk.workflow import BaseNode
from msgspec import structs

from .._adk.case_contents import short_digests
from .._adk.evaluation.case_scope import CaseResult
from .._adk.evaluation.fingerprint import settings_of
from .._adk.optimizers.governing import GovernedRun, govern
from .._adk.optimizers.table import built_in_of
from .._adk.prompts import prompts_of, tree_with
from .._adk.seams.optimizers import config_of
from .._adk.targets import Targets
from .._core.candidates import ExampleSet, Prompts
from .._core.errors import BadInput, OptimizationStopped
from .._core.values import RunStatus
from .._runtime.context import OptimizationRunContext
from .._runtime.inherited import inheriting
from .._runtime.log import logger
from .cases.case_runner import CaptureOptions, Case
from .cases.job_sampler import JobSampler
from .forecast import CASES_FOR_AN_ESTIMATE, Forecast
from .job_run import JobRun, RunKind
from .receipt import Estimate, ScoreBasis, UnfitProposals
from .record import Record, TargetSpec, Title
from .results import JobResult
from .search_host import JobHost
from .settings import Settings
from .storage import formats
from .storage.history import History
from .storage.identity import identity_of
from .storage.scores_file import Files, files_of

R = TypeVar("R")

# These say how long the search is, where it logs and how a request travels, not what it finds.
_MAY_CHANGE = {
    "max_metric_calls": True,
    "num_iterations": True,
    "run_dir": True,
    "model_configuration": {"http_options"},
}


class Optimizer(Protocol):
    @property
    def optimize(self) -> Callable[..., Awaitable[Any]]:
        """Takes the agent, the sampler and `run_context=`."""


class _AboutASearch(RunKind[R]):
    def __init__(
        self,
        optimizer: Optimizer,
        targets: Targets,
        settings: Settings,
        context: OptimizationRunContext,
    ) -> None:
        self._optimizer = optimizer
        self._targets = targets
        self._seed = seed = targets.root
        self.agents = [targets.root]
        self._context = context
        self._sampler = settings.sampler
        self._built_in = built_in = built_in_of(optimizer)
        self._name = built_in.name if built_in else type(optimizer).__name__
        self._train = settings.sampler.get_train_example_ids()
        self._validation = list(dict.fromkeys(settings.sampler.get_validation_example_ids()))
        self._validates_on_training_cases = bool(self._validation) and set(self._validation) <= set(
            self._train
        )
        self._plan = of_its_config = None
        if built_in is not None:
            config = config_of(optimizer)
            self._plan = built_in.plan(config, len(self._train), len(self._validation))
            # The model is named even where it is the default, since a later ADK may have another.
            of_its_config = [config.optimizer_model, settings_of(config, exclude=_MAY_CHANGE)]
        parts = {"the optimizer": self._name, "the optimizer's settings": of_its_config}
        parts["the targets"] = None if targets.is_root_only else targets.names
        self.identity = identity_of(seed, settings.sampler, settings.app, parts)
        texts = (self.identity.seed.agents.get(n, self.identity.seed.prompt) for n in targets.names)
        self._forecast = Forecast(self._plan, max(texts, key=len))

    def blank_record(self, history: History) -> Record:
        if history.runs and self._built_in is None:
            raise BadInput(
                f"this job has run before, and {self._name} cannot resume, as only the built-in "
                "optimizers can: use a new Job and folder"
            )
        basis: ScoreBasis = "training" if self._validates_on_training_cases else "validation"
        is_by_batches = self._built_in and self._built_in.compares_on_training_batches
        train, validation = (short_digests(self._sampler, each) for each in ("train", "validation"))
        seen = set(train.values() or self._train)  # Another sampler shows only its ids.
        shared = [each for each in self._validation if validation.get(each, each) in seen]
        return Record(
            seed_prompts=self.identity.seed,
            score_basis="training_batch" if is_by_batches else basis,
            validation_ids=self._validation,
            aim=TargetSpec(
                self._targets.names,
                self._seed.name if isinstance(self._seed, LlmAgent) else None,
                self._targets.is_the_default,
            ),
            case_digests=[*train.values(), *validation.values()],
            trained_on=shared,
            title=Title(self._seed.name, self._name, time.time()),
            is_built_in=self._built_in is not None,
        )


class Search(_AboutASearch[JobResult]):
    _host: JobHost | None = None
    _has_warned_of_its_limit = False

    @property
    def planned_cases(self) -> int | None:
        return self._plan and self._plan.whole

    async def perform(self, job: JobRun) -> None:
        self._host = host = JobHost(job, self._targets)
        sampler = JobSampler(job.sampler, host.score)
        try:
            with inheriting(host=host, reason=None):
                optimize = self._optimizer.optimize
                host.keep(
                    await optimize(
                        self._targets.agent_for_optimizer(), sampler, run_context=self._context
                    )
                )
        except OptimizationStopped as stop:
            host.keep(stop.partial_result)
            raise

    def case_ended(self, job: JobRun, case: Case, result: CaseResult) -> None:
        is_news = self._forecast.add(result) and not self._has_warned_of_its_limit
        needed = is_news and self._forecast.next_candidate(with_the_seed=True)
        if not needed or len(job.record.candidates) > 1:
            return
        for unit, need, limit in (
            ("calls", needed.calls, job.settings.limits.max_total_calls),
            ("tokens", needed.tokens, job.settings.limits.max_total_tokens),
        ):
            if limit is not None and limit < need:
                self._has_warned_of_its_limit = True
                logger.warning(
                    f"max_total_{unit} is {limit:,}, but scoring the seed and validating one "
                    f"candidate takes about {need:,} {unit}, unless verdicts can be reused"
                )

    def why_it_completed(self) -> str:
        if self._built_in and self._host and self._host.found_a_perfect_candidate:
            return "a prompt passed every validation case"
        if self._host and self._host.proposals.is_stalled:
            return "the optimizer's model stopped giving fit proposals"
        return "the optimizer finished"

    async def conclude(self, job: JobRun, why: str) -> tuple[JobResult, Files]:
        host = self._host or JobHost(job, self._targets)
        result = self._with_whole_trees(host.result)
        needed = self._forecast.next_candidate(with_the_seed=job.record.seed.compared.score is None)
        job.storage.record = record = structs.replace(
            job.record,
            chosen=self._chosen(job, result),
            was_cut_short=host.is_scoring_a_proposal,
            next_candidate=needed,
        )
        receipt, notes = await job.receipt(self._name, why), []
        if not record.compares_on_validation and self._validates_on_training_cases:
            notes.append("there is no separate validation set, so it validates on training cases")
        if unfit := {str(reason): count for reason, count in host.proposals.unfit.items()}:
            notes.append(f"unfit proposals, which were never evaluated: {host.proposals.summary()}")
        if lost := host.proposals.lost_rounds:
            notes.append(f"rounds lost, as the provider kept rejecting their request: {lost}")
        receipt = structs.replace(
            receipt,
            unfit_proposals=UnfitProposals(**unfit),
            next_candidate=None if receipt.run.run_status is RunStatus.COMPLETED else needed,
            notes=(*receipt.notes, *notes),
        )
        best = self._agent_with(record.best_prompts, [*_ranked(result), *host.evaluated])
        done = JobResult(
            best_agent=best,
            result=result,
            receipt=receipt,
            _record=record,
            _answers=job.storage.answers,
        )
        return done, files_of(record) | {formats.RECEIPT: formats.as_json(receipt)}

    def _with_whole_trees(self, result: Any) -> Any:
        if self._targets.is_root_only or not isinstance(result, OptimizerResult):
            return result
        agents = [
            each.model_copy(
                update={"optimized_agent": self._targets.tree_for(each.optimized_agent)}
            )
            for each in result.optimized_agents
        ]
        return result.model_copy(update={"optimized_agents": agents})

    def _chosen(self, job: JobRun, result: object) -> Prompts | None:
        """A built-in search goes by the scores, as the record does. Another may have its reasons.

        We believe which prompt it names, but never the score that it claims.
        """
        record, offered = job.record, getattr(result, "optimized_agents", ())
        names_a_winner = any(each.overall_score is not None for each in offered)
        if not offered or (not names_a_winner and record.best.compared.score is not None):
            return None
        winner = prompts_of(_ranked(result)[0])
        return None if self._built_in and record.has(winner) else winner

    def _agent_with(self, prompts: Prompts, known: list[BaseNode]) -> BaseNode:
        """An optimizer may have changed more than texts, so its own agent is preferred."""
        same = (agent for agent in (*known, self._seed) if prompts_of(agent) == prompts)
        return next(same, None) or tree_with(self._seed, prompts)


def _ranked(result: object) -> list[BaseNode]:
    """Return the agents of an optimizer's result, from the highest score that it claims down."""
    offered = getattr(result, "optimized_agents", ())
    ranked = sorted(
        offered, key=lambda each: (each.overall_score is None, -(each.overall_score or 0))
    )
    return [each.optimized_agent for each in ranked]


class Estimating(_AboutASearch[Estimate | None]):
    """Runs the first few of the cases that the seed is first scored on."""

    is_estimate = True

    async def perform(self, job: JobRun) -> None:
        async def score(
            agent: LlmAgent, example_set: ExampleSet, ids: list[str], captures_data: bool
        ) -> dict[str, CaseResult]:
            # In full, since we cannot know what the optimizer will want of them.
            wanted = CaptureOptions(data=True, steps_of=self._targets.traced_agents(self._seed))
            results = await job.evaluate(job.cases(self._seed, example_set, ids, wanted))
            if all(each.skipped_metrics for each in results):  # A search has saved them so.
                results = await job.evaluate(job.cases(self._seed, example_set, ids, wanted))
            return dict(zip(ids, results, strict=True))

        async def body(run: GovernedRun) -> None:
            example_set, ids = await self._seeds_first_batch(job)
            await run.sampler(JobSampler(job.sampler, score)).sample_and_score(
                self._targets.agent_for_optimizer(), example_set, ids[:CASES_FOR_AN_ESTIMATE]
            )

        await govern(self._context, body)

    async def _seeds_first_batch(self, job: JobRun) -> tuple[ExampleSet, list[str]]:
        if job.record.compares_on_validation:  # ADK tells GEPA's sets apart by their ids alone.
            return "train" if self._validates_on_training_cases else "validation", self._validation
        # What Simple would draw now, without using up the numbers that it draws from.
        chance = random.Random()
        chance.setstate(random.getstate())
        size = self._plan.seed if self._plan else 0
        return "train", await JobHost(job, self._targets).draw(chance.sample(self._train, size))

    def case_ended(self, job: JobRun, case: Case, result: CaseResult) -> None:
        self._forecast.add(result)

    def why_it_completed(self) -> str:
        return "only an estimate was made"

    async def conclude(self, job: JobRun, why: str) -> tuple[Estimate | None, Files]:
        is_whole = job.run.snapshot().run_status is RunStatus.COMPLETED
        return self._forecast.estimate() if is_whole else None, {}
