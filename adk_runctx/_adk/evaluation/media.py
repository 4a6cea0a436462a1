"""Finds the cases that a hard budget is sure to refuse, before anything is spent on the others."""

from __future__ import annotations

from collections.abc import Iterable

from google.adk.agents import LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.apps import App
from google.adk.workflow import BaseNode

from ..._core.errors import BadInput
from ..metering.samplers import AnySampler, ids_in, local_evals_in
from ..metering.sizing import unknown_size_in
from ..seams.evaluation import local_eval_set


def refuse_cases_with_media(
    sampler: AnySampler, example_sets: Iterable[str], agents: Iterable[BaseNode], app: App | None
) -> None:
    """Code of the user's may take the media out of a request. Then nothing is sure."""
    if (app and app.plugins) or not all(map(_sends_what_it_is_told, agents)):
        return
    for example_set in example_sets:
        ids = set(ids_in(sampler, example_set))
        sets = (local_eval_set(local, example_set) for local in local_evals_in(sampler))
        for case in (case for each in sets for case in each.eval_cases if case.eval_id in ids):
            for turn in case.conversation or ():
                if cause := unknown_size_in(turn.user_content):
                    raise BadInput(
                        f"a hard budget cannot tell the cost of case {case.eval_id!r}, which has "
                        f"{cause}: leave that out, or use a budget that is not hard"
                    )


def _sends_what_it_is_told(agent: BaseNode) -> bool:
    if isinstance(agent, SequentialAgent | ParallelAgent | LoopAgent) and agent.sub_agents:
        return not agent.before_agent_callback and _sends_what_it_is_told(agent.sub_agents[0])
    return isinstance(agent, LlmAgent) and not (
        agent.before_agent_callback or agent.before_model_callback
    )
