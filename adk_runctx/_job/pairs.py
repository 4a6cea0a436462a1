"""Runs two agents on the same cases, for a comparison or a search's test, or one for an eval.

Each repeat is one batch, in which every case runs for the baseline and then for the candidate. A
provider that drifts, or a stop, therefore affects both alike. A case counts once both sides have
finished it and every case before it. Otherwise a stop would drop exactly the cases that are slow
or are waiting for a second attempt, and bias the result.
"""

import time
from functools import partial
from itertools import takewhile
from typing import Any, cast

from google.adk.agents import LlmAgent
from google.adk.workflow import BaseNode

from .._adk.evaluation.case_scope import CaseResult
from .._adk.evaluation.copies import CaseIndex
from .._adk.evaluation.metrics import EXACT_MATCH
from .._adk.metering.samplers import AnySampler, local_evals_in, scores_by_lowest_metric
from .._adk.optimizers.governing import GovernedRun, govern
from .._adk.prompts import prompts_of
from .._adk.seams.evaluation import local_eval_config, local_eval_set
from .._cases.origin import origin_of
from .._cases.seen_cases import searches_behind, seen_among, seen_by
from .._folder.scores_file import scores_file
from .._record.not_worse import RECHECKS, cases_to_recheck
from .._record.receipt import COMPARE, EVAL
from .._record.record import JobRecord, Recheck, Title
from .._runtime.context import OptimizationRunContext, run_of
from .batches.case_runner import CaptureOptions, Case
from .batches.job_sampler import JobSampler
from .mistakes import commonest_mistakes
from .phase import Phase
from .session import Session
from .work import facts_of_the_scoring, models_of_agents

Sides = tuple[BaseNode, ...]
"""The baseline and the candidate, or else the one agent of an eval."""


def comparison_record(
    agents: Sides, sampler: AnySampler, ids: list[str], repeats: int = 1
) -> JobRecord:
    """Return the empty record of a comparison on these validation cases."""
    of_baseline, of_candidate = searches_behind(agents[0]), searches_behind(agents[-1])
    is_an_eval = len(agents) == 1
    index = CaseIndex.of(sampler, "validation")
    by_candidate = seen_by(agents[-1], sampler, index)
    searches = of_candidate if by_candidate.intersection(ids) else of_baseline
    seen = {name: seen_among(sampler, index, searches[name]).intersection(ids) for name in searches}
    sets = (local_eval_set(each, "validation") for each in local_evals_in(sampler))
    return JobRecord(
        set_name=next((each.eval_set_id for each in sets), None),
        models=[models_of_agents(each) for each in agents],
        seed_prompts=prompts_of(agents[0]),
        score_basis="validation",
        validation_ids=ids,
        chosen=prompts_of(agents[-1]),
        is_an_eval=is_an_eval,
        is_a_comparison=True,
        **facts_of_the_scoring(sampler),
        title=Title(agents[0].name, EVAL if is_an_eval else COMPARE, time.time()),
        repeats=repeats,
        unchecked_cases=origin_of(sampler).unchecked,
        duplicates=index.duplicates(ids),
        seen_cases=[each for each in ids if each in by_candidate],
        seen_by_search={name: len(cases) for name, cases in seen.items() if cases},
    )


def _uses_our_exact_match(sampler: AnySampler) -> bool:
    configs = map(local_eval_config, local_evals_in(sampler))
    is_named = any(EXACT_MATCH in c.criteria.keys() - (c.custom_metrics or ()) for c in configs)
    return is_named and origin_of(sampler).file is not None and scores_by_lowest_metric(sampler)


