"""The private names that are needed to give one sampler its own metrics and judge."""

import copy
from typing import Any

from .lookup import require_attribute


def copy_of_registry(registry: Any) -> Any:
    """Copy a metric registry, so that what is added to it reaches no other sampler."""
    clone = copy.copy(registry)
    clone._registry = dict(require_attribute(registry, "_registry"))
    return clone


def registry_of(sampler: object) -> Any:
    return require_attribute(sampler, "_metric_evaluator_registry")


def set_registry(sampler: Any, registry: object) -> None:
    registry_of(sampler)
    sampler._metric_evaluator_registry = registry


def set_client_arguments(lite_llm: Any, arguments: dict[str, Any]) -> None:
    """Replace the keywords that a `LiteLlm` adds to each request."""
    lite_llm._additional_args = arguments
