"""One run of a job: opens its folder, binds its budget, runs its cases and writes its files.

What happens between the opening and the ending depends on the `RunKind`: a search, an estimate or
a comparison.
"""

from __future__ import annotations

import dataclasses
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
from .._adk.evaluation.local_cases import adapt_for_job
from .._adk.evaluation.media import refuse_cases_with_media
from .._adk.evaluation.votes import Votes
from .._adk.metering.samplers import metered_sampler, scores_pass_or_fail
from .._adk.prompts import prompts_of
from .._budgets.root import has_hard_limit
from .._calls.retries import RetryPolicy
from .._core import endings
from .._core.candidates import ExampleSet, Prompts, Purpose, batch_key
from .._core.errors import (
    OptimizationBudgetExceeded,
    OptimizationCancelledError,
    OptimizationFailedError,
    OptimizationProviderError,
    OptimizationStopped,
)
from .._core.observer_events import CallSettled, CallStarted, Record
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
from .identity import Identity
from .receipt import Receipt, Savings, UnfitProposals, Versions
from .record import Evaluation, JobRecord, mean
from .reporting.progress import Progress
from .settings import Settings
from .spend import cost_of
from .storage import formats
from .storage.folder import CannotWrite, JobStorage
from .storage.history import History
from .storage.journal import RunEndedLine, RunStartedLine
from .storage.scores_file import Files, files_of, prompt_files

R = TypeVar("R")
_EVALUATIONS_OF_A_SHORT_SEARCH = 100
# If a file cannot be written, the caller gets that failure in place of one of these stops.
_OUTRANKED_BY_A_WRITE_FAILURE = (
    OptimizationBudgetExceeded | OptimizationCancelledError | OptimizationProviderError
)


class RunKind(ABC, Generic[R]):
    """What one kind of run does. It gives a result of type `R`, and an object serves one run."""

    is_estimate = False
    identity: Identity
    """What the saved work depends on."""
    example_sets: Sequence[ExampleSet] = ("train", "validation")
    """The sets whose cases it may run."""
    agents: Sequence[BaseNode] = ()
    """The agents that it starts from."""
    planned_cases: int | None = None
    """How many cases it will have run by its end, if that is known."""

    @abstractmethod
    def new_record(self, history: History) -> JobRecord:
        """Return a record with no evaluations, or raise `BadInput` to refuse the run."""

    @abstractmethod
    async def execute(self, job: JobRun) -> None:
        """Attach the run context and do the work. Raise the stop error if there is one."""

    def case_ended(self, job: JobRun, case: Case, result: CaseResult) -> None:
        """Called after each case that was run or replayed."""

    @abstractmethod
    def completion_reason(self) -> str:
        """Return the receipt's `why` for a run that completed."""

    @abstractmethod
    async def finish(self, job: JobRun, why: str) -> tuple[R, Files]:
        """Return the result and the files to write. It runs after a cancel too: never wait."""


def context_or_default(context: OptimizationRunContext | None) -> OptimizationRunContext:
    """Return the caller's context, or else one under which a budget stop returns."""
    returning = OptimizationBudgets(on_budget_exceeded="return_partial")
    return OptimizationRunContext(returning) if context is None else context


async def run_job(kind: RunKind[R], settings: Settings, run: Run) -> R:
    """Open the storage, do the work under the job's budget, and write the files however it ends."""
    if settings.limits.hard or has_hard_limit():
        # This comes first, because a new folder is tied to its cases once it is opened.
        refuse_cases_with_media(settings.sampler, kind.example_sets, kind.agents, settings.app)
    storage = settings.storage()
    await storage.open(kind.identity)
    try:
        job = JobRun(kind, settings, storage, run)
    except BaseException:
        await storage.close({}, ())
        raise
    try:
        await job.execute()
    except BaseException as error:
        result, failures = await _finish(kind, job)
        if isinstance(error, OptimizationStopped):
            error.partial_result = result
        if isinstance(error, CannotWrite):  # The work never started.
            raise OptimizationFailedError(str(error), run.snapshot(), result) from error
        if not failures or not isinstance(error, _OUTRANKED_BY_A_WRITE_FAILURE):
            raise
    else:
        result, failures = await _finish(kind, job)
    if failures:
        raise OptimizationFailedError(str(failures[0]), run.snapshot(), result) from failures[0]
    return result


async def _finish(kind: RunKind[R], job: JobRun) -> tuple[R, list[CannotWrite]]:
    """Build the result and close the storage. Also return the writes that failed."""
    files: Files = {}
    last_line = job.last_journal_line()
    job.storage.history.add(last_line)
    try:
        result, files = await kind.finish(job, last_line.why)
    finally:
        failures = await job.storage.close(files, [*job.budget.unwritten, last_line])
    for message in dict.fromkeys(map(str, failures)):
        logger.error("%s", message)
    return result, failures


