"""Makes a `LocalEvalSampler` fit to be called once for each case.

ADK's own way has three faults there. It reads and filters the whole eval set on each call. It
starts tasks that outlive a cancel. And its result hides why a case scored 0. So we replace the
one method that runs cases. Scoring, and the data for reflection, stay ADK's.
"""

from __future__ import annotations

import asyncio
import functools
import logging
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.evaluation.eval_case import EvalCase, get_all_tool_calls
from google.adk.evaluation.eval_result import EvalCaseResult
from google.adk.evaluation.eval_set import EvalSet
from google.adk.evaluation.eval_sets_manager import EvalSetsManager
from google.adk.models.base_llm import BaseLlm
from google.adk.tools.base_toolset import BaseToolset
from msgspec import structs

from ..._core.answers import Answers, truncate
from ..._runtime.log import logger
from ..._runtime.loops import in_a_task_of_its_own
from .. import deriving
from ..metering.agents import metered_tree
from ..metering.clients import uses_adk_client
from ..metering.models import models_of
from ..metering.requests import private_copy
from ..metering.samplers import AnySampler, replace_local_evals
from ..seams.evaluation import (
    eval_sets_of,
    is_adks_way_to_run_cases,
    local_eval_config,
    local_eval_with,
    metric_registry_of,
    run_case,
    run_cases_with,
    way_to_run_cases,
)
from ..tree import llm_agents_in
from .answers import answers_of
from .case_scope import current_case
from .votes import Votes

_SECONDS_TO_CLOSE = 10  # as in ADK's Runner
_failed_cases_log = logging.getLogger("adk_runctx.cases")  # apart, since it quotes answers


def case_by_case(sampler: AnySampler, votes: Votes, app: App | None) -> AnySampler:
    """Return `sampler`, with each `LocalEvalSampler` in it replaced by a copy that runs so."""

    def replace(local: Any) -> Any:
        cases = _CaseIndex(eval_sets_of(local))
        registry = _VotingJudges(metric_registry_of(local), votes)
        copy = local_eval_with(local, cases, registry)
        run_cases_with(copy, _LocalEvalCases(copy, app).run_cases)
        return copy

    return replace_local_evals(sampler, replace)


class _CaseIndex:
    """Stands in for an eval sets manager, and reads each set once.

    It hands out copies of the case being tried, since the agent's callbacks may write to it.
    """

    def __init__(self, manager: EvalSetsManager) -> None:
        self._manager = manager
        self._sets: dict[str, tuple[EvalSet, dict[str, EvalCase]]] = {}

    def get_eval_set(self, app_name: str, eval_set_id: str) -> EvalSet:
        whole, _ = self._read(app_name, eval_set_id)
        tried = getattr(current_case(), "case_id", None)
        cases = [private_copy(case) if case.eval_id == tried else case for case in whole.eval_cases]
        return whole.model_copy(update={"eval_cases": cases})

    def get_eval_case(self, app_name: str, eval_set_id: str, eval_case_id: str) -> Any:
        _, by_id = self._read(app_name, eval_set_id)
        return private_copy(by_id.get(eval_case_id))

    def as_written(self, eval_set_id: str, eval_case_id: str) -> EvalCase | None:
        """This is no copy, so it is only to be read. A subclass may have cases of its own."""
        return self._sets[eval_set_id][1].get(eval_case_id) if eval_set_id in self._sets else None

    def _read(self, app_name: str, eval_set_id: str) -> tuple[EvalSet, dict[str, EvalCase]]:
        if eval_set_id not in self._sets:
            whole = self._manager.get_eval_set(app_name=app_name, eval_set_id=eval_set_id)
            assert whole is not None  # The sampler has taken its ids from it.
            self._sets[eval_set_id] = whole, {case.eval_id: case for case in whole.eval_cases}
        return self._sets[eval_set_id]


class _VotingJudges:
    """Wraps a metric registry, which builds a new evaluator for each use."""

    def __init__(self, registry: Any, votes: Votes) -> None:
        self._registry = registry
        self._votes = votes
        self._models: dict[tuple[str, str], BaseLlm] = {}

    def get_evaluator(self, eval_metric: Any) -> Any:
        evaluator = self._registry.get_evaluator(eval_metric=eval_metric)
        if type(evaluator).__module__.startswith("google.adk."):
            self._share_models(evaluator, eval_metric.metric_name)
        self._votes.take_over(evaluator, eval_metric)
        return evaluator

    def _share_models(self, evaluator: object, metric: str) -> None:
        """Each new Gemini client blocks the loop to load certificates, and connects anew."""
        for name, llm in models_of(evaluator).items():
            if uses_adk_client(llm):
                setattr(evaluator, name, self._models.setdefault((metric, name), llm))


