"""A simulated model, so that the example runs with no key. It is a few rules, and not an LLM.

As the agent, it knows the team for a few topics, follows the rules and examples in its instruction,
and guesses otherwise. It also slips on about one ticket in twelve. As the judge, it compares two
answers. As the optimizer, it adds a rule for each failed ticket, and drops repeated lines.

Its luck depends only on the request, like a real model's at temperature 0. Any change to the prompt
therefore changes which tickets it slips on, but each run of the example gives the same result.
"""

import json
import random
import re
from collections.abc import AsyncGenerator

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types

TEAMS = ["billing", "shipping", "accounts", "repairs"]
OBVIOUS = {"invoice": "billing", "courier": "shipping", "password": "accounts"}
SLIPS = 0.08

RULE = re.compile(r"Tickets about (\w+) go to (\w+)\.")
EXAMPLE = re.compile(r"^(.*) -> (\w+)$", re.MULTILINE)
JUDGED = re.compile(r'"(?:Agent|Reference) response": (.*),')
CURRENT_PROMPT = re.compile(r"(?:```|<current_prompt>)\n(.*?)\n(?:```|</)", re.DOTALL)
FAILED_CASE = re.compile(r'Input: "(.*)"\nAnswer: .*\nExpected answer: "(\w+)"')


class NoisyModel(BaseLlm):
    model: str = "simulated"

    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        instruction = str(llm_request.config.system_instruction or "")
        message = "".join(part.text or "" for part in llm_request.contents[-1].parts or ())
        text = route(instruction, message) if instruction else judge(message) or rewrite(message)
        read, written = len(f"{instruction} {message}".split()), len(text.split())
        yield LlmResponse(
            content=types.Content(role="model", parts=[types.Part(text=text)]),
            finish_reason=types.FinishReason.STOP,
            usage_metadata=types.GenerateContentResponseUsageMetadata(
                prompt_token_count=read,
                candidates_token_count=written,
                total_token_count=read + written,
            ),
        )


def topic_of(ticket: str) -> str:
    return str(max(re.findall(r"\w+", ticket.lower()), key=len, default=""))


def route(instruction: str, ticket: str) -> str:
    luck = random.Random(instruction + ticket)
    examples = {topic_of(text): team for text, team in EXAMPLE.findall(instruction)}
    team = (OBVIOUS | examples | dict(RULE.findall(instruction))).get(topic_of(ticket))
    return team if team and luck.random() > SLIPS else luck.choice(TEAMS)


def judge(request: str) -> str | None:
    """Return a verdict, or nothing if this is not a request of ADK's judge."""
    if not (answers := JUDGED.findall(request)):
        return None
    verdict = "valid" if answers[-2] == answers[-1] else "invalid"
    return json.dumps({"is_the_agent_response_valid": verdict})


def rewrite(request: str) -> str:
    lines = CURRENT_PROMPT.findall(request)[0].splitlines()
    for ticket, team in FAILED_CASE.findall(request):
        lines.append(f"Tickets about {topic_of(ticket)} go to {team}.")
    return "\n".join(dict.fromkeys(lines))
