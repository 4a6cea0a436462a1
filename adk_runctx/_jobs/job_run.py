"""One run of a job: its folder, its budget, its retries and its ending, whatever work it does.

To add a kind of run, write a `RunKind` and hand it to `run_job`. `searching` has two.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from importlib import metadata
from typing import Any, Generic, TypeVar

from google.adk.workflow import BaseNode
from msgspec import structs

from .._adk.evaluation.case_scope import CaseResult
from .._adk.evaluation.local_cases import case_by_case
from .._adk.evaluation.media import refuse_cases_with_media
from .._adk.evaluation.votes import Votes
from .._adk.metering.samplers import metered_sampler, scores_pass_or_fail
from .._adk.prompts import prompts_of
from .._budgets.root import is_under_a_hard_root
from .._calls.retries import RetryPolicy
from .._core import endings
from .._core.candidates import ExampleSet, Purpose, batch_key, digest, join_names
from .._core.errors import (
    OptimizationBudgetExceeded,
    OptimizationCancelledError,
    OptimizationFailedError,
    OptimizationProviderError,
    OptimizationStopped,
)
from .._core.observer_events import CallSettled, CallStarted
from .._core.observer_events import Record as Event
from .._core.values import OptimizationBudgets, RunStatus
from .._runtime.context import OptimizationRunContext
from .._runtime.inherited import inheriting
from .._runtime.log import logger
from .._runtime.observers import notify
from .._runtime.run import Run
from .budget import JobBudget
from .cases.case_limiter import CaseLimiter
from .cases.case_runner import CaptureOptions, Case, CaseRunner
from .cases.evaluator import Evaluator
from .findings import findings_of
from .receipt import Cost, Receipt, Savings, Versions
from .record import Evaluation, Record, mean
from .reporting.progress import Progress
from .settings import Settings
from .spend import total
from .storage import formats
from .storage.folder import CannotWrite, Identity, JobStorage
from .storage.history import History
from .storage.journal import RunEndedLine, RunStartedLine
from .storage.scores_file import Files, files_of

R = TypeVar("R")
_OUTRANKED_BY_AN_UNWRITTEN_FILE = (
    OptimizationBudgetExceeded | OptimizationCancelledError | OptimizationProviderError
)


class RunKind(ABC, Generic[R]):
    """What one kind of run does, which gives an `R`. An object serves one run."""

    is_estimate = False
    identity: Identity
    example_sets: Sequence[ExampleSet] = ("train", "validation")
    """Those whose cases it may run."""
    agents: Sequence[BaseNode] = ()
    """Those that it starts from."""

    @property
    def planned_cases(self) -> int | None:
        """How many cases it will have run by its end, if that is known."""
        return None

    @abstractmethod
    def blank_record(self, history: History) -> Record:
        """Return the record, less its evaluations. A `BadInput` refuses the run."""

    @abstractmethod
    async def perform(self, job: JobRun) -> None:
        """Attach the run and do the work. Raise the stop error if there is one."""

    def case_ended(self, job: JobRun, case: Case, result: CaseResult) -> None:
        """One more case has been run or replayed."""

    @abstractmethod
    def why_it_completed(self) -> str: ...

    @abstractmethod
    async def conclude(self, job: JobRun, why: str) -> tuple[R, Files]:
        """Return the result and the files to write, on every way out. This must not wait."""


def context_or_default(context: OptimizationRunContext | None) -> OptimizationRunContext:
    """With no context, a budget stop returns."""
    returning = OptimizationBudgets(on_budget_exceeded="return_partial")
    return OptimizationRunContext(returning) if context is None else context


async def run_job(work: RunKind[R], settings: Settings, run: Run) -> R:
    """Open the storage, do the work under the job's budget, and write the files however it ends."""
    if settings.limits.hard or is_under_a_hard_root():
        # Before the folder is opened, which would hold the job to these cases.
        refuse_cases_with_media(settings.sampler, work.example_sets, work.agents, settings.app)
    storage = settings.storage()
    await storage.open(work.identity)
    try:
        job = JobRun(work, settings, storage, run)
    except BaseException:
        await storage.close({}, ())
        raise
    try:
        await job.perform()
    except BaseException as error:
        result, problems = await _end(work, job)
        if isinstance(error, OptimizationStopped):
            error.partial_result = result
        if isinstance(error, CannotWrite):  # before the work could start
            problems = [error]
        elif not (problems and isinstance(error, _OUTRANKED_BY_AN_UNWRITTEN_FILE)):
            raise
    else:
        result, problems = await _end(work, job)
    if problems:
        raise OptimizationFailedError(str(problems[0]), run.snapshot(), result) from problems[0]
    return result