class Pairs:
    """Fills a comparison's record under `context`."""

    def __init__(
        self,
        session: Session,
        agents: Sides,
        sampler: AnySampler,
        record: JobRecord,
        context: OptimizationRunContext,
    ) -> None:
        self._session = session
        self._agents = agents
        self._record = record
        self._context = context
        self._phase = Phase(session, sampler, record, run_of(context), self._case_ended)
        # A verdict that is yet to be reached must rest on one meaning of each metric.
        is_open = not (session.setup.borrows_models or record.has_run_every_case)
        self._phase.evaluator.rescores = is_open and _uses_our_exact_match(sampler)
        # The repeat in progress: each case for the two sides, and the results by a case's `id()`.
        self._repeat = 0
        self._pairs: list[tuple[Case, ...]] = []
        self._results: dict[int, CaseResult] = {}
        self._results_when_last_saved = 0

    async def run(self) -> None:
        record = self._record
        name = "test" if record.is_a_test else "eval" if record.is_an_eval else "comparison"
        cases = len(self._agents) * len(record.validation_ids) * (record.repeats or 1)
        async with self._phase.running(name, cases):
            try:
                await self._session.storage.write(scores_file(self._session.record))
                await govern(self._context, self._run_batches)
            finally:
                self._record_finished_pairs()

    async def _run_batches(self, run: GovernedRun) -> None:
        """Each batch is made a sampler call, so that the run checks for a stop around it, ends on
        its errors, and tells the observers of the candidate's scores.
        """
        run.keep(self)  # `govern` returns after a budget stop only if something was kept.
        record, candidate = self._record, cast(LlmAgent, self._agents[-1])
        name: Any = "test" if record.is_a_test else "validation"
        sampler = run.sampler(JobSampler(self._phase.sampler, self._run_one_repeat))
        for _ in range(record.repeats or 1):
            await sampler.sample_and_score(candidate, name, record.validation_ids)
        gates = self._session.settings.gates
        if gates and gates.require == "not-worse" and (ids := cases_to_recheck(record)):
            sampler = run.sampler(JobSampler(self._phase.sampler, partial(self._recheck, ids)))
            await sampler.sample_and_score(candidate, name, ids)

    async def _run_one_repeat(self, *_: object) -> dict[str, CaseResult]:
        self._repeat += 1
        self._pairs = self._pairs_of(self._record.validation_ids)
        self._results, self._results_when_last_saved = {}, 0
        results = await self._phase.evaluate([case for pair in self._pairs for case in pair])
        self._record_finished_pairs()
        if not self._record.is_a_test:
            saved = self._session.storage.saved
            self._record.mistakes = await commonest_mistakes(
                self._record, self._phase.sampler, saved
            )
        await self._phase.save_record()
        sides = len(self._agents)
        return dict(zip(self._record.validation_ids, results[sides - 1 :: sides], strict=True))

    async def _recheck(self, ids: list[str], *_: object) -> dict[str, CaseResult]:
        """Run these cases again on both sides, for the gate. They count towards no score."""
        runs = ids * RECHECKS
        results = await self._phase.evaluate([c for pair in self._pairs_of(runs) for c in pair])
        changes, errors = dict.fromkeys(ids, 0.0), set()
        for case_id, before, after in zip(runs, results[::2], results[1::2], strict=True):
            changes[case_id] += (after.score - before.score) / RECHECKS
            errors.update([case_id] if before.error else [])
        self._record.recheck = Recheck(changes, sorted(errors))
        return dict(zip(runs, results[1::2], strict=True))

    def _pairs_of(self, ids: list[str]) -> list[tuple[Case, ...]]:
        capture = CaptureOptions(every_metric=False)
        sides = [self._phase.cases(agent, "validation", ids, capture) for agent in self._agents]
        return list(zip(*sides, strict=True))

    def _case_ended(self, case: Case, result: CaseResult) -> None:
        """Save the record each time that the results have grown by a tenth, in case of a kill."""
        self._results[id(case)] = result
        if self._session.settings.path and len(self._results) > 1.1 * self._results_when_last_saved:
            self._results_when_last_saved = len(self._results)
            self._record_finished_pairs()
            self._session.storage.write_soon(scores_file(self._session.record))

    def _record_finished_pairs(self) -> None:
        """Record the repeat in progress, up to its first case that either side has not finished."""
        scored = self._phase.evaluator.with_error_scores(list(self._results.values()))
        results = dict(zip(self._results, scored, strict=True))
        finished = list(takewhile(lambda pair: all(id(c) in results for c in pair), self._pairs))
        for side, purpose in enumerate(self._record.sides if finished else ()):
            by_id = {pair[side].id: results[id(pair[side])] for pair in finished}
            self._phase.add_to_record(self._agents[side], purpose, by_id, repeat=self._repeat)
