"""Recognizes a tool's result that reports an error. Tools have no standard way to do that."""

import re

_ERROR_TEXT = re.compile(
    r"\W*(an? (unexpected )?)?"
    r"((?-i:\w*(Error|Exception))|error|exception|traceback|fail(ed|ure)|could not|unable to)\b",
    re.IGNORECASE,
)
_ERROR_KEYS = ("error", "error_message", "error_details", "errorMessage", "isError", "is_error")
_ERROR_STATUSES = ("error", "failed", "failure")


def is_an_error(result: object) -> bool:
    """Whether a result has one of the shapes in which tools usually give an error."""
    if not isinstance(result, dict):
        return isinstance(result, str) and bool(_ERROR_TEXT.match(result))
    if result.keys() == {"result"}:  # ADK wraps any result that is not a dict.
        return is_an_error(result["result"])
    flags = (result.get(key) for key in _ERROR_KEYS)
    return (
        any(isinstance(flag, int | str | dict | Exception) and flag for flag in flags)
        or str(result.get("status")).lower() in _ERROR_STATUSES
        or any(result.get(key) is False for key in ("ok", "success"))
    )
