"""Runs a job's optimizer, with a sampler whose cases the job runs, saves and replays."""

from collections.abc import Iterable
from typing import Any

from google.adk.optimization.data_types import OptimizerResult
from google.adk.workflow import BaseNode

from .._adk.prompts import prompts_of, tree_with
from .._core.candidates import Prompts
from .._core.endings import COMPLETED
from .._core.errors import OptimizationStopped
from .._runtime.context import OptimizationRunContext, run_of
from .._runtime.inherited import inheriting
from .batches.job_sampler import JobSampler
from .phase import Phase
from .search_costs import SearchCosts
from .search_host import JobHost
from .search_work import SearchWork
from .session import Session

_COMPLETION_REASONS: dict[str | None, str] = {
    "perfect_score": "a prompt passed every validation case",
    "rejected_proposals": "the optimizer's model stopped giving usable proposals",
    "rounds": "the search used all of its rounds",
}


class Search:
    """One run of the optimizer under `context`. What it found can be asked after any stop."""

    def __init__(self, session: Session, work: SearchWork, context: OptimizationRunContext) -> None:
        self.context = context
        self.costs = SearchCosts(session, work)
        self._work = work
        self._targets = work.arguments.targets
        self._phase = Phase(session, work.sampler, work.record, run_of(context), self.costs.add)
        self._host = JobHost(self._phase, work)

    async def run(self) -> None:
        host = self._host
        sampler = JobSampler(self._phase.sampler, host.score, self._work.examples, host.is_quoting)
        optimize, agent = self._work.optimizer.optimize, self._targets.agent_for_optimizer()
        async with self._phase.running("search"):
            try:
                with inheriting(host=host, reason=None):
                    host.keep(await optimize(agent, sampler, run_context=self.context))
            except OptimizationStopped as stop:
                host.keep(stop.partial_result)
                raise

    def result(self) -> Any:
        """Return the optimizer's result. It saw only the targets, so they go back into the tree."""
        result = self._host.result
        is_whole = self._targets.is_root_only and not self._work.examples.block
        if is_whole or not isinstance(result, OptimizerResult):
            return result
        agents = [
            each.model_copy(update={"optimized_agent": self._host.whole_tree(each.optimized_agent)})
            for each in result.optimized_agents
        ]
        return result.model_copy(update={"optimized_agents": agents})

    def decide_winner(self) -> BaseNode:
        """Put the optimizer's choice in the record, and return the best agent."""
        offered = sorted(
            getattr(self.result(), "optimized_agents", ()),
            key=lambda each: (each.overall_score is None, -(each.overall_score or 0)),
        )
        self._work.record.choose(self._choice_among(offered))
        known = [*(each.optimized_agent for each in offered), *self._host.evaluated]
        return self.agent_with(self._work.record.best_prompts, known)

    def agent_with(self, prompts: Prompts, known: Iterable[BaseNode] = ()) -> BaseNode:
        """Return an agent with these prompts. A `known` one is preferred: it may differ further."""
        seed = self._targets.root
        same = (agent for agent in (*known, seed) if prompts_of(agent) == prompts)
        return next(same, None) or tree_with(seed, prompts)

    def record_ending(self) -> str:
        """Put in the record how the search went. Return the reason to give if it completed."""
        record, proposals = self._work.record, self._host.proposals
        record.was_cut_short = self._host.is_scoring_a_proposal
        record.rejected_proposals = {str(why): n for why, n in proposals.rejected.most_common()}
        record.restored_prohibitions = list(proposals.restored)
        record.skipped_rounds = proposals.skipped_rounds
        record.ended_by = self._ended_by() if self._phase.run.ending is COMPLETED else None
        record.next_candidate = self.costs.next_candidate()
        return _COMPLETION_REASONS.get(self._ended_by(), "the optimizer finished")

    def _ended_by(self) -> str | None:
        """Name the condition or the setting that ends a built-in search which nothing stops."""
        if (built_in := self._work.built_in) is None:
            return None
        if self._host.found_a_perfect_candidate:
            return "perfect_score"
        if self._host.proposals.is_stalled:
            return "rejected_proposals"
        if self._host.rounds_left == 0:
            return "rounds"
        return "num_iterations" if built_in.compares_on_training_batches else "max_metric_calls"

    def _choice_among(self, offered: list[Any]) -> Prompts | None:
        """Return the prompts that the optimizer picked, unless the record's scores decide.

        A custom optimizer may have its own reasons, so its choice counts. Its scores never do.
        """
        record = self._work.record
        record.choose(None)
        if not offered:
            return None
        if offered[0].overall_score is None and record.best.compared.score is not None:
            return None  # It named no winner, and the record has one.
        winner = prompts_of(offered[0].optimized_agent)
        # A built-in optimizer goes by the same scores as the record.
        return None if self._work.built_in and record.has(winner) else winner
