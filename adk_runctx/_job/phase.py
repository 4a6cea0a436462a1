"""One run of a job: opens its folder, binds its budget, runs its cases and writes its files.

What happens between the opening and the ending depends on the `RunKind`: a search, an estimate or
a comparison.
"""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from google.adk.workflow import BaseNode
from msgspec import structs

from .._adk.evaluation.case_scope import CaseError, CaseResult
from .._adk.evaluation.local_cases import adapt_for_job
from .._adk.evaluation.media import refuse_cases_with_media
from .._adk.evaluation.scorability import refuse_unscorable_sets
from .._adk.metering.samplers import AnySampler, metered_sampler, scores_pass_or_fail
from .._adk.prompts import prompts_of
from .._budgets.root import has_hard_limit
from .._cases.origin import origin_of
from .._cases.source_code import code_behind
from .._core.candidates import OUTAGE, ExampleSet, Prompts, Purpose
from .._core.errors import (
    BadInput,
    OptimizationBudgetExceeded,
    OptimizationCancelledError,
    OptimizationFailedError,
    OptimizationProviderError,
    OptimizationStopped,
)
from .._core.values import OptimizationBudgets
from .._folder import formats
from .._folder.best_files import Files, best_files
from .._folder.history import History
from .._folder.migration import upgraded_setup
from .._folder.read_only import job_in
from .._folder.scores_file import files_of, read_record
from .._folder.setup import Setup, with_code
from .._folder.storage import CannotWrite, refuse_another_jobs_folder
from .._record.record import Evaluation, JobRecord, mean
from .._record.spend import cost_of
from .._runtime.context import OptimizationRunContext, run_of
from .._runtime.log import logger
from .._runtime.run import Run
from .batches.case_limiter import CaseLimiter
from .batches.case_runner import CaptureOptions, Case, CaseRunner
from .batches.evaluator import Evaluator
from .identity import Identity
from .session import JobSession
from .settings import Settings

R = TypeVar("R")
_EVALUATIONS_OF_A_SHORT_SEARCH = 100
_THE_AGENTS_OWN_ERRORS = (CaseError.AGENT_RAISED, CaseError.TIMED_OUT, CaseError.CUT_OFF_BY_CAP)
# If a file cannot be written, the caller gets that failure in place of one of these stops.
_OUTRANKED_BY_A_WRITE_FAILURE = (
    OptimizationBudgetExceeded | OptimizationCancelledError | OptimizationProviderError
)


class RunKind(ABC, Generic[R]):
    """What one kind of run does. It gives a result of type `R`, and an object serves one run."""

    is_estimate = False
    context: OptimizationRunContext
    """The context that `execute` attaches."""
    sampler: AnySampler
    setup: Setup
    """The folder's, with this run's split and test."""
    identity: Identity
    """What the saved work depends on."""
    example_sets: Sequence[ExampleSet] = ("train", "validation")
    """The sets whose cases it may run."""
    agents: Sequence[BaseNode] = ()
    """The agents that it starts from."""
    test: AnySampler | None = None
    """The sampler of the job's test."""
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


MakeKind = Callable[[Setup], RunKind[R]]


def setup_in(folder: Path, sampler: AnySampler, test: AnySampler | None, agent: BaseNode) -> Setup:
    """Return the setup of the job in this folder, or that of a new job. It takes no lock."""
    digests, setup = job_in(folder)
    return setup or (_upgraded(folder, sampler) if digests else Setup())


def check_input(make: MakeKind[Any], settings: Settings, setup: Setup) -> None:
    """Raise what `run_job` would raise for the cases or a changed job, but write nothing."""
    kind = _checked(make(setup), settings)
    if (folder := settings.folder) is not None:
        refuse_another_jobs_folder(folder, job_in(folder)[0], kind.identity)
        _setup_to_store(kind, settings)


def _checked(kind: RunKind[R], settings: Settings) -> RunKind[R]:
    """Refuse cases that no metric can score, or that a hard budget is sure to refuse."""
    is_hard = settings.limits.hard or has_hard_limit()
    if settings.output_cap is not None and not is_hard:
        raise BadInput("output_cap (--output-cap) needs a hard limit: add --hard, or leave it out")
    for sampler, sets in ((kind.sampler, kind.example_sets), (kind.test, ["validation"])):
        if sampler is not None:
            refuse_unscorable_sets(sampler, sets)
            if is_hard:
                refuse_cases_with_media(sampler, sets, kind.agents, settings.app)
    return kind


