"""A simulated model, so that the examples run with no key. It is a few rules, not an LLM.

As an agent it obeys the routing rules in its instruction. As an optimizer it writes a new rule
for each misrouted ticket that it finds in the feedback of its prompt. As a judge it compares an
answer with the reference. It is told nothing else.
"""

import json
import re
from collections.abc import AsyncGenerator

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.models.registry import LLMRegistry
from google.genai import types

RULE = re.compile(r'Send tickets that mention "(\w+)" to (\w+)\.')
# GEPA shows feedback as Markdown: a heading for each key, with the value on the next line.
FIELD = re.compile(r"^#+ (user_prompt|agent_response)\n(.*)$", re.MULTILINE)
CURRENT_PROMPT = re.compile(r"(?:```|<current_prompt>)\n(.*?)\n(?:```|</)", re.DOTALL)
JUDGED = re.compile(r'"(?:Agent|Reference) response": (.*),')


class SimulatedModel(BaseLlm):
    model: str = "simulated"

    @classmethod
    def supported_models(cls) -> list[str]:
        return ["simulated"]

    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        instruction = str(llm_request.config.system_instruction or "")
        message = "".join(part.text or "" for part in llm_request.contents[-1].parts or ())
        text = route(instruction, message) if instruction else judge(message) or rewrite(message)
        prompt_tokens, output_tokens = len(f"{instruction} {message}".split()), len(text.split())
        yield LlmResponse(
            content=types.Content(role="model", parts=[types.Part(text=text)]),
            finish_reason=types.FinishReason.STOP,
            usage_metadata=types.GenerateContentResponseUsageMetadata(
                prompt_token_count=prompt_tokens,
                candidates_token_count=output_tokens,
                total_token_count=prompt_tokens + output_tokens,
            ),
        )


def route(instruction: str, ticket: str) -> str:
    queues = (queue for word, queue in RULE.findall(instruction) if word in ticket.lower())
    return next(queues, "general")


def judge(prompt: str) -> str | None:
    """Return a verdict, or nothing if this is not the prompt of ADK's judge."""
    if not (answers := JUDGED.findall(prompt)):
        return None
    verdict = "valid" if answers[-2] == answers[-1] else "invalid"
    return json.dumps({"is_the_agent_response_valid": verdict})


def rewrite(prompt: str) -> str:
    current: str = CURRENT_PROMPT.findall(prompt)[0]
    # Each example gives the ticket and the answer, and then the ticket and the right answer.
    values = [value for _, value in FIELD.findall(prompt)]
    for ticket, answer, right in zip(values[0::4], values[1::4], values[3::4], strict=True):
        word = max(re.findall(r"\w+", ticket.lower()), key=len)
        rule = f'Send tickets that mention "{word}" to {right}.'
        if answer != right and rule not in current:
            current += f"\n{rule}"
    return current


LLMRegistry.register(SimulatedModel)
