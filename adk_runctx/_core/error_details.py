"""Reads the HTTP status and the structured codes out of a model client's error.

A provider's message is never interpreted, since it may only echo the request. The clients'
exception classes are matched by name, so that no client has to be imported.
"""

import json
import re
import traceback
from collections.abc import Iterator
from types import FrameType

from .errors import causes
from .normalize import attribute, class_names, error_code_of, identifier

FAILED_ANSWER = "FAILED_ANSWER"
"""The error code that a job gives to a 200 that is empty, unreadable or reports a failure."""
# The finish reasons with which OpenRouter, Cohere, DeepSeek and Zhipu report their own failures.
_FAILURE_REASONS = ("error", "insufficient_system_resource", "network_error")
# Google's names for some HTTP statuses. A response's `error_code` can be one of these.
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
_CODE_FIELDS = ("code", "error_code", "type", "reason", "quotaId")
_MAX_DEPTH = 8
# ADK's own messages for an OpenAI response that holds an error, or a choice that ended in one.
_FAILED_COMPLETION = re.compile(r"^OpenAI \w+ (contained no choices|finished with reason 'error')")
# Exception classes of the standard library, httpx and aiohttp, by when they are raised.
_BEFORE_CONNECTING = {
    *("ConnectionRefusedError", "gaierror", "ConnectError", "ConnectTimeout"),
    *("ClientConnectorError", "ConnectionTimeoutError"),
}
_AFTER_CONNECTING = {
    *("ConnectionResetError", "BrokenPipeError", "ServerDisconnectedError"),
    *("ReadError", "ReadTimeout", "WriteError", "RemoteProtocolError"),
}


def status_from_code(code: str | None) -> int | None:
    """Return the 4xx or 5xx status that an error code stands for, if any."""
    if code and re.fullmatch(r"[45]\d\d", code):
        return int(code)
    return _STATUS_NAMES.get(code or "")


def error_chain(error: BaseException) -> list[BaseException]:
    """Return `error` and every error that it wraps, with LiteLLM's own errors last.

    LiteLLM guesses a status from a message's wording, and makes up a 500 where none came. The
    original error is more reliable, and is found in the `__context__` of LiteLLM's.
    """
    found = list(causes(error))
    for each in found:  # The loop also visits the errors that it appends.
        if _is_litellm_error(each) and each.__context__ and each.__context__ not in found:
            found += causes(each.__context__)
    return sorted(found, key=_is_litellm_error)


def status_of(error: BaseException) -> int | None:
    """Return the 4xx or 5xx status of this one error, without looking at those that it wraps."""
    own_status = status_from_code(error_code_of(error))
    return own_status or status_from_code(str(_status_of_response(error)))


def response_status(error: BaseException) -> int | None:
    """Return the status line's code of the provider's response, if there was a response."""
    for each in error_chain(error):
        if not _is_litellm_error(each) and (status := status_of(each)):
            has_a_response = attribute(each, "response") is not None
            return _status_of_response(each) if has_a_response else status
    return None


def made_no_connection(error: BaseException) -> bool:
    """Whether it is certain that the request never reached the provider."""
    chain = error_chain(error)
    # A client may retry by itself after a lost connection, and only then fail to connect.
    earlier = [each.__context__ for each in chain if each.__context__]
    return any(class_names(each) & _BEFORE_CONNECTING for each in chain) and not any(
        class_names(each) & _AFTER_CONNECTING for each in chain + earlier
    )


def provider_codes(error: BaseException) -> set[str]:
    """Return the structured codes in the body of the provider's response."""
    codes = set()
    for each in error_chain(error):
        codes.add(error_code_of(each) or "")
        text = attribute(attribute(each, "response"), "text")
        for body in (attribute(each, "body"), attribute(each, "details"), text):
            codes.update(code for _, code in _code_fields(_parse_json(body)))
    return codes


def body_error_code_of(response: object) -> str | None:
    """Return the code of a failure that the provider reported in the body of a 200 response.

    `response` has an error code. So does an answer that was blocked or cut off, which is no failure
    and gives `None`.
    """
    # ADK gives the error of OpenAI's Responses API as JSON, in `error_message`.
    message = str(attribute(response, "error_message"))
    fields = _code_fields(_parse_json(message))
    if stated := next((code for name, code in fields if name == "code"), None):
        return stated
    code = attribute(response, "error_code")
    never_finished = attribute(response, "finish_reason") is None
    is_a_failed_interaction = never_finished and attribute(response, "interaction_id") is not None
    has_failed = is_a_failed_interaction or _FAILED_COMPLETION.search(message)
    return str(code) if has_failed or code in ("UNKNOWN_ERROR", FAILED_ANSWER) else None


def is_failure_reason(finish_reason: object) -> bool:
    """Whether a finish reason says that the provider failed, and not how the model stopped."""
    return (identifier(finish_reason) or "").lower() in _FAILURE_REASONS


def frames_of(error: BaseException) -> Iterator[FrameType]:
    """Yield the frames that `error`, or an error that it wraps, has passed through."""
    for each in error_chain(error):
        yield from (frame for frame, _ in traceback.walk_tb(each.__traceback__))


def _is_litellm_error(error: BaseException) -> bool:
    return type(error).__module__.partition(".")[0] == "litellm"


def _status_of_response(error: BaseException) -> int | None:
    response = attribute(error, "response")
    status = attribute(response, "status_code") or attribute(response, "status")
    return status if isinstance(status, int) else None


def _parse_json(body: object) -> object:
    try:
        return json.loads(body) if isinstance(body, str) else body
    except (ValueError, RecursionError):
        return None


def _code_fields(value: object, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Yield the name and value of each field in parsed JSON that holds an error code."""
    if depth > _MAX_DEPTH or not isinstance(value, dict | list):
        return
    for name, item in value.items() if isinstance(value, dict) else enumerate(value):
        if name in _CODE_FIELDS and isinstance(item, str):
            yield str(name), item
        yield from _code_fields(item, depth + 1)
