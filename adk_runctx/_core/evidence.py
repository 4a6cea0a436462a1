"""Reads the hard facts out of a model client's error: its HTTP status and its structured codes.

A message is never read, since it may only echo the request. The clients' classes are known by
name, so that none of them has to be imported.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from .errors import causes
from .normalize import attribute, class_names, error_code_of

# What Google's APIs call some HTTP statuses. A response's `error_code` can be one of these.
_STATUS_NAMES = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    "CANCELLED": 499,
    "INTERNAL": 500,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
_FIELDS_WITH_A_CODE = ("code", "error_code", "type", "reason", "quotaId")
_DEEPEST_FIELD = 8
# ADK's own words for a body that holds an error, or a choice that ended in one.
_FAILED_COMPLETION = re.compile(r"^OpenAI \w+ (contained no choices|finished with reason 'error')")
# Of the standard library, httpx and aiohttp.
_BEFORE_CONNECTING = {
    *("ConnectionRefusedError", "gaierror", "ConnectError", "ConnectTimeout"),
    *("ClientConnectorError", "ConnectionTimeoutError"),
}
_AFTER_CONNECTING = {
    *("ConnectionResetError", "BrokenPipeError", "ServerDisconnectedError"),
    *("ReadError", "ReadTimeout", "WriteError", "RemoteProtocolError"),
}


def status_named(code: str | None) -> int | None:
    """Return the failing HTTP status that an error code stands for, if it stands for one."""
    if code and re.fullmatch(r"[45]\d\d", code):
        return int(code)
    return _STATUS_NAMES.get(code or "")


def errors_behind(error: BaseException) -> list[BaseException]:
    """Return `error` and all that it wraps, with LiteLLM's own errors last.

    LiteLLM guesses a status from a message's wording, and makes up a 500 where none came. The
    error that it translated knows better, and is only the `__context__` of LiteLLM's.
    """
    found = list(causes(error))
    for each in found:  # which grows meanwhile
        if _is_litellms(each) and each.__context__ and each.__context__ not in found:
            found += causes(each.__context__)
    return sorted(found, key=_is_litellms)


def status_of(error: BaseException) -> int | None:
    """Return the failing status that this one error states."""
    return status_named(error_code_of(error)) or status_named(str(_status_of_response(error)))


def http_status_behind(error: BaseException) -> int | None:
    """Return the status that the provider's response began with, if there was a response."""
    for each in errors_behind(error):
        if not _is_litellms(each) and (status := status_of(each)):
            has_a_response = attribute(each, "response") is not None
            return _status_of_response(each) if has_a_response else status
    return None


def made_no_connection(error: BaseException) -> bool:
    """Whether it is certain that the request never left."""
    behind = errors_behind(error)
    # A client may try again by itself when it loses a connection, and only then be refused.
    earlier = [each.__context__ for each in behind if each.__context__]
    return any(class_names(each) & _BEFORE_CONNECTING for each in behind) and not any(
        class_names(each) & _AFTER_CONNECTING for each in behind + earlier
    )


def codes_behind(error: BaseException) -> set[str]:
    """Return the structured codes in the body of the provider's response."""
    codes = set()
    for each in errors_behind(error):
        codes.add(error_code_of(each) or "")
        text = attribute(attribute(each, "response"), "text")
        for body in (attribute(each, "body"), attribute(each, "details"), text):
            codes.update(code for _, code in _coded_fields(_parsed(body)))
    return codes


def failure_shown_by(response: object) -> str | None:
    """Return the code of a failure that came inside a 200, from a response with an error code.

    An answer that was blocked or cut off has an error code too, but is no failure.
    """
    # ADK gives the error of OpenAI's Responses API as JSON, in the place of a message.
    message = str(attribute(response, "error_message"))
    fields = _coded_fields(_parsed(message))
    if stated := next((code for name, code in fields if name == "code"), None):
        return stated
    code = attribute(response, "error_code")
    never_finished = attribute(response, "finish_reason") is None
    is_a_failed_interaction = never_finished and attribute(response, "interaction_id") is not None
    has_failed = is_a_failed_interaction or _FAILED_COMPLETION.search(message)
    return str(code) if has_failed or code == "UNKNOWN_ERROR" else None


def _is_litellms(error: BaseException) -> bool:
    return type(error).__module__.partition(".")[0] == "litellm"


def _status_of_response(error: BaseException) -> int | None:
    response = attribute(error, "response")
    status = attribute(response, "status_code") or attribute(response, "status")
    return status if isinstance(status, int) else None


def _parsed(body: object) -> object:
    try:
        return json.loads(body) if isinstance(body, str) else body
    except (ValueError, RecursionError):
        return None


def _coded_fields(value: object, depth: int = 0) -> Iterator[tuple[str, str]]:
    if depth > _DEEPEST_FIELD or not isinstance(value, dict | list):
        return
    for name, item in value.items() if isinstance(value, dict) else enumerate(value):
        if name in _FIELDS_WITH_A_CODE and isinstance(item, str):
            yield str(name), item
        yield from _coded_fields(item, depth + 1)
