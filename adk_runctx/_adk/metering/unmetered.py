"""Warns of the model calls in ADK that a root budget cannot count."""

import warnings
from typing import Any

from ..._core.normalize import class_names
from .models import metered_stage, models_of

# ADK classes that reach a model without going through a `BaseLlm`.
_UNMETERED_CLASSES = {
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


def warn_if_unmetered_class(part: object) -> None:
    if not _UNMETERED_CLASSES.isdisjoint(class_names(part)):
        name = getattr(part, "name", None)
        warn_unmetered(type(part).__name__ + (f" {name!r}" if name else ""))


def warn_if_embedding_tool(function: Any) -> None:
    if (function.__module__ or "").startswith(_EMBEDDING_TOOLS):
        warn_unmetered(f"the tool {function.__name__!r}, which may ask for embeddings")


def warn_about_runner_setup(invocation: Any, *, agents_are_metered: bool) -> None:
    """Warn of each uncounted call that a `Runner`, its `App` or its `RunConfig` brings about."""
    config, compaction = invocation.run_config, invocation.events_compaction_config
    if invocation.live_request_queue is not None or (config and config.support_cfc):
        warn_unmetered("a live session")
    if compaction is not None:
        summarizer = compaction.summarizer  # With none, ADK uses the root agent's model.
        stages = map(metered_stage, models_of(summarizer).values())
        if not (agents_are_metered if summarizer is None else all(stages)):
            warn_unmetered("event compaction, unless its summarizer has a metered_model")
    if invocation.context_cache_config is not None:
        warn_unmetered("a context cache's creation, which Gemini bills apart")
    if "MongoDbMemoryService" in class_names(invocation.memory_service):
        warn_unmetered("MongoDbMemoryService, which asks for embeddings")
