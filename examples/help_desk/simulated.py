"""A simulated model, so that the example runs with no key. It is a few rules, not an LLM.

As an agent it hands a question over, or answers it, as its instruction says. As an optimizer it
adds a rule for the first wrong answer in the feedback, whichever agent's prompt it is shown.
"""

import re
from collections.abc import AsyncGenerator

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.models.registry import LLMRegistry
from google.genai import types

HAND_OVER = re.compile(r"^Hand ([\w, ]+) to (\w+)\.$", re.MULTILINE)
ANSWER = re.compile(r'^On "(\w+)", say: (.*)$', re.MULTILINE)
# GEPA shows feedback as Markdown: a heading for each key, with the value on the next line.
FIELD = re.compile(r"^#+ (?:user_prompt|agent_response)\n(.*)$", re.MULTILINE)


class SimulatedDesk(BaseLlm):
    model: str = "simulated-desk"

    @classmethod
    def supported_models(cls) -> list[str]:
        return ["simulated-desk"]

    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        instruction = str(llm_request.config.system_instruction or "")
        message = "".join(part.text or "" for part in llm_request.contents[0].parts or ())
        part = act(instruction, message) if instruction else types.Part(text=rewrite(message))
        read, written = len(f"{instruction} {message}".split()), len((part.text or "call").split())
        yield LlmResponse(
            content=types.Content(role="model", parts=[part]),
            finish_reason=types.FinishReason.STOP,
            usage_metadata=types.GenerateContentResponseUsageMetadata(
                prompt_token_count=read,
                candidates_token_count=written,
                total_token_count=read + written,
            ),
        )


def act(instruction: str, question: str) -> types.Part:
    topic = topic_of(question)
    for topics, name in HAND_OVER.findall(instruction):
        if topic in topics.split(", "):
            return types.Part.from_function_call(
                name="transfer_to_agent", args={"agent_name": name}
            )
    return types.Part(text=dict(ANSWER.findall(instruction)).get(topic, "I do not know."))


def topic_of(question: str) -> str:
    """Each question ends with its topic."""
    return question.rstrip("?.").split()[-1]


def rewrite(prompt: str) -> str:
    current: str = re.findall(r"```\n(.*?)\n```", prompt, re.DOTALL)[0]
    # Each example gives the question and the answer, and then the question and the right answer.
    values = FIELD.findall(prompt)
    for question, answer, right in zip(values[0::4], values[1::4], values[3::4], strict=True):
        rule = f'On "{topic_of(question)}", say: {right}'
        if answer != right and rule not in current:
            return f"{current}\n{rule}"
    return current


LLMRegistry.register(SimulatedDesk)
