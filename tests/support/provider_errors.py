"""The errors that providers send, and what each means. To test one more, add a line to `ERRORS`.

The bodies are modelled on the providers' formats. They are not recordings of live services.
"""

from typing import NamedTuple

from adk_runctx._core.faults import Fault
from support.provider import Answer

CLIENTS_OF = {
    "gemini": ["Gemini", "LiteLlm-gemini"],
    "openai": ["LiteLlm", "OpenAILlm", "OpenAIResponsesLlm"],
    "responses": ["OpenAIResponsesLlm"],
    "interactions": ["Gemini-interactions"],
    "anthropic": ["AnthropicLlm", "LiteLlm-anthropic"],
}


class Shape(NamedTuple):
    protocol: str
    status: int
    body: dict

    @property
    def answer(self):
        return Answer(status=self.status, body=self.body)


def gemini(status, name, *details, message="secret words"):
    error = {"code": status, "message": message, "status": name, "details": details}
    return Shape("gemini", status, {"error": error})


def detail(kind, **fields):
    return {"@type": f"type.googleapis.com/google.rpc.{kind}", **fields}


def quota(period, delay="0s"):
    violation = {"quotaId": f"GenerateRequestsPer{period}PerProjectPerModel-FreeTier"}
    details = detail("QuotaFailure", violations=[violation]), detail("RetryInfo", retryDelay=delay)
    return gemini(429, "RESOURCE_EXHAUSTED", *details, message="Check your plan and billing.")


def reason(status, name, why):
    return gemini(status, name, detail("ErrorInfo", reason=why))


def openai(status, code, kind="invalid_request_error", message="secret words"):
    error = {"message": message, "type": kind, "param": None, "code": code}
    return Shape("openai", status, {"error": error})


def failed_response(code):
    body = {"id": "reply", "object": "response", "model": "any", "status": "failed", "output": []}
    return Shape("responses", 200, body | {"error": {"code": code, "message": "secret words"}})


def failed_interaction(code):
    body = {"id": "reply", "status": "failed", "steps": []}
    return Shape("interactions", 200, body | {"errors": [{"code": code, "message": "secret"}]})


def anthropic(status, kind, message="secret words", **fields):
    body = {"type": "error", "error": {"type": kind, "message": message, **fields}}
    return Shape("anthropic", status, body)


BLOCKED = Shape("gemini", 200, {"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}})
"""An answer, and so no fault, though it has no text."""

MONTHLY_CAP = {"error_code": "enforced_spend_limit_reached"}

ERRORS = {
    "minute's quota": (quota("Minute"), Fault.RATE_LIMITED),
    "day's quota": (quota("Day"), Fault.DAILY_QUOTA_SPENT),
    "invalid key": (reason(400, "INVALID_ARGUMENT", "API_KEY_INVALID"), Fault.BAD_KEY),
    "billing is off": (reason(403, "PERMISSION_DENIED", "BILLING_DISABLED"), Fault.NO_CREDIT),
    "unknown model": (gemini(404, "NOT_FOUND"), Fault.NO_ACCESS),
    "echo": (gemini(400, "INVALID_ARGUMENT", message="billing, api key"), Fault.BAD_REQUEST),
    "cancelled": (gemini(499, "CANCELLED"), Fault.SERVER_ERROR),
    "internal": (gemini(500, "INTERNAL"), Fault.SERVER_ERROR),
    "request too large": (openai(429, "rate_limit_exceeded", "tokens"), Fault.RATE_LIMITED),
    "no quota": (openai(429, "insufficient_quota", "insufficient_quota"), Fault.NO_CREDIT),
    "spend limit": (openai(400, "billing_hard_limit_reached"), Fault.NO_CREDIT),
    "wrong key": (openai(401, "invalid_api_key"), Fault.BAD_KEY),
    "payment required": (openai(402, 402), Fault.NO_ACCESS),
    "flagged input": (openai(403, 403), Fault.NO_ACCESS),
    "too long": (openai(400, "context_length_exceeded"), Fault.BAD_REQUEST),
    "echo of a code": (openai(400, None, message="insufficient_quota"), Fault.BAD_REQUEST),
    "server error": (openai(500, None, "server_error"), Fault.SERVER_ERROR),
    "failed in a 200": (failed_response("server_error"), Fault.SERVER_ERROR),
    "limited in a 200": (failed_response("rate_limit_exceeded"), Fault.RATE_LIMITED),
    "rejected in a 200": (failed_response("invalid_prompt"), Fault.BAD_REQUEST),
    "failed interaction": (failed_interaction("internal"), Fault.SERVER_ERROR),
    "unauthenticated": (anthropic(401, "authentication_error"), Fault.BAD_KEY),
    "billing error": (anthropic(402, "billing_error"), Fault.NO_CREDIT),
    "usage limits": (anthropic(400, "invalid_request_error", "usage limits"), Fault.BAD_REQUEST),
    "too large": (anthropic(413, "request_too_large"), Fault.BAD_REQUEST),
    "rate limit": (anthropic(429, "rate_limit_error"), Fault.RATE_LIMITED),
    "monthly cap": (anthropic(429, "rate_limit_error", details=MONTHLY_CAP), Fault.NO_CREDIT),
    "overloaded": (anthropic(529, "overloaded_error"), Fault.SERVER_ERROR),
}
