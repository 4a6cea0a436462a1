"""Lists the agents that one agent can hand work to."""

from __future__ import annotations

from collections.abc import Iterator

from google.adk.agents import BaseAgent


def agents_in(agent: BaseAgent, seen: set[int]) -> Iterator[BaseAgent]:
    """Yield the agent, its sub-agents and the agents that its tools hold, each once."""
    if id(agent) in seen:
        return
    seen.add(id(agent))
    yield agent
    held = (getattr(tool, "agent", None) for tool in getattr(agent, "tools", ()))
    for child in (*agent.sub_agents, *held):
        if isinstance(child, BaseAgent):
            yield from agents_in(child, seen)
