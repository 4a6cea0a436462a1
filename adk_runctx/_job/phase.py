"""Runs the cases of one phase of a job, and adds their results to that phase's record.

A phase is a search, an estimate, a comparison or a test. It has one sampler and one run context.
"""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager

from google.adk.workflow import BaseNode
from msgspec import structs

from .._adk.evaluation.case_scope import CaseError, CaseResult
from .._adk.evaluation.local_cases import adapt_for_job
from .._adk.metering.samplers import AnySampler, metered_sampler, scores_by_lowest_metric
from .._adk.prompts import prompts_of
from .._core.candidates import OUTAGE, ExampleSet, Prompts, Purpose
from .._folder.best_files import best_files
from .._folder.scores_file import files_of
from .._record.record import Evaluation, JobRecord, mean
from .._record.spend import cost_of
from .._runtime.run import Run
from .batches.case_limiter import CaseLimiter
from .batches.case_runner import CaptureOptions, Case, CaseRunner
from .batches.evaluator import Evaluator
from .session import Session

_EVALUATIONS_OF_A_SHORT_SEARCH = 100
_THE_AGENTS_OWN_ERRORS = (CaseError.AGENT_RAISED, CaseError.TIMED_OUT, CaseError.CUT_OFF_BY_CAP)


class Phase:
    """`on_case` is called after each case that was run or replayed."""

    def __init__(
        self,
        session: Session,
        sampler: AnySampler,
        record: JobRecord,
        run: Run,
        on_case: Callable[[Case, CaseResult], object],
    ) -> None:
        settings = session.settings
        self.session = session
        self.storage = storage = session.storage
        self.run = run
        self.record = record
        self.scores_by_lowest_metric = scores_by_lowest_metric(sampler)
        self.sampler = adapt_for_job(metered_sampler(sampler), session.votes, settings.app)
        self._on_case = on_case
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

    @asynccontextmanager
    async def running(self, name: str, cases: int | None = None) -> AsyncIterator[None]:
        """In this block a stop of this phase, and not of another, ends the waits of the calls.

        `cases` is how many the phase will run, if that is known.
        """
        self.session.retries.run = self.run
        self.session.progress.phase_started(name, cases)
        try:
            yield
        finally:
            await self.evaluator.aclose()

    def cases(
        self, candidate: BaseNode, example_set: ExampleSet, ids: list[str], capture: CaptureOptions
    ) -> list[Case]:
        """Return one candidate's cases, for `evaluate`."""
        key = self.record.batch_key(prompts_of(candidate), example_set)
        if not self.scores_by_lowest_metric:  # The sampler may combine them in any way.
            capture = structs.replace(capture, every_metric=True)
        return [Case(candidate, example_set, each, capture, key) for each in ids]

    async def evaluate(self, cases: list[Case]) -> list[CaseResult]:
        """Run or replay one batch, whose cases may be of several candidates."""
        if cases:
            name = "test" if self.record.is_a_test else cases[0].example_set
            self.session.progress.batch_started(name, len(cases))
        # A search has to leave enough for its test, and the time left depends on the limits too.
        if self.record.test_ids or (self.record.is_a_comparison and self.session.settings.progress):
            await self.session.budget.read_ancestors()
            self.session.progress.limits_in_sight = self.session.budget.limits_in_sight
        return await self.evaluator.evaluate(cases)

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
        self._on_case(case, result)


def _failed(result: CaseResult) -> tuple[str, ...]:
    """Return `OUTAGE` if the case errored for a cause outside the agent, or its failed calls.

    A prompt acts through a model's answers, so it is not to blame for an error before the first.
    """
    is_own = (
        result.error in _THE_AGENTS_OWN_ERRORS and result.answered_by and not result.what_failed
    )
    return (OUTAGE,) if result.error and not is_own else result.failed_tool_calls