async def _end(work: RunKind[R], job: JobRun) -> tuple[R, list[CannotWrite]]:
    files: Files = {}
    last_line = job.last_line()
    job.storage.history.add(last_line)
    try:
        result, files = await work.conclude(job, last_line.why)
    finally:
        problems = await job.storage.close(files, [*job.budget.unwritten, last_line])
    for message in dict.fromkeys(map(str, problems)):
        logger.error("%s", message)
    return result, problems


class JobRun:
    """The parts that a `RunKind` uses."""

    def __init__(
        self, work: RunKind[Any], settings: Settings, storage: JobStorage, run: Run
    ) -> None:
        self.settings = settings
        self.storage = storage
        self.run = run
        self.scores_pass_or_fail = scores_pass_or_fail(settings.sampler)
        self._metrics_skipped = 0
        self._work = work
        self._repeats: Counter[tuple[str, Purpose]] = Counter()
        earlier = storage.record.evaluations if storage.record else ()
        storage.record = structs.replace(work.blank_record(storage.history), evaluations=earlier)
        self._saved_record = storage.record
        self._retries = RetryPolicy(
            settings.retries,
            run,
            lambda w: self._progress.retry_due(w),
            output_cap=settings.output_cap,
        )
        self._progress: Progress = Progress(
            retries=self._retries,
            spend=storage.history.spend,
            limits=settings.limits,
            best_score=lambda: self.record.best.compared.score,
            planned_cases=work.planned_cases,
        )
        places = CaseLimiter(settings.concurrency)
        self._observers = (*settings.observers, self._progress.observe, places.observe)
        self.budget = JobBudget(
            run, settings.limits, storage.history, storage.write_line, self._observers
        )
        self._votes = Votes(storage.saved)
        self.sampler = case_by_case(metered_sampler(settings.sampler), self._votes, settings.app)
        self._runner = CaseRunner(self.sampler, run, settings, self._progress.case_is_slow)
        self._evaluator = Evaluator(
            self.sampler, self._runner, run, storage, places, self._case_ended
        )

    @property
    def record(self) -> Record:
        assert self.storage.record is not None
        return self.storage.record

    def cases(
        self, candidate: BaseNode, example_set: ExampleSet, ids: list[str], wanted: CaptureOptions
    ) -> list[Case]:
        key = batch_key(prompts_of(candidate).changes_from(self.record.seed_prompts), example_set)
        if not self.scores_pass_or_fail:  # The sampler may make its score of several metrics.
            wanted = structs.replace(wanted, every_metric=True)
        return [Case(candidate, example_set, each, wanted, key) for each in ids]

    async def evaluate(self, cases: list[Case]) -> list[CaseResult]:
        """Run or replay one batch, whose cases may be of several candidates."""
        if cases:
            self._progress.batch_started(cases[0].example_set, len(cases))
        return await self._evaluator.evaluate(cases)

    def add_to_record(
        self,
        candidate: BaseNode,
        purpose: Purpose,
        results: Mapping[str, CaseResult],
        parent: BaseNode | None = None,
        example_set: ExampleSet = "validation",
    ) -> Evaluation:
        prompts, spent = prompts_of(candidate), total(self.storage.history.spend.rows())
        self._repeats[key := (digest(structs.astuple(prompts)), purpose)] += 1
        tokens = [each.agent_tokens for each in results.values() if each.error is None]
        known = [each for each in tokens if each is not None]
        evaluation = Evaluation(
            prompts=prompts,
            purpose=purpose,
            repeat=self._repeats[key],
            scores={case_id: each.score for case_id, each in results.items()},
            errors={case_id: str(each.error) for case_id, each in results.items() if each.error},
            lacking_a_verdict=[case_id for case_id in results if results[case_id].lacks_a_verdict],
            failures={i: why for i, each in results.items() if (why := each.why_it_failed)},
            example_set=example_set,
            occurrences={i: each.occurrence for i, each in results.items() if each.occurrence > 1},
            agent_tokens=mean(known) if known and known == tokens else None,
            agents=sorted({name for each in results.values() for name in each.steps}),
            parent=None if parent is None else prompts_of(parent).candidate,
            spent=Cost(spent.started_calls, spent.charged_tokens),
        )
        self.storage.record = self.record.plus(evaluation)
        return evaluation

    async def save_record(self) -> None:
        """Write it and the best prompts, unless a replay has left them as they were."""
        if self.record is not self._saved_record:
            self._saved_record = self.record
            self._drop_the_answers_of_beaten_candidates()
            await self.storage.write(files_of(self.record))

    async def receipt(self, optimizer: str, why: str) -> Receipt:
        history = self.storage.history
        findings = findings_of(self.record, history)
        cut_off = list(dict.fromkeys(map(repr, self._runner.unfinished)))
        if cut_off and self.run.ending and self.run.ending.status is RunStatus.CANCELLED:
            note = (
                f"the cancel cut off these cases, which a resume runs again: "
                f"{join_names(cut_off)}. "
                "To get past a case that hangs, set a case_timeout"
            )
            findings = structs.replace(findings, notes=(*findings.notes, note))
        return Receipt(
            format_version=formats.FORMAT_VERSION,
            optimizer=optimizer,
            why=why,
            usage_coverage=history.spend.coverage(),
            spend=history.spend.rows(),
            root_limits=self.settings.limits,
            root=await self.budget.root.usage(),
            run=self.run.snapshot(),
            versions=_versions(),
            tokens_at_most=history.tokens_at_most,
            retries=history.retries,
            judge_calls_saved=history.savings,
            earlier_runs=history.earlier_runs,
            **structs.asdict(findings),
        )

    async def perform(self) -> None:
        """Do the work under the job's budget. However it ends, the run is sealed."""
        started = RunStartedLine(is_estimate=self._work.is_estimate)
        self.run.observers += (self._pass_on,)
        self.storage.history.add(started)
        try:
            self.storage.write_line(started)
            if not started.is_estimate:  # After a kill, the last run's receipt would be false.
                await self.storage.write({formats.RECEIPT: None})
            with (
                self.budget.root.bind(),
                inheriting(retry_policy=self._retries),
                self._progress.shown() if self.settings.progress else nullcontext(),
            ):
                await self._work.perform(self)
        except BaseException as error:
            self._end_the_run_for(error)
            raise
        finally:
            self.budget.close()
            await self._evaluator.aclose()

    def last_line(self) -> RunEndedLine:
        ending, votes = self.run.ending, self._votes
        return RunEndedLine(
            run_status=ending and ending.status,
            why=(ending and ending.message) or self._work.why_it_completed(),
            retries=self._retries.retries_sent,
            judge_calls_saved=Savings(
                votes.saved_by_stopping_early, votes.saved_by_reuse, self._metrics_skipped
            ),
        )

    def _drop_the_answers_of_beaten_candidates(self) -> None:
        """That is, from memory. A folder keeps them all."""
        record, answers = self.record, self.storage.saved.answers
        for candidate in record.candidates[1:] if answers else ():
            for each in () if candidate is record.best else candidate.validated.evaluations:
                for case_id in each.scores:
                    answers.pop(record.saved_key(each, case_id), None)

    def _end_the_run_for(self, error: BaseException) -> None:
        """Seal the run if the optimizer did not: a user's may forget, or may not have started."""
        run = self.run
        if run.is_sealed or isinstance(error, GeneratorExit):
            return
        if not run.is_attached:
            run.attach()
        if isinstance(error, Exception):
            run.seal(endings.raised(error))
        else:
            run.seal_as_cancelled(endings.NATIVE_CANCEL)

    def _pass_on(self, event: Event) -> None:
        """The job's root reports every call, the optimizer's too."""
        if not isinstance(event, CallStarted | CallSettled):
            notify(self._observers, event)

    def _case_ended(self, case: Case, result: CaseResult, was_replayed: bool) -> None:
        self._metrics_skipped += 0 if was_replayed else result.skipped_metrics
        self._progress.case_ended(was_replayed=was_replayed)
        self._work.case_ended(self, case, result)


@functools.cache
def _versions() -> Versions:
    return Versions(*map(metadata.version, ("adk-runctx", "google-adk", "gepa")))
