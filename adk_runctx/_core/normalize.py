"""Turns whatever a provider sent into values that are safe to store, print and encode.

Only `stage_name` raises: a stage comes from the caller, not from a provider.
"""

from __future__ import annotations

import enum
import operator
import re
import reprlib
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, TypeVar

T = TypeVar("T")

MAX_COUNT = 2**63 - 1
UNRECOGNIZED = "unrecognized"

Count = int | None
Counts = tuple[Count, Count, Count, Count, Count, Count]
"""Prompt, output, reasoning, cached, tool-use and total tokens."""

NO_COUNTS: Counts = (None, None, None, None, None, None)

_USAGE_FIELDS = (
    "prompt_token_count",
    "candidates_token_count",
    "thoughts_token_count",
    "cached_content_token_count",
    "tool_use_prompt_token_count",
    "total_token_count",
)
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


def token_counts(usage: object) -> Counts:
    """Read a usage report. One that holds nothing but zeros gives `NO_COUNTS` itself."""
    prompt, output, reasoning, cached, tool_use, total = (
        _count(usage, field) for field in _USAGE_FIELDS
    )
    counts = (prompt, output, reasoning, cached, tool_use, total or None)
    return counts if any(counts) else NO_COUNTS


def as_report(counts: Counts) -> object:
    """The inverse of `token_counts`."""
    return SimpleNamespace(**dict(zip(_USAGE_FIELDS, counts, strict=True)))


def _count(usage: object, field: str) -> Count:
    try:
        number = whole_number(usage[field] if isinstance(usage, Mapping) else getattr(usage, field))
    except Exception:
        return None
    return number if number is not None and 0 <= number <= MAX_COUNT else None


def _text(value: Any) -> str | None:
    """Return a str, or an enum's value, with any subclass and its overrides stripped off."""
    if issubclass(type(value), enum.Enum):
        value = attribute(value, "value")
    return str.__str__(value) if issubclass(type(value), str) else None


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
    return identifier(type(error).__name__)


def model_name(value: object) -> str | None:
    text = _text(value)
    if text is None or len(text) > _MAX_LINE or not text.isprintable() or not text.strip():
        return None
    return text


def stage_name(value: object) -> str:
    text = _text(value)
    if text is None or not _IDENTIFIER.fullmatch(text):
        raise ValueError(
            "a stage must be 1 to 64 letters, digits, '_', '.' or '-', such as 'reflection'; "
            f"got {reprlib.repr(value)}"
        )
    return text


def cancel_reason(value: object) -> str:
    """Return one printable line. A cancel must go through, so no reason is refused."""
    try:
        text = _text(value) or ("" if value is None else str(value))
    except Exception:
        text = ""
    printable = "".join(char if char.isprintable() else " " for char in text.strip()[:_MAX_LINE])
    return printable.strip() or "requested"


# The few strings that every call repeats, already normalized. A hit is one dict lookup, and
# events share one copy of each. A miss, or an unhashable key, goes through `remember`.
STAGES: dict[object, str] = {}
MODEL_NAMES: dict[object, str | None] = {}
IDENTIFIERS: dict[object, str | None] = {}


def remember(known: dict[object, T], normalizer: Callable[[object], T], value: object) -> T:
    answer = normalizer(value)
    if len(known) >= 1024:
        known.clear()
    # The key is the answer and not the value, so that no free text is kept.
    return known.setdefault(answer, answer)
