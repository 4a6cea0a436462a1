"""Finds what a plugin or a metered model needs from ADK, and is not handed."""

import inspect
from typing import Any

from google.adk.models.llm_request import LlmRequest

from .lookup import adk_module, is_adk_instance, require_attribute


def calling_runner() -> Any:
    """In a plugin's callback, return the `Runner`, or `None` if it cannot be found.

    ADK hands a plugin the runner's agent, but not its workflow. That is found on the call stack.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("google.adk."):
            for name in ("runner", "self"):
                if is_adk_instance(found := frame.f_locals.get(name), "runners", "Runner"):
                    return found
        frame = frame.f_back
    return None


def invocation_of(callback_context: object) -> Any:
    """Return the live invocation context. The public accessor returns a copy."""
    return require_attribute(callback_context, "_invocation_context")


def put_first(plugin: Any, callback_context: object) -> None:
    """Add a plugin to the running invocation, ahead of the others, unless one has its name."""
    manager = invocation_of(callback_context).plugin_manager
    if manager.get_plugin(plugin.name) is None:
        manager.plugins = [plugin, *manager.plugins]  # Another agent may be going through the list.


def agent_name_of(request: LlmRequest) -> str | None:
    """Return the name of the agent whose request this is. ADK labels it for Google's billing."""
    module = adk_module("flows.llm_flows.core._model_call")
    label = require_attribute(module, "ADK_AGENT_NAME_LABEL_KEY")
    return ((request.config and request.config.labels) or {}).get(label)