class JobRun:
    """The parts of one run, and the steps that every `RunKind` takes with them."""

    def __init__(
        self, kind: RunKind[Any], settings: Settings, storage: JobStorage, run: Run
    ) -> None:
        self.settings = settings
        self.storage = storage
        self.run = run
        self.scores_pass_or_fail = scores_pass_or_fail(settings.sampler)
        self._kind = kind
        self._metrics_skipped = 0
        self._repeats: Counter[tuple[str, Purpose]] = Counter()
        self._unsaved_evaluations = 0
        self._saved_best: Prompts | None = None
        # A replay that rebuilds a lost record cannot tell what had been spent at each step.
        self._knows_spend = not storage.has_lost_its_record
        self._validations_with_answers: list[Evaluation] = []
        earlier = storage.record.evaluations if storage.record else []
        self.record = kind.new_record(storage.history)
        self.update_record(evaluations=earlier)
        self._retries = RetryPolicy(
            settings.retries,
            run,
            lambda wait: self._progress.retry_due(wait),
            output_cap=settings.output_cap,
        )
        self._progress: Progress = Progress(
            retries=self._retries,
            spend=storage.history.spend,
            limits=settings.limits,
            best_score=lambda: self.record.best.compared.score,
            planned_cases=kind.planned_cases,
        )
        limiter = CaseLimiter(settings.concurrency)
        self._observers = (*settings.observers, self._progress.observe, limiter.observe)
        self.budget = JobBudget(
            run, settings.limits, storage.history, storage.write_line, self._observers
        )
        self._votes = Votes(storage.saved)
        self.sampler = adapt_for_job(metered_sampler(settings.sampler), self._votes, settings.app)
        self._runner = CaseRunner(self.sampler, run, settings, self._progress.case_is_slow)
        self.evaluator = Evaluator(
            self.sampler, self._runner, run, storage, limiter, self._case_ended
        )

    async def execute(self) -> None:
        """Do the work under the job's budget. However it ends, the run context is sealed."""
        started = RunStartedLine(is_estimate=self._kind.is_estimate)
        self.run.observers += (self._forward_to_observers,)
        self.storage.history.add(started)
        try:
            self.storage.write_line(started)
            if not started.is_estimate:  # If this run is killed, the old receipt would be wrong.
                await self.storage.write({formats.RECEIPT: None})
            with (
                self.budget.root.bind(),
                inheriting(retry_policy=self._retries),
                self._progress.shown() if self.settings.progress else nullcontext(),
            ):
                await self._kind.execute(self)
        except BaseException as error:
            self._seal_after(error)
            raise
        finally:
            self.budget.close()
            await self.evaluator.aclose()

    def cases(
        self, candidate: BaseNode, example_set: ExampleSet, ids: list[str], capture: CaptureOptions
    ) -> list[Case]:
        """Return one candidate's cases, for `evaluate`."""
        key = batch_key(prompts_of(candidate).changes_from(self.record.seed_prompts), example_set)
        if not self.scores_pass_or_fail:  # The sampler may combine several metrics into its score.
            capture = structs.replace(capture, every_metric=True)
        return [Case(candidate, example_set, each, capture, key) for each in ids]

    async def evaluate(self, cases: list[Case]) -> list[CaseResult]:
        """Run or replay one batch, whose cases may be of several candidates."""
        if cases:
            self._progress.batch_started(cases[0].example_set, len(cases))
        return await self.evaluator.evaluate(cases)

    def update_record(self, **changes: Any) -> None:
        self.record = self.storage.record = dataclasses.replace(self.record, **changes)

    def add_to_record(
        self,
        candidate: BaseNode,
        purpose: Purpose,
        results: Mapping[str, CaseResult],
        parent: BaseNode | None = None,
        example_set: ExampleSet = "validation",
    ) -> Evaluation:
        """Record one candidate's results on a batch, which are keyed by case id."""
        prompts = prompts_of(candidate)
        self._repeats[prompts.exact_digest, purpose] += 1
        finished = {i: each.agent_tokens for i, each in results.items() if each.error is None}
        tokens = {i: count for i, count in finished.items() if count is not None}
        tokens = tokens if tokens == finished else {}  # A mean of only some cases would mislead.
        evaluation = Evaluation(
            prompts=prompts,
            purpose=purpose,
            repeat=self._repeats[prompts.exact_digest, purpose],
            scores={case_id: each.score for case_id, each in results.items()},
            errors={case_id: str(each.error) for case_id, each in results.items() if each.error},
            lacking_a_verdict=[case_id for case_id in results if results[case_id].lacks_a_verdict],
            failures={i: why for i, each in results.items() if (why := each.why_it_failed)},
            example_set=example_set,
            occurrences={i: each.occurrence for i, each in results.items() if each.occurrence > 1},
            agent_tokens=mean(tokens.values()) if tokens else None,
            case_tokens={} if purpose in (Purpose.TRAINING, Purpose.TRIAL) else tokens,
            agents=sorted({name for each in results.values() for name in each.steps}),
            parent=None if parent is None else prompts_of(parent).candidate,
            spent=cost_of(self.storage.history.spend.rows()) if self._knows_spend else None,
        )
        self._unsaved_evaluations += self.record.add(evaluation)
        if purpose is Purpose.VALIDATION:
            self._validations_with_answers.append(evaluation)
        return evaluation

    async def save_record(self) -> None:
        """Write the best prompts if they changed, and the record if enough of it is new.

        The record is one file, so writing all of it after each step would take quadratic time. In
        a long search it is written each time that it has grown by a tenth, and at the end.
        """
        record, unsaved = self.record, self._unsaved_evaluations
        if not unsaved:
            return
        self._free_answers_of_losers()
        size = len(record.evaluations)
        if size <= _EVALUATIONS_OF_A_SHORT_SEARCH or unsaved >= size / 10:
            self._unsaved_evaluations = 0
            await self.storage.write(files_of(record))
        elif record.best_prompts != self._saved_best:
            await self.storage.write(prompt_files(record))
        self._saved_best = record.best_prompts

    async def receipt_and_files(self, why: str) -> tuple[Receipt, Files]:
        """Complete the record, and return the receipt and all the files of a finished run."""
        history, snapshot = self.storage.history, self.run.snapshot()
        unfinished = self._runner.unfinished if snapshot.run_status is RunStatus.CANCELLED else []
        self.update_record(
            cancelled_cases=list(dict.fromkeys(unfinished)), killed_runs=history.killed_runs
        )
        record, is_complete = self.record, snapshot.run_status is RunStatus.COMPLETED
        receipt = Receipt(
            format_version=formats.FORMAT_VERSION,
            optimizer=record.title.optimizer or "",
            why=why,
            root_limits=self.settings.limits,
            root=await self.budget.root.usage(),
            run=snapshot,
            versions=_versions(),
            **structs.asdict(history.totals()),
            unfit_proposals=UnfitProposals(**record.rejected_proposals),
            next_candidate=None if is_complete else record.next_candidate,
            **structs.asdict(findings_of(record, history.spend.rows())),
        )
        return receipt, files_of(record) | {formats.RECEIPT: formats.as_json(receipt)}

    def last_journal_line(self) -> RunEndedLine:
        ending, votes = self.run.ending, self._votes
        return RunEndedLine(
            run_status=ending and ending.status,
            why=(ending and ending.message) or self._kind.completion_reason(),
            retries=self._retries.retries_sent,
            judge_calls_saved=Savings(
                votes.saved_by_stopping_early, votes.saved_by_reuse, self._metrics_skipped
            ),
        )

    def _free_answers_of_losers(self) -> None:
        """A job with no folder keeps answers in memory, so it keeps only those that it may show."""
        record, answers = self.record, self.storage.saved.answers
        if not answers:
            return
        losers = {each.prompts.candidate for each in record.candidates[1:] if each.prompts}
        losers.discard(record.best_prompts.candidate)
        for each in list(self._validations_with_answers):
            if each.prompts and each.prompts.candidate in losers:
                self._validations_with_answers.remove(each)
                for case_id in each.scores:
                    answers.pop(record.saved_key(each, case_id), None)

    def _seal_after(self, error: BaseException) -> None:
        """Seal the run context if the optimizer did not. A custom one may forget to."""
        run = self.run
        if run.is_sealed or isinstance(error, GeneratorExit):
            return
        if not run.is_attached:
            run.attach()
        if isinstance(error, Exception):
            run.seal(endings.raised(error))
        else:
            run.seal_as_cancelled(endings.NATIVE_CANCEL)

    def _forward_to_observers(self, event: Record) -> None:
        """Pass the run context's events on, except for calls, which the job's budget reports."""
        if not isinstance(event, CallStarted | CallSettled):
            notify(self._observers, event)

    def _case_ended(self, case: Case, result: CaseResult, was_replayed: bool) -> None:
        self._metrics_skipped += 0 if was_replayed else result.skipped_metrics
        self._knows_spend |= not was_replayed
        self._progress.case_ended(was_replayed=was_replayed)
        self._kind.case_ended(self, case, result)


@functools.cache
def _versions() -> Versions:
    return Versions(*map(metadata.version, ("adk-runctx", "google-adk", "gepa")))
