"""Reports a missing API key before a run starts, in the cases where that is certain."""

import importlib
import os

from google.adk.models.base_llm import BaseLlm

from .._adk.metering.local_eval import HOSTED_METRICS
from .._adk.seams.clients import client_arguments
from .._core.errors import BadInput

_GEMINI_KEYS = ["GOOGLE_API_KEY", "GEMINI_API_KEY"]
_VERTEX_SWITCHES = ("GOOGLE_GENAI_USE_VERTEXAI", "GOOGLE_GENAI_USE_ENTERPRISE")
_EXPLICIT_ACCESS_SETTINGS = ("api_key", "api_base", "base_url", "client", "client_kwargs")
# With any of these, LiteLLM may not ask the provider that the name suggests, or need no key for it.
_LITELLM_ARGUMENTS = (
    *("custom_llm_provider", "extra_headers", "headers", "mock_response"),
    *("fallbacks", "use_litellm_proxy"),
)
_LITELLM_SETTINGS = (
    *("api_base", "headers", "custom_provider_map", "model_alias_map"),
    *("secret_manager_client", "use_litellm_proxy"),
)


def check_key(llm: BaseLlm) -> None:
    """Raise `BadInput` if this model certainly needs an API key that is not set."""
    _require_any(_key_variables(llm), f"model {llm.model!r}")


def check_hosted_metric(name: str) -> None:
    """Raise `BadInput` if this metric runs on Google's service and there are no credentials."""
    if name in HOSTED_METRICS:
        _require_any(["GOOGLE_API_KEY", "GOOGLE_CLOUD_PROJECT"], f"metric {name!r}")


def _require_any(variables: list[str], subject: str) -> None:
    if variables and not any(map(os.environ.get, variables)):
        raise BadInput(
            f"{subject} has no API key: set {' or '.join(variables)} "
            "in the environment or in the agent's .env"
        )


def _key_variables(llm: BaseLlm) -> list[str]:
    """Return the environment variables of which the client needs one, or none if unsure.

    A user's own subclass is never checked, since it may need no key.
    """
    client = type(llm).__name__ if type(llm).__module__.startswith("google.adk.") else None
    settings = client_arguments(llm) if client == "LiteLlm" else vars(llm)
    if any(map(settings.get, _EXPLICIT_ACCESS_SETTINGS)):
        return []
    if client == "Gemini":
        on_vertex = any(os.environ.get(s, "").lower() in ("1", "true") for s in _VERTEX_SWITCHES)
        return [] if on_vertex or llm.model.startswith("projects/") else _GEMINI_KEYS
    if client == "LiteLlm":
        return _litellm_key_variables(llm)
    return ["OPENAI_API_KEY"] if client == "OpenAILlm" else []


def _litellm_key_variables(llm: BaseLlm) -> list[str]:
    litellm = importlib.import_module("litellm")
    settings = vars(litellm)
    may_need_no_key = (
        any(map(client_arguments(llm).get, _LITELLM_ARGUMENTS))
        or any(map(settings.get, _LITELLM_SETTINGS))
        or any(isinstance(settings[name], str) for name in settings if name.endswith("_key"))
        or os.environ.get("USE_LITELLM_PROXY")
        or not type(vars(llm)["llm_client"]).__module__.startswith("google.adk.")
    )
    if may_need_no_key:
        return []
    missing: list[str] = litellm.validate_environment(llm.model)["missing_keys"]
    # Providers that also want a project or a region have other ways to sign in.
    return missing if all(name.endswith("_API_KEY") for name in missing) else []
