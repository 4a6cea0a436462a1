"""Adapts a `LocalEvalSampler` for a job, which calls it once for each case.

Called that way, ADK's sampler has three problems. It reads and filters the whole eval set on each
call. It starts tasks that outlive a cancel. And its result hides why a case scored 0. So we replace
the one method that runs cases. Scoring, and the data for reflection, stay ADK's.
"""

from __future__ import annotations

import asyncio
import functools
import logging
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any, cast

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.evaluation.eval_case import EvalCase, get_all_tool_calls
from google.adk.evaluation.eval_result import EvalCaseResult
from google.adk.evaluation.eval_set import EvalSet
from google.adk.evaluation.eval_sets_manager import EvalSetsManager
from google.adk.models.base_llm import BaseLlm
from google.adk.tools.base_toolset import BaseToolset

from ..._core.answers import Answers
from ..._runtime.log import logger
from ..._runtime.loops import run_in_new_task
from ..._runtime.masked_logs import mask_logs_of_runs
from .. import deriving
from ..metering.agents import metered_tree
from ..metering.clients import uses_adk_client
from ..metering.models import models_of
from ..metering.requests import private_copy
from ..metering.samplers import AnySampler, replace_local_evals
from ..seams.evaluation import (
    adapt_local_eval,
    eval_sets_of,
    is_overridden,
    local_eval_config,
    run_case,
)
from ..seams.lookup import Step
from ..tree import llm_agents_in
from .answers import answers_of
from .case_scope import CaseError, CaseScope, LocalEvalReport, current_case, without_secrets
from .judge_answers import hide_judges_thinking
from .metrics import cost_rank, credit_from, criteria_for
from .votes import Votes
from .watched_metrics import record_metric_exception, watch_metric
from .watched_tree import watched_tree

_CLOSE_TIMEOUT_SECONDS = 10  # as in ADK's Runner
_failed_cases_log = logging.getLogger("adk_runctx.cases")  # a logger of its own: it quotes answers


def adapt_for_job(sampler: AnySampler, votes: Votes, app: App | None) -> AnySampler:
    """Return `sampler`, with each `LocalEvalSampler` in it adapted to run one case at a time."""
    mask_logs_of_runs()

    def adapt(local: Any) -> Any:
        judge_models: dict[tuple[str, str], BaseLlm] = {}

        def prepare_evaluator(evaluator: Any, metric: Any) -> None:
            _share_judge_models(evaluator, metric.metric_name, judge_models)
            hide_judges_thinking(evaluator)
            votes.attach_to(evaluator, metric)
            watch_metric(evaluator, metric.metric_name)

        return adapt_local_eval(
            local,
            eval_sets=_CachedEvalSets(eval_sets_of(local)),
            prepare_evaluator=prepare_evaluator,
            on_evaluator_error=record_metric_exception,
            wrap_run_cases=lambda copy, method: _LocalEvalRunner(copy, method, app).run_cases,
        )

    return replace_local_evals(sampler, adapt)


def _share_judge_models(
    evaluator: object, metric_name: str, shared: dict[tuple[str, str], BaseLlm]
) -> None:
    """Give one of ADK's evaluators the same model objects as the metric's first evaluator.

    Each new Gemini client would block the loop to load certificates, and open a new connection.
    """
    if type(evaluator).__module__.startswith("google.adk."):
        for name, llm in models_of(evaluator).items():
            if uses_adk_client(llm):
                setattr(evaluator, name, shared.setdefault((metric_name, name), llm))


