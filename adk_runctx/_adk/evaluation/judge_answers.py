"""Keeps a judge's thinking from ADK, which would take the first verdict in it, even a draft.

ADK skips the parts that are marked as thoughts. Many open models write theirs into the text.
"""

import re
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from google.adk.models.llm_response import LlmResponse
from google.genai import types

from .. import deriving
from ..metering.models import models_of

_TAG = "think|thinking|thought|reasoning"
_CLOSED = re.compile(rf"<({_TAG})>.*?</\1>", re.DOTALL | re.IGNORECASE)
# A chat template may open the thinking in the prompt, and a cut-off answer never closes it.
_HALF_OPEN = re.compile(rf"\A(.*</({_TAG})>|\s*<({_TAG})>.*)", re.DOTALL | re.IGNORECASE)


def hide_judges_thinking(evaluator: object) -> None:
    """Change one of ADK's evaluators. Meter its models first, since thinking is paid for."""
    if type(evaluator).__module__.startswith("google.adk."):
        for name, llm in models_of(evaluator).items():
            setattr(evaluator, name, deriving.view(llm, _AnswersOnly))


class _AnswersOnly:
    async def generate_content_async(self, *args: Any, **kwargs: Any) -> AsyncIterator[LlmResponse]:
        model: Any = super()
        async with aclosing(model.generate_content_async(*args, **kwargs)) as responses:
            async for response in responses:
                yield _without_thinking(response)


def _without_thinking(response: LlmResponse) -> LlmResponse:
    parts = (response.content and response.content.parts) or ()
    text = "\n".join(part.text for part in parts if part.text and not part.thought)
    if (answer := _HALF_OPEN.sub("", _CLOSED.sub("", text))) == text:
        return response
    content = types.Content(role="model", parts=[types.Part(text=answer)])
    return response.model_copy(update={"content": content})