def _setup_to_store(kind: RunKind[Any], settings: Settings) -> Setup:
    """Add this run's limits and code to the setup. Refuse a change of the code."""
    if (folder := settings.folder) is None:
        return kind.setup
    plugins = settings.app.plugins if settings.app else []
    files = code_behind([*kind.agents, *plugins], kind.sampler, origin_of(kind.sampler).code)
    of_the_test = None if kind.test is None else code_behind((), kind.test, files)
    setup = structs.replace(kind.setup, limits=settings.limits)
    return with_code(setup, files, of_the_test, folder, allowed=settings.allow_changed_code)


async def run_job(
    make: MakeKind[R], settings: Settings, run: Run, agent: BaseNode, test: AnySampler | None = None
) -> R:
    """Open the storage, do the work under the job's budget, and write the files however it ends."""
    storage = settings.storage()
    # Bad input must leave no new folder behind.
    kind = None if storage.may_hold_a_job else _checked(make(Setup()), settings)
    await storage.open()
    try:
        setup = storage.setup
        if setup is None and storage.digests and settings.folder:
            setup = _upgraded(settings.folder, settings.sampler)
        if kind is None or setup is not None:
            kind = _checked(make(setup or Setup()), settings)
        storage.refuse_another_job(kind.identity)
        await storage.begin(kind.identity, setup := _setup_to_store(kind, settings))
        record = kind.new_record(storage.history)
        record.changed_code = setup.changed_code
        storage.record = record = record.continuing(storage.record) if storage.record else record
        session = JobSession(settings, storage, run, kind.planned_cases)
        job = JobRun(session, kind, kind.sampler, record)
    except BaseException:
        await storage.close({}, ())
        raise
    try:
        with session.started(is_estimate=kind.is_estimate):
            if not kind.is_estimate:  # If this run is killed, the old receipt would be wrong.
                await storage.write({formats.RECEIPT: None})
            async with job.running():
                await kind.execute(job)
    except BaseException as error:
        result, failures = await _finish(kind, job)
        if isinstance(error, OptimizationStopped):
            error.partial_result = result
        if isinstance(error, CannotWrite):  # It was raised outside the run's own work.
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
    last_line = job.session.last_journal_line(kind.completion_reason())
    job.storage.history.add(last_line)
    try:
        result, files = await kind.finish(job, last_line.why)
    finally:
        failures = await job.storage.close(files, [*job.session.budget.unwritten, last_line])
    for message in dict.fromkeys(map(str, failures)):
        logger.error("%s", message)
    return result, failures


