"""Validates JSON as one of ADK's models, without letting a misspelled key pass."""

from __future__ import annotations

import difflib
import functools
import json
import types
import typing
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ..._jobs.reading import BadInput

M = TypeVar("M", bound=BaseModel)


def suggestion(word: str, choices: Iterable[str]) -> str:
    choices = sorted(choices)
    if close := difflib.get_close_matches(word[:200], choices, n=1):
        return f"did you mean {close[0]!r}?"
    return f"expected one of: {', '.join(choices[:20])}" if choices else "there are none"


def validated(model: type[M], data: Any, path: Path) -> M:
    try:
        return model.model_validate_json(json.dumps(data))  # as JSON, which is how ADK reads it
    except ValidationError as error:
        raise BadInput(f"{path}: {first_problem(error)}") from error


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Turn whatever ADK or the user's code raises into one line about `subject`."""
    try:
        yield
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        invalid = next(
            (e for e in (error, error.__cause__) if isinstance(e, ValidationError)), None
        )
        problem = first_problem(invalid) if invalid else f"{type(error).__name__}: {error}"
        raise BadInput(f"{subject}: {problem}") from error


def first_problem(error: ValidationError) -> str:
    # A union reports a problem for each of its members. The deepest is the one that was meant.
    problem = max(error.errors(), key=lambda each: len(each["loc"]))
    return f"{'.'.join(map(str, problem['loc'])) or 'top level'}: {problem['msg']}"


def reject_unknown_keys(
    data: Any, expected: list[Any], path: Path, where: str = "", *, likeness: float = 0
) -> None:
    """Raise for a key that none of the `expected` types has. Most of ADK's models ignore them.

    Where users may add keys of their own, `likeness` is how near a real key counts as a typo.
    """
    if not isinstance(data, list | dict):
        return
    options = [option for annotation in expected for option in _members(annotation)]
    if any(option in (Any, dict, list, object) for option in options):
        return
    if isinstance(data, list):
        items = [typing.get_args(o)[0] for o in options if typing.get_origin(o) is list]
        for index, item in enumerate(data):
            reject_unknown_keys(item, items, path, f"{where}{index}.", likeness=likeness)
    else:
        values = [typing.get_args(o)[1] for o in options if typing.get_origin(o) is dict]
        fields = _fields(*filter(_is_model, options))
        for key, value in data.items():
            unknown = not values and key not in fields
            if unknown and difflib.get_close_matches(key[:200], fields, cutoff=likeness):
                # Suggest a name in the style that the key was written in.
                names = [name for name in fields if name.islower()] if key.islower() else fields
                raise BadInput(f"{path}: unknown key {where + key!r}; {suggestion(key, names)}")
            reject_unknown_keys(
                value, values + fields.get(key, []), path, f"{where}{key}.", likeness=likeness
            )


def _is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _members(annotation: Any) -> list[Any]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _members(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [member for argument in arguments for member in _members(argument)]
    # A model that allows extra keys, such as a criterion, is later read as a subclass.
    if _is_model(annotation) and annotation.model_config.get("extra") == "allow":
        return [annotation, *(m for cls in annotation.__subclasses__() for m in _members(cls))]
    return [annotation]


@functools.cache
def _fields(*models: type[BaseModel]) -> dict[str, list[Any]]:
    fields: dict[str, list[Any]] = {}
    for model in models:
        for name, field in model.model_fields.items():
            for spelling in {name, field.alias or name}:
                fields.setdefault(spelling, []).append(field.annotation)
    return fields
