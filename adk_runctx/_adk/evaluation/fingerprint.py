"""Digests of what a score depends on, so that saved scores are not mixed with other ones."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel

from ..._core.candidates import digest
from ..metering.samplers import AnySampler, ids_in, local_evals_in
from ..seams.evaluation import local_eval_config, local_eval_set

# ADK makes these up afresh each time that it reads an eval file of the older form.
_MADE_UP = {
    "creation_timestamp": True,
    "conversation": {"__all__": {"invocation_id", "creation_timestamp"}},
}
_MADE_UP_FOR_EVENTS = {"session_input": {"events": {"__all__": {"id", "timestamp"}}}}
# These change how fast a score comes, and not what it is.
_SPEED_SETTINGS = {"parallelism", "parallelism_limit", "parallelismLimit"}


def cases_digest(sampler: AnySampler, example_set: str, *, with_event_ids: bool = False) -> str:
    """Of a set's ids, in order, since GEPA numbers them; and of a `LocalEvalSampler`'s cases.

    An older folder's digest was made `with_event_ids`.
    """
    ids = ids_in(sampler, example_set)
    wanted, made_up = set(ids), _MADE_UP if with_event_ids else _MADE_UP | _MADE_UP_FOR_EVENTS
    cases = {
        case.eval_id: settings_of(case, exclude=made_up)
        for local in local_evals_in(sampler)
        for case in local_eval_set(local, example_set).eval_cases
        if case.eval_id in wanted
    }
    return digest([list(map(str, ids)), cases])


def content_digest(case: BaseModel) -> str:
    """Of one eval case, whatever its id."""
    return digest(settings_of(case, exclude=_MADE_UP | _MADE_UP_FOR_EVENTS | {"eval_id": True}))


def criteria_digest(sampler: object) -> str:
    """Of a `LocalEvalSampler`'s metrics and simulated user. Another sampler's cannot be seen."""
    configs = map(local_eval_config, local_evals_in(sampler))
    return digest([criterion_settings(config) for config in configs])


def criterion_settings(config: BaseModel) -> Any:
    """Return all in a criterion, or in a whole eval config, that can change a score."""
    return _without_speed_settings(settings_of(config))


def settings_of(model: BaseModel, **options: Any) -> Any:
    """Defaults are left out, so that a field that a later ADK adds changes no digest."""
    return model.model_dump(
        mode="json", exclude_defaults=True, warnings=False, fallback=_class_name, **options
    )


def _class_name(value: object) -> str:
    """For what JSON cannot hold. Its `repr` could hold an address, which changes with each run."""
    return getattr(value, "__name__", type(value).__name__)


def _without_speed_settings(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    kept = {k: _without_speed_settings(v) for k, v in value.items() if k not in _SPEED_SETTINGS}
    return {key: item for key, item in kept.items() if item != {}}
