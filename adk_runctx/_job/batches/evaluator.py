"""Runs, retries, saves and replays cases, for any candidate and any purpose.

Theory of operation. Each case has a key, made of the candidate, the set, the id and how often
these have come up before. A case whose key is saved is replayed. The others start in the order
given, as `CaseLimiter` lets them, and each result is saved before it is used. The optimizers are
deterministic given the same answers, so a resumed run asks for the same keys in the same order,
until it reaches new work.

A case that errors gets a second attempt, after the rest of its batch. If it errors again, the error
is saved only once `Controls` has ruled out an outage. After a stop no case starts, and a batch is
returned only if all of its cases are saved.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import anyio
from msgspec import Struct, convert, structs

from ..._adk.evaluation.case_scope import CaseError, CaseResult, EvaluationOutage
from ..._adk.metering.samplers import AnySampler, ids_in, local_evals_in
from ..._core.candidates import case_key
from ..._folder.migration import rescored_case
from ..._folder.storage import JobStorage
from ..._record.record import score_of_an_error
from ..._runtime.asyncio_host import AsyncioHost
from ..._runtime.run import Run
from .case_limiter import CaseLimiter
from .case_runner import Case, CaseAttempt, CaseRunner
from .controls import Confirmation, Controls


class _Task(NamedTuple):
    """One occurrence of a case. Asking for the same case again is new work, with its own key."""

    case: Case
    occurrence: int
    key: str


class _BatchState(Struct, frozen=True):
    """The progress of one `Evaluator.evaluate` call. Both dicts are keyed by `_Task.key`."""

    tasks: list[_Task]
    is_first: bool
    """Whether these are the first cases of the run."""
    saved: dict[str, CaseResult] = {}
    errors: dict[str, CaseAttempt] = {}
    """The latest attempt that errored, for each task that has had one."""

    @property
    def unsaved(self) -> list[_Task]:
        return [task for task in self.tasks if task.key not in self.saved]

    @property
    def unsaved_errors(self) -> list[CaseAttempt]:
        return [self.errors[task.key] for task in self.unsaved]


@dataclass(eq=False)
class Evaluator:
    """Evaluates the batches of one run.

    `on_case` is called with each case, its result as saved, and whether it was replayed.
    """

    sampler: AnySampler
    runner: CaseRunner
    run: Run
    storage: JobStorage
    limiter: CaseLimiter
    on_case: Callable[[Case, CaseResult, bool], object]
    case_timeout: float | None
    rescores: bool = False
    """Whether saved cases may have been scored by an `exact_match` that meant something else."""

    def __post_init__(self) -> None:
        self._saved = self.storage.saved
        ids, runs = partial(ids_in, self.sampler), self.storage.history.runs
        self._controls = Controls(self.runner, self.limiter, self.run, ids, earlier_runs=runs)
        self._occurrences: Counter[tuple[str, str]] = Counter()
        self._has_a_record = bool(self.storage.record and self.storage.record.evaluations)
        self._error_score = 0.0
        self._needs_asyncio = bool(local_evals_in(self.sampler))
        self._asyncio_host = AsyncioHost()

    async def aclose(self) -> None:
        await self._asyncio_host.aclose()

    async def evaluate(self, cases: list[Case]) -> list[CaseResult]:
        """Return each case's result, or raise the run's stop error."""
        is_first = bool(cases) and not self._occurrences
        work = partial(self._evaluate, _BatchState([self._new_task(c) for c in cases], is_first))
        results = await (self._asyncio_host.run(work) if self._needs_asyncio else work())
        return self.with_error_scores(results)

    def with_error_scores(self, results: list[CaseResult]) -> list[CaseResult]:
        """Give each errored case the lowest score of the run so far, or 0 if none was negative."""
        lowest = score_of_an_error([self._error_score, *(each.score for each in results)])
        self._error_score = lowest
        return [structs.replace(each, score=lowest) if each.error else each for each in results]

    def _new_task(self, case: Case) -> _Task:
        self._occurrences[case.batch_key, case.id] += 1
        occurrence = self._occurrences[case.batch_key, case.id]
        return _Task(case, occurrence, case_key(case.batch_key, case.id, occurrence))

    async def _evaluate(self, batch: _BatchState) -> list[CaseResult]:
        await self._replay_saved(batch)
        await self._attempt_unsaved(batch, first_round=True)
        await self._attempt_unsaved(batch)  # the second attempt of those that errored
        if not self.run.is_stopping:
            if batch.is_first and all(result.error for result in batch.saved.values()):
                raise _every_case_errored(batch)
            await self._confirm_and_save_errors(batch)
        if batch.unsaved or self.run.ending is not None:
            self.run.raise_if_stopped()
        return [batch.saved[task.key] for task in batch.tasks]

    async def _replay_saved(self, batch: _BatchState) -> None:
        found = await self._saved.cases([task.key for task in batch.tasks])
        for key in found if self.rescores else ():
            answers = await self._saved.answers_of(key)
            if rescored := answers and rescored_case(found[key], answers):
                await self._saved.put_case(key, *rescored)
                found[key] = rescored[0]
        results = [(t, convert(found[t.key], CaseResult)) for t in batch.tasks if t.key in found]
        results = [(task, each) for task, each in results if not self._now_has_more_time(each)]
        only_errors = sum(bool(result.error) for _, result in results) == len(batch.tasks)
        if only_errors and batch.is_first and not self._has_a_record:
            return  # An older folder can hold such a batch. Replaying it would fail every run.
        for task, result in results:
            self._record_attempt(CaseAttempt(task.case, result))
            self._add_result(batch, task, result, is_replayed=True)

    def _now_has_more_time(self, saved: CaseResult) -> bool:
        limit = self.case_timeout or math.inf
        return saved.error is CaseError.TIMED_OUT and limit > saved.time_limit

    async def _attempt_unsaved(self, batch: _BatchState, *, first_round: bool = False) -> None:
        """Make one attempt at each unsaved case, in order, with several in flight.

        In the first round, a run of errors is checked for an outage before the next case starts.
        """
        queue, checking = deque(batch.unsaved), anyio.Lock(fast_acquire=True)

        def waiting() -> list[Case]:
            return [task.case for task in queue]

        async def worker() -> None:
            try:
                while queue and not self.run.is_stopping:
                    async with checking:  # The other workers start no case during a check.
                        if queue and first_round:
                            await self._controls.check_for_outage(waiting)
                    async with self.limiter.slot():
                        if queue and not self.run.is_stopping:
                            await self._attempt(batch, queue.popleft())
            except Exception as error:  # The other cases are paid for, so let them finish.
                self.run.record_error(error)

        async with anyio.create_task_group() as workers:
            for _ in range(min(self.limiter.concurrency, len(queue))):
                workers.start_soon(worker)

    async def _attempt(self, batch: _BatchState, task: _Task) -> None:
        """Run one case. Save its result, or hold its error back until that is confirmed."""
        if (attempt := await self.runner.run(task.case)) is None:
            return
        self._record_attempt(attempt)
        if attempt.result.error:
            batch.errors[task.key] = attempt
            self._controls.record_unconfirmed_error(attempt)
        else:
            await self._save(batch, task, attempt)

    async def _confirm_and_save_errors(self, batch: _BatchState) -> None:
        """Save the errors that are left, unless the controls find an outage or the run stops."""
        confirmation = await self._controls.confirm_case_errors(batch.unsaved_errors)
        if confirmation is Confirmation.AFTER_A_FAILED_CONTROL:
            # An outage may have just ended, so the cases get one more attempt.
            await self._attempt_unsaved(batch)
            if self.run.is_stopping:
                return
            confirmation = await self._controls.confirm_case_errors(batch.unsaved_errors)
        if confirmation is not Confirmation.INTERRUPTED:
            for task in batch.unsaved:
                await self._save(batch, task, batch.errors[task.key])

    async def _save(self, batch: _BatchState, task: _Task, attempt: CaseAttempt) -> None:
        await self._saved.put_case(task.key, attempt.result.as_saved(), attempt.answers)
        self._add_result(batch, task, attempt.result, is_replayed=False)

    def _add_result(
        self, batch: _BatchState, task: _Task, result: CaseResult, *, is_replayed: bool
    ) -> None:
        batch.saved[task.key] = result = structs.replace(result, occurrence=task.occurrence)
        self.on_case(task.case, result, is_replayed)

    def _record_attempt(self, attempt: CaseAttempt) -> None:
        self._controls.record_attempt(attempt)
        self.limiter.record_attempt(attempt.result)


def _every_case_errored(batch: _BatchState) -> EvaluationOutage:
    """Build the error for a first batch in which no case got a score."""
    case, _, key = batch.tasks[-1]
    last = batch.errors.get(key) or CaseAttempt(case, batch.saved[key])
    message = f"none of the first {len(batch.tasks)} cases could be evaluated"
    return EvaluationOutage(f"{message}: {last.result.error_text}", last.failed_call)
