"""An agent that routes support tickets. Its prompt does not say which team handles what."""

from google.adk.agents import LlmAgent

from .simulated import NoisyModel

root_agent = LlmAgent(
    name="support_agent",
    model=NoisyModel(),
    instruction="Name the team for this ticket: billing, shipping, accounts or repairs.",
)
