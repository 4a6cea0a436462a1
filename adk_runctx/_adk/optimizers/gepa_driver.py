"""Runs the gepa engine under a run context, for either of ADK's GEPA optimizers.

GEPA runs in a thread, behind a `Bridge`, with ADK's own adapter and prompts. A stop reaches it in
one of three places: as an `Abort` raised from the model or sampler call that it is in, through its
stop callback between iterations, or in a check after it returns.

GEPA saves its checkpoint only between iterations, and adds a candidate to its state only once the
candidate is validated. An `Abort` unwinds the iteration before either happens. So the checkpoint
never holds an evaluation that did not run, and after any stop the state is a true partial result.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from typing import Any, cast

from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.optimization.data_types import AgentWithScores, UnstructuredSamplingResult

from ..._core import endings
from ..._core.candidates import Purpose
from ..._core.errors import OptimizationStopped
from ..._runtime.bridge import Abort, Bridge
from ..metering.requests import private_copy
from ..metering.samplers import AnySampler, SamplerWrapper
from ..seams.gepa import Candidate, GepaParts
from ..seams.optimizers import config_of
from .feedback import with_short_records
from .governed_sampler import GovernedSampler
from .governing import GovernedRun, governed_model, supervisor_of
from .host import CheckpointEntry, EvaluationReason, TextToRewrite, host_of
from .run_dir import RunDir, logger
from .shortening import NearestToFitting, apply_handicaps
from .target_group import NoProposal, parts_for

Sample = Callable[[], Awaitable[UnstructuredSamplingResult]]


class _BlockingSampler(SamplerWrapper[UnstructuredSamplingResult]):
    """The sampler that ADK's adapter calls in GEPA's thread. It blocks and never suspends."""

    def __init__(self, inner: AnySampler, call: Callable[[Sample], Any]) -> None:
        super().__init__(inner)
        self._call = call

    async def sample_and_score(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(partial(self._inner.sample_and_score, *args, **kwargs))


def _extract_instruction(answer: str) -> str:
    """Take the proposed instruction out of a model's answer, exactly as GEPA will."""
    from gepa.strategies.instruction_proposal import InstructionProposalSignature

    text: str = InstructionProposalSignature.output_extractor(answer.strip())["new_instruction"]
    return text


def _embed_instruction(text: str) -> str:
    """GEPA takes all from the first fence to the last, so the text may hold fences of its own."""
    return f"```\n{text}\n```"


