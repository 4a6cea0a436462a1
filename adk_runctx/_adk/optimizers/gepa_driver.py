"""One governed run of the gepa engine, for either of ADK's GEPA optimizers."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from google.adk.agents import LlmAgent
from google.adk.optimization.data_types import AgentWithScores, UnstructuredSamplingResult
from google.adk.optimization.sampler import Sampler

from ..._core.errors import OptimizationStopped
from ..._runtime.bridge import Abort, Bridge
from ..metering.samplers import SamplerWrapper
from ..seams import Candidate, GepaParts
from .governing import GovernedRun
from .run_dir import RunDir, logger

R = TypeVar("R")

STOP_FILE_REASON = "stop_file"


class _BlockingSampler(SamplerWrapper[UnstructuredSamplingResult]):
    """The sampler as ADK's adapter sees it, in GEPA's thread."""

    def __init__(self, inner: Sampler[UnstructuredSamplingResult], bridge: Bridge) -> None:
        super().__init__(inner)
        self._bridge = bridge

    async def sample_and_score(self, *args: Any, **kwargs: Any) -> UnstructuredSamplingResult:
        return self._bridge.call(partial(self._inner.sample_and_score, *args, **kwargs))


class GepaDriver(Generic[R]):
    """Stops GEPA in three steps: `Abort` from a call, the stopper, and a check after it returns.

    GEPA saves its checkpoint only at the stopper's boundary. An `Abort` unwinds the iteration
    before anything is counted, so the checkpoint never holds an evaluation that did not run.
    """

    def __init__(
        self,
        run: GovernedRun,
        parts: GepaParts,
        config: Any,
        agent: LlmAgent,
        result_type: Callable[..., R],
    ) -> None:
        self._run = run
        self._context = run._supervisor.context
        self._parts = parts
        self._config = config
        self._agent = agent
        self._result_type = result_type
        self._bridge = Bridge(run._supervisor)
        self._run_dir = RunDir(config.run_dir)
        self._committed: Any = None
        self._proposing = False

    async def optimize(self, sampler: Sampler[UnstructuredSamplingResult]) -> R:
        engine = self._set_up(sampler)
        try:
            return self._result(await self._bridge.run(engine))
        except BaseException:  # a grace that runs out arrives as a cancellation
            self._keep_committed()
            raise

    def _set_up(self, sampler: Sampler[UnstructuredSamplingResult]) -> Callable[[], Any]:
        parts, config = self._parts, self._config
        if self._agent.sub_agents:
            logger.warning("GEPA rewrites the root agent only; its sub-agents stay as they are")
        llm = self._run.model(parts.llm_class(model=config.optimizer_model), stage="reflection")
        generate = partial(
            parts.generate_reflection,
            llm=llm,
            model=config.optimizer_model,
            config=parts.reflection_config(config),
        )

        def reflect(prompt: Any) -> str:
            text: str = self._bridge.call(partial(generate, prompt=prompt))
            return text

        blocking = _BlockingSampler(self._run._patient_sampler(sampler), self._bridge)
        adapter = parts.adapter(self._agent, blocking, reflect)
        train, validation = sampler.get_train_example_ids(), sampler.get_validation_example_ids()
        if not set(train).isdisjoint(validation):
            logger.warning("an id in both the train and validation sets must mean one example")
        self._watch_proposals(adapter)
        return partial(
            self._run_engine,
            parts.seed(self._agent),
            trainset=train,
            valset=validation,
            adapter=adapter,
            reflection_lm=reflect,
        )

    def _watch_proposals(self, adapter: Any) -> None:
        """A proposal starts with its dataset, and ends at the next evaluation or boundary."""

        def marking(proposing: bool, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._proposing = proposing
            return method(*args, **kwargs)

        adapter.make_reflective_dataset = partial(marking, True, adapter.make_reflective_dataset)
        adapter.evaluate = partial(marking, False, adapter.evaluate)

    def _keep_committed(self) -> None:
        try:
            if self._committed is not None:
                self._run.keep(self._result(self._committed))
        except Exception:
            logger.exception("GEPA's committed candidates could not be built into a result")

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

    def _run_engine(self, seed: Candidate, **arguments: Any) -> Any:
        from gepa.api import optimize

        config = self._config
        if (resumed := self._run_dir.open(seed)) is not None:
            self._commit(resumed)
        if self._should_stop():
            raise Abort
        outcome = optimize(
            seed_candidate=seed,
            max_metric_calls=config.max_metric_calls,
            reflection_minibatch_size=config.reflection_minibatch_size,
            run_dir=config.run_dir,
            logger=self,
            stop_callbacks=[self._at_boundary],
            raise_on_exception=True,
            **arguments,
        )
        # GEPA looks for the stop file just after we do, and then returns as if it had finished.
        if outcome.total_metric_calls < config.max_metric_calls and not self._should_stop():
            self._context.request_cancel(STOP_FILE_REASON)
        return outcome

    def _at_boundary(self, gepa_state: Any) -> bool:
        self._proposing = False
        self._commit(gepa_state)
        return self._should_stop()

    def _should_stop(self) -> bool:
        if self._run_dir.has_stop_file():
            self._context.request_cancel(STOP_FILE_REASON)
        try:
            self._context.raise_if_stopped()
        except OptimizationStopped:
            return True
        return False

    def _commit(self, state: Any) -> None:
        from gepa.core.result import GEPAResult

        result: Any = GEPAResult.from_state(state, run_dir=self._config.run_dir, seed=0)
        # The one part that `from_state` shares with the live state.
        if (outputs := result.best_outputs_valset) is not None:
            outputs = {example: list(best) for example, best in outputs.items()}
        self._committed = dataclasses.replace(result, best_outputs_valset=outputs)

    def log(self, message: str) -> None:
        """GEPA's logger. It is also the only place that hears of an error that GEPA swallows.

        GEPA catches whatever a proposal raises, logs it from the `except` block and goes on.
        """
        swallowed = sys.exception() if self._proposing else None
        if swallowed is not None:
            self._context._record_error(swallowed)
        self._run_dir.log(message)
        if swallowed is not None:
            raise Abort
