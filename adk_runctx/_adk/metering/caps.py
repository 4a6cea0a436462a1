"""The cap on output tokens that a hard budget adds to a request that has none."""

import os
import re

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.genai import types

from ..._calls.policy import current_policy
from ..seams.clients import client_arguments, is_adk_client, is_litellm, litellm_model_table
from .clients import models_in

DEFAULT_CAP = 8192
DEFAULT_THINKING_BUDGET = 24_576  # for a request that asks for thinking and states no budget

_CAP_NAMES = ("max_tokens", "max_completion_tokens")
# Servers that ignore `max_completion_tokens`: DeepSeek, matched by LiteLLM's name for it or by its
# address, and Ollama's OpenAI-style API, matched by its usual port.
_READS_ONLY_MAX_TOKENS = re.compile(r"^deepseek/|//api\.deepseek\.com\b|:11434/v1\b")


def cap_to_add(llm: BaseLlm, request: LlmRequest) -> int | None:
    """Return the `max_output_tokens` to add to the request, or `None` if it is capped already."""
    output_cap = current_policy().output_cap
    if has_chosen_cap(llm, request) or (output_cap is None and client_caps(llm)):
        return None
    thinking = _stated_thinking_budget(llm, request)
    if thinking is None and output_cap is None and _asks_for_thinking(llm, request):
        thinking = DEFAULT_THINKING_BUDGET
    model_limits = (_max_output_tokens_of(client, request) for client in models_in(llm))
    return min([(output_cap or DEFAULT_CAP) + (thinking or 0), *filter(None, model_limits)])


def client_caps(llm: BaseLlm, *, litellm_only: bool = False) -> list[int]:
    """Return the caps on output tokens that are set on the model's client."""
    caps = [client_arguments(llm).get(name) for name in _CAP_NAMES]
    if not litellm_only and is_adk_client(llm):
        caps.append(getattr(llm, "max_tokens", None))
    return [cap for cap in caps if isinstance(cap, int) and cap > 0]


def set_cap(llm: BaseLlm, request: LlmRequest, added_cap: int | None) -> None:
    """Write `added_cap` into the request, and send the cap under a name that the server reads."""
    config = request.config
    config.max_output_tokens = added_cap or config.max_output_tokens
    clients = [each for each in models_in(llm) if is_adk_client(each)]
    if not clients or not all(_reads_only_max_tokens(each, request) for each in clients):
        return
    # ADK sends a request's cap as `max_completion_tokens`, which these servers ignore.
    arguments = client_arguments(clients[0])
    if cap := config.max_output_tokens or arguments.get("max_completion_tokens"):
        http = config.http_options = config.http_options or types.HttpOptions()
        body = http.extra_body or arguments.get("extra_body") or {}  # ADK sends only one of them.
        config.max_output_tokens, http.extra_body = cap, {**body, "max_tokens": cap}


def has_chosen_cap(llm: BaseLlm, request: LlmRequest) -> bool:
    """Whether the user set a cap. The defaults of `OpenAILlm` and `AnthropicLlm` do not count."""
    is_default = "max_tokens" not in llm.model_fields_set
    return bool(request.config.max_output_tokens or client_caps(llm, litellm_only=is_default))


def _stated_thinking_budget(llm: BaseLlm, request: LlmRequest) -> int | None:
    """Return the thinking budget in tokens, if the request or the client states one."""
    request_thinking = request.config.thinking_config
    client_thinking = client_arguments(llm).get("thinking")
    budget = request_thinking.thinking_budget if request_thinking else None
    if budget is None and isinstance(client_thinking, dict):
        budget = client_thinking.get("budget_tokens")
    return budget if isinstance(budget, int) and budget >= 0 else None


def _asks_for_thinking(llm: BaseLlm, request: LlmRequest) -> bool:
    """Whether the request or a client turns on thinking, in any provider's way."""
    thinking = request.config.thinking_config or types.ThinkingConfig()
    effort = getattr(request.config, "effort", None)  # in ADK's configs for OpenAI and Claude
    settings = [effort, thinking.thinking_budget, thinking.thinking_level]
    settings.append(thinking.include_thoughts)
    for client in models_in(llm):
        arguments = client_arguments(client)
        settings += [arguments.get("reasoning_effort"), arguments.get("thinking")]
        settings.append(is_adk_client(client) and getattr(client, "reasoning", None))
    return any(settings)


def _max_output_tokens_of(client: BaseLlm, request: LlmRequest) -> int | None:
    """Return the most output tokens that the model allows. Only `LiteLlm` knows this."""
    if not is_litellm(client):
        return None
    name, table = request.model or client.model, litellm_model_table()
    provider, _, bare_name = name.partition("/")
    entry = table.get(name) or table.get(bare_name) or {}
    is_this_model = name in table or str(entry.get("litellm_provider")).startswith(provider)
    most = entry.get("max_output_tokens")
    return most if is_this_model and isinstance(most, int) else None


def _reads_only_max_tokens(client: BaseLlm, request: LlmRequest) -> bool:
    """Whether the client talks to a server that ignores `max_completion_tokens`."""
    if not is_litellm(client):
        return False
    name, arguments = request.model or client.model, client_arguments(client)
    addresses = [arguments.get("api_base"), arguments.get("base_url")]
    if name.startswith("openai/"):
        addresses += map(os.environ.get, ("OPENAI_BASE_URL", "OPENAI_API_BASE"))
    address = str(next(filter(None, addresses), ""))
    return any(map(_READS_ONLY_MAX_TOKENS.search, (name, address)))