class _LocalEvalCases:
    def __init__(self, sampler: Any, app: App | None) -> None:
        self._sampler = sampler
        self._app = app
        method = way_to_run_cases(sampler)
        self._evaluate_as_a_subclass_does = None if is_adks_way_to_run_cases(method) else method
        self._toolsets = _SharedToolsets()
        if app is not None and self._evaluate_as_a_subclass_does is not None:
            logger.warning("the app's plugins are not used: the sampler runs cases in its own way")

    async def run_cases(
        self, agent: LlmAgent, eval_set_id: str, eval_case_ids: list[str]
    ) -> list[EvalCaseResult]:
        agent = metered_tree(agent)  # It may be a sampler's own tree, and not the candidate.
        async with self._toolsets.kept_open_for(agent):
            # ADK's Runner awaits as it cleans up, which a cancelled anyio scope would not allow.
            results = await in_a_task_of_its_own(self._run(agent, eval_set_id, eval_case_ids))
        for result in results:
            self._note_verdicts(result, eval_set_id)
            _log_why_it_failed(result)
        return results

    async def _run(self, agent: LlmAgent, eval_set_id: str, ids: list[str]) -> list[Any]:
        if self._evaluate_as_a_subclass_does is not None:
            results: list[Any] = await self._evaluate_as_a_subclass_does(agent, eval_set_id, ids)
            return results
        case = current_case()
        may_skip = case is not None and not case.needs_every_metric
        run = functools.partial(
            run_case,
            self._sampler,
            agent,
            eval_set_id,
            app=self._app,
            until_one_fails=may_skip,
            watch_user=_note_failures_of,
            on_error=_note_the_agents_error,
        )
        return [result for case_id in ids if (result := await run(case_id))]

    def _note_verdicts(self, result: EvalCaseResult, eval_set_id: str) -> None:
        if (case := current_case()) is None:
            return
        criteria = local_eval_config(self._sampler).criteria
        metrics = result.overall_eval_metric_results
        if result.final_eval_status.name == "FAILED":
            case.failed_metrics = [m.metric_name for m in metrics if m.eval_status.name == "FAILED"]
        if case.needs_answers:
            written = eval_sets_of(self._sampler).as_written(eval_set_id, result.eval_id)
            try:
                answers = answers_of(result, written, criteria)
            except Exception as error:  # A tool may return anything, and the score still holds.
                answers, kind = Answers(), type(error).__name__
                logger.warning("the answers of case %r were not kept: %s", result.eval_id, kind)
            case.answers = structs.replace(
                answers,
                reused_a_verdict=bool(case.reused_models or case.reused_calls),
                error_message=case.agents_error,
            )
        case.agent_raised |= result.final_eval_status.name == "FAILED" and not metrics
        if metrics and not case.needs_every_metric:
            case.skipped_metrics += len(criteria.keys() - {each.metric_name for each in metrics})
        case.has_no_verdict |= result.final_eval_status.name == "NOT_EVALUATED"
        case.lacks_a_verdict |= any(
            metric.metric_name in criteria and metric.eval_status.name == "NOT_EVALUATED"
            for metric in metrics
        )


def _note_the_agents_error(message: str) -> None:
    """A failed call's message is the provider's own, which may quote a key."""
    if (case := current_case()) and case.failed_call is None:
        case.agents_error = truncate(message)


def _note_failures_of(simulated_user: Any) -> None:
    """ADK reports them just as it reports the agent's."""
    next_message = simulated_user.get_next_user_message

    async def watched(*args: Any, **kwargs: Any) -> Any:
        try:
            return await next_message(*args, **kwargs)
        except Exception:
            if case := current_case():
                case.simulated_user_failed = True
            raise

    simulated_user.get_next_user_message = watched


def _log_why_it_failed(result: EvalCaseResult) -> None:
    """A score of 0 does not tell the agent's author which metric failed, or on what answer."""
    if not _failed_cases_log.isEnabledFor(logging.INFO):
        return
    for number, turn in enumerate(result.eval_metric_result_per_invocation, 1):
        failed = [
            f"{metric.metric_name} is {metric.score:.3g}"
            for metric in turn.eval_metric_results
            if metric.eval_status.name == "FAILED" and metric.score is not None
        ]
        if failed and result.final_eval_status.name == "FAILED":
            said = turn.actual_invocation
            calls = [(call.name, call.args) for call in get_all_tool_calls(said.intermediate_data)]
            parts = getattr(said.final_response, "parts", None) or ()
            answer = "".join(part.text or "" for part in parts if not part.thought)
            _failed_cases_log.info(
                "case %r failed in turn %d: %s. The agent called %s, and answered %r",
                *(result.eval_id, number, ", ".join(failed), calls or "no tool", answer),
            )


class _SharedToolsets:
    """Closes a toolset when the last case that uses it ends.

    Each case has a `Runner`, which closes the agent's toolsets. All cases share those, so the
    first to end would cut the MCP connection on which the others are waiting for a tool.
    """

    def __init__(self) -> None:
        self._users: Counter[BaseToolset] = Counter()

    @asynccontextmanager
    async def kept_open_for(self, agent: LlmAgent) -> AsyncIterator[None]:
        """`agent` must be a copy of our own, as a metered tree is, since this writes to it."""
        toolsets = list(_keep_toolsets_open(agent))
        self._users.update(toolsets)
        try:
            yield
        finally:
            self._users.subtract(toolsets)
            if unused := {toolset for toolset in toolsets if not self._users[toolset]}:
                self._users = +self._users  # drops those with no user
                await in_a_task_of_its_own(_close(unused), interruptible=False)


def _keep_toolsets_open(root: LlmAgent) -> Iterator[BaseToolset]:
    """Give the agents toolsets whose `close` does nothing, and yield the real ones."""
    for agent in llm_agents_in(root):
        agent.tools = list(agent.tools)
        for place, tool in enumerate(agent.tools):
            if isinstance(tool, BaseToolset):
                yield tool
                agent.tools[place] = deriving.overlay(tool, {"close": _stay_open})


async def _stay_open() -> None:
    pass


async def _close(toolsets: set[BaseToolset]) -> None:
    for toolset in toolsets:
        try:
            await asyncio.wait_for(toolset.close(), timeout=_SECONDS_TO_CLOSE)
        except Exception:
            logger.exception("%s could not be closed", type(toolset).__name__)
