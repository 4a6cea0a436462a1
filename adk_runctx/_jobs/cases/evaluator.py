"""Runs, retries, saves and replays cases, for any candidate and any purpose.

Theory of operation. Each case has a key, made of the candidate, the set, the id and how often
these have come up before. A case whose key is saved is replayed. The others start in the order
given, as `CaseLimiter` lets them, and each result is saved before it is used. The optimizers are
deterministic given the same answers, so a resumed run asks for the same keys in the same order,
until it reaches new work.

A case that errors gets a second try, after the rest of its batch. If it errors again, it is saved
only once `Controls` has found that the fault is its own. After a stop no case starts, and the batch
is handed over only if it is whole.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import anyio
from msgspec import convert, structs

from ..._adk.evaluation.case_scope import CaseResult, EvaluationOutage
from ..._adk.metering.samplers import AnySampler, ids_in, local_evals_in
from ..._runtime.asyncio_host import AsyncioHost
from ..._runtime.run import Run
from ..._runtime.saved import Occurrences
from ..record import score_of_an_error
from ..storage.folder import JobStorage
from .case_limiter import CaseLimiter
from .case_runner import Case, CaseAttempt, CaseRunner
from .controls import Controls


class _Task(NamedTuple):
    case: Case
    key: str

    def numbered(self, result: CaseResult) -> CaseResult:
        return structs.replace(result, occurrence=int(self.key.rpartition(":")[2]))


@dataclass
class _Batch:
    tasks: list[_Task]
    saved: dict[str, CaseResult] = field(default_factory=dict)
    errors: dict[str, CaseAttempt] = field(default_factory=dict)
    """The last try of each case that has only errored. Like `saved`, it is by the task's key."""

    @property
    def unsaved(self) -> list[_Task]:
        return [task for task in self.tasks if task.key not in self.saved]


class Evaluator:
    """`on_case` gets each case with its result as saved, and whether it was replayed."""

    def __init__(
        self,
        sampler: AnySampler,
        runner: CaseRunner,
        run: Run,
        storage: JobStorage,
        places: CaseLimiter,
        on_case: Callable[[Case, CaseResult, bool], object],
    ) -> None:
        self._runner = runner
        self._run = run
        self._saved = storage.saved
        self._places = places
        ids, runs = partial(ids_in, sampler), storage.history.runs
        self._controls = Controls(runner, places, run, ids, earlier_runs=runs)
        self._on_case = on_case
        self._occurrences = Occurrences()
        self._has_a_record = bool(storage.record and storage.record.evaluations)
        self._is_first_batch = True
        self._score_of_an_error = 0.0
        self._needs_asyncio = bool(local_evals_in(sampler))
        self._asyncio_host = AsyncioHost()

    async def aclose(self) -> None:
        await self._asyncio_host.aclose()

    async def evaluate(self, cases: list[Case]) -> list[CaseResult]:
        """Return each case's result, or raise the run's stop error."""
        tasks = [_Task(case, self._occurrences.next(case.key)) for case in cases]
        score = partial(self._score, _Batch(tasks))
        results = await (self._asyncio_host.run(score) if self._needs_asyncio else score())
        lowest = score_of_an_error([self._score_of_an_error, *(each.score for each in results)])
        self._score_of_an_error = lowest
        return [structs.replace(each, score=lowest) if each.error else each for each in results]

    async def _score(self, batch: _Batch) -> list[CaseResult]:
        is_first = self._is_first_batch and bool(batch.tasks)
        self._is_first_batch &= not is_first
        await self._replay(batch, is_first)
        for is_first_try in (True, False):
            await self._run_unsaved(batch, is_first_try)
        if not self._run.is_stopping:
            if is_first and all(each.error for each in batch.saved.values()):
                raise _nothing_works(batch)
            await self._save_errors(batch)
        if batch.unsaved or self._run.ending is not None:
            self._run.raise_if_stopped()
        return [batch.saved[task.key] for task in batch.tasks]

    async def _replay(self, batch: _Batch, is_first: bool) -> None:
        found = await self._saved.cases([task.key for task in batch.tasks])
        saved = (task for task in batch.tasks if task.key in found)
        results = [(task, task.numbered(convert(found[task.key], CaseResult))) for task in saved]
        # An older folder can hold nothing but errors, which would fail each of its runs.
        is_stuck = is_first and not self._has_a_record and len(results) == len(batch.tasks)
        if is_stuck and all(result.error for _, result in results):
            return
        for task, result in results:
            batch.saved[task.key] = result
            self._record_attempt(CaseAttempt(task.case, result))
            self._on_case(task.case, result, True)

    async def _run_unsaved(self, batch: _Batch, is_first_try: bool) -> None:
        queue, looking = deque(batch.unsaved), anyio.Lock(fast_acquire=True)

        async def work() -> None:
            try:
                while queue and not self._run.is_stopping:
                    async with looking:  # The other workers start no case meanwhile.
                        if queue and is_first_try:
                            await self._controls.look_out_for_an_outage(
                                lambda: [t.case for t in queue]
                            )
                    async with self._places.taken():
                        if queue and not self._run.is_stopping:
                            await self._try(queue.popleft(), batch)
            except Exception as error:  # The other cases are paid for, so they may finish.
                self._run.record_error(error)

        async with anyio.create_task_group() as workers:
            for _ in range(min(self._places.concurrency, len(queue))):
                workers.start_soon(work)

    async def _try(self, task: _Task, batch: _Batch) -> None:
        if (tried := await self._runner.run(task.case)) is None:
            return
        self._record_attempt(tried)
        if tried.result.error:
            batch.errors[task.key] = tried
            self._controls.suspect(tried)
        else:
            await self._save(task, tried, batch)

    async def _save_errors(self, batch: _Batch, may_try_again: bool = True) -> None:
        if not await self._controls.confirm_case_errors(
            [batch.errors[t.key] for t in batch.unsaved]
        ):
            return
        if self._controls.met_trouble and may_try_again:  # An outage may have just ended.
            await self._run_unsaved(batch, is_first_try=False)
            if not self._run.is_stopping:
                await self._save_errors(batch, may_try_again=False)
            return
        for task in batch.unsaved:
            await self._save(task, batch.errors[task.key], batch)

    async def _save(self, task: _Task, tried: CaseAttempt, batch: _Batch) -> None:
        await self._saved.put_case(task.key, tried.result.as_saved(), tried.answers)
        batch.saved[task.key] = result = task.numbered(tried.result)
        self._on_case(task.case, result, False)

    def _record_attempt(self, tried: CaseAttempt) -> None:
        self._controls.record_attempt(tried)
        self._places.record_attempt(tried.result)


def _nothing_works(batch: _Batch) -> EvaluationOutage:
    case, key = batch.tasks[-1]
    last = batch.errors.get(key) or CaseAttempt(case, batch.saved[key])
    whose = "the seed's" if all(t.case.candidate is case.candidate for t in batch.tasks) else "the"
    message = f"none of {whose} {len(batch.tasks)} cases could be evaluated: {last.result.cause}"
    return EvaluationOutage(message, last.failed_call)
