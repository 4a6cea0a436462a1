"""Scores the router by running it through ADK's Runner. It needs none of ADK's eval extras."""

import json
from pathlib import Path

from google.adk.agents import LlmAgent
from google.adk.optimization.data_types import UnstructuredSamplingResult
from google.adk.optimization.sampler import Sampler
from google.adk.runners import InMemoryRunner, Runner
from google.genai import types


def load_tickets(example_set: str) -> dict[str, list[str]]:
    """Return each ticket's text and right queue, by id."""
    path = Path(__file__).with_name(f"{example_set}.evalset.json")
    cases = json.loads(path.read_bytes())["eval_cases"]
    sides = ("user_content", "final_response")
    return {
        case["eval_id"]: [case["conversation"][0][side]["parts"][0]["text"] for side in sides]
        for case in cases
    }


class TicketSampler(Sampler[UnstructuredSamplingResult]):
    def __init__(self) -> None:
        self.tickets = {name: load_tickets(name) for name in ("train", "validation")}

    def get_train_example_ids(self) -> list[str]:
        return list(self.tickets["train"])

    def get_validation_example_ids(self) -> list[str]:
        return list(self.tickets["validation"])

    async def sample_and_score(
        self,
        candidate: LlmAgent,
        example_set: str = "validation",
        batch: list[str] | None = None,
        capture_full_eval_data: bool = False,
    ) -> UnstructuredSamplingResult:
        scores, feedback = {}, {}
        async with InMemoryRunner(candidate) as runner:
            for ticket_id in batch or self.tickets[example_set]:
                ticket, queue = self.tickets[example_set][ticket_id]
                answer = await ask(runner, ticket)
                scores[ticket_id] = float(answer.lower() == queue)
                feedback[ticket_id] = {
                    "actual": {"user_prompt": ticket, "agent_response": answer},
                    "expected": {"user_prompt": ticket, "agent_response": queue},
                }
        return UnstructuredSamplingResult(scores=scores, data=feedback)


async def ask(runner: Runner, ticket: str) -> str:
    session = await runner.session_service.create_session(app_name=runner.app_name, user_id="u")
    message = types.Content(role="user", parts=[types.Part(text=ticket)])
    answer = ""
    async for event in runner.run_async(user_id="u", session_id=session.id, new_message=message):
        if event.is_final_response() and event.content:
            answer = "".join(p.text or "" for p in event.content.parts or () if not p.thought)
    return answer.strip()