class JobRun:
    """Runs cases for one `RunKind` with one sampler, and adds their results to one record.

    A job has one. A job with a test has a second one for that.
    """

    def __init__(
        self, session: JobSession, kind: RunKind[Any], sampler: AnySampler, record: JobRecord
    ) -> None:
        self.session = session
        self.settings = settings = session.settings
        self.storage = storage = session.storage
        self.run = run = run_of(kind.context)
        self.record = record
        self.scores_pass_or_fail = scores_pass_or_fail(sampler)
        self.sampler = adapt_for_job(metered_sampler(sampler), session.votes, settings.app)
        self._kind = kind
        self._repeats: Counter[tuple[str, Purpose]] = Counter()
        self._unsaved_evaluations = 0
        self._saved_best: Prompts | None = None
        # A replay that rebuilds a lost record cannot tell what had been spent at each step.
        self._knows_spend = not storage.has_lost_its_record
        self._validations_with_answers: list[Evaluation] = []
        limiter = CaseLimiter(settings.concurrency)
        runner = CaseRunner(self.sampler, run, settings, session.progress.case_is_slow)
        self.evaluator = Evaluator(
            self.sampler, runner, run, storage, limiter, self._case_ended, settings.case_timeout
        )
        session.observers += (limiter.observe,)
        session.unfinished_cases.append(runner.unfinished)

    def activate(self) -> None:
        """Make a stop of this run, and not of another phase, end the waits of the job's calls."""
        self.session.retries.run = self.run

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.activate()
        try:
            yield
        finally:
            await self.evaluator.aclose()

    def cases(
        self, candidate: BaseNode, example_set: ExampleSet, ids: list[str], capture: CaptureOptions
    ) -> list[Case]:
        """Return one candidate's cases, for `evaluate`."""
        key = self.record.batch_key(prompts_of(candidate), example_set)
        if not self.scores_pass_or_fail:  # The sampler may combine several metrics into its score.
            capture = structs.replace(capture, every_metric=True)
        return [Case(candidate, example_set, each, capture, key) for each in ids]

    async def evaluate(self, cases: list[Case]) -> list[CaseResult]:
        """Run or replay one batch, whose cases may be of several candidates."""
        if cases:
            name = "test" if self.record.is_a_test else cases[0].example_set
            self.session.progress.batch_started(name, len(cases))
        return await self.evaluator.evaluate(cases)

    def update_record(self, **changes: Any) -> None:
        """Replace fields of the job's own record."""
        self.record = self.storage.record = dataclasses.replace(self.record, **changes)

    def add_to_record(
        self,
        candidate: BaseNode,
        purpose: Purpose,
        results: Mapping[str, CaseResult],
        parent: BaseNode | None = None,
        example_set: ExampleSet = "validation",
        repeat: int | None = None,
    ) -> Evaluation:
        """Record one candidate's results on a batch, which are keyed by case id.

        Giving a `repeat` that is already recorded updates that evaluation.
        """
        prompts = prompts_of(candidate)
        self._repeats[prompts.exact_digest, purpose] += 1
        finished = {i: each.agent_tokens for i, each in results.items() if each.error is None}
        tokens = {i: count for i, count in finished.items() if count is not None}
        tokens = tokens if tokens == finished else {}  # A mean of only some cases would mislead.
        compared = {} if purpose in (Purpose.TRAINING, Purpose.TRIAL) else results
        evaluation = Evaluation(
            prompts=prompts,
            purpose=purpose,
            repeat=repeat or self._repeats[prompts.exact_digest, purpose],
            scores={case_id: each.score for case_id, each in results.items()},
            errors={case_id: str(each.error) for case_id, each in results.items() if each.error},
            lacking_a_verdict=[case_id for case_id in results if results[case_id].lacks_a_verdict],
            failures={i: why for i, each in results.items() if (why := each.why_it_failed)},
            tool_errors=[
                i for i, each in results.items() if each.had_a_tool_error and not each.error
            ],
            failed_calls={i: calls for i, each in compared.items() if (calls := _failed(each))},
            good_tool_calls={i: c for i, each in compared.items() if (c := each.good_tool_calls)},
            example_set=example_set,
            occurrences={i: each.occurrence for i, each in results.items() if each.occurrence > 1},
            agent_tokens=mean(tokens.values()) if tokens else None,
            case_tokens=tokens if compared else {},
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
            await self.storage.write(files_of(self.session.record))
        elif record.best_prompts != self._saved_best:
            await self.storage.write(best_files(self.session.record))
        self._saved_best = record.best_prompts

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

    def _case_ended(self, case: Case, result: CaseResult, was_replayed: bool) -> None:
        self.session.metrics_skipped += 0 if was_replayed else result.skipped_metrics
        self._knows_spend |= not was_replayed
        self.session.progress.case_ended(was_replayed=was_replayed)
        self._kind.case_ended(self, case, result)


def _failed(result: CaseResult) -> tuple[str, ...]:
    """Return `OUTAGE` if the case errored for a cause outside the agent, or its failed calls.

    A prompt acts through a model's answers, so it is not to blame for an error before the first.
    """
    is_own = (
        result.error in _THE_AGENTS_OWN_ERRORS and result.answered_by and not result.what_failed
    )
    return (OUTAGE,) if result.error and not is_own else result.failed_tool_calls


def _upgraded(folder: Path, sampler: AnySampler) -> Setup:
    record = None
    with suppress(BadInput):
        record = read_record(folder)
    return upgraded_setup(folder, record, origin_of(sampler).file)
