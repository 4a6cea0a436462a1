"""The job's side of a search: it saves draws and proposals, and records what is evaluated."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager

from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.workflow import BaseNode
from msgspec import structs, to_builtins

from .._adk.evaluation.case import CaseResult
from .._adk.metering.samplers import scores_pass_or_fail
from .._adk.optimizers.host import Ask, CheckpointEntry, Host, Reason
from .._adk.optimizers.proposals import Proposals
from .._adk.optimizers.team import STEPS
from .._adk.prompts import prompts_of
from .._adk.targets import Targets
from .._core.candidates import ExampleSet, Purpose, digest
from .._runtime.inherited import inherited, inheriting
from .._runtime.log import logger
from .._runtime.saved import Occurrences
from .job_run import JobRun
from .receipt import Cost
from .record import Evaluation, mean
from .spend import total
from .storage.scores_file import files_of


class JobHost(Host):
    takes_every_answer = True

    def __init__(self, job: JobRun, targets: Targets) -> None:
        super().__init__(job.run)
        self._targets = targets
        self._job = job
        self._saved = saved = job.storage.saved
        # A checkpoint would skip what a replay counts on.
        self.allows_a_checkpoint = job.storage.history.earlier_runs.runs == 0 or saved.is_empty
        self.proposals = Proposals(saved)
        self.result: object = None
        self.evaluated: list[BaseNode] = []
        self._draws = Occurrences()
        self._repeats: Counter[tuple[str, Purpose]] = Counter()
        # A replay must end where the search did, so that is decided without later evaluations.
        self._so_far = structs.replace(job.record, evaluations=(), chosen=None)
        self._can_be_perfect = scores_pass_or_fail(job.settings.sampler)

    @property
    def found_a_perfect_candidate(self) -> bool:
        record = self._so_far
        is_the_top = self._can_be_perfect and record.compares_on_validation
        return is_the_top and record.best.compared.score == 1

    @property
    def ends_the_search(self) -> bool:
        return self.found_a_perfect_candidate or self.proposals.have_dried_up

    def warn_of_sub_agents(self, agent: LlmAgent) -> None:
        if self._targets.is_the_default and self._targets.is_the_root_alone:
            super().warn_of_sub_agents(agent)

    def warn_of_shared_ids(self, train: set[str], validation: set[str]) -> None:
        if not validation <= train:  # The receipt has a note for that.
            super().warn_of_shared_ids(train, validation)

    def evaluating(self, reason: Reason) -> AbstractContextManager[object]:
        """The reason is inherited, since a subclass of the optimizer may wrap our sampler."""
        return inheriting(reason=reason)

    async def draw(self, batch: list[str]) -> list[str]:
        key = self._draws.next("draw")
        if self._saved.get(key) is None:
            await self._saved.put(key, batch)
        return list(self._saved.get(key))

    async def propose(
        self, llm: BaseLlm, ask: Ask, *, current: str, seed: str, text_in: Callable[[str], str]
    ) -> str | None:
        return await self.proposals.propose(llm, ask, current=current, seed=seed, text_in=text_in)

    def resume_from(self, checkpoint: Iterable[CheckpointEntry]) -> None:
        for agent, parent, scores in checkpoint:
            results = {case_id: CaseResult(score=score) for case_id, score in scores.items()}
            self._record(self._targets.tree_for(agent), Reason(Purpose.CHECKPOINT, parent), results)

    def keep(self, partial_result: object) -> None:
        self.result = partial_result

    async def score(
        self, candidate: LlmAgent, example_set: ExampleSet, ids: list[str], captures_data: bool
    ) -> dict[str, CaseResult]:
        """Evaluate a batch for the optimizer's sampler, and record it."""
        job, reason = self._job, inherited().reason
        if not isinstance(reason, Reason):
            reason = self._reason_of_another_optimizer(example_set, ids)
        tree = self._targets.tree_for(candidate)
        shows_steps = captures_data and not self._targets.is_the_root_alone
        followed = self._targets.names if shows_steps else []
        results = await job.evaluate(tree, example_set, ids, captures_data, followed)
        if not results:
            return results
        before = job.record
        self._record(tree, reason, results)
        is_first_with_calls = not before.evaluations and any(e.calls for e in results.values())
        if is_first_with_calls and not job.storage.history.spend.has_stage("agent"):
            logger.warning(
                "no call of the agent was counted in the first batch: if the sampler runs an "
                "agent of its own, give that a metered_model with the stage 'agent'"
            )
        is_news = reason.purpose is Purpose.TRIAL or job.record.milestones != before.milestones
        if is_news and job.record is not before:
            await job.storage.write(files_of(job.record))
        if not followed:
            return results
        return {each: _with_steps_in_its_data(each, results[each], followed) for each in results}

    def _reason_of_another_optimizer(self, example_set: ExampleSet, ids: list[str]) -> Reason:
        """Where the training cases are the validation cases, either name may be used for them."""
        record = self._job.record
        is_the_same_set = record.score_basis == "training" and set(ids) == set(
            record.validation_ids
        )
        is_validation = example_set == "validation" or is_the_same_set
        return Reason(Purpose.VALIDATION if is_validation else Purpose.TRAINING)

    def _record(self, agent: BaseNode, reason: Reason, results: Mapping[str, CaseResult]) -> None:
        storage, prompts = self._job.storage, prompts_of(agent)
        self._repeats[key := (digest(structs.astuple(prompts)), reason.purpose)] += 1
        tokens = [each.agent_tokens for each in results.values() if each.error is None]
        known = [each for each in tokens if each is not None]
        parent = None if reason.parent is None else self._targets.tree_for(reason.parent)
        spent = total(storage.history.spend.rows())
        evaluation = Evaluation(
            prompts=prompts,
            purpose=reason.purpose,
            repeat=self._repeats[key],
            scores={case_id: each.score for case_id, each in results.items()},
            errors={case_id: str(each.error) for case_id, each in results.items() if each.error},
            lacking_a_verdict=[
                case_id for case_id, each in results.items() if each.lacks_a_verdict
            ],
            agent_tokens=mean(known) if known and known == tokens else None,
            parent=None if parent is None else prompts_of(parent).candidate,
            agents=sorted({name for each in results.values() for name in each.steps}),
            spent=Cost(spent.started_calls, spent.charged_tokens),
        )
        storage.record = self._job.record.plus(evaluation)
        self._so_far = self._so_far.plus(evaluation)
        self.evaluated.append(agent)


def _with_steps_in_its_data(case_id: str, result: CaseResult, targets: list[str]) -> CaseResult:
    if not result.steps:  # The sampler does not show who took part.
        return result
    steps = {name: to_builtins(result.steps[name]) for name in targets if name in result.steps}
    data = result.data or {}
    return structs.replace(result, data=data | {case_id: {**data.get(case_id, {}), STEPS: steps}})
