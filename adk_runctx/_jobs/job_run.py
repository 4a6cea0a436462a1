"""One run of a job, from its first journal line to its receipt."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from importlib import metadata
from typing import Any, TypeVar

from google.adk.agents import LlmAgent

from .._adk.evaluation.case import CaseResult
from .._adk.evaluation.local_cases import case_by_case
from .._adk.evaluation.votes import Votes
from .._adk.metering.samplers import metered_sampler, scores_pass_or_fail
from .._adk.optimizers.job_hooks import JobHooks
from .._calls.retries import RetryPolicy
from .._core import endings
from .._core.records import CallSettled, CallStarted, Observer
from .._core.values import RunStatus
from .._runtime.inherited import inheriting
from .._runtime.log import logger
from .._runtime.observers import notify
from .._runtime.run import Run
from .accounts import Accounts
from .cases.case_runner import CaseRunner
from .cases.case_sampler import CaseSampler
from .cases.scoreboard import Scoreboard, texts_of
from .plan import CASES_FOR_AN_ESTIMATE, kind_of, plan_of
from .receipt import (
    Cost,
    Estimate,
    Receipt,
    RootLimits,
    Savings,
    ScoreBasis,
    UnfitProposals,
    Versions,
)
from .reporting.progress import Progress
from .storage import formats
from .storage.folder import JobStorage
from .storage.journal import RunEndedLine, RunStartedLine
from .storage.standing import Standing, score_of

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of a `Job`, checked."""

    optimizer: Any
    agent: LlmAgent
    sampler: Any
    limits: RootLimits
    concurrency: int
    retries: int
    reuse_verdicts: bool
    app: object
    progress: bool
    observers: tuple[Observer, ...]


