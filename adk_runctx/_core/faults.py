"""Classifies a failed call by its HTTP status and error codes, never by its message."""

from collections.abc import Collection
from enum import Enum, auto

from .error_details import error_chain, frames_of, provider_codes, status_from_code, status_of
from .errors import is_raised_by_this_library
from .normalize import class_names
from .outcome import Outcome
from .values import CallStatus


class Fault(Enum):
    """The kind of failure that a model call met."""

    RATE_LIMITED = auto()
    SERVER_ERROR = auto()
    """A 5xx, a 499, a timeout or an error in an HTTP 200. A single bad request can cause it."""
    CONNECTION_LOST = auto()
    BAD_KEY = auto()
    NO_CREDIT = auto()
    DAILY_QUOTA_SPENT = auto()
    NO_ACCESS = auto()
    """A 402 to 404. It is usually the account or the model's name, but may be a flagged input."""
    BAD_REQUEST = auto()
    """Any other 4xx. It is blamed on the request, unless other requests fail in the same way."""
    UNEXPLAINED = auto()
    """The client raised an error that has no status, as it does when it finds no key."""

    @property
    def is_transient(self) -> bool:
        """Whether the same request is worth sending again."""
        return self in (Fault.RATE_LIMITED, Fault.SERVER_ERROR, Fault.CONNECTION_LOST)

    @property
    def is_fatal(self) -> bool:
        """Whether no request can succeed until the user acts, so that a job stops at once."""
        return self in (Fault.BAD_KEY, Fault.NO_CREDIT, Fault.DAILY_QUOTA_SPENT)


_CAP_SETTINGS = "output_cap (outside a job, max_output_tokens)"
_LIKELY_CAUSES = {
    Fault.RATE_LIMITED: "the provider's rate limit is too low for the request, or is used up",
    Fault.SERVER_ERROR: "the provider may be down or overloaded",
    Fault.CONNECTION_LOST: "check the network and the provider's address",
    Fault.BAD_KEY: "check the API key, which is missing, wrong or expired",
    Fault.NO_CREDIT: "the account's credit or quota is spent, so check its billing",
    Fault.DAILY_QUOTA_SPENT: "the model's quota for the day is spent, so wait or have it raised",
    Fault.NO_ACCESS: "check the API key's permissions, its billing and the model's name",
    Fault.BAD_REQUEST: "the provider rejects the request, or the account is at a usage limit",
    Fault.UNEXPLAINED: "the model's client raised it, so check its API key and its settings",
}
# Codes for a problem with the account. They take precedence over the HTTP status.
_ACCOUNT_CODES = (
    (Fault.BAD_KEY, {"API_KEY_INVALID", "API_KEY_EXPIRED", "invalid_api_key"}),
    (Fault.NO_CREDIT, {"insufficient_quota", "billing_hard_limit_reached", "billing_not_active"}),
    (Fault.NO_CREDIT, {"billing_error", "BILLING_DISABLED", "budget_exceeded"}),
    (Fault.NO_CREDIT, {"enforced_spend_limit_reached"}),  # Anthropic's monthly cap, in a 429
)
# Codes that take the place of a status when a request fails after its response began with a 200.
_BODY_ERROR_CODES = (
    (Fault.RATE_LIMITED, {"rate_limit_exceeded", "rate_limit_error"}),
    (Fault.BAD_REQUEST, {"invalid_prompt", "invalid_request_error", "context_length_exceeded"}),
    (Fault.SERVER_ERROR, {"server_error", "api_error", "overloaded_error"}),
)
# Exception classes of the standard library, httpx, aiohttp, google-auth and the providers' SDKs.
_ERROR_CLASSES = (
    (Fault.SERVER_ERROR, {"TimeoutError", "TimeoutException", "APITimeoutError"}),
    (Fault.CONNECTION_LOST, {"ConnectionError", "TransportError", "APIConnectionError"}),
    (Fault.CONNECTION_LOST, {"ClientConnectionError", "ClientPayloadError", "gaierror"}),
    (Fault.BAD_KEY, {"RefreshError", "DefaultCredentialsError"}),
)
_CLIENT_MODULES = ("google.adk.models.", "google.adk.integrations.", "google.adk.labs.")


def fault_of(outcome: Outcome) -> Fault | None:
    """Return why a call failed, or `None` if the model answered or we stopped the call.

    An answer that was blocked or cut off is still an answer, though it may carry an error code.
    """
    if outcome.status in (CallStatus.COMPLETED, CallStatus.CANCELLED):
        return None
    if outcome.cause is None:
        code = outcome.body_error_code or outcome.error_code or ""
        codes, by_status = {code}, _fault_of_status(status_from_code(code))
        otherwise = Fault.SERVER_ERROR if outcome.body_error_code else None
    elif is_raised_by_this_library(outcome.cause):
        return None
    else:
        codes, otherwise = provider_codes(outcome.cause), Fault.UNEXPLAINED
        by_status = next(filter(None, map(_fault_of_error, error_chain(outcome.cause))), None)
    if by_status is Fault.RATE_LIMITED and any("PerDay" in code for code in codes):
        return Fault.DAILY_QUOTA_SPENT  # Gemini names the quota in a `quotaId`.
    account_fault = _look_up(codes, _ACCOUNT_CODES)
    return account_fault or by_status or _look_up(codes, _BODY_ERROR_CODES) or otherwise


def likely_cause(outcome: Outcome) -> str | None:
    """Return advice on a failed call. It quotes nothing that the provider sent."""
    if is_raised_by_custom_model(outcome):
        return "the code of your model class raised it, so see the traceback of that exception"
    fault = fault_of(outcome)
    return fault and (output_cap_advice(outcome, _CAP_SETTINGS) or _LIKELY_CAUSES[fault])


def is_raised_by_custom_model(outcome: Outcome) -> bool:
    """Whether the error has no sign of a provider, and came through none of ADK's clients."""
    if outcome.cause is None or fault_of(outcome) is not Fault.UNEXPLAINED:
        return False
    modules = (str(frame.f_globals.get("__name__")) for frame in frames_of(outcome.cause))
    return not any(name.startswith(_CLIENT_MODULES) for name in modules)


def output_cap_advice(outcome: Outcome, setting: str) -> str | None:
    """If the provider rejected a request that a hard budget capped, advise a lower `setting`."""
    if outcome.added_cap is None or fault_of(outcome) is not Fault.BAD_REQUEST:
        return None
    return (
        f"the hard budget capped its answer at {outcome.added_cap} tokens, which may be more than "
        f"the model takes, so try a lower {setting}"
    )


def _fault_of_error(error: BaseException) -> Fault | None:
    return _fault_of_status(status_of(error)) or _look_up(class_names(error), _ERROR_CLASSES)


def _fault_of_status(status: int | None) -> Fault | None:
    if status is None:
        return None
    if status == 429:
        return Fault.RATE_LIMITED
    if status == 408 or status >= 499:
        return Fault.SERVER_ERROR
    if status == 401:
        return Fault.BAD_KEY
    return Fault.NO_ACCESS if 402 <= status <= 404 else Fault.BAD_REQUEST


def _look_up(names: Collection[str], table: Collection[tuple[Fault, set[str]]]) -> Fault | None:
    return next((fault for fault, known in table if not known.isdisjoint(names)), None)