class _CachedEvalSets:
    """Stands in for an `EvalSetsManager`, and reads each set once.

    It hands out copies of the running case, since the agent's callbacks may write to it.
    """

    def __init__(self, manager: EvalSetsManager) -> None:
        self._manager = manager
        self._sets: dict[str, tuple[EvalSet, dict[str, EvalCase]]] = {}

    def get_eval_set(self, app_name: str, eval_set_id: str) -> EvalSet:
        eval_set, _ = self._read(app_name, eval_set_id)
        running = getattr(current_case(), "case_id", None)
        cases = [private_copy(c) if c.eval_id == running else c for c in eval_set.eval_cases]
        return eval_set.model_copy(update={"eval_cases": cases})

    def get_eval_case(self, app_name: str, eval_set_id: str, eval_case_id: str) -> Any:
        _, by_id = self._read(app_name, eval_set_id)
        return private_copy(by_id.get(eval_case_id))

    def original_case(self, eval_set_id: str, eval_case_id: str) -> EvalCase | None:
        """Return the cached case, which must not be changed. A subclass's own case gives `None`."""
        return self._sets[eval_set_id][1].get(eval_case_id) if eval_set_id in self._sets else None

    def _read(self, app_name: str, eval_set_id: str) -> tuple[EvalSet, dict[str, EvalCase]]:
        if eval_set_id not in self._sets:
            eval_set = self._manager.get_eval_set(app_name=app_name, eval_set_id=eval_set_id)
            assert eval_set is not None  # The sampler has taken its ids from it.
            self._sets[eval_set_id] = eval_set, {case.eval_id: case for case in eval_set.eval_cases}
        return self._sets[eval_set_id]


class _LocalEvalRunner:
    """Runs a `LocalEvalSampler`'s cases, and reports what happened to the current `CaseScope`.

    `method` is the sampler's own way to run cases. It is used only if the user has overridden it.
    """

    def __init__(self, sampler: Any, method: Step, app: App | None) -> None:
        self._sampler = sampler
        self._app = app
        self._override = method if is_overridden(method) else None
        self._toolsets = _SharedToolsets()
        if app is not None and self._override is not None:
            logger.warning("the app's plugins are not used: the sampler runs cases in its own way")

    async def run_cases(
        self, agent: LlmAgent, eval_set_id: str, eval_case_ids: list[str]
    ) -> list[EvalCaseResult]:
        agent = metered_tree(agent)  # A wrapping sampler may pass its own, and not the candidate.
        async with self._toolsets.kept_open_for(agent):
            watched = watched_tree(agent)
            # ADK's Runner awaits as it cleans up, which a cancelled anyio scope would not allow.
            results = await run_in_new_task(self._run(watched, eval_set_id, eval_case_ids))
        for result in results:
            if case := current_case():
                self._report_to(case, result, eval_set_id)
            _log_why_it_failed(without_secrets(result))
        return results

    async def _run(self, agent: LlmAgent, eval_set_id: str, ids: list[str]) -> list[Any]:
        if self._override is not None:
            return cast(list[Any], await self._override(agent, eval_set_id, ids))
        case, config = current_case(), local_eval_config(self._sampler)
        may_skip = case is not None and not case.needs_every_metric
        run = functools.partial(
            run_case,
            self._sampler,
            agent,
            eval_set_id,
            app=self._app,
            order=lambda name: cost_rank(config, name) if may_skip else 0,
            ends_scoring=lambda result: may_skip and not credit_from(result),
            on_simulated_user=_watch_simulated_user,
            on_agent_error=case.record_agent_error_message if case else lambda _: None,
        )
        return [result for case_id in ids if (result := await run(case_id))]

    def _report_to(self, case: CaseScope, result: EvalCaseResult, eval_set_id: str) -> None:
        """Tell the case's scope what ADK's result says beyond the bare score."""
        original = eval_sets_of(self._sampler).original_case(eval_set_id, result.eval_id)
        criteria = criteria_for(local_eval_config(self._sampler), original)
        status, metrics = result.final_eval_status.name, result.overall_eval_metric_results
        failed = [each.metric_name for each in metrics if each.eval_status.name == "FAILED"]
        undecided = {m.metric_name for m in metrics if m.eval_status.name == "NOT_EVALUATED"}
        missing = criteria.keys() - {each.metric_name for each in metrics}
        if status == "NOT_EVALUATED":
            case.record_error(CaseError.NO_VERDICT)
        elif status == "FAILED" and not metrics:  # ADK evaluates nothing after the agent raises.
            case.record_error(CaseError.AGENT_RAISED)
        report = LocalEvalReport(
            failed_metrics=failed if status == "FAILED" else None,
            metrics_at_zero=[each.metric_name for each in metrics if not credit_from(each)],
            skipped_metrics=len(missing) if metrics and not case.needs_every_metric else 0,
            lacks_a_verdict=not undecided.isdisjoint(criteria),
            answers=self._answers(result, eval_set_id) if case.needs_answers else None,
        )
        case.record_local_eval(report)

    def _answers(self, result: EvalCaseResult, eval_set_id: str) -> Answers:
        original = eval_sets_of(self._sampler).original_case(eval_set_id, result.eval_id)
        try:
            criteria = criteria_for(local_eval_config(self._sampler), original)
            return answers_of(without_secrets(result), original, criteria)
        except Exception as error:  # A tool may return anything, and the score still holds.
            kind = type(error).__name__
            logger.warning("the answers of case %r were not kept: %s", result.eval_id, kind)
            return Answers()


