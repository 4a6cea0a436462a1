"""Prepares a request for a job's retries. Outside a job, a request is sent exactly as it came."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import Any, NamedTuple

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types
from pydantic import BaseModel

from ..._calls.retries import ONE_ATTEMPT, Pacer, RetryingPacer
from ..._runtime.inherited import inherited
from .. import seams

Responses = AsyncGenerator[LlmResponse, None]
Send = Callable[[LlmRequest], Responses]


class Sending(NamedTuple):
    send: Callable[[], Responses]
    """Makes one attempt."""
    pacer: Pacer


def sending(llm: BaseLlm, request: LlmRequest, send: Send, stage: str) -> Sending:
    policy = inherited().retry_policy
    if policy is None:
        return Sending(partial(send, request), ONE_ATTEMPT)
    options = request.config.http_options and request.config.http_options.retry_options
    if options is not None and options != seams.default_retry_options():
        # The user's own, which the client will follow. Ours on top would multiply them.
        return Sending(partial(send, request), RetryingPacer(policy, stage, retries=0))

    def send_without_the_clients_retries() -> Responses:
        # Clients write to a request, so each attempt starts from a copy of the original.
        update = {"config": own_copy(request.config), "contents": own_copy(request.contents)}
        copied = request.model_copy(update=update)
        http = copied.config.http_options = copied.config.http_options or types.HttpOptions()
        # LiteLlm takes `attempts` for the number of retries. google-genai counts the first try.
        is_gemini = any(cls.__name__ == "Gemini" for cls in type(llm).__mro__)
        http.retry_options = types.HttpRetryOptions(attempts=1 if is_gemini else 0)
        return send(copied)

    return Sending(send_without_the_clients_retries, RetryingPacer(policy, stage, policy.limit))


def own_copy(value: Any) -> Any:
    """Copy a config or a message that ADK and its clients will write to.

    A deep copy would fail on the HTTP clients and SSL contexts that a config can hold.
    """
    if isinstance(value, BaseModel):
        clone = value.model_copy()
        fields = vars(value).items()
        vars(clone).update({name: own_copy(item) for name, item in fields if item is not None})
        return clone
    if type(value) is dict:
        return {key: own_copy(item) for key, item in value.items()}
    if type(value) is list:
        return [own_copy(item) for item in value]
    return value
