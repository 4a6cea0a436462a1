"""The job's side of a search: it saves draws and proposals, and records what is evaluated."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.workflow import BaseNode
from msgspec import structs, to_builtins

from .._adk.evaluation.case_scope import CaseResult, EvaluationOutage
from .._adk.evaluation.metrics import MATCH_JUDGE
from .._adk.metering.samplers import AnySampler, local_eval_cases, local_evals_in
from .._adk.optimizers.case_texts import sample_of_cases, texts_in_data, written_texts
from .._adk.optimizers.feedback import FEEDBACK, CaseRecord
from .._adk.optimizers.host import Ask, CheckpointEntry, EvaluationReason, SearchHost, TextToRewrite
from .._adk.optimizers.proposals import Proposals
from .._adk.optimizers.target_group import STEPS
from .._adk.optimizers.thinking import settings_for
from .._adk.prompts import prompts_of
from .._core.answers import Answers
from .._core.candidates import ExampleSet, Purpose, case_key
from .._core.copies import CaseText, CopyCheck
from .._core.errors import SafeToQuoteError
from .._core.rewrite_rules import NO_RULES, request_template
from .._record.record import mean
from .._runtime.inherited import inherited, inheriting
from .._runtime.log import logger
from .._runtime.saved import Occurrences
from .batches.case_runner import CaptureOptions, Case
from .phase import Phase
from .search_work import SearchWork

_HANDICAP = 1e-6  # for each text that is too long


class NothingFits(SafeToQuoteError):
    """No shorter prompt was found. The class name is public, as a `terminal_error_type`."""


class JobHost(SearchHost):
    """Answers a built-in search's requests from the job's saved work, and records its batches."""

    accepts_any_answer = True

    def __init__(self, phase: Phase, work: SearchWork) -> None:
        super().__init__(phase.run)
        arguments = work.arguments
        self.rounds_left = math.inf if arguments.rounds is None else arguments.rounds
        self._targets = arguments.targets
        self._phase = phase
        self._saved = saved = phase.storage.saved
        rules = arguments.rewrite or NO_RULES
        # GEPA's checkpoint would skip the very steps that a replay has to repeat. It could also
        # bring in candidates that were never checked against the user's rules.
        is_new = phase.storage.history.runs == 0 or saved.is_empty
        self.allows_checkpoint = is_new and not (rules.max_chars or rules.keep or rules.examples)
        seed = phase.record.seed_prompts
        allowed = [rules.guidance, seed.prompt, *seed.skills.values(), *seed.agents.values()]
        self._copies = CopyCheck(allowed, partial(sample_of_cases, phase.sampler))
        self.proposals = Proposals(saved, arguments.rewrite, self._copies)
        self._gives_feedback = rules.feedback and bool(local_evals_in(phase.sampler))
        self.is_shortening = phase.record.shortening is not None
        if arguments.rewrite is not None:
            self.request_template = request_template(is_shortening=self.is_shortening)
        self._examples = work.examples
        self._block = ""
        """What follows the target's instruction in each case. The optimizer never sees it."""
        self._validated: dict[str, dict[str, CaseResult]] = {}
        """By a candidate's digest, a validation that the optimizer has yet to ask for."""
        self._is_trying_examples = bool(work.examples.block)
        self.result: object = None
        self.is_scoring_a_proposal = False
        self.evaluated: list[BaseNode] = []
        self._draws = Occurrences()
        self._unvalidated_cases: defaultdict[str, set[str]] = defaultdict(
            lambda: set(phase.record.validation_ids)
        )
        # The job's record also has what earlier runs found later on. A replay must not end early
        # because of that, so the search's ending is decided from this run's evaluations alone.
        self._this_run = dataclasses.replace(phase.record, evaluations=[], chosen=None)

    @property
    def found_a_perfect_candidate(self) -> bool:
        record = self._this_run
        score_of_1_is_perfect = (
            self._phase.scores_by_lowest_metric and record.compares_on_validation
        )
        is_perfect = score_of_1_is_perfect and record.best.compared.score == 1
        return is_perfect and record.fits(record.best_prompts)

    @property
    def should_end_search(self) -> bool:
        return self.found_a_perfect_candidate or self.proposals.is_stalled or not self.rounds_left

    async def before_search(self, agent: LlmAgent, sampler: AnySampler) -> None:
        """Validate the seed without and with the examples, and go on from the better of the two."""
        if not (block := self._examples.block):
            return
        record = self._this_run
        example_set: ExampleSet = "train" if record.score_basis == "training" else "validation"
        scores = []
        for each, parent in ((agent, None), (self._targets.with_added(agent, block), agent)):
            if not self.found_a_perfect_candidate:
                with inheriting(reason=EvaluationReason(Purpose.VALIDATION, parent)):
                    done = await sampler.sample_and_score(each, example_set, record.validation_ids)
                scores.append(mean(done.scores.values()))
        self._is_trying_examples = False
        self._phase.record.examples_won = scores[-1] > scores[0] + 1e-12
        if self._phase.record.examples_won:
            self._block, self.proposals.has_a_candidate = block, True

    def is_quoting(self) -> bool:
        """Whether the examples are in the prompt, or may yet be."""
        return self._is_trying_examples or bool(self._block)

    def after_search(self) -> None:
        record = self._phase.record
        if record.shortening and not record.fits(record.best_prompts):
            raise NothingFits(
                f"no proposal both fitted in {record.shortening.max_chars:,} characters and did as "
                "well as the seed on training cases. For more proposals, raise rounds (--rounds)"
            )

    def handicap(self, agent: LlmAgent) -> float:
        shortening = self._phase.record.shortening
        too_long = shortening.left_in(prompts_of(self.whole_tree(agent))) if shortening else 0
        return _HANDICAP * too_long

    def whole_tree(self, agent: LlmAgent) -> BaseNode:
        return self._targets.tree_for(self._targets.with_added(agent, self._block))

    def warn_of_sub_agents(self, agent: LlmAgent) -> None:
        if self._targets.is_the_default and self._targets.is_root_only:
            super().warn_of_sub_agents(agent)

    def warn_of_shared_ids(self, train: set[str], validation: set[str]) -> None:
        if not validation <= train:  # The receipt has a note for that.
            super().warn_of_shared_ids(train, validation)

    def model_configuration(self, llm: BaseLlm, config: Any) -> Any:
        return settings_for(llm, config)

    def evaluating(self, reason: EvaluationReason) -> AbstractContextManager[object]:
        """Pass `reason` to `score` through the context, since a subclass may wrap the sampler."""
        self.is_scoring_a_proposal = reason.parent is not None
        return inheriting(reason=reason)

    async def draw(self, batch: list[str]) -> list[str]:
        key = self._draws.next("draw")
        if self._saved.get(key) is None:
            await self._saved.put(key, batch)
        return list(self._saved.get(key))

    async def propose(self, llm: BaseLlm, ask: Ask, text: TextToRewrite) -> str | None:
        self.rounds_left -= 1
        is_followed = text.seed == self._targets.texts[0]  # as opposed to a skill
        text = text._replace(reserved=len(self._block) * is_followed)
        answer = await self.proposals.propose(llm, ask, text)
        self._phase.session.progress.proposal_made()
        return answer

    def resume_from(self, checkpoint: Iterable[CheckpointEntry]) -> None:
        for agent, parent, scores in checkpoint:
            results = {case_id: CaseResult(score=score) for case_id, score in scores.items()}
            self._record(
                self.whole_tree(agent), EvaluationReason(Purpose.CHECKPOINT, parent), results
            )

    def keep(self, partial_result: object) -> None:
        self.result = partial_result

    async def score(
        self, candidate: LlmAgent, example_set: ExampleSet, ids: list[str], captures_data: bool
    ) -> dict[str, CaseResult]:
        """Evaluate a batch for the optimizer's sampler, and record it."""
        phase, reason = self._phase, inherited().reason
        # GEPA asks for data with most batches, but reflects only on a parent's minibatch.
        is_reflected_on, may_be_shown = captures_data, False
        if isinstance(reason, EvaluationReason):
            is_reflected_on &= reason.purpose is Purpose.TRAINING
            may_be_shown = reason.purpose is not Purpose.VALIDATION
        else:
            reason = self._infer_reason(example_set, ids)
        tree, is_validation = self.whole_tree(candidate), reason.purpose is Purpose.VALIDATION
        if is_validation and (known := self._validated.pop(prompts_of(tree).exact_digest, None)):
            return known
        traced = self._targets.traced_agents(tree) if is_reflected_on else {}
        gives_feedback = is_reflected_on and self._gives_feedback
        capture = CaptureOptions(
            data=captures_data,
            every_metric=is_reflected_on,
            traced_agents=traced,
            head_starts=self._head_starts(reason),
            answers=gives_feedback or is_validation,
        )
        cases = phase.cases(tree, example_set, ids, capture)
        try:
            results = dict(zip(ids, await phase.evaluate(cases), strict=True))
        except EvaluationOutage:
            await self._forget_a_failed_first_draw(cases)
            raise
        self.is_scoring_a_proposal = False
        if not results:
            return results
        is_first = not phase.record.evaluations
        self._record(tree, reason, results, example_set)
        if self._is_trying_examples:
            self._validated[prompts_of(tree).exact_digest] = results
        if is_first:
            self._warn_after_first_batch(results.values())
        if reason.purpose is Purpose.TRIAL or self._completes_a_score(tree, reason.purpose, ids):
            await phase.save_record()
        if gives_feedback:
            results = {c.id: await self._with_feedback_in_data(c, results[c.id]) for c in cases}
        if may_be_shown:
            self._remember_as_shown(example_set, results)
        if not traced:
            return results
        return {each: _with_steps_in_data(each, results[each], traced) for each in results}

    def _head_starts(self, reason: EvaluationReason) -> dict[str, int] | None:
        """Count the parent's verdict on a validation case as one of the judge's samples.

        Most verdicts stay the same, and so need one sample, while a change needs three. That leans
        a score towards the parent's, so it is done only where a test gives the final scores.
        """
        if not (self._phase.record.is_built_in and self._phase.record.test_ids):
            return None
        if reason.purpose is not Purpose.VALIDATION or reason.parent is None:
            return {}
        parent = prompts_of(self.whole_tree(reason.parent))
        cases = local_eval_cases(self._phase.sampler, "validation", self._this_run.validation_ids)
        one_turn = {case.eval_id for case in cases if len(case.conversation or ()) == 1}
        head_starts = {}
        for each in self._this_run.evaluations:
            if each.purpose is Purpose.VALIDATION and each.prompts == parent:
                # A case that failed may have done so in another turn, or by another metric.
                said_no = {i for i in one_turn if each.failures.get(i) == f"failed {MATCH_JUDGE}"}
                for case_id in each.scores.keys() - each.errors.keys():
                    head_starts[case_id] = 1 if each.scores[case_id] else -(case_id in said_no)
        return head_starts

    def _remember_as_shown(self, example_set: str, results: Mapping[str, CaseResult]) -> None:
        """The optimizer's model may be shown these cases, so later proposals must not copy them."""
        written = written_texts(self._phase.sampler, example_set, results)
        for case_id, result in results.items():
            run = texts_in_data((result.data or {}).get(case_id))
            self._copies.add(case_id, written.get(case_id, CaseText()), run)

    async def _with_feedback_in_data(self, case: Case, result: CaseResult) -> CaseResult:
        """Add the case's short record. It comes from the saved work, so a replay has the same."""
        answers = await self._saved.answers_of(case_key(case.batch_key, case.id, result.occurrence))
        return _with_data(case.id, result, {FEEDBACK: CaseRecord(result, answers or Answers())})

    async def _forget_a_failed_first_draw(self, cases: list[Case]) -> None:
        """Simple may have drawn only bad cases for its seed, so let a resume draw other ones."""
        first_runs = [case_key(case.batch_key, case.id, 1) for case in cases]
        if not (self._phase.record.evaluations or await self._saved.cases(first_runs)):
            await self._saved.forget(["draw:1"])

    def _warn_after_first_batch(self, first_batch: Collection[CaseResult]) -> None:
        """Warn if the first batch shows that the agent is not metered, or no target is reached."""
        saw_a_call = any(each.calls for each in first_batch)
        if saw_a_call and not self._phase.storage.history.spend.has_stage("agent"):
            logger.warning(
                "no call of the agent was counted in the first batch: if the sampler runs an "
                "agent of its own, give that a metered_model with the stage 'agent'"
            )
        reached = {name for each in first_batch for name in each.steps}
        targets = self._targets
        if reached and not targets.is_root_only and reached.isdisjoint(targets.names):
            logger.warning("no case of the first batch reached a target")

    def _infer_reason(self, example_set: ExampleSet, ids: list[str]) -> EvaluationReason:
        """Work out why a custom optimizer, which gives no reason, evaluates these cases."""
        record = self._phase.record
        is_the_same_set = record.score_basis == "training" and set(ids) == set(
            record.validation_ids
        )
        is_validation = example_set == "validation" or is_the_same_set
        return EvaluationReason(Purpose.VALIDATION if is_validation else Purpose.TRAINING)

    def _completes_a_score(self, tree: BaseNode, purpose: Purpose, ids: list[str]) -> bool:
        """Whether the candidate has a score now. A custom optimizer may validate case by case."""
        record = self._phase.record
        if purpose is not Purpose.VALIDATION:
            return not record.compares_on_validation
        missing = self._unvalidated_cases[prompts_of(tree).candidate]
        missing.difference_update(ids)
        return not missing

    def _record(
        self,
        tree: BaseNode,
        reason: EvaluationReason,
        results: Mapping[str, CaseResult],
        example_set: ExampleSet = "validation",
    ) -> None:
        parent = None if reason.parent is None else self.whole_tree(reason.parent)
        self._this_run.add(
            self._phase.add_to_record(tree, reason.purpose, results, parent, example_set)
        )
        self.evaluated.append(tree)


def _with_steps_in_data(case_id: str, result: CaseResult, targets: Iterable[str]) -> CaseResult:
    """Add what each target received and did to the case's data, for the reflection to read."""
    if not result.steps:  # The sampler does not show who took part.
        return result
    steps = {name: to_builtins(result.steps[name]) for name in targets if name in result.steps}
    return _with_data(case_id, result, {STEPS: steps})


def _with_data(case_id: str, result: CaseResult, added: Mapping[str, object]) -> CaseResult:
    data = result.data or {}
    own = data.get(case_id, {})
    own = own if isinstance(own, Mapping) else {"data": own}  # A custom sampler's may be a text.
    return structs.replace(result, data=data | {case_id: {**own, **added}})
