"""`Comparison`: two agents on the same cases, with no search. `Evaluation` has one."""

from collections.abc import Callable
from typing import Any, TypeVar, Unpack

from google.adk.optimization.data_types import UnstructuredSamplingResult
from google.adk.optimization.sampler import Sampler
from google.adk.workflow import BaseNode
from msgspec import structs

from .._adk.metering.samplers import AnySampler
from .._adk.tree import checked_root
from .._cases.origin import origin_of, samplers_for
from .._cases.seen_cases import searches_behind
from .._core import arguments
from .._core.errors import BadInput
from .._folder.setup import Setup
from .._runtime.context import OptimizationRunContext, run_of
from .identity import Identity, further_parts_of_a_tree, parts_of_a_tree
from .pairs import Pairs, Sides, comparison_record
from .results import ComparisonResult, EvaluationResult
from .session import context_or_default, open_session
from .settings import Keywords, Settings
from .work import Work, check_without_running

R = TypeVar("R")


class _SameCases:
    """Runs one agent or two on a sampler's validation cases."""

    def __init__(self, sides: Sides, repeats: int, settings: Settings) -> None:
        self._sides = sides
        self._repeats = arguments.count("repeats", repeats, at_least=1)
        self._settings = settings

    async def _run(
        self, run_context: OptimizationRunContext | None, why: str, result_with: Callable[..., R]
    ) -> R:
        context = context_or_default(run_context)
        (run := run_of(context)).require_unused(self)
        async with open_session(self._settings, run, self._prepare) as (session, work):
            pairs = Pairs(session, self._sides, work.sampler, work.record, context)
            await session.attempt(pairs.run)
            return await session.conclude(why, result_with)

    def _prepare(self, setup: Setup) -> Work:
        baseline, candidate, origin = (
            self._sides[0],
            self._sides[-1],
            origin_of(self._settings.sampler),
        )
        if origin.file and not (setup.split or origin.is_a_test):
            setup = structs.replace(setup, split=origin.file.unless_asked_to_split())
        sampler, _, split = samplers_for(setup, self._settings.sampler, None, baseline)
        if not (ids := list(dict.fromkeys(sampler.get_validation_example_ids()))):
            raise BadInput("the sampler has no validation case to compare the agents on")
        record = comparison_record(self._sides, sampler, ids, self._repeats)
        # A changed prompt of unknown origin may have come from a search on this file of cases.
        is_changed = record.best_prompts.candidate != record.seed_prompts.candidate
        if origin.file and is_changed and not searches_behind(candidate):
            record.held_out = origin.file.held_out()
        further = further_parts_of_a_tree(candidate)
        parts = {f"{name} in the candidate": part for name, part in further.items()}
        parts["the candidate"] = parts_of_a_tree(candidate)
        parts = {"the optimizer": record.title.optimizer} | ({} if record.is_an_eval else parts)
        return Work(
            agents=self._sides,
            sampler=sampler,
            example_sets=["validation"],
            setup=structs.replace(setup, split=split),
            identity=Identity(baseline, sampler, self._settings.app, parts, ["validation"]),
            record=record,
        )


class Comparison(_SameCases):
    """Runs two agents on a sampler's validation cases, and says whether one is really better.

    It has a job's budget, retries, folder, resume and stops.

    Args:
        baseline: The agent or workflow to compare with. It is not changed.
        candidate: The one whose gain is measured. It may differ in any way, or in none.
        sampler: Any that can score one case at a time. Only its validation cases are run.
            From a file of cases that was loaded with no `split`, those are all of its cases.
        repeats: How often each agent runs each case. It may be raised between runs.
        settings: The same as a `Job`'s.
    """

    def __init__(
        self,
        baseline: BaseNode,
        candidate: BaseNode,
        sampler: Sampler[UnstructuredSamplingResult],
        *,
        repeats: int = 1,
        **settings: Unpack[Keywords],
    ) -> None:
        sides = checked_root("baseline", baseline), checked_root("candidate", candidate)
        super().__init__(sides, repeats, Settings(sampler, **settings))

    async def run(self, run_context: OptimizationRunContext | None = None) -> ComparisonResult:
        """Run the comparison, or resume from where it stopped. It ends as `Job.run` does.

        After a stop, the scores and the gain rest on the cases before the first unfinished one.
        """
        return await self._run(run_context, "both agents ran every case", ComparisonResult)


class Evaluation(_SameCases):
    """A comparison with one side, which gives that agent's score."""

    def __init__(self, agent: BaseNode, sampler: AnySampler, repeats: int, **settings: Any) -> None:
        super().__init__((checked_root("agent", agent),), repeats, Settings(sampler, **settings))

    async def run(self, run_context: OptimizationRunContext) -> EvaluationResult:
        return await self._run(run_context, "the agent ran every case", EvaluationResult)


def check_input_of(comparison: _SameCases) -> None:
    """Make the checks with which `run` starts, for a dry run."""
    check_without_running(comparison._prepare, comparison._settings)
