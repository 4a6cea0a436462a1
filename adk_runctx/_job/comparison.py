"""`Comparison`: two agents on the same cases, with no search.

Each repeat is one batch, in which every case runs for the baseline and then for the candidate. A
provider that drifts, or a stop, therefore affects both alike. A case counts once both sides have
finished it and every case before it. Otherwise a stop would drop exactly the cases that are slow
or are waiting for a second attempt, and bias the result.
"""

import os
import time
from collections.abc import Iterable
from functools import partial
from itertools import takewhile
from typing import Any, cast

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.optimization.data_types import UnstructuredSamplingResult
from google.adk.optimization.sampler import Sampler
from google.adk.workflow import BaseNode
from msgspec import structs

from .._adk.evaluation.case_scope import CaseResult
from .._adk.evaluation.copies import CaseIndex
from .._adk.metering.samplers import AnySampler, local_evals_in
from .._adk.optimizers.governing import GovernedRun, govern
from .._adk.prompts import prompts_of
from .._adk.seams.evaluation import local_eval_set
from .._adk.tree import checked_root, llm_agents_in
from .._cases.origin import origin_of, samplers_for
from .._cases.seen_cases import searches_behind, seen_among
from .._core import arguments
from .._core.errors import BadInput
from .._core.observer_events import Observer
from .._folder.best_files import Files
from .._folder.history import History
from .._folder.scores_file import scores_file
from .._folder.setup import Setup
from .._record.not_worse import RECHECKS, cases_to_recheck
from .._record.receipt import COMPARE
from .._record.record import SIDES, JobRecord, Recheck, Title
from .._runtime.context import OptimizationRunContext, run_of
from .batches.case_runner import CaptureOptions, Case
from .batches.job_sampler import JobSampler
from .identity import Identity, further_parts_of_a_tree, parts_of_a_tree
from .phase import JobRun, MakeKind, RunKind, check_input, context_or_default, run_job
from .results import ComparisonResult
from .settings import Settings


class Comparison:
    """Runs two agents on a sampler's validation cases, and says whether one is really better.

    It has a job's budget, retries, folder, resume and stops.

    Args:
        baseline: The agent or workflow to compare with. It is not changed.
        candidate: The one whose gain is measured. It may differ in any way, or in none.
        sampler: Any that can score one case at a time. Only its validation cases are run.
        repeats: How often each agent runs each case. It may be raised between runs.
        folder: Where the saved work and the receipt go. With `None` nothing is written.
        max_total_calls: A limit on all model calls, over all runs of the comparison.
        max_total_tokens: The same for tokens. It is passed by at most one call.
        hard: Whether the token limit is a ceiling that is never passed.
        output_cap: Under a hard limit, the most tokens for an answer that has no cap of its own.
        concurrency: How many cases may be in flight.
        retries: How often a call is tried again after a transient error.
        case_timeout: How many seconds a case may run, our own waits aside, before it errors.
        reuse_verdicts: Whether a judge's vote is reused when the same request comes up again.
        allow_changed_code: Whether to resume after a change to your source files, for a fix that
            changes no answer.
        app: An `App` whose plugins a `LocalEvalSampler` is to run both agents with.
        progress: Whether to show progress on stderr.
        observers: Callables that hear of every call, and of the run's start, batches and end.
    """

    def __init__(
        self,
        baseline: BaseNode,
        candidate: BaseNode,
        sampler: Sampler[UnstructuredSamplingResult],
        *,
        repeats: int = 1,
        folder: str | os.PathLike[str] | None = None,
        max_total_calls: int | None = None,
        max_total_tokens: int | None = None,
        hard: bool = False,
        output_cap: int | None = None,
        concurrency: int = 4,
        retries: int = 8,
        case_timeout: float | None = None,
        reuse_verdicts: bool = True,
        allow_changed_code: bool = False,
        app: App | None = None,
        progress: bool = False,
        observers: Iterable[Observer] = (),
    ) -> None:
        self._sides = checked_root("baseline", baseline), checked_root("candidate", candidate)
        self._repeats = arguments.count("repeats", repeats, at_least=1)
        self._settings = Settings.from_arguments(locals())

    async def run(self, run_context: OptimizationRunContext | None = None) -> ComparisonResult:
        """Run the comparison, or resume from where it stopped. It ends as `Job.run` does.

        After a stop, the scores and the gain rest on the cases before the first unfinished one.
        """
        context = context_or_default(run_context)
        (run := run_of(context)).require_unused(self)
        return await run_job(self._kind_of_run(context), self._settings, run, self._sides[0])

    def _kind_of_run(self, context: OptimizationRunContext) -> MakeKind[ComparisonResult]:
        def make(setup: Setup) -> ComparisonRun:
            baseline, candidate = self._sides
            sampler, _, split = samplers_for(setup, self._settings.sampler, None, baseline)
            kind = ComparisonRun(self._sides, sampler, context, repeats=self._repeats)
            further = further_parts_of_a_tree(candidate)
            parts = {f"{name} in the candidate": part for name, part in further.items()}
            parts |= {"the optimizer": COMPARE, "the candidate": parts_of_a_tree(candidate)}
            kind.identity = Identity(
                baseline, sampler, self._settings.app, parts, kind.example_sets
            )
            kind.setup = structs.replace(setup, split=split)
            return kind

        return make


