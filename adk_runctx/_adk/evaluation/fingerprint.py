"""Digests of what a score depends on, so that saved scores are not mixed with other ones."""

from __future__ import annotations

import hashlib
import json
from typing import Any

from ..metering.samplers import local_evals_in
from ..seams.evaluation import local_eval_config, local_eval_set

# ADK makes these up afresh each time that it reads an eval file of the older form.
_MADE_UP = {
    "creation_timestamp": True,
    "conversation": {"__all__": {"invocation_id", "creation_timestamp"}},
}
# These change how fast a score comes, and not what it is.
_SPEED_SETTINGS = {"parallelism", "parallelism_limit", "parallelismLimit"}


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def cases_digest(sampler: Any, example_set: str) -> str:
    """Of a set's ids, in order, since GEPA numbers them; and of a `LocalEvalSampler`'s cases."""
    is_train = example_set == "train"
    ids = sampler.get_train_example_ids() if is_train else sampler.get_validation_example_ids()
    wanted = set(ids)
    cases = {
        case.eval_id: settings_of(case, exclude=_MADE_UP)
        for local in local_evals_in(sampler)
        for case in local_eval_set(local, example_set).eval_cases
        if case.eval_id in wanted
    }
    return digest([list(map(str, ids)), cases])


def content_digest(case: Any) -> str:
    """Of one eval case, whatever its id."""
    return digest(settings_of(case, exclude=_MADE_UP | {"eval_id": True}))


def criteria_digest(sampler: object) -> str:
    """Of a `LocalEvalSampler`'s metrics and simulated user. Another sampler's cannot be seen."""
    configs = map(local_eval_config, local_evals_in(sampler))
    return digest([criterion_settings(config) for config in configs])


def criterion_settings(config: Any) -> Any:
    """Return all in a criterion, or in a whole eval config, that can change a score."""
    return _without_speed_settings(settings_of(config))


def settings_of(model: Any, **options: Any) -> Any:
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
