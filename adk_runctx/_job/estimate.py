"""Runs a few of the cases that a search would start with, and saves them for it."""

import random

from google.adk.agents import LlmAgent

from .._adk.evaluation.case_scope import CaseResult
from .._adk.optimizers.governing import GovernedRun, govern
from .._core.candidates import ExampleSet
from .._runtime.context import OptimizationRunContext
from .batches.case_runner import CaptureOptions
from .batches.job_sampler import JobSampler
from .estimator import CASES_FOR_AN_ESTIMATE, CostEstimator
from .phase import Phase
from .search_host import JobHost
from .search_work import SearchWork
from .session import Session


async def run_first_cases(
    session: Session, work: SearchWork, context: OptimizationRunContext, estimator: CostEstimator
) -> None:
    targets = work.arguments.targets
    phase = Phase(session, work.sampler, work.record, session.run, lambda _, r: estimator.add(r))

    async def score(
        agent: LlmAgent, example_set: ExampleSet, ids: list[str], captures_data: bool
    ) -> dict[str, CaseResult]:
        # Capture everything, since the search may later replay these cases for any purpose.
        capture = CaptureOptions(data=True, traced_agents=targets.traced_agents(targets.root))
        results = await phase.evaluate(phase.cases(targets.root, example_set, ids, capture))
        if all(each.skipped_metrics for each in results):
            # These were replayed from a search that skipped metrics, so they understate the
            # cost. Asking for a case a second time runs it again, with every metric.
            results = await phase.evaluate(phase.cases(targets.root, example_set, ids, capture))
        return dict(zip(ids, results, strict=True))

    async def body(run: GovernedRun) -> None:
        example_set, ids = await _first_batch(phase, work)
        await run.sampler(JobSampler(phase.sampler, score)).sample_and_score(
            targets.agent_for_optimizer(), example_set, ids[:CASES_FOR_AN_ESTIMATE]
        )

    async with phase.running("estimate"):
        await govern(context, body)


async def _first_batch(phase: Phase, work: SearchWork) -> tuple[ExampleSet, list[str]]:
    """Return the set and the ids on which the search will first score the seed."""
    record = work.record
    if record.compares_on_validation:  # ADK tells GEPA's sets apart by their ids alone.
        return "train" if record.score_basis == "training" else "validation", record.validation_ids
    # Simple draws from the global generator. A copy gives the same batch and leaves it unused.
    generator = random.Random()
    generator.setstate(random.getstate())
    train = work.examples.without(work.sampler.get_train_example_ids())
    batch = generator.sample(train, work.size.seed if work.size else 0)
    return "train", await JobHost(phase, work).draw(batch)
