"""One governed run of the gepa engine, for either of ADK's GEPA optimizers.

Theory of operation. GEPA runs in a thread, behind a `Bridge`, with ADK's own adapter and prompts.
It is stopped in three steps: `Abort` from the call that it is in, the stopper at its loop's
boundary, and a check after it returns.

GEPA saves its checkpoint only at that boundary, and adds a candidate to its state only once the
candidate is validated. An `Abort` unwinds the iteration before either. So the checkpoint never
holds an evaluation that did not run, and after any stop the state is a true partial result.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.optimization.data_types import AgentWithScores, UnstructuredSamplingResult
from google.adk.optimization.sampler import Sampler

from ..._core import endings
from ..._core.errors import OptimizationStopped
from ..._runtime.bridge import Abort, Bridge
from ..metering.samplers import SamplerWrapper
from ..seams.gepa import Candidate, GepaParts
from .governed_sampler import GovernedSampler
from .governing import GovernedRun, governed_model, supervisor_of
from .job_hooks import hooks_for
from .run_dir import RunDir, logger

R = TypeVar("R")


class _BlockingSampler(SamplerWrapper[UnstructuredSamplingResult]):
    """The sampler as ADK's adapter sees it, in GEPA's thread."""

    def __init__(self, inner: Sampler[UnstructuredSamplingResult], bridge: Bridge) -> None:
        super().__init__(inner)
        self._bridge = bridge

    async def sample_and_score(self, *args: Any, **kwargs: Any) -> UnstructuredSamplingResult:
        return self._bridge.call(partial(self._inner.sample_and_score, *args, **kwargs))


class _NoProposal(Exception):
    """Ends a round whose proposal was unfit. GEPA skips a round only by swallowing an error."""


def _text_in(answer: str) -> str:
    from gepa.strategies.instruction_proposal import InstructionProposalSignature

    text: str = InstructionProposalSignature.output_extractor(answer.strip())["new_instruction"]
    return text


class GepaDriver(Generic[R]):
    def __init__(
        self,
        governed: GovernedRun,
        parts: GepaParts,
        config: Any,
        agent: LlmAgent,
        result_type: Callable[..., R],
    ) -> None:
        self._governed = governed
        self._supervisor = supervisor_of(governed)
        self._run = self._supervisor.run
        self._parts = parts
        self._config = config
        self._agent = agent
        self._result_type = result_type
        self._bridge = Bridge(self._supervisor)
        self._job_hooks = hooks_for(self._run)
        self._run_dir = RunDir(
            config.run_dir, has_checkpoint=not (self._job_hooks and self._job_hooks.is_replaying)
        )
        self._state: Any = None  # GEPA's own, once the seed is scored
        self._evaluations_at_boundary = 0
        self._proposing = False
        self._minibatches_to_come = 0
        self._seed: Candidate = {}
        # The components that this round has still to rewrite: each text now, and in the seed.
        self._rewriting: list[tuple[str, str]] = []

    async def optimize(self, sampler: Sampler[UnstructuredSamplingResult]) -> R:
        engine = self._set_up(sampler)
        try:
            return self._result(await self._bridge.run(engine))
        except BaseException:  # a grace that runs out arrives as a cancellation
            self._keep_validated_candidates()
            raise

    def _set_up(self, sampler: Sampler[UnstructuredSamplingResult]) -> Callable[[], Any]:
        parts, config = self._parts, self._config
        if self._agent.sub_agents:
            logger.warning("GEPA rewrites the root agent only; its sub-agents stay as they are")
        llm = governed_model(
            self._supervisor,
            parts.llm_class(model=config.optimizer_model),
            "reflection",
            for_a_job=self._job_hooks is not None,
        )
        reflect = partial(self._reflect, llm, parts.reflection_config(config))
        governed = GovernedSampler(self._supervisor, sampler, keeps_late_scores=True)
        blocking = _BlockingSampler(governed, self._bridge)
        adapter = parts.adapter(self._agent, blocking, reflect)
        train, validation = sampler.get_train_example_ids(), sampler.get_validation_example_ids()
        job_reports_the_overlap = self._job_hooks is not None and set(validation) <= set(train)
        if not job_reports_the_overlap and not set(train).isdisjoint(validation):
            logger.warning("an id in both the train and validation sets must mean one example")
        self._watch_proposals(adapter)
        self._seed = parts.seed(self._agent)
        return partial(
            self._run_engine,
            self._seed,
            sampler,
            trainset=train,
            valset=validation,
            adapter=adapter,
            reflection_lm=reflect,
        )

    def _watch_proposals(self, adapter: Any) -> None:
        """A proposal starts with its dataset, and ends at the next evaluation or boundary."""
        make_dataset, evaluate = adapter.make_reflective_dataset, adapter.evaluate

        def start_proposal(candidate: Candidate, evaluation: Any, components: list[str]) -> Any:
            self._proposing = True
            self._rewriting = [(candidate[name], self._seed[name]) for name in components]
            return make_dataset(candidate, evaluation, components)

        def evaluate_and_track(*args: Any, **kwargs: Any) -> Any:
            self._proposing = False
            if self._job_hooks is not None:
                self._job_hooks.is_scoring_a_minibatch = self._minibatches_to_come > 0
            self._minibatches_to_come -= 1
            return evaluate(*args, **kwargs)

        adapter.make_reflective_dataset, adapter.evaluate = start_proposal, evaluate_and_track

    def _keep_validated_candidates(self) -> None:
        """Build the partial result. Doing so at each boundary would cost more than GEPA does."""
        if self._state is None:
            return
        try:
            from gepa.core.result import GEPAResult

            outcome: Any = GEPAResult.from_state(self._state, run_dir=self._config.run_dir, seed=0)
            # As in the checkpoint, an iteration that came to nothing is not counted.
            if outcome.discovery_eval_counts[-1] < self._evaluations_at_boundary:
                counted = self._evaluations_at_boundary
                outcome = dataclasses.replace(outcome, total_metric_calls=counted)
            self._governed.keep(self._result(outcome))
        except Exception:
            logger.exception("GEPA's validated candidates could not be built into a result")

    def _result(self, outcome: Any) -> R:
        scored = zip(outcome.candidates, outcome.val_aggregate_scores, strict=True)
        agents = [
            AgentWithScores(
                optimized_agent=self._parts.agent(self._agent, candidate), overall_score=score
            )
            for candidate, score in scored
        ]
        return self._result_type(optimized_agents=agents, gepa_result=outcome.to_dict())

    # The rest runs in GEPA's thread.

    def _run_engine(self, seed: Candidate, sampler: object, **arguments: Any) -> Any:
        from gepa.api import optimize

        config = self._config
        with self._run_dir.claimed(seed, sampler, self._note_state):
            if self._should_stop():
                raise Abort
            outcome = optimize(
                seed_candidate=seed,
                max_metric_calls=config.max_metric_calls,
                reflection_minibatch_size=config.reflection_minibatch_size,
                run_dir=self._run_dir.checkpoint_dir,
                logger=self,
                stop_callbacks=[self._at_boundary],
                raise_on_exception=True,
                **arguments,
            )
        # GEPA looks for the stop file just after we do, and then returns as if it had finished.
        ended_early = outcome.total_metric_calls < config.max_metric_calls
        if ended_early and not self._job_ends_the_search() and not self._should_stop():
            self._run.request_cancel(endings.STOP_FILE)
        return outcome

    def _at_boundary(self, gepa_state: Any) -> bool:
        self._proposing = False
        self._minibatches_to_come = 2  # the parent's, and then its child's
        self._note_state(gepa_state)
        return self._should_stop() or self._job_ends_the_search()

    def _job_ends_the_search(self) -> bool:
        return self._job_hooks is not None and self._job_hooks.search_is_over

    def _reflect(self, llm: BaseLlm, config: object, prompt: Any) -> str:
        async def ask(llm: BaseLlm) -> str:
            text: str = await self._parts.generate_reflection(
                llm=llm, model=self._config.optimizer_model, config=config, prompt=prompt
            )
            return text

        if self._job_hooks is None:
            return self._bridge.call(partial(ask, llm))
        # After an error GEPA reflects once more in the same round, which must cost nothing.
        if self._rewriting:
            current, seed = self._rewriting.pop(0)
            propose = partial(
                self._job_hooks.proposals.propose, llm, ask, current=current, seed=seed
            )
            if answer := self._bridge.call(partial(propose, text_in=_text_in)):
                return answer
        self._rewriting.clear()
        raise _NoProposal

    def _should_stop(self) -> bool:
        if self._run_dir.has_stop_file():
            self._run.request_cancel(endings.STOP_FILE)
        try:
            self._run.raise_if_stopped()
        except OptimizationStopped:
            return True
        return False

    def _note_state(self, state: Any) -> None:
        self._state, self._evaluations_at_boundary = state, state.total_num_evals
        if self._job_hooks is not None:
            for scores in state.prog_candidate_val_subscores:
                self._job_hooks.note_validation(scores.values())

    def log(self, message: str) -> None:
        """GEPA's logger. It is also the only place that hears of an error that GEPA swallows.

        GEPA catches whatever a proposal raises, logs it from the `except` block and goes on.
        """
        swallowed = sys.exception() if self._proposing else None
        if isinstance(swallowed, _NoProposal):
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
