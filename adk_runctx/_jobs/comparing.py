"""The kind of run that a `Comparison` has.

Each repeat is one batch, in which every case runs for the baseline and then for the candidate. So a
provider that drifts, or a stop, treats the two alike. A case counts once both have finished it and
every case before it. Or a stop would drop just the cases that are slow or await a second try.
"""

from __future__ import annotations

import time
from itertools import takewhile
from typing import cast

from google.adk.agents import LlmAgent
from google.adk.workflow import BaseNode
from msgspec import structs

from .._adk.evaluation.case_scope import CaseResult
from .._adk.optimizers.governing import GovernedRun, govern
from .._adk.prompts import prompts_of
from .._core.candidates import Purpose
from .._core.errors import BadInput
from .._runtime.context import OptimizationRunContext
from .cases.case_runner import CaptureOptions, Case
from .cases.job_sampler import JobSampler
from .job_run import JobRun, RunKind
from .receipt import COMPARE
from .record import Record, Title, score_of_an_error
from .results import ComparisonResult
from .settings import Settings
from .storage import formats
from .storage.history import History
from .storage.identity import identity_of, parts_of_a_tree
from .storage.scores_file import Files, files_of

_SIDES = Purpose.BASELINE, Purpose.CANDIDATE


class Comparing(RunKind[ComparisonResult]):
    def __init__(
        self,
        agents: tuple[BaseNode, BaseNode],
        repeats: int,
        settings: Settings,
        context: OptimizationRunContext,
        notes: list[str],
    ) -> None:
        self.agents = agents
        self.example_sets = ["validation"]
        self._repeats = repeats
        self._context = context
        self._notes = notes
        self._ids = list(dict.fromkeys(settings.sampler.get_validation_example_ids()))
        if not self._ids:
            raise BadInput("the sampler has no validation case to compare the agents on")
        parts = {"the optimizer": COMPARE, "the candidate": parts_of_a_tree(agents[1])}
        self.identity = identity_of(agents[0], settings.sampler, settings.app, parts)
        # The repeat under way: each case for the two sides, and the results by a case's `id()`.
        self._pairs: list[tuple[Case, ...]] = []
        self._results: dict[int, CaseResult] = {}
        self._score_of_an_error = 0.0

    @property
    def planned_cases(self) -> int:
        return len(_SIDES) * len(self._ids) * self._repeats

    def blank_record(self, history: History) -> Record:
        return Record(
            seed_prompts=self.identity.seed,
            score_basis="validation",
            validation_ids=self._ids,
            chosen=prompts_of(self.agents[1]),
            is_a_comparison=True,
            title=Title(self.agents[0].name, COMPARE, time.time()),
        )

    async def perform(self, job: JobRun) -> None:
        async def run_one_repeat(*_: object) -> dict[str, CaseResult]:
            wanted = CaptureOptions(every_metric=False)
            sides = [job.cases(agent, "validation", self._ids, wanted) for agent in self.agents]
            self._pairs = list(zip(*sides, strict=True))
            results = await job.evaluate([case for pair in self._pairs for case in pair])
            self._record_the_finished_pairs(job)
            await job.save_record()
            # Observers get the candidate's.
            return dict(zip(self._ids, results[1::2], strict=True))

        async def body(run: GovernedRun) -> None:
            run.keep(self)  # Anything will do, for a budget stop to return.
            sampler = run.sampler(JobSampler(job.sampler, run_one_repeat))
            for _ in range(self._repeats):
                await sampler.sample_and_score(cast(LlmAgent, self.agents[1]))

        await govern(self._context, body)

    def case_ended(self, job: JobRun, case: Case, result: CaseResult) -> None:
        self._results[id(case)] = result

    def why_it_completed(self) -> str:
        return "both agents ran every case"

    async def conclude(self, job: JobRun, why: str) -> tuple[ComparisonResult, Files]:
        self._record_the_finished_pairs(job)
        receipt = await job.receipt(COMPARE, why)
        notes = [*self._notes, *receipt.notes]
        if (repeats := len(job.record.seed.compared.evaluations)) > self._repeats:
            notes.append(f"the scores rest on all {repeats} repeats that have been run")
        receipt = structs.replace(receipt, notes=tuple(notes))
        files = files_of(job.record) | {formats.RECEIPT: formats.as_json(receipt)}
        done = ComparisonResult(receipt=receipt, _record=job.record, _answers=job.storage.answers)
        return done, files

    def _record_the_finished_pairs(self, job: JobRun) -> None:
        results, pairs = self._results, self._pairs
        self._results, self._pairs = {}, []
        finished = list(takewhile(lambda pair: all(id(c) in results for c in pair), pairs))
        scores = (each.score for each in results.values())
        self._score_of_an_error = lowest = score_of_an_error([self._score_of_an_error, *scores])
        for side, purpose in enumerate(_SIDES if finished else ()):
            saved = {pair[side].id: results[id(pair[side])] for pair in finished}
            scored = {
                i: structs.replace(r, score=lowest) if r.error else r for i, r in saved.items()
            }
            job.add_to_record(self.agents[side], purpose, scored)
