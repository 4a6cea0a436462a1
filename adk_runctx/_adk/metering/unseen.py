"""Warns of the models that ADK calls in ways that a root budget cannot count."""

from __future__ import annotations

import warnings
from typing import Any

from ..._core.normalize import class_names
from .models import metered_stage, models_of

_CALL_OUT = {
    "AntigravityAgent",
    "GeminiDecisionsClassifier",
    "LangGraphAgent",
    "ManagedAgent",
    "RemoteA2aAgent",
    "TypesafeClassifier",
}
_EMBEDDING_TOOLS = (
    "google.adk.tools.spanner.search_tool",
    "google.adk.integrations.mongodb._search",
)


def warn_unmetered(what: str) -> None:
    warnings.warn(f"a root budget cannot see the model calls of {what}", stacklevel=2)


def warn_if_it_calls_out(part: object) -> None:
    if not _CALL_OUT.isdisjoint(class_names(part)):
        name = getattr(part, "name", None)
        warn_unmetered(type(part).__name__ + (f" {name!r}" if name else ""))


def warn_if_it_embeds(function: Any) -> None:
    if (function.__module__ or "").startswith(_EMBEDDING_TOOLS):
        warn_unmetered(f"the tool {function.__name__!r}, which may ask for embeddings")


def warn_about_the_set_up(invocation: Any, *, agents_are_metered: bool) -> None:
    """Of what a `Runner`, its `App` and its `RunConfig` do around the agents."""
    config, compaction = invocation.run_config, invocation.events_compaction_config
    if invocation.live_request_queue is not None or (config and config.support_cfc):
        warn_unmetered("a live session")
    if compaction is not None:
        # With no summarizer, ADK asks the root agent for its model.
        summarizing = map(metered_stage, models_of(compaction.summarizer).values())
        if not (agents_are_metered if compaction.summarizer is None else all(summarizing)):
            warn_unmetered("event compaction, unless its summarizer has a metered_model")
    if invocation.context_cache_config is not None:
        warn_unmetered("a context cache's creation, which Gemini bills apart")
    if "MongoDbMemoryService" in class_names(invocation.memory_service):
        warn_unmetered("MongoDbMemoryService, which asks for embeddings")
