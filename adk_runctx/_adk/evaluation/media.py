"""Rejects cases with media that a hard budget cannot size, before any other case is paid for."""

from collections.abc import Iterable

from google.adk.agents import LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.apps import App
from google.adk.workflow import BaseNode

from ..._core.errors import BadInput
from ..metering.samplers import AnySampler, ids_in, local_eval_cases
from ..metering.sizing import unknown_size_in


def refuse_cases_with_media(
    sampler: AnySampler, example_sets: Iterable[str], agents: Iterable[BaseNode], app: App | None
) -> None:
    """Raise `BadInput` for a case whose first request a hard budget is sure to refuse.

    A plugin or a callback may take the media out of a request, so with either nothing is checked.
    """
    if (app and app.plugins) or not all(map(_sends_input_unchanged, agents)):
        return
    for example_set in example_sets:
        for case in local_eval_cases(sampler, example_set, ids_in(sampler, example_set)):
            for turn in case.conversation or ():
                if cause := unknown_size_in(turn.user_content):
                    raise BadInput(
                        f"a hard budget cannot tell the cost of case {case.eval_id!r}, which has "
                        f"{cause}: leave that out, or use a budget that is not hard"
                    )


def _sends_input_unchanged(agent: BaseNode) -> bool:
    """Whether the user's message is sure to reach a model, with no callback in between."""
    if isinstance(agent, SequentialAgent | ParallelAgent | LoopAgent) and agent.sub_agents:
        return not agent.before_agent_callback and _sends_input_unchanged(agent.sub_agents[0])
    return isinstance(agent, LlmAgent) and not (
        agent.before_agent_callback or agent.before_model_callback
    )
