"""Finds and inspects ADK's model clients, which a model may be, derive from or wrap."""

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest

from ..._core.normalize import attribute, class_names
from ..seams.clients import client_arguments, http_options_of, is_adk_client

ROUTE = "_adk_runctx_route"
"""The attribute in which a metered or governed model keeps its route."""
_SDK_DEFAULT_TIMEOUT = 600  # OpenAI's and Anthropic's clients have this if the user sets none.


def models_held_by(llm: BaseLlm) -> list[BaseLlm]:
    """Return the models that are directly in the fields of `llm`, alone or in a list."""
    fields = [vars(llm).get(name) for name in type(llm).model_fields]
    held = [each for field in fields for each in (field if type(field) is list else [field])]
    return [each for each in held if isinstance(each, BaseLlm) and each is not llm]


def models_in(llm: BaseLlm) -> list[BaseLlm]:
    """Return the model, and every model that its fields hold, however deep."""
    return [llm, *(model for each in models_held_by(llm) for model in models_in(each))]


def is_gemini(llm: BaseLlm) -> bool:
    """Whether it is ADK's `Gemini`. The test is by name, which avoids importing that client."""
    return "Gemini" in class_names(llm)


def uses_adk_client(llm: BaseLlm) -> bool:
    """Whether the model is or holds one of ADK's clients, which work on asyncio only."""
    return any(map(is_adk_client, models_in(llm)))


def has_timeout(llm: BaseLlm, request: LlmRequest) -> bool:
    """Whether the user set a timeout on the request, or on a client that may send it."""
    options: list[object] = [request.config.http_options]
    for each in models_in(llm):
        client, keywords = vars(each).get("client"), vars(each).get("client_kwargs") or {}
        options += [client_arguments(each), client, http_options_of(client)]
        options.append(keywords.get("http_options"))
    return any(map(_sets_a_timeout, options))


def _sets_a_timeout(options: object) -> bool:
    timeout = options.get("timeout") if isinstance(options, dict) else attribute(options, "timeout")
    return bool(timeout) and attribute(timeout, "read") != _SDK_DEFAULT_TIMEOUT


def turn_off_continuation(llm: BaseLlm, request: LlmRequest) -> None:
    """Stop google-genai from continuing a cut-off answer in any number of billed requests."""
    if uses_adk_client(llm):
        request.config.automatic_continuation = False
