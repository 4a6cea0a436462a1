"""Access to the private parts of ADK's model clients."""

import copy
import importlib
from collections.abc import Callable
from typing import Any, cast

from google.adk.models.base_llm import BaseLlm

from ..._core.error_details import frames_of, response_status
from ..._core.normalize import attribute, class_names
from .lookup import adk_module, is_adk_instance, require_attribute

# The functions in which a client reads the body of a 200, and what each raises for a useless one.
_BODY_READERS = {
    "json": {"JSONDecodeError"},  # httpx, for OpenAI's and Anthropic's SDKs
    "message_to_generate_content_response": {"AttributeError", "TypeError"},  # AnthropicLlm
    "raise_parse_error_async": {"APIResponseValidationError"},  # Gemini's Interactions API
    "convert_interaction_event_to_llm_response": {"ValidationError"},
    # LiteLLM makes up a 422 for Gemini.
    "parse_body": {"BadRequestError"},
    "_transform_google_generate_content_to_openai_model_response": {"BadRequestError"},
}


def is_adk_client(llm: BaseLlm) -> bool:
    """Whether the model's class is, or derives from, one of ADK's clients."""
    classes = (cls for cls in type(llm).__mro__ if issubclass(cls, BaseLlm) and cls is not BaseLlm)
    return any(cls.__module__.startswith("google.adk.") for cls in classes)


def client_arguments(llm: BaseLlm) -> dict[str, Any]:
    """Return the keywords that a `LiteLlm` adds to each request. Other clients have none."""
    return dict(require_attribute(llm, "_additional_args")) if is_litellm(llm) else {}


def is_litellm(llm: BaseLlm) -> bool:
    return is_adk_instance(llm, "models.lite_llm", "LiteLlm")


def is_unreadable_body(error: Exception) -> bool:
    """Whether a client raised `error` because the body of a 200 was not a response."""
    functions = {frame.f_code.co_name for frame in frames_of(error)}
    raised_by_readers = (_BODY_READERS[name] for name in functions & _BODY_READERS.keys())
    is_expected = any(classes & class_names(error) for classes in raised_by_readers)
    return is_expected and response_status(error) in (None, 200)


def responses_before_failed_continuation(error: Exception) -> list[Any]:
    """Return the responses that google-genai had got, if it failed while continuing an answer.

    They were billed, but google-genai drops them, so that only the traceback still has them.
    """
    for frame in frames_of(error):
        if frame.f_code.co_name == "_generate_content_with_continuation":
            return list(frame.f_locals.get("responses", ()))
    return []


def litellm_model_table() -> dict[str, dict[str, Any]]:
    """Return LiteLLM's table of models. Its `get_model_info` would contact some providers."""
    require_attribute(adk_module("models.lite_llm"), "_ensure_litellm_imported")()
    return cast(dict[str, dict[str, Any]], importlib.import_module("litellm").model_cost)


def http_options_of(genai_client: object) -> object:
    """Return the HTTP options of a google-genai client, or `None` for any other object."""
    return attribute(attribute(genai_client, "_api_client"), "_http_options")


def is_fallback_model(llm: BaseLlm) -> bool:
    """Whether the model is ADK's `FallbackModel`, and the user has not overridden its calls."""
    method = adk_module("models._fallback_model").FallbackModel.generate_content_async
    definitions = (vars(cls).get("generate_content_async") for cls in type(llm).__mro__)
    not_ours = (f for f in definitions if f and not f.__module__.startswith("adk_runctx."))
    return next(not_ours, None) is method


def primary_model_of(fallback_model: Any) -> BaseLlm:
    """Return the model that a `FallbackModel` asks first."""
    return cast(BaseLlm, require_attribute(fallback_model, "_delegate")(fallback_model.models[0]))


def with_wrapped_fallbacks(fallback_model: BaseLlm, wrap: Callable[[BaseLlm], BaseLlm]) -> Any:
    """Return a `FallbackModel`'s `generate_content_async`, with `wrap` applied to each model."""
    clone, resolve = copy.copy(fallback_model), require_attribute(fallback_model, "_delegate")
    vars(clone)["_delegate"] = lambda entry: wrap(resolve(entry))
    return adk_module("models._fallback_model").FallbackModel.generate_content_async.__get__(clone)


def model_name_patterns() -> list[str]:
    """Return the regular expressions by which ADK knows a model's name."""
    return list(require_attribute(adk_module("models.registry"), "_llm_registry_dict"))
