"""Keeps ADK's default thinking settings, which are Gemini's, from other providers' models."""

from typing import Any

from google.adk.models.base_llm import BaseLlm
from google.adk.utils.model_name_utils import is_gemini_model
from google.genai import types

from ..metering.clients import models_in
from ..seams.clients import is_adk_client


def settings_for(llm: BaseLlm, config: Any) -> types.GenerateContentConfig:
    """Return the `model_configuration` of an optimizer's config, as it is to be sent to `llm`.

    A model class of the user's own gets what ADK gives it, since its provider is unknown.
    """
    settings: types.GenerateContentConfig = config.model_configuration
    default = (
        type(config).model_fields["model_configuration"].get_default(call_default_factory=True)
    )
    is_the_users = (
        "model_configuration" in config.model_fields_set
        or settings.thinking_config != default.thinking_config  # It was changed in place.
    )
    if is_the_users or all(map(is_gemini_model, _names_in(llm))):
        return settings
    return settings.model_copy(update={"thinking_config": None})


def _names_in(llm: BaseLlm) -> list[str]:
    """Name the models that ADK's clients in `llm` may call. A `FallbackModel` can hold names."""
    clients = list(filter(is_adk_client, models_in(llm)))
    held = [each for client in clients for each in getattr(client, "models", ())]
    return [client.model for client in clients] + [each for each in held if isinstance(each, str)]
