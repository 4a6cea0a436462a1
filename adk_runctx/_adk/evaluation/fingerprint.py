"""Digests of what a score depends on, so that saved scores are not mixed with other ones."""

from typing import Any

from pydantic import BaseModel

from ..._core.candidates import digest
from ..metering.samplers import AnySampler, ids_in, local_eval_cases, local_evals_in
from ..seams.evaluation import local_eval_config
from .turn_data import turn_data_of

# ADK generates new values for these fields each time that it reads an eval file of the older form.
_GENERATED_FIELDS = {
    "creation_timestamp": True,
    "conversation": {"__all__": {"invocation_id", "creation_timestamp"}},
}
_GENERATED_EVENT_FIELDS = {"session_input": {"events": {"__all__": {"id", "timestamp"}}}}
_NOT_EXPECTED = {
    **dict.fromkeys(("eval_id", "creation_timestamp", "session_input"), True),
    "conversation": {"__all__": {"invocation_id", "creation_timestamp", "user_content"}},
}
# These change how fast a score comes, and not what it is.
_SPEED_SETTINGS = {"parallelism", "parallelism_limit", "parallelismLimit"}


def cases_digest(sampler: AnySampler, example_set: str, *, with_event_ids: bool = False) -> str:
    """Digest a set's ids and, for a `LocalEvalSampler`, the contents of its cases.

    The order of the ids counts, since GEPA numbers them. An older folder's digest was made
    `with_event_ids`.
    """
    ids = ids_in(sampler, example_set)
    ignored = _GENERATED_FIELDS if with_event_ids else _GENERATED_FIELDS | _GENERATED_EVENT_FIELDS
    found = local_eval_cases(sampler, example_set, ids)
    configs = map(local_eval_config, local_evals_in(sampler))
    with_rows = any(getattr(config, "reads_rows", False) for config in configs)
    cases = {case.eval_id: _with_turn_data(case, ignored, with_rows=with_rows) for case in found}
    return digest([list(map(str, ids)), cases])


def content_digest(case: BaseModel) -> str:
    """Digest the contents of one eval case, without its id."""
    ignored = _GENERATED_FIELDS | _GENERATED_EVENT_FIELDS | {"eval_id": True}
    return digest(settings_of(case, exclude=ignored))[:12]


def input_of(case: Any) -> list[Any]:
    """Return all that the agent is given in an `EvalCase`, starting with the parts of each turn.

    Stored records hold digests of this, so it must never change.
    """
    turns = [_parts_of(turn.user_content) for turn in case.conversation or ()]
    scenario = case.conversation_scenario and settings_of(case.conversation_scenario)
    session = case.session_input
    state = settings_of(session, include={"state"}) if session else {}
    events = (session and session.events) or ()
    history = [[event.author == "user", _parts_of(event.content)] for event in events]
    return [turns, scenario, state, history]


def expectation_digest(case: BaseModel) -> str:
    """Digest all that an `EvalCase` expects of the agent."""
    return digest(_with_turn_data(case, _NOT_EXPECTED))


def _with_turn_data(case: Any, exclude: object, *, with_rows: bool = False) -> Any:
    """Dump a case. What its turns carry is added only where it is set, so other digests stay."""
    dumped = settings_of(case, exclude=exclude)
    for index, data in enumerate(map(turn_data_of, case.conversation or ())):
        carried = [data.any_of, data.has_tool_names_only, data.row if with_rows else {}]
        if any(carried):
            dumped["conversation"][index]["turn_data"] = carried
    return dumped


def _parts_of(content: Any) -> list[Any]:
    return list(map(_part_as_data, getattr(content, "parts", None) or ()))


def _part_as_data(part: Any) -> Any:
    """A dump looks at each of a part's many fields, which is slow and needless for a plain text."""
    is_plain = part.model_fields_set == {"text"} and isinstance(part.text, str)
    return {"text": part.text} if is_plain else settings_of(part)


def id_key(case_id: str) -> str:
    return f"id:{case_id}"


def criteria_digest(sampler: object) -> str:
    """Digest a `LocalEvalSampler`'s metrics and simulated user. Other samplers show neither."""
    configs = map(local_eval_config, local_evals_in(sampler))
    return digest([criterion_settings(config) for config in configs])


def criterion_settings(config: BaseModel) -> Any:
    """Return the settings of a criterion, or of a whole eval config, that can change a score."""
    return _without_speed_settings(settings_of(config))


def settings_of(model: BaseModel, **options: Any) -> Any:
    """Dump a model as JSON data. Defaults are left out, so a new ADK field changes no digest."""
    return model.model_dump(
        mode="json", exclude_defaults=True, warnings=False, fallback=_class_name, **options
    )


def _class_name(value: object) -> str:
    """Name a value that JSON cannot hold. Its `repr` could hold an address, which would vary."""
    return getattr(value, "__name__", type(value).__name__)


def _without_speed_settings(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    kept = {k: _without_speed_settings(v) for k, v in value.items() if k not in _SPEED_SETTINGS}
    return {key: item for key, item in kept.items() if item != {}}
