"""Each of ADK's model clients, pointed at a loopback address with a dummy key."""

from google.adk.models import Gemini


def client_for(name, url, model=None, **fields):
    """The providers' own clients make no retries of their own."""
    if name.startswith("Gemini"):
        fields |= {"base_url": url, "use_interactions_api": name.endswith("interactions")}
        return Gemini(model=model or "gemini-a", **fields)
    if name.startswith("LiteLlm"):
        from google.adk.models.lite_llm import LiteLlm

        model = model or f"{name.partition('-')[2] or 'openai'}/a"
        return LiteLlm(model, api_base=url, api_key="dummy", **fields)
    options = {"base_url": url, "api_key": "dummy", "max_retries": 0}
    if name == "AnthropicLlm":
        from anthropic import AsyncAnthropic
        from google.adk.models.anthropic_llm import AnthropicLlm

        kind, client = AnthropicLlm, AsyncAnthropic(**options)
    else:
        from google.adk.integrations import openai
        from openai import AsyncOpenAI

        kind, client = getattr(openai, name), AsyncOpenAI(**options)
    return kind(model=model or "a", client=client, **fields)
