"""Checks on what a caller passes. Bad values raise; a provider's never do (see `normalize`)."""

from __future__ import annotations

import math
import reprlib

from .normalize import whole_number


def limit(name: str, value: object) -> int | None:
    """Return `value` as a limit on calls or tokens."""
    if value is None:
        return None
    number = whole_number(value)
    if number is None or number < 0:
        raise ValueError(
            f"{name} must be a whole number from 0 up, or None for no limit; "
            f"got {reprlib.repr(value)}"
        )
    return number


def count(name: str, value: object, *, at_least: int) -> int:
    number = whole_number(value)
    if number is None or number < at_least:
        raise ValueError(
            f"{name} must be a whole number from {at_least} up; got {reprlib.repr(value)}"
        )
    return number


def seconds(name: str, value: object) -> float | None:
    """Return `value` as a duration."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= math.inf:
        raise ValueError(
            f"{name} must be a number of seconds from 0 up, or None; got {reprlib.repr(value)}"
        )
    return float(value)