def _watch_simulated_user(simulated_user: Any) -> None:
    """Record an error of the simulated user, which ADK would report as an error of the agent."""
    next_message = simulated_user.get_next_user_message

    async def watched(*args: Any, **kwargs: Any) -> Any:
        try:
            return await next_message(*without_secrets(args), **without_secrets(kwargs))
        except Exception:
            if case := current_case():
                case.record_error(CaseError.SIMULATED_USER_FAILED)
            raise

    simulated_user.get_next_user_message = watched


def _log_why_it_failed(result: EvalCaseResult) -> None:
    """Log which metrics failed in each turn, and on what answer, which a score of 0 hides."""
    if not _failed_cases_log.isEnabledFor(logging.INFO):
        return
    for number, turn in enumerate(result.eval_metric_result_per_invocation, 1):
        failed = [
            f"{metric.metric_name} is {metric.score:.3g}"
            for metric in turn.eval_metric_results
            if metric.eval_status.name == "FAILED" and metric.score is not None
        ]
        if failed and result.final_eval_status.name == "FAILED":
            actual = turn.actual_invocation
            calls = get_all_tool_calls(actual.intermediate_data)
            called = [(call.name, call.args) for call in calls] or "no tool"
            parts = getattr(actual.final_response, "parts", None) or ()
            answer = "".join(part.text or "" for part in parts if not part.thought)
            _failed_cases_log.info(
                "case %r failed in turn %d: %s. The agent called %s, and answered %r",
                *(result.eval_id, number, ", ".join(failed), called, answer),
            )


class _SharedToolsets:
    """Closes a toolset when the last case that uses it ends.

    Each case has a `Runner`, which closes the agent's toolsets. All cases share the toolsets, so
    the first to end would cut the MCP connection on which the others are waiting for a tool.
    """

    def __init__(self) -> None:
        self._users: Counter[BaseToolset] = Counter()

    @asynccontextmanager
    async def kept_open_for(self, agent: LlmAgent) -> AsyncIterator[None]:
        """Keep the tree's toolsets open in this block. This changes `agent`, so pass a copy."""
        toolsets = list(_disable_closing(agent))
        self._users.update(toolsets)
        try:
            yield
        finally:
            self._users.subtract(toolsets)
            if unused := {toolset for toolset in toolsets if not self._users[toolset]}:
                self._users = +self._users  # Unary plus drops the counts of 0.
                await run_in_new_task(_close(unused), interruptible=False)


def _disable_closing(root: LlmAgent) -> Iterator[BaseToolset]:
    """Give the agents toolsets whose `close` does nothing, and yield the real ones."""
    for agent in llm_agents_in(root):
        agent.tools = list(agent.tools)
        for index, tool in enumerate(agent.tools):
            if isinstance(tool, BaseToolset):
                yield tool
                agent.tools[index] = deriving.overlay(tool, {"close": _do_not_close})


async def _do_not_close() -> None:
    pass


async def _close(toolsets: set[BaseToolset]) -> None:
    for toolset in toolsets:
        try:
            await asyncio.wait_for(toolset.close(), timeout=_CLOSE_TIMEOUT_SECONDS)
        except Exception:
            logger.exception("%s could not be closed", type(toolset).__name__)
