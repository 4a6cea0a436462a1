"""Describes an agent tree's configuration as JSON data that is the same at every load.

A job digests this data to tell whether its saved work still applies, so any change to the output
makes existing jobs refuse to resume. The data leaves out code, secrets, transport settings, and
values that are generated or counted at run time.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import json
import re
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

from google.adk.models.base_llm import BaseLlm
from google.adk.workflow import BaseNode
from pydantic import BaseModel, TypeAdapter

from .._core.candidates import digest
from .metering.clients import models_held_by
from .seams.clients import client_arguments
from .seams.parts import adk_settings_of, derived_configuration_of

SAMPLING = (
    *("temperature", "top_p", "top_k", "seed", "stop", "frequency_penalty", "presence_penalty"),
    *("max_tokens", "max_completion_tokens", "reasoning_effort", "thinking"),
)
"""The settings that usually shape an answer. Older folders' digests depend on this very list."""
_SECRET = re.compile(
    r"(api|access|private).?key|secret|password|credential|token$|^auth($|_|orization)", re.I
)
# These apply only to Google's and LiteLLM's settings. A user's field of such a name is kept.
_TRANSPORT_SETTING = re.compile(
    r"client|connection|headers|http_options|retry_options|base_url|_path$"
)
_ACCOUNT_SETTING = re.compile(r"timeout|retries|^api_|project|location|region|metadata|^user$")


def declared(value: Any, ancestors: tuple[int, ...] = ()) -> object:
    """Return stable JSON data that describes `value`.

    An agent or a workflow's node is described by its name alone. `ancestors` has the ids of the
    objects that contain `value`, in order to break cycles.
    """
    if isinstance(value, Enum):
        return value.name
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return digest(value.hex())
    if isinstance(value, BaseNode) or id(value) in ancestors:
        return getattr(value, "name", None)
    if isinstance(value, type) or typing.get_origin(value):
        return _schema_of(value)
    if inspect.isroutine(value):
        return [value.__name__, value.__doc__, _parameters_of(value)]
    path = (*ancestors, id(value))
    if isinstance(value, Mapping):
        secrets = {k for k, v in value.items() if isinstance(v, str) and _SECRET.search(str(k))}
        return {str(k): declared(v, path) for k, v in value.items() if k not in secrets}
    if isinstance(value, list | tuple | set | frozenset):
        items = [declared(item, path) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=digest)
    if isinstance(value, BaseLlm):
        return declared(declared_model(value), path)
    if isinstance(value, functools.partial):
        return declared([value.func, value.args, value.keywords], path)
    settings = _settings_of(value)
    # An object with no settings, such as an open file, may be of another class at the next load.
    return None if settings is None else [type(value).__name__, declared(settings, path)]


def _settings_of(value: Any) -> dict[str, object] | None:
    """Return what an object was configured with, or `None` if that cannot be told."""
    if isinstance(value, BaseModel):
        return fields_of(value)
    if dataclasses.is_dataclass(value):
        return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value) if f.init}
    if (adk_settings := adk_settings_of(value)) is not None:
        return _without_volatile(adk_settings)
    return {"doc": value.__doc__, "call": value.__call__} if callable(value) else None


def derived_configurations(value: Any, ancestors: tuple[int, ...] = ()) -> Iterator[object]:
    """Describe the settings that `declared` misses, of each ADK tool or plugin in `value`."""
    if isinstance(value, BaseNode | BaseLlm | type) or id(value) in ancestors:
        return
    if configuration := derived_configuration_of(value):
        yield declared(configuration)
    inner = value if isinstance(value, Mapping | list | tuple) else adk_settings_of(value) or ()
    for item in inner.values() if isinstance(inner, Mapping) else inner:
        yield from derived_configurations(item, (*ancestors, id(value)))


def field_orders(schema: object) -> Iterator[list[str]]:
    """Yield the field names of each object in a `declared` schema. A digest ignores their order."""
    if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
        yield list(schema["properties"])
    items = [schema[key] for key in sorted(schema)] if isinstance(schema, dict) else schema
    for item in items if isinstance(items, list) else ():
        yield from field_orders(item)


def declared_model(model: object) -> list[object]:
    """Describe a model as its name, its settings and the models that it wraps.

    A plain name is described like a client that has no settings.
    """
    if not isinstance(model, BaseLlm):
        return [model, {}, []]
    # A user's class may count its calls in a field, so only its sampling fields are included.
    fields = {
        name: value
        for name, value in fields_of(model).items()
        if name in SAMPLING or any(_declared_by_google(model, name))
    }
    settings = _without_volatile(fields | client_arguments(model))
    kept = {k: v for k, v in settings.items() if k != "model" and not _ACCOUNT_SETTING.search(k)}
    return [model.model, kept, models_held_by(model)]


def fields_of(model: BaseModel) -> dict[str, object]:
    """Return the fields of a pydantic model that say how it was configured.

    Google's fields are left out while they have their defaults, so that a field added by a later
    ADK changes nothing. A user's fields are included only if they were set, since a default may be
    generated at each load or filled in by a run.
    """
    google_fields, user_fields = {}, dict(model.model_extra or {})
    for name, field in type(model).model_fields.items():
        by_google = _declared_by_google(model, name)
        if not any(by_google):
            user_fields |= {name: getattr(model, name)} if name in model.model_fields_set else {}
            continue
        default = field.default if by_google[0] else None
        if (value := getattr(model, name)) not in ([], {}, default):
            google_fields[name] = value
    not_secret = {name: value for name, value in user_fields.items() if not _SECRET.search(name)}
    return _without_volatile(google_fields) | not_secret


def _declared_by_google(model: BaseModel, field: str) -> list[bool]:
    """For each class that declares the field, most derived first, say whether it is Google's."""
    by_google = (cls for cls in type(model).__mro__ if field in inspect.get_annotations(cls))
    return [cls.__module__.startswith("google.") for cls in by_google]


def _without_volatile(settings: Mapping[str, object]) -> dict[str, object]:
    """Drop callbacks, links to parents, transport settings and secrets."""
    return {
        name: value
        for name, value in settings.items()
        if not name.endswith(("_callback", "parent_agent"))
        and not (_TRANSPORT_SETTING.search(name) or _SECRET.search(name))
    }


def _schema_of(kind: Any) -> object:
    """Return a type's JSON schema, or its name if it has none."""

    def sort_enum(schema: dict[str, Any]) -> dict[str, Any]:  # The choices may come from a set.
        is_enum = isinstance(schema.get("enum"), list)
        return schema | {"enum": sorted(schema["enum"], key=digest)} if is_enum else schema

    try:
        return json.loads(json.dumps(TypeAdapter(kind).json_schema()), object_hook=sort_enum)
    except Exception:  # such as ADK's `ToolContext`, which the model is not told of
        return getattr(kind, "__name__", None)


def _parameters_of(function: Any) -> list[object]:
    """Describe each parameter of a function by its name, its type and any scalar default."""
    parameters: Mapping[str, inspect.Parameter] = {}
    hints: dict[str, Any] = {}
    with suppress(Exception):  # a built-in, or a name that only a type checker can see
        parameters = inspect.signature(function).parameters
        hints = typing.get_type_hints(function, include_extras=True)
    described: list[object] = []
    for name, parameter in parameters.items():
        default = parameter.default if isinstance(parameter.default, str | int | float) else None
        described.append([name, declared(hints.get(name)), declared(default)])
    return described