def check_input_of(comparison: Comparison, setup: Setup) -> None:
    """Make the checks with which `run` starts, for a dry run."""
    check_input(comparison._kind_of_run(OptimizationRunContext()), comparison._settings, setup)


def settings_of(comparison: Comparison) -> Settings:
    return comparison._settings


class ComparisonRun(RunKind[ComparisonResult]):
    """Runs two agents in turn on a sampler's validation cases, or on those with these `ids`."""

    example_sets = ("validation",)

    def __init__(
        self,
        agents: tuple[BaseNode, BaseNode],
        sampler: AnySampler,
        context: OptimizationRunContext,
        *,
        repeats: int = 1,
        ids: list[str] | None = None,
    ) -> None:
        self.agents = agents
        self.context = context
        self.sampler = sampler
        self._repeats = repeats
        self._ids = ids or list(dict.fromkeys(sampler.get_validation_example_ids()))
        if not self._ids:
            raise BadInput("the sampler has no validation case to compare the agents on")
        self.planned_cases = len(SIDES) * len(self._ids) * repeats
        # The repeat in progress: each case for the two sides, and the results by a case's `id()`.
        self._repeat = 0
        self._pairs: list[tuple[Case, ...]] = []
        self._results: dict[int, CaseResult] = {}
        self._results_when_last_saved = 0

    def new_record(self, history: History) -> JobRecord:
        of_baseline, of_candidate = map(searches_behind, self.agents)
        searches = of_baseline | of_candidate
        index, ids = CaseIndex.of(self.sampler, "validation"), self._ids
        seen = {
            name: seen_among(self.sampler, index, keys).intersection(ids)
            for name, keys in searches.items()
        }
        by_candidate = seen_among(self.sampler, index, set().union(*of_candidate.values()))
        sets = (local_eval_set(each, "validation") for each in local_evals_in(self.sampler))
        return JobRecord(
            set_name=next((each.eval_set_id for each in sets), None),
            models=[_models_in(each) for each in self.agents],
            seed_prompts=prompts_of(self.agents[0]),
            score_basis="validation",
            validation_ids=self._ids,
            chosen=prompts_of(self.agents[1]),
            is_a_comparison=True,
            title=Title(self.agents[0].name, COMPARE, time.time()),
            repeats=self._repeats,
            duplicates=index.duplicates(ids),
            seen_cases=[each for each in ids if each in by_candidate],
            seen_by_search={name: len(cases) for name, cases in seen.items() if cases},
        )

    def _held_out(self) -> list[str]:
        """A changed prompt of unknown origin may have come from a search on this file of cases."""
        baseline, candidate = (prompts_of(each).candidate for each in self.agents)
        file = origin_of(self.sampler).file
        is_known = baseline == candidate or searches_behind(self.agents[1])
        return [] if file is None or is_known else file.held_out()

    async def execute(self, job: JobRun) -> None:
        # Each repeat is made a sampler call, so that the run checks for a stop around it, ends on
        # its errors, and tells the observers of the candidate's scores.
        async def run_one_repeat(*_: object) -> dict[str, CaseResult]:
            self._repeat += 1
            self._pairs = self._pairs_of(job, self._ids)
            self._results, self._results_when_last_saved = {}, 0
            results = await job.evaluate([case for pair in self._pairs for case in pair])
            self.record_finished_pairs(job)
            await job.save_record()
            candidate_results = results[1::2]
            return dict(zip(self._ids, candidate_results, strict=True))

        async def body(run: GovernedRun) -> None:
            run.keep(self)  # `govern` returns after a budget stop only if something was kept.
            sampler = run.sampler(JobSampler(job.sampler, run_one_repeat))
            name: Any = "test" if job.record.is_a_test else "validation"
            for _ in range(self._repeats):
                await sampler.sample_and_score(cast(LlmAgent, self.agents[1]), name, self._ids)
            if job.settings.rechecks_a_loss and (ids := cases_to_recheck(job.record)):
                sampler = run.sampler(JobSampler(job.sampler, partial(self._recheck, job, ids)))
                await sampler.sample_and_score(cast(LlmAgent, self.agents[1]), name, ids)

        if not job.record.is_a_test:
            job.record.held_out = self._held_out()
        await job.storage.write(scores_file(job.session.record))
        await govern(self.context, body)

    def _pairs_of(self, job: JobRun, ids: list[str]) -> list[tuple[Case, ...]]:
        capture = CaptureOptions(every_metric=False)
        sides = [job.cases(agent, "validation", ids, capture) for agent in self.agents]
        return list(zip(*sides, strict=True))

    async def _recheck(self, job: JobRun, ids: list[str], *_: object) -> dict[str, CaseResult]:
        """Run these cases again on both sides, for the gate. They count towards no score."""
        runs = ids * RECHECKS
        results = await job.evaluate([case for pair in self._pairs_of(job, runs) for case in pair])
        changes, errors = dict.fromkeys(ids, 0.0), set()
        for case_id, before, after in zip(runs, results[::2], results[1::2], strict=True):
            changes[case_id] += (after.score - before.score) / RECHECKS
            errors.update([case_id] if before.error else [])
        job.record.recheck = Recheck(changes, sorted(errors))
        return dict(zip(runs, results[1::2], strict=True))

    def case_ended(self, job: JobRun, case: Case, result: CaseResult) -> None:
        """Save the record each time that the results have grown by a tenth, in case of a kill."""
        self._results[id(case)] = result
        if job.settings.folder and len(self._results) > 1.1 * self._results_when_last_saved:
            self._results_when_last_saved = len(self._results)
            self.record_finished_pairs(job)
            job.storage.write_soon(scores_file(job.session.record))

    def completion_reason(self) -> str:
        return "both agents ran every case"

    async def finish(self, job: JobRun, why: str) -> tuple[ComparisonResult, Files]:
        self.record_finished_pairs(job)
        receipt, files = await job.session.receipt_and_files(why)
        done = ComparisonResult(receipt=receipt, _record=job.record, _answers=job.storage.answers)
        return done, files

    def record_finished_pairs(self, job: JobRun) -> None:
        """Record the repeat in progress, up to its first case that either side has not finished."""
        scored = job.evaluator.with_error_scores(list(self._results.values()))
        results = dict(zip(self._results, scored, strict=True))
        finished = list(takewhile(lambda pair: all(id(c) in results for c in pair), self._pairs))
        for side, purpose in enumerate(SIDES if finished else ()):
            by_id = {pair[side].id: results[id(pair[side])] for pair in finished}
            job.add_to_record(self.agents[side], purpose, by_id, repeat=self._repeat)


def _models_in(root: BaseNode) -> dict[str, str]:
    models = {each.name: each.model for each in llm_agents_in(root) if each.model}
    return {name: each if isinstance(each, str) else each.model for name, each in models.items()}
