"""Validates JSON as one of ADK's models, and looks for keys that ADK would pass over in silence.

A key that looks like a misspelling is refused. Any other unknown key may be a note of the user's,
or belong to another version of ADK, so it only gets a warning.
"""

from __future__ import annotations

import difflib
import functools
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from google.adk.evaluation.eval_metrics import BaseCriterion
from pydantic import BaseModel, ValidationError
from pydantic.alias_generators import to_snake

from .._core.errors import BadInput
from . import input_log
from .model_names import advice_on_an_unknown_model

M = TypeVar("M", bound=BaseModel)

# How much like a real key an unknown one must be, from 0 to 1, to count as a misspelling.
_LIKENESS = 0.8
_LIKENESS_AMONG_OWN_KEYS = 0.88
_COMMENT_MARKS = ("$", "_", "//", "#")


def validated(model: type[M], data: object, source: object, *, has_own_keys: bool = False) -> M:
    """With `has_own_keys`, users are expected to add keys, and only a misspelling is mentioned."""

    def check_keys(value: M) -> list[str]:
        unknown = dict(_unknown_keys(data, value, "", has_own_keys))
        if typo := next(filter(unknown.get, unknown), None):
            raise BadInput(f"{source}: unknown key {typo!r}; did you mean {unknown[typo]!r}?")
        return [] if has_own_keys else list(unknown)

    text = json.dumps(data)  # as JSON, which is how ADK reads it
    with as_bad_input(str(source)):
        try:
            value = model.model_validate_json(text)
        except ValidationError:
            # If an unknown key is all that is wrong, we can say which one was meant.
            check_keys(model.model_validate_json(text, extra="ignore"))
            raise
    for key in check_keys(value):
        input_log.warning(f"{source}: ADK ignores the unknown key {key!r}")
    return value


def suggestion(word: str, choices: Iterable[str]) -> str:
    choices = sorted(choices)
    if close := difflib.get_close_matches(word[:200], choices, n=1):
        return f"did you mean {close[0]!r}?"
    return f"expected one of: {', '.join(choices[:20])}" if choices else "there are none"


@contextmanager
def as_bad_input(subject: str) -> Iterator[None]:
    """Turn whatever ADK or the user's code raises into one line about `subject`."""
    try:
        yield
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        invalid = next(
            (e for e in (error, error.__cause__) if isinstance(e, ValidationError)), None
        )
        problem = first_problem(invalid) if invalid else advice_on_an_unknown_model(error)
        raise BadInput(f"{subject}: {problem or f'{type(error).__name__}: {error}'}") from error


def first_problem(error: ValidationError) -> str:
    # A union reports a problem for each of its members. The deepest is the one that was meant.
    problem = max(error.errors(), key=lambda each: len(each["loc"]))
    where = [str(step) for step in problem["loc"]]
    if problem["type"] == "missing" and isinstance(problem["input"], dict):
        for key in map(str, problem["input"]):
            if meant := _nearest(key, (where[-1], to_snake(where[-1])), _LIKENESS):
                return f"unknown key {'.'.join([*where[:-1], key])!r}; did you mean {meant!r}?"
    return f"{'.'.join(where) or 'top level'}: {problem['msg']}"


@functools.lru_cache
def _nearest(key: str, keys: tuple[str, ...], likeness: float) -> str | None:
    in_its_style = [each for each in keys if each.islower()] if key.islower() else keys
    return next(iter(difflib.get_close_matches(key[:200], in_its_style, 1, likeness)), None)


def _unknown_keys(
    data: object, value: object, where: str, has_own_keys: bool
) -> Iterator[tuple[str, str | None]]:
    """Yield each one's path, and the key that it is a misspelling of, if any.

    This walks the JSON beside what pydantic made of it, which has the class that each part got.
    """
    if type(value) is BaseCriterion:  # It is checked later, as the type that its metric asks for.
        return
    if isinstance(data, list) and isinstance(value, list | tuple):
        data, value = dict(enumerate(data)), dict(enumerate(value))
    if isinstance(data, dict) and isinstance(value, dict):
        for key in filter(value.__contains__, data):
            yield from _unknown_keys(data[key], value[key], f"{where}{key}.", has_own_keys)
    elif isinstance(data, dict) and isinstance(value, BaseModel):
        fields = _fields_by_key(type(value))
        for key, item in data.items():
            if key in fields:
                made = getattr(value, fields[key])
                yield from _unknown_keys(item, made, f"{where}{key}.", has_own_keys)
            elif not key.startswith(_COMMENT_MARKS):
                # Among a user's own keys, `thresholds` beside `threshold` may well be one.
                used = set(map(fields.get, data)) if has_own_keys else set()
                likeness = _LIKENESS_AMONG_OWN_KEYS if has_own_keys else _LIKENESS
                choices = tuple(each for each in fields if fields[each] not in used)
                yield where + key, _nearest(key, choices, likeness)


@functools.cache
def _fields_by_key(model: type[BaseModel]) -> dict[str, str]:
    fields = model.model_fields.items()
    return {key: name for name, field in fields for key in (name, field.alias or name)}
