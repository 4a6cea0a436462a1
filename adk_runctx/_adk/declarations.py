"""Turns what an agent tree declares into JSON data that is the same at every load.

It leaves out code, secrets, how a request travels, and whatever is made up or counted at run time.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import json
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
_SECRET = re.compile(
    r"(api|access|private).?key|secret|password|credential|token$|^auth($|_|orization)", re.I
)
# Of Google's settings and LiteLLM's. A user's field of such a name may mean anything.
_HOW_IT_TRAVELS = re.compile(
    r"client|connection|headers|http_options|retry_options|base_url|_path$"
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
    if isinstance(value, functools.partial):
        return declared([value.func, value.args, value.keywords], inside)
    if isinstance(value, BaseModel):
        settings = fields_of(value)
    elif dataclasses.is_dataclass(value):
        settings = {
            f.name: getattr(value, f.name, None) for f in dataclasses.fields(value) if f.init
        }
    elif (of_adks := settings_of_adks(value)) is not None:
        settings = _data(of_adks)
    elif callable(value):
        settings = {"doc": value.__doc__, "call": value.__call__}
    else:  # such as an open file, which may be of another class at the next load
        return None
    return [type(value).__name__, declared(settings, inside)]


def declared_model(model: object) -> list[object]:
    """A model's name is declared like a client that has only that name."""
    if not isinstance(model, BaseLlm):
        return [model, {}, []]
    # A user's class may count its calls in a field, so of its fields only the usual ones count.
    fields = {
        n: v for n, v in fields_of(model).items() if n in SAMPLING or any(_owners_of(model, n))
    }
    settings = _data(fields | client_arguments(model))
    kept = {
        n: v for n, v in settings.items() if n != "model" and not _OF_A_MODELS_ACCOUNT.search(n)
    }
    return [model.model, kept, models_held_by(model)]


def fields_of(model: BaseModel) -> dict[str, object]:
    """Google's defaults are left out, so that a field that a later ADK adds changes nothing."""
    googles, users = {}, dict(model.model_extra or {})
    for name, field in type(model).model_fields.items():
        owners = _owners_of(model, name)
        # A user's field that was never set may be made up at each load, or be filled by a run.
        if not any(owners):
            users |= {name: getattr(model, name)} if name in model.model_fields_set else {}
        elif (value := getattr(model, name)) not in ([], {}, field.default if owners[0] else None):
            googles[name] = value
    return _data(googles) | {name: v for name, v in users.items() if not _SECRET.search(name)}


def _owners_of(model: BaseModel, field: str) -> list[bool]:
    """For each class that declares the field, the latest first, say whether it is Google's."""
    owners = (cls for cls in type(model).__mro__ if field in inspect.get_annotations(cls))
    return [cls.__module__.startswith("google.") for cls in owners]


def _data(settings: Mapping[str, object]) -> dict[str, object]:
    return {
        name: value
        for name, value in settings.items()
        if not (
            name.endswith(("_callback", "parent_agent"))
            or _HOW_IT_TRAVELS.search(name)
            or _SECRET.search(name)
        )
    }


def _schema_of(kind: Any) -> object:
    def in_order(schema: dict[str, Any]) -> dict[str, Any]:  # The choices may come from a set.
        is_a_choice = isinstance(schema.get("enum"), list)
        return schema | {"enum": sorted(schema["enum"], key=digest)} if is_a_choice else schema

    try:
        return json.loads(json.dumps(TypeAdapter(kind).json_schema()), object_hook=in_order)
    except Exception:  # such as ADK's `ToolContext`, which the model is not told of
        return getattr(kind, "__name__", None)


def _parameters_of(function: Any) -> list[object]:
    parameters: Mapping[str, inspect.Parameter] = {}
    hints: dict[str, Any] = {}
    with suppress(Exception):  # a built-in, or a name that only a type checker can see
        parameters = inspect.signature(function).parameters
        hints = typing.get_type_hints(function, include_extras=True)
    defaults = {
        n: p.default for n, p in parameters.items() if isinstance(p.default, str | int | float)
    }
    return [[name, declared(hints.get(name)), declared(defaults.get(name))] for name in parameters]
