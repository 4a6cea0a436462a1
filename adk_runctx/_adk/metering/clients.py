"""Finds ADK's own model clients, which a model may be, derive from or wrap."""

from __future__ import annotations

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest

from .. import seams


def models_in(llm: BaseLlm) -> list[BaseLlm]:
    """Return the model, and every model that its fields hold, however deep."""
    fields = [vars(llm).get(name) for name in type(llm).model_fields]
    held = [each for field in fields for each in (field if type(field) is list else [field])]
    inner = [each for each in held if isinstance(each, BaseLlm) and each is not llm]
    return [llm, *(model for each in inner for model in models_in(each))]


def uses_adk_client(llm: BaseLlm) -> bool:
    """Those clients work on asyncio only."""
    return any(map(seams.is_adk_client, models_in(llm)))


def turn_off_continuation(llm: BaseLlm, request: LlmRequest) -> None:
    """google-genai goes on with a cut-off answer by itself, in any number of billed requests."""
    if uses_adk_client(llm) and hasattr(request.config, "automatic_continuation"):
        request.config.automatic_continuation = False