class GepaDriver:
    """One run of the gepa engine. This object is also GEPA's logger and its callback handler."""

    def __init__(
        self, governed: GovernedRun, optimizer: object, parts: type[GepaParts], agent: LlmAgent
    ) -> None:
        self._governed = governed
        self._supervisor = supervisor_of(governed)
        self._run = self._supervisor.run
        self._config = config = private_copy(config_of(optimizer))
        self._parts = parts_for(parts(optimizer), agent)
        self._agent = agent
        self._result_type = parts.result_type
        self._bridge = Bridge(self._supervisor)
        self._host = host_of(self._run)
        tree, has_checkpoint = self._host.whole_tree(agent), self._host.allows_checkpoint
        self._run_dir = RunDir(config.run_dir, tree, has_checkpoint=has_checkpoint)
        self._state: Any = None  # GEPA's `GEPAState`, once the seed is scored
        self._evaluations_before_iteration = 0
        self._is_proposing = False
        self._purpose = Purpose.VALIDATION
        self._parent: LlmAgent | None = None
        self._seed: Candidate = {}
        self._texts_to_rewrite: list[TextToRewrite] = []  # those left in this iteration

    async def optimize(self, sampler: AnySampler) -> Any:
        engine = self._build_engine(sampler)
        try:
            return self._build_result(await self._bridge.run(engine))
        except BaseException:  # This includes the cancellation at the end of a grace.
            self._keep_validated_candidates()
            raise

    def _build_engine(self, sampler: AnySampler) -> Callable[[], Any]:
        """Set up the model, sampler and adapter. Return the function to run in GEPA's thread."""
        parts, config = self._parts, self._config
        self._host.warn_of_sub_agents(self._agent)
        llm, host = parts.llm_class(model=config.optimizer_model), self._host
        config.model_configuration = host.model_configuration(llm, config)
        llm = governed_model(
            self._supervisor, llm, "reflection", accepts_any_answer=host.accepts_any_answer
        )
        reflect = partial(self._reflect, llm, parts.reflection_config(config))
        governed = GovernedSampler(self._supervisor, sampler, returns_scores_after_cancel=True)
        adapter = parts.adapter(self._agent, _BlockingSampler(governed, self._evaluate), reflect)
        train, validation = sampler.get_train_example_ids(), sampler.get_validation_example_ids()
        host.warn_of_shared_ids(set(train), set(validation))
        self._track_proposals(adapter)
        self._seed = parts.seed(self._agent)
        others: dict[str, Any] = {"trainset": train, "valset": validation}
        if host.is_shortening:
            apply_handicaps(adapter, self._handicap, lambda: self._purpose is Purpose.VALIDATION)
            others["candidate_selection_strategy"] = NearestToFitting(self._handicap)
        if adapter.propose_new_texts is None:  # Otherwise ADK's adapter has its own request.
            others["reflection_prompt_template"] = host.request_template
        return partial(self._run_engine, sampler, adapter=adapter, reflection_lm=reflect, **others)

    def _track_proposals(self, adapter: Any) -> None:
        """Patch the adapter to tell us when a proposal starts, and which texts it rewrites.

        A proposal starts when GEPA builds its reflective dataset, and ends at the next evaluation
        or iteration. `log` needs to know, in order to notice an error that GEPA swallows.
        """
        make_dataset = adapter.make_reflective_dataset
        literal = self._parts.literal_components(self._agent)

        def start_proposal(candidate: Candidate, evaluation: Any, components: list[str]) -> Any:
            self._is_proposing = True
            self._texts_to_rewrite = [
                TextToRewrite(
                    candidate[name],
                    self._seed[name],
                    _extract_instruction,
                    _embed_instruction,
                    has_placeholders=name not in literal,
                )
                for name in components
            ]
            dataset = make_dataset(candidate, evaluation, components)
            return {name: with_short_records(examples) for name, examples in dataset.items()}

        adapter.make_reflective_dataset = start_proposal

    def _handicap(self, candidate: Candidate) -> float:
        return self._host.handicap(self._agent_for(candidate))

    def _keep_validated_candidates(self) -> None:
        """After a stop, build the partial result from GEPA's state.

        Building one after every iteration would take more CPU time than GEPA itself.
        """
        if self._state is None:
            return
        try:
            from gepa.core.result import GEPAResult

            gepa_result: Any = GEPAResult.from_state(
                self._state, run_dir=self._config.run_dir, seed=0
            )
            # Like the checkpoint, leave out the evaluations of an interrupted iteration, unless
            # that iteration added a candidate.
            if gepa_result.discovery_eval_counts[-1] < self._evaluations_before_iteration:
                total = self._evaluations_before_iteration
                gepa_result = dataclasses.replace(gepa_result, total_metric_calls=total)
            self._governed.keep(self._build_result(gepa_result))
        except Exception:
            logger.exception("GEPA's validated candidates could not be built into a result")

    def _agent_for(self, candidate: Candidate) -> LlmAgent:
        return self._parts.agent(self._agent, candidate)

    def _build_result(self, gepa_result: Any) -> Any:
        scored = zip(gepa_result.candidates, gepa_result.val_aggregate_scores, strict=True)
        agents = [
            AgentWithScores(optimized_agent=self._agent_for(candidate), overall_score=score)
            for candidate, score in scored
        ]
        return self._result_type(optimized_agents=agents, gepa_result=gepa_result.to_dict())

    # The rest runs in GEPA's thread.

    def _run_engine(self, sampler: AnySampler, **arguments: Any) -> Any:
        from gepa.api import optimize

        config, seed = self._config, self._seed
        with self._run_dir.claimed(seed, sampler, partial(self._resume_from, arguments["valset"])):
            if self._should_stop():
                raise Abort
            gepa_result = optimize(
                seed_candidate=seed,
                max_metric_calls=config.max_metric_calls,
                reflection_minibatch_size=config.reflection_minibatch_size,
                run_dir=self._run_dir.checkpoint_dir,
                logger=self,
                module_selector=cast(Any, self._parts.next_component),
                callbacks=[cast(Any, self)],
                stop_callbacks=[self._stop_between_iterations],
                raise_on_exception=True,
                **arguments,
            )
        # GEPA checks for the stop file just after we do. If the file appears in between, GEPA
        # returns as if it had finished, so an early end with no other cause means a stop file.
        ended_early = gepa_result.total_metric_calls < config.max_metric_calls
        if ended_early and not self._host.should_end_search and not self._should_stop():
            self._run.request_cancel(endings.STOP_FILE)
        return gepa_result

    def _stop_between_iterations(self, gepa_state: Any) -> bool:
        """GEPA's stop callback: remember the state, and say whether the search must end."""
        self._is_proposing = False
        self._remember_state(gepa_state)
        return self._should_stop() or self._host.should_end_search

    # GEPA calls these three callbacks around each minibatch, and they give the batch its purpose.
    # A batch with no callbacks around it is a validation.

    def on_candidate_selected(self, event: Mapping[str, Any]) -> None:
        self._parent = self._agent_for(event["candidate"])

    def on_evaluation_start(self, event: Mapping[str, Any]) -> None:
        self._is_proposing = False
        self._purpose = Purpose.TRIAL if event["candidate_idx"] is None else Purpose.TRAINING

    def on_evaluation_end(self, event: Mapping[str, Any]) -> None:
        self._purpose = Purpose.VALIDATION

    def _evaluate(self, sample: Sample) -> UnstructuredSamplingResult:
        """Run a sampler call on the event loop, and tell the host why it is made."""
        parent = None if self._purpose is Purpose.TRAINING else self._parent

        async def sample_with_reason() -> UnstructuredSamplingResult:
            with self._host.evaluating(EvaluationReason(self._purpose, parent)):
                return await sample()

        return self._bridge.call(sample_with_reason)

    def _reflect(self, llm: BaseLlm, config: object, prompt: Any) -> str:
        """GEPA's `reflection_lm`: get a proposal through the host, or raise `NoProposal`."""

        async def ask(llm: BaseLlm) -> str:
            text: str = await self._parts.generate_reflection(
                llm=llm, model=self._config.optimizer_model, config=config, prompt=prompt
            )
            return text

        # After an error GEPA retries in the same iteration. The list is then empty, so the retry
        # makes no model call.
        if self._texts_to_rewrite:
            propose = partial(self._host.propose, llm, ask, self._texts_to_rewrite.pop(0))
            if (answer := self._bridge.call(propose)) is not None:
                return answer
        self._texts_to_rewrite.clear()
        raise NoProposal

    def _should_stop(self) -> bool:
        if self._run_dir.has_stop_file():
            self._run.request_cancel(endings.STOP_FILE)
        try:
            self._run.raise_if_stopped()
        except OptimizationStopped:
            return True
        return False

    def _remember_state(self, state: Any) -> None:
        self._state, self._evaluations_before_iteration = state, state.total_num_evals

    def _resume_from(self, ids: list[str], state: Any) -> None:
        """Tell the host about the candidates in a checkpoint. `ids` are the validation cases."""

        def entries() -> Iterator[CheckpointEntry]:
            agents = [self._agent_for(each) for each in state.program_candidates]
            for number, scores in enumerate(state.prog_candidate_val_subscores):
                parent = state.parent_program_for_candidate[number][0]
                by_id = {ids[index]: score for index, score in sorted(scores.items())}
                parent_agent = None if parent is None else agents[parent]
                yield CheckpointEntry(agents[number], parent_agent, by_id)

        self._remember_state(state)
        self._host.resume_from(entries())

    def log(self, message: str) -> None:
        """Write a line of GEPA's log, and stop the run if GEPA has just swallowed an error.

        GEPA catches whatever a proposal raises, logs it from the `except` block and continues. So
        its logger is the only place where that error can be seen.
        """
        swallowed = sys.exception() if self._is_proposing else None
        if isinstance(swallowed, NoProposal):
            return
        if swallowed is not None:
            self._run.record_error(swallowed)
        try:
            self._run_dir.log(message)
        except OSError as error:
            # Not raised: GEPA logs between validating a candidate and adding it to its state.
            self._run.record_error(error)
        if swallowed is not None:
            raise Abort
