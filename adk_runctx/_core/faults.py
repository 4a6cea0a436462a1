"""Tells the provider's trouble from a request's own, from what a failed call left behind."""

from __future__ import annotations

import re
from enum import Enum, auto

from .errors import causes, is_raised_by_this_library
from .normalize import class_names, error_code_of
from .outcome import Outcome
from .values import CallStatus


class Fault(Enum):
    RATE_LIMITED = auto()
    SERVER_ERROR = auto()
    """A 5xx or a timeout. It is usually the provider's trouble, but one request can cause it."""
    CONNECTION_LOST = auto()
    NO_ACCESS = auto()
    """The key, the account or the model's name is wrong, so no request can succeed."""
    BAD_REQUEST = auto()
    """Anything else. It says nothing about other requests."""

    @property
    def may_pass(self) -> bool:
        return self in (Fault.RATE_LIMITED, Fault.SERVER_ERROR, Fault.CONNECTION_LOST)


# What Google's APIs call some HTTP statuses. A response's `error_code` can be one of these.
_STATUS_NAMES = {
    "INVALID_ARGUMENT": "400",
    "UNAUTHENTICATED": "401",
    "PERMISSION_DENIED": "403",
    "NOT_FOUND": "404",
    "RESOURCE_EXHAUSTED": "429",
    "INTERNAL": "500",
    "UNAVAILABLE": "503",
    "DEADLINE_EXCEEDED": "504",
}
# Of the standard library, httpx, aiohttp, google-auth and the providers' own clients. They are
# known by name, so that none of those has to be imported.
_ERROR_CLASSES = (
    (Fault.SERVER_ERROR, {"TimeoutError", "TimeoutException", "APITimeoutError"}),
    (Fault.CONNECTION_LOST, {"ConnectionError", "TransportError", "APIConnectionError"}),
    (Fault.CONNECTION_LOST, {"ClientConnectionError", "ClientPayloadError", "gaierror"}),
    (Fault.NO_ACCESS, {"RefreshError", "DefaultCredentialsError"}),
)
_KEY_OR_BILLING = re.compile(r"api[ _-]?key|billing|credit balance", re.IGNORECASE)


def fault_of(outcome: Outcome) -> Fault | None:
    """Return why a call failed, or `None` if the model answered or we stopped the call.

    An answer that was blocked or cut off is still an answer, though it may carry an error code.
    """
    if outcome.status in (CallStatus.COMPLETED, CallStatus.CANCELLED):
        return None
    if outcome.cause is None:
        return _fault_with_status(outcome.error_code, "")
    if is_raised_by_this_library(outcome.cause):
        return None
    for error in causes(outcome.cause):
        if fault := _fault_with_status(error_code_of(error), error) or _fault_of_class(error):
            return fault
    return Fault.BAD_REQUEST


def _fault_with_status(code: str | None, details: object) -> Fault | None:
    status = _STATUS_NAMES.get(code or "", code or "")
    if not re.fullmatch(r"[45]\d\d", status):
        return None
    if status == "429":
        return Fault.RATE_LIMITED
    if status == "408" or status >= "500":
        return Fault.SERVER_ERROR
    if "401" <= status <= "404" or (status == "400" and _KEY_OR_BILLING.search(str(details))):
        return Fault.NO_ACCESS
    return Fault.BAD_REQUEST


def _fault_of_class(error: BaseException) -> Fault | None:
    names = class_names(error)
    return next((fault for fault, known in _ERROR_CLASSES if names & known), None)
