"""Recognizes a tool's result that reports an error. Tools have no standard way to do that."""

import re
from contextlib import suppress

_ERROR_TEXT = re.compile(
    r"\W*(an? (unexpected )?)?"
    r"((?-i:\w*(Error|Exception))|error|exception|traceback|fail(ed|ure)|could not|unable to"
    r"|http\W*[45]\d\d)\b",
    re.IGNORECASE,
)
_ERROR_KEYS = (
    "error",
    "errors",
    "error_message",
    "error_details",
    "errorMessage",
    "isError",
    "is_error",
)
_ERROR_STATUSES = ("error", "failed", "failure")
_OUTAGE_TEXT = re.compile(
    r"\b(429|50[234])\b|connection ?(error|refused|reset|lost|closed|failed)|timed? ?out"
    r"|rate.?limit|(service|server|temporarily) (is )?(unavailable|down)|unreachable|bad gateway",
    re.IGNORECASE,
)
_OUTAGE_TYPE = re.compile(r"Connect|Timeout|Network|Transport|Unavailable|RateLimit|gaierror")


def is_an_outage(error: object) -> bool:
    """Whether an exception or an error result says that something was out of reach or too busy."""
    if any(_OUTAGE_TYPE.search(cls.__name__) for cls in type(error).__mro__):
        return True
    with suppress(Exception):  # A tool may return anything.
        return bool(_OUTAGE_TEXT.search(str(error)))
    return False


def is_an_error(result: object) -> bool:
    """Whether a result has one of the shapes in which tools usually give an error."""
    if not isinstance(result, dict):
        return isinstance(result, str) and bool(_ERROR_TEXT.match(result))
    if result.keys() == {"result"}:  # ADK wraps any result that is not a dict.
        return is_an_error(result["result"])
    flags = (result.get(key) for key in _ERROR_KEYS)
    return (
        any(isinstance(flag, int | str | dict | list | Exception) and flag for flag in flags)
        or str(result.get("status")).lower() in _ERROR_STATUSES
        or any(result.get(key) is False for key in ("ok", "success"))
    )
