"""Finds ADK's own model clients, which a model may be, derive from or wrap."""

from __future__ import annotations

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest

from ..._core.normalize import attribute, class_names
from ..seams.clients import client_arguments, http_options_of, is_adk_client

ROUTE = "_adk_runctx_route"
"""The attribute that a metered or governed model has."""
_SDKS_DEFAULT_TIMEOUT = 600  # that of a client of OpenAI's or Anthropic's, which nobody chose


def models_held_by(llm: BaseLlm) -> list[BaseLlm]:
    fields = [vars(llm).get(name) for name in type(llm).model_fields]
    held = [each for field in fields for each in (field if type(field) is list else [field])]
    return [each for each in held if isinstance(each, BaseLlm) and each is not llm]


def models_in(llm: BaseLlm) -> list[BaseLlm]:
    """Return the model, and every model that its fields hold, however deep."""
    return [llm, *(model for each in models_held_by(llm) for model in models_in(each))]


def is_gemini(llm: BaseLlm) -> bool:
    """By name, so that a program that has no use for google-genai's client need not load it."""
    return "Gemini" in class_names(llm)


def uses_adk_client(llm: BaseLlm) -> bool:
    """Those clients work on asyncio only."""
    return any(map(is_adk_client, models_in(llm)))


def has_a_timeout(llm: BaseLlm, request: LlmRequest) -> bool:
    """Whether the user has given one to the request, or to a client that may send it."""
    options: list[object] = [request.config.http_options]
    for each in models_in(llm):
        client, keywords = vars(each).get("client"), vars(each).get("client_kwargs") or {}
        options += [client_arguments(each), client, http_options_of(client)]
        options.append(keywords.get("http_options"))
    timeouts = (
        o.get("timeout") if isinstance(o, dict) else attribute(o, "timeout") for o in options
    )
    return any(each and attribute(each, "read") != _SDKS_DEFAULT_TIMEOUT for each in timeouts)


def turn_off_continuation(llm: BaseLlm, request: LlmRequest) -> None:
    """google-genai goes on with a cut-off answer by itself, in any number of billed requests."""
    if uses_adk_client(llm) and hasattr(request.config, "automatic_continuation"):
        request.config.automatic_continuation = False
