"""Turns what an agent tree declares into JSON data that is the same at every load.

It leaves out code, secrets, how a request travels, and whatever is made up or counted at run time.
"""

from __future__ import annotations

import inspect
import re
import typing
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

from google.adk.models.base_llm import BaseLlm
from google.adk.workflow import BaseNode
from pydantic import BaseModel, TypeAdapter

from .._core.candidates import digest
from .metering.clients import models_held_by
from .seams.clients import client_arguments
from .seams.parts import settings_of_adks

SAMPLING = (
    *("temperature", "top_p", "top_k", "seed", "stop", "frequency_penalty", "presence_penalty"),
    *("max_tokens", "max_completion_tokens", "reasoning_effort", "thinking"),
)
"""The settings that usually shape an answer. Older folders' digests depend on this very list."""
_SECRET = re.compile(r"api.?key|(access|private).key|secret|password|credential|token$|^auth", re.I)
_NOT_DATA = re.compile(
    r"_callback$|^parent_agent$|client|connection|headers|http_options|retry_options|base_url|_path$"
)
_OF_A_MODELS_ACCOUNT = re.compile(r"timeout|retries|^api_|project|location|region|metadata|^user$")


def declared(value: Any, around: tuple[int, ...] = ()) -> object:
    """An agent or a workflow's node is only named. `around` has the ids of what holds `value`."""
    if isinstance(value, Enum):
        return value.name
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return digest(value.hex())
    if isinstance(value, BaseNode) or id(value) in around:
        return getattr(value, "name", None)
    if isinstance(value, type) or typing.get_origin(value):
        return _schema_of(value)
    if inspect.isroutine(value):
        return [value.__name__, value.__doc__, _parameters_of(value)]
    inside = (*around, id(value))
    if isinstance(value, Mapping):
        secrets = {k for k, v in value.items() if isinstance(v, str) and _SECRET.search(str(k))}
        return {str(k): declared(v, inside) for k, v in value.items() if k not in secrets}
    if isinstance(value, list | tuple | set | frozenset):
        items = [declared(item, inside) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=digest)
    if isinstance(value, BaseLlm):
        return declared(declared_model(value), inside)
    settings = fields_of(value) if isinstance(value, BaseModel) else settings_of_adks(value)
    # Any other object, such as an open file, may be of another class at the next load.
    return None if settings is None else [type(value).__name__, declared(_data(settings), inside)]


def declared_model(model: object) -> list[object]:
    """A model's name is declared like a client that has only that name."""
    if not isinstance(model, BaseLlm):
        return [model, {}, []]
    # A user's class may count its calls in a field, so of its fields only the usual ones count.
    fields = {n: v for n, v in fields_of(model).items() if n in SAMPLING or _is_googles(model, n)}
    settings = _data(fields | client_arguments(model))
    kept = {
        n: v for n, v in settings.items() if n != "model" and not _OF_A_MODELS_ACCOUNT.search(n)
    }
    return [model.model, kept, models_held_by(model)]


def fields_of(model: BaseModel) -> dict[str, object]:
    """Google's defaults are left out, so that a field that a later ADK adds changes nothing."""
    fields = dict(model.model_extra or {})
    for name, field in type(model).model_fields.items():
        # A field that was never set may have been filled by a factory, or by a run.
        is_set = name in model.model_fields_set or name in ("tools", "sub_agents")
        if is_set or field.default_factory is None:
            value = getattr(model, name) if is_set else field.default
            if not (_is_googles(model, name) and value in (field.default, [], {})):
                fields[name] = value
    return _data(fields)


def _is_googles(model: BaseModel, field: str) -> bool:
    owners = (cls for cls in type(model).__mro__ if field in inspect.get_annotations(cls))
    return next(owners, object).__module__.startswith("google.")


def _data(settings: Mapping[str, object]) -> dict[str, object]:
    return {n: v for n, v in settings.items() if not (_NOT_DATA.search(n) or _SECRET.search(n))}


def _schema_of(kind: Any) -> object:
    try:
        return TypeAdapter(kind).json_schema()
    except Exception:  # such as ADK's `ToolContext`, which the model is not told of
        return getattr(kind, "__name__", None)


def _parameters_of(function: Any) -> list[object]:
    hints: dict[str, Any] = {}
    with suppress(Exception):  # a name that only a type checker can see
        hints = typing.get_type_hints(function, include_extras=True)
    return [
        [
            name,
            declared(hints.get(name)),
            each.default if type(each.default) in (str, int) else None,
        ]
        for name, each in inspect.signature(function).parameters.items()
    ]