class JobRun:
    """Puts the parts together, and hears from the sampler of each case and batch."""

    def __init__(
        self, settings: Settings, storage: JobStorage, run: Run, *, is_estimate: bool
    ) -> None:
        self._settings = settings
        self._storage = storage
        self._run = run
        self._is_estimate = is_estimate
        self._first_cases: list[CaseResult] = []
        self._has_warned_of_its_limit = is_estimate

        train = settings.sampler.get_train_example_ids()
        validation = list(dict.fromkeys(settings.sampler.get_validation_example_ids()))
        self._plan = plan_of(settings.optimizer, len(train), len(validation))
        self._validates_on_training_cases = bool(validation) and set(validation) <= set(train)
        storage.standing = storage.standing or Standing(
            score_basis=self._score_basis(), validation_ids=validation
        )
        self.scoreboard = Scoreboard(settings.agent, storage.standing, storage)

        self._retries = RetryPolicy(settings.retries, run, lambda w: self._progress.retry_due(w))
        self._progress: Progress = Progress(
            retries=self._retries,
            spend=storage.history.spend,
            limits=settings.limits,
            standing=storage.standing,
            planned_cases=self._plan.whole if self._plan and not is_estimate else None,
        )
        self._observers = (*settings.observers, self._progress.observe)
        self.accounts = Accounts(
            run, settings.limits, storage.history, storage.write_line, self._observers
        )
        saved = storage.saved
        is_replaying = storage.history.runs > 0 and not saved.is_empty
        self._hooks = JobHooks(run, saved, is_replaying, scores_pass_or_fail(settings.sampler))
        self._votes = Votes(saved)
        inner = case_by_case(metered_sampler(settings.sampler), self._votes, settings.app)
        runner = CaseRunner(inner, self._retries, reuse_verdicts=settings.reuse_verdicts)
        self._sampler = CaseSampler(inner, runner, run, saved, self, settings.concurrency)

    async def perform(self, work: Callable[[CaseSampler], Awaitable[T]]) -> T:
        """Await `work` under the job's budget. However it ends, the run is sealed."""
        run, started = self._run, RunStartedLine(is_estimate=self._is_estimate)
        run.observers += (self._pass_on,)
        self._storage.history.add(started)
        try:
            self._storage.write_line(started)
            if not self._is_estimate:  # After a kill, the last run's receipt would be false.
                await self._storage.write({formats.RECEIPT: None})
            with (
                self.accounts.budget.bind(),
                inheriting(retry_policy=self._retries, job_hooks=self._hooks),
                self._progress.shown() if self._settings.progress else nullcontext(),
            ):
                return await work(self._sampler)
        except BaseException as error:
            self._end_the_run_for(error)
            raise
        finally:
            self.accounts.close()
            await self._sampler.aclose()

    def _end_the_run_for(self, error: BaseException) -> None:
        """Seal the run if the optimizer did not: a user's may forget, or may not have started."""
        run = self._run
        if run.is_sealed or isinstance(error, GeneratorExit):
            return
        if not run.is_attached:
            run.attach()
        if isinstance(error, Exception):
            run.seal(endings.raised(error))
        else:
            run.seal_as_cancelled(endings.NATIVE_CANCEL)

    def _pass_on(self, record: Any) -> None:
        """The job's root reports every call, the optimizer's too."""
        if not isinstance(record, CallStarted | CallSettled):
            notify(self._observers, record)

    # What the sampler says

    def batch_started(self, example_set: str, size: int) -> None:
        self._progress.batch_started(example_set, size)

    def case_ended(self, result: CaseResult, *, was_replayed: bool) -> None:
        self._progress.case_ended(was_replayed=was_replayed)
        if result.error is None and len(self._first_cases) < CASES_FOR_AN_ESTIMATE:
            self._first_cases.append(result)
            self._warn_of_a_low_limit()

    async def batch_scored(
        self, candidate: LlmAgent, example_set: str, results: Mapping[str, CaseResult]
    ) -> None:
        if not self._is_estimate and not self._hooks.is_scoring_a_minibatch:
            await self.scoreboard.note(candidate, example_set, results)

    # What the job costs

    def estimate(self) -> Estimate | None:
        if self._plan is None or not self._first_cases:
            return None
        return self._plan.estimate(self._first_cases, texts_of(self._settings.agent).prompt)

    def _warn_of_a_low_limit(self) -> None:
        has_a_candidate = len(self.scoreboard.standing.milestones) > 1
        if self._has_warned_of_its_limit or has_a_candidate or not (estimate := self.estimate()):
            return
        needed, limits = _sum(estimate.seed, estimate.candidate), self._settings.limits
        for unit, need, limit in (
            ("calls", needed.calls, limits.max_total_calls),
            ("tokens", needed.tokens, limits.max_total_tokens),
        ):
            if limit is not None and limit < need:
                self._has_warned_of_its_limit = True
                logger.warning(
                    f"max_total_{unit} is {limit:,}, but scoring the seed and validating one "
                    f"candidate takes about {need:,} {unit}, unless verdicts can be reused"
                )

    def _next_candidate(self) -> Cost | None:
        estimate, ending = self.estimate(), self._run.ending
        if estimate is None or ending is None or ending.status is RunStatus.COMPLETED:
            return None
        has_a_baseline = self.scoreboard.standing.seed is not None
        return estimate.candidate if has_a_baseline else _sum(estimate.seed, estimate.candidate)

    # The end

    def kept_result(self) -> Any:
        return self._hooks.kept_result

    def last_line(self) -> RunEndedLine:
        """Call this once. It adds the run's counts to the job's history."""
        ending, votes = self._run.ending, self._votes
        line = RunEndedLine(
            run_status=ending and ending.status,
            why=(ending and ending.message) or self._why_it_completed(),
            retries=self._retries.retries_sent,
            judge_calls_saved=Savings(votes.saved_by_stopping_early, votes.saved_by_reuse),
        )
        self._storage.history.add(line)
        return line

    async def receipt(self, why: str) -> Receipt:
        history, standing = self._storage.history, self.scoreboard.standing
        validated, unfit = standing.best_on_validation, self._hooks.proposals.unfit
        return Receipt(
            format_version=formats.FORMAT_VERSION,
            optimizer=kind_of(self._settings.optimizer) or type(self._settings.optimizer).__name__,
            why=why,
            baseline_score=score_of(standing.seed),
            best_score=score_of(standing.best),
            score_basis=standing.score_basis,
            validation_score=score_of(validated),
            usage_coverage=history.spend.coverage(),
            spend=history.spend.rows(),
            root_limits=self._settings.limits,
            root=await self.accounts.budget.usage(),
            run=self._run.snapshot(),
            versions=_versions(),
            tokens_at_most=history.tokens_at_most,
            cases=standing.case_rows(),
            errored_cases=standing.errored_cases(),
            cases_lacking_a_verdict=standing.cases_lacking_a_verdict(),
            unfit_proposals=UnfitProposals(**{str(reason): n for reason, n in unfit.items()}),
            retries=history.retries,
            judge_calls_saved=history.savings,
            earlier_runs=history.earlier_runs,
            next_candidate=self._next_candidate(),
            notes=tuple(self._notes()),
        )

    def _score_basis(self) -> ScoreBasis:
        if kind_of(self._settings.optimizer) == "simple":
            return "training_batch"
        return "training" if self._validates_on_training_cases else "validation"

    def _why_it_completed(self) -> str:
        if self._is_estimate:
            return "only an estimate was made"
        if self._hooks.found_a_perfect_candidate:
            return "a prompt passed every validation case"
        if self._hooks.proposals.have_dried_up:
            return "the optimizer's model stopped giving fit proposals"
        return "the optimizer finished"

    def _notes(self) -> list[str]:
        standing, proposals = self.scoreboard.standing, self._hooks.proposals
        notes = standing.notes()
        if standing.score_basis == "training_batch" and self._validates_on_training_cases:
            notes.append("there is no separate validation set, so it validates on training cases")
        if proposals.unfit:
            notes.append(f"unfit proposals, which were never evaluated: {proposals.summary()}")
        return notes


def _sum(first: Cost, second: Cost) -> Cost:
    return Cost(first.calls + second.calls, first.tokens + second.tokens)


@functools.cache
def _versions() -> Versions:
    return Versions(*map(metadata.version, ("adk-runctx", "google-adk", "gepa")))
