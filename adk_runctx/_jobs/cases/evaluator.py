"""Runs, retries, saves and replays cases, for any candidate and any purpose.

Theory of operation. Each case has a key, made of the candidate, the set, the id and how often
these have come up before. A case whose key is saved is replayed. The others are run by a few
workers, and each result is saved before it is used. The optimizers are deterministic given the
same answers, so a resumed run asks for the same keys in the same order, until it reaches new work.

A case whose error may not be the candidate's doing gets a second try, after the rest of its batch.
After a stop no case starts, and the batch is handed over only if it is whole.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import NamedTuple

import anyio
from msgspec import convert, structs

from ..._adk.evaluation.case import CaseResult
from ..._adk.metering.samplers import AnySampler, ids_in, local_evals_in
from ..._core.errors import SafeToQuoteError
from ..._runtime.asyncio_host import AsyncioHost
from ..._runtime.run import Run
from ..._runtime.saved import Occurrences, SavedWork
from ..record import score_of_an_error
from .case_runner import Case, CaseRunner

ERRORS_IN_A_ROW_THAT_FAIL_A_RUN = 10


class EvaluationOutage(SafeToQuoteError):
    """So many cases errored that their zeros would steer the search."""


class _Task(NamedTuple):
    case: Case
    key: str


class Evaluator:
    """`on_case` gets each case with its result as saved, and whether it was replayed."""

    def __init__(
        self,
        sampler: AnySampler,
        runner: CaseRunner,
        run: Run,
        saved: SavedWork,
        concurrency: int,
        on_case: Callable[[Case, CaseResult, bool], object],
    ) -> None:
        self._sampler = sampler
        self._runner = runner
        self._run = run
        self._saved = saved
        self._concurrency = concurrency
        self._on_case = on_case
        self._occurrences = Occurrences()
        self._errors_in_a_row: list[str] = []
        self._is_first_batch = True
        self._score_of_an_error = 0.0
        self._needs_asyncio = bool(local_evals_in(sampler))
        self._asyncio_host = AsyncioHost()

    @cached_property
    def _places(self) -> anyio.Semaphore:
        """An optimizer may score batches side by side. Built on the loop that runs the cases."""
        return anyio.Semaphore(self._concurrency)

    async def aclose(self) -> None:
        await self._asyncio_host.aclose()

    async def evaluate(self, cases: list[Case]) -> list[CaseResult]:
        """Return each case's result, or raise the run's stop error."""
        tasks = [_Task(case, self._occurrences.next(case.key)) for case in cases]
        score = partial(self._score, tasks)
        results = await (self._asyncio_host.run(score) if self._needs_asyncio else score())
        lowest = score_of_an_error([self._score_of_an_error, *(each.score for each in results)])
        self._score_of_an_error = lowest
        return [structs.replace(each, score=lowest) if each.error else each for each in results]

    async def _score(self, tasks: list[_Task]) -> list[CaseResult]:
        is_first_batch, self._is_first_batch = self._is_first_batch, False
        results = self._replay(tasks)
        unchecked = tasks[::-1]

        async def run_one(task: _Task, *, is_last_try: bool) -> None:
            result = await self._runner.run(task.case, ids_in(self._sampler, task.case.example_set))
            if result is not None and (is_last_try or not result.deserves_a_second_try):
                await self._saved.put(task.key, result.as_saved())
                results[task.key] = result
                self._on_case(task.case, result, False)
                await self._check_errors_in_a_row(unchecked, results)

        for is_last_try in (False, True):
            if left := [task for task in tasks if task.key not in results]:
                await self._side_by_side(left, partial(run_one, is_last_try=is_last_try))
        if len(results) == len(tasks):
            await self._check_errors_in_a_row(unchecked, results)
        if len(results) < len(tasks) or self._run.ending is not None:
            self._run.raise_if_stopped()
        if is_first_batch and tasks and all(result.error for result in results.values()):
            await self._saved.forget(results)
            cause = _described(results[tasks[-1].key])
            raise EvaluationOutage(
                f"none of the seed's {len(tasks)} cases could be evaluated: {cause}"
            )
        return [results[task.key] for task in tasks]

    def _replay(self, tasks: list[_Task]) -> dict[str, CaseResult]:
        results = {}
        for task in tasks:
            if (found := self._saved.get(task.key)) is not None:
                results[task.key] = result = convert(found, CaseResult)
                self._on_case(task.case, result, True)
                if result.error is None:
                    self._runner.note_good(task.case, result)
        return results

    async def _side_by_side(
        self, tasks: list[_Task], run_one: Callable[[_Task], Awaitable[None]]
    ) -> None:
        async def work(queue: Iterator[_Task]) -> None:
            for task in queue:
                async with self._places:
                    if self._run.is_stopping:
                        return
                    try:
                        await run_one(task)
                    except Exception as error:  # The others are paid for, so they may finish.
                        self._run.record_error(error)

        queue = iter(tasks)
        async with anyio.create_task_group() as workers:
            for _ in range(min(self._concurrency, len(tasks))):
                workers.start_soon(work, queue)

    async def _check_errors_in_a_row(
        self, unchecked: list[_Task], results: Mapping[str, CaseResult]
    ) -> None:
        """Count in the batch's order, as far as there are results, so that timing plays no part."""
        while unchecked and (result := results.get(unchecked[-1].key)):
            key = unchecked.pop().key
            in_a_row = [*self._errors_in_a_row, key] if result.deserves_a_second_try else []
            self._errors_in_a_row = in_a_row
            if len(in_a_row) >= ERRORS_IN_A_ROW_THAT_FAIL_A_RUN:
                error = EvaluationOutage(
                    f"{len(in_a_row)} cases in a row errored: {_described(result)}"
                )
                self._run.record_error(error)
                # A resumed job must run them again, and those that errored beside them. The
                # proposals that were made from their feedback are worthless too.
                beside = [key for key, each in results.items() if each.deserves_a_second_try]
                misled = self._saved.keys_since(in_a_row[0], kind="proposal")
                await self._saved.forget(in_a_row + beside + misled)
                raise error


def _described(result: CaseResult) -> str:
    return result.detail or (result.error.description if result.error else "")
