"""An agent that routes support tickets, with a prompt that leaves much to learn."""

from google.adk.agents import LlmAgent

from .simulated import SimulatedModel

root_agent = LlmAgent(
    name="ticket_router",
    model=SimulatedModel(),
    instruction="Route the support ticket. Answer with the name of one queue and nothing else.",
)
