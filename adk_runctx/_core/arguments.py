"""Checks of the arguments that callers pass. Each returns the value, or raises a `ValueError`."""

import math
import reprlib
from typing import TypeGuard

from .normalize import whole_number


def limit(name: str, value: object) -> int | None:
    """Check a limit on calls or tokens. `None` means no limit."""
    if value is None:
        return None
    number = whole_number(value)
    if number is None or number < 0:
        raise ValueError(
            f"{name} must be a whole number from 0 up, or None for no limit; "
            f"got {reprlib.repr(value)}"
        )
    return number


def hard_flag(hard: object, max_total_tokens: object) -> bool:
    """Check the `hard` flag, which needs a token limit."""
    if not isinstance(hard, bool):
        raise ValueError(f"hard must be True or False; got {reprlib.repr(hard)}")
    if hard and max_total_tokens is None:
        raise ValueError("a hard budget needs max_total_tokens, which it makes a ceiling")
    return hard


def count(name: str, value: object, *, at_least: int) -> int:
    """Check a whole number that has a minimum."""
    number = whole_number(value)
    if number is None or number < at_least:
        raise ValueError(
            f"{name} must be a whole number from {at_least} up; got {reprlib.repr(value)}"
        )
    return number


def seconds(name: str, value: object) -> float | None:
    """Check a duration that may be 0 or `None`."""
    if value is None:
        return None
    if not _is_a_duration(value):
        raise ValueError(
            f"{name} must be a number of seconds from 0 up, or None; got {reprlib.repr(value)}"
        )
    return float(value)


def positive_seconds(name: str, value: object) -> float:
    """Check a duration that must be above 0."""
    if not _is_a_duration(value) or value == 0:
        raise ValueError(f"{name} must be a number of seconds above 0; got {value!r}")
    return float(value)


def _is_a_duration(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= math.inf
