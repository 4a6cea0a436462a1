"""Turns whatever a provider sent into values that are safe to store, print and encode.

Only `stage_name` raises: a stage comes from the caller, not from a provider.
"""

import enum
import operator
import re
import reprlib
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

MAX_COUNT = 2**63 - 1
UNRECOGNIZED = "unrecognized"

_IDENTIFIER = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")
_MAX_LINE = 256


def attribute(source: object, name: str) -> Any:
    """Return the attribute, or None if it is missing or raises."""
    try:
        return getattr(source, name)
    except Exception:
        return None


def whole_number(value: Any) -> int | None:
    """Return `value` as a plain int if it is a whole number and not a bool."""
    try:
        if isinstance(value, bool):
            return None
        if isinstance(value, float):
            return int(value) if value.is_integer() else None
        return int.__index__(operator.index(value))
    except Exception:
        return None


def _text(value: Any) -> str | None:
    """Return a str, or an enum's value, with any subclass and its overrides stripped off."""
    if issubclass(type(value), str):
        return str.__str__(value)
    return _text(attribute(value, "value")) if issubclass(type(value), enum.Enum) else None


def identifier(value: Any) -> str | None:
    """Normalize an error code, an error type or a finish reason.

    Free text is replaced, not cut short: the start of a message could still quote a prompt.
    """
    if value is None:
        return None
    text = _text(value)
    if text is None:
        is_enum = issubclass(type(value), enum.Enum)
        number = whole_number(attribute(value, "value") if is_enum else value)
        return str(number) if number is not None and abs(number) <= MAX_COUNT else UNRECOGNIZED
    if not text:
        return None
    return text if _IDENTIFIER.fullmatch(text) else UNRECOGNIZED


def error_code_of(error: BaseException) -> str | None:
    """Return the first usable code that a raised error carries."""
    codes = [identifier(attribute(error, name)) for name in ("error_code", "status_code", "code")]
    fallback = UNRECOGNIZED if UNRECOGNIZED in codes else None
    return next((code for code in codes if code not in (None, UNRECOGNIZED)), fallback)


def error_type_of(error: BaseException) -> str | None:
    """Return the name of the error's class, as an identifier."""
    return identifier(type(error).__name__)


def model_name(value: object) -> str | None:
    """Return a model's name or version, or `None` unless it is one short printable line."""
    text = None if value is None else _text(value)
    if text is None or len(text) > _MAX_LINE or not text.isprintable() or not text.strip():
        return None
    return text


def stage_name(value: object) -> str:
    """Return a stage's name, or raise a `ValueError` unless it is a short identifier."""
    text = _text(value)
    if text is None or not _IDENTIFIER.fullmatch(text):
        raise ValueError(
            "a stage must be 1 to 64 letters, digits, '_', '.' or '-', such as 'reflection'; "
            f"got {reprlib.repr(value)}"
        )
    return text


def cancel_reason(value: object) -> str:
    """Return the reason as one printable line. This never raises, as a cancel must not fail."""
    try:
        text = _text(value) or ("" if value is None else str(value))
    except Exception:
        text = ""
    printable = "".join(char if char.isprintable() else " " for char in text.strip()[:_MAX_LINE])
    return printable.strip() or "requested"


class Vocabulary(dict[object, T]):
    """A cache of normalized values: `vocabulary[value]` is `normalize(value)`.

    A run repeats a few names in every call. This checks each name once, and lets the run's events
    share one copy of it. Looking up a value that cannot be hashed raises.
    """

    def __init__(self, normalize: Callable[[object], T]) -> None:
        self._normalize = normalize

    def __missing__(self, value: object) -> T:
        # Keyed by the result and not by the value, so that no free text is kept.
        normalized = self._normalize(value)
        return self.setdefault(normalized, normalized)


def class_names(value: object) -> frozenset[str]:
    """Return the names of `value`'s class and its bases, to test for a class with no import."""
    return frozenset(base.__name__ for base in type(value).__mro__)
