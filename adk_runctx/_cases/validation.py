"""Validates the user's JSON against ADK's models, and turns errors into one-line messages.

ADK silently ignores most unknown keys, so this module looks for them.

A key that looks like a misspelling is refused. Any other unknown key may be a note of the user's,
or belong to another version of ADK, so it only gets a warning.
"""

from __future__ import annotations

import difflib
import functools
import importlib.util
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from google.adk.evaluation.eval_metrics import BaseCriterion
from google.adk.models.registry import LLMRegistry
from pydantic import BaseModel, ValidationError
from pydantic.alias_generators import to_snake

from .._adk.seams.clients import model_name_patterns
from .._core.errors import BadInput
from . import input_log

M = TypeVar("M", bound=BaseModel)

# How similar to a real key an unknown one must be, from 0 to 1, to count as a misspelling.
_TYPO_SIMILARITY = 0.8
_TYPO_SIMILARITY_AMONG_CUSTOM_KEYS = 0.88
_COMMENT_PREFIXES = ("$", "_", "//", "#")


def validated(model: type[M], data: object, source: object, *, custom_keys: bool = False) -> M:
    """Parse JSON data as `model`, or raise `BadInput` that names `source`.

    With `custom_keys`, users are expected to add keys of their own, so those get no warning.
    """

    def check_keys(value: M) -> list[str]:
        """Raise for a misspelled key. Return the other unknown keys that deserve a warning."""
        unknown = dict(_unknown_keys(data, value, "", custom_keys))
        if typo := next(filter(unknown.get, unknown), None):
            raise BadInput(f"{source}: unknown key {typo!r}; did you mean {unknown[typo]!r}?")
        return [] if custom_keys else list(unknown)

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


@contextmanager
def as_bad_input(subject: str) -> Iterator[None]:
    """Turn whatever ADK or the user's code raises into a one-line `BadInput` about `subject`."""
    try:
        yield
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        causes = (error, error.__cause__)
        invalid = next((each for each in causes if isinstance(each, ValidationError)), None)
        problem = _describe_validation_error(invalid) if invalid else _unknown_model_advice(error)
        raise BadInput(f"{subject}: {problem or f'{type(error).__name__}: {error}'}") from error


def _describe_validation_error(error: ValidationError) -> str:
    """Describe the most relevant problem. A missing key is reported as a typo if it looks so."""
    # A union reports a problem for each of its members. The deepest is the one that was meant.
    problem = max(error.errors(), key=lambda each: len(each["loc"]))
    where = [str(step) for step in problem["loc"]]
    if problem["type"] == "missing" and isinstance(problem["input"], dict):
        for key in map(str, problem["input"]):
            if meant := _nearest_key(key, (where[-1], to_snake(where[-1])), _TYPO_SIMILARITY):
                return f"unknown key {'.'.join([*where[:-1], key])!r}; did you mean {meant!r}?"
    return f"{'.'.join(where) or 'top level'}: {problem['msg']}"


@functools.lru_cache
def _nearest_key(key: str, keys: tuple[str, ...], cutoff: float) -> str | None:
    """Return the one of `keys` that `key` misspells, if any. Lower case matches lower case."""
    same_case = [each for each in keys if each.islower()] if key.islower() else keys
    return next(iter(difflib.get_close_matches(key[:200], same_case, 1, cutoff)), None)


def _unknown_keys(
    data: object, value: object, where: str, custom_keys: bool
) -> Iterator[tuple[str, str | None]]:
    """Yield each unknown key's path, with the real key that it misspells or `None`.

    `data` is the JSON, and `value` is what pydantic parsed it into. Walking both together shows
    which model class each JSON object became.
    """
    if type(value) is BaseCriterion:  # It is checked later, as the type that its metric asks for.
        return
    if isinstance(data, list) and isinstance(value, list | tuple):
        data, value = dict(enumerate(data)), dict(enumerate(value))
    if isinstance(data, dict) and isinstance(value, dict):
        for key in filter(value.__contains__, data):
            yield from _unknown_keys(data[key], value[key], f"{where}{key}.", custom_keys)
    elif isinstance(data, dict) and isinstance(value, BaseModel):
        fields = _fields_by_key(type(value))
        for key, item in data.items():
            if key in fields:
                parsed = getattr(value, fields[key])
                yield from _unknown_keys(item, parsed, f"{where}{key}.", custom_keys)
            elif not key.startswith(_COMMENT_PREFIXES):
                # If `threshold` is also present, `thresholds` is probably custom and not a typo.
                used = set(map(fields.get, data)) if custom_keys else set()
                cutoff = _TYPO_SIMILARITY_AMONG_CUSTOM_KEYS if custom_keys else _TYPO_SIMILARITY
                choices = tuple(each for each in fields if fields[each] not in used)
                yield where + key, _nearest_key(key, choices, cutoff)


@functools.cache
def _fields_by_key(model: type[BaseModel]) -> dict[str, str]:
    """Map each JSON key that a model accepts, name or alias, to its field's name."""
    fields = model.model_fields.items()
    return {key: name for name, field in fields for key in (name, field.alias or name)}


_MODEL_NOT_FOUND = re.compile(r"Model (.*) not found\.")
_NEEDS_A_PACKAGE = re.compile(r"claude-|gpt-|o\d+-")
_END_OF_WORD = re.compile(r"[^A-Za-z_]")


def _unknown_model_advice(error: BaseException) -> str | None:
    """If `error` is ADK's "model not found", return a message that suggests a correction.

    Return `None` for any other error, and where ADK's own advice to install a package is right.
    """
    if not (match := _MODEL_NOT_FOUND.match(str(error))):
        return None
    name = match[1]
    if _NEEDS_A_PACKAGE.match(name) or ("/" in name and not importlib.util.find_spec("litellm")):
        return None
    if meant := _nearest_model_name(name):
        return f"Model {name} not found; did you mean {meant!r}?"
    return (
        f"Model {name} not found; a name looks like 'gemini-3.5-flash' or, with LiteLLM, "
        "like 'openai/gpt-4o'"
    )


def _nearest_model_name(name: str) -> str | None:
    """Correct the first word of a model's name, which is what ADK's registry matches on."""
    name = name.strip()
    word: str = _END_OF_WORD.split(name)[0]
    known: set[str] = {_END_OF_WORD.split(pattern)[0] for pattern in model_name_patterns()}
    for close in difflib.get_close_matches(word.lower()[:200], known):
        with suppress(ValueError):
            LLMRegistry.resolve(candidate := close + name.removeprefix(word))
            return candidate
    return None
