"""Prepares a request for our own retries or for a hard budget. Any other is sent unchanged."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import Any

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types
from pydantic import BaseModel

from ..._budgets.root import has_hard_limit
from ..._calls.cost_bound import CostBound
from ..._calls.policy import ONE_ATTEMPT, CallPolicy, RequestedRetryStrategy, RetryStrategy
from ..._core.normalize import attribute
from ..seams.clients import is_fallback_model, primary_model_of
from ..seams.evaluation import default_retry_options
from .caps import cap_to_add, has_chosen_cap, set_cap
from .clients import is_gemini, turn_off_continuation
from .sizing import tokens_needed

Responses = AsyncGenerator[LlmResponse, None]
Send = Callable[[LlmRequest], Responses]


def requested_model(llm: BaseLlm, request: LlmRequest) -> object:
    return attribute(request, "model") or llm.model


def prepare_attempts(
    llm: BaseLlm, request: LlmRequest, send: Send, stage: str, policy: CallPolicy
) -> tuple[Callable[[], Responses], RetryStrategy, CostBound | None]:
    """Decide who retries the request: the policy, we on the client's behalf, or the client.

    Return the function that sends one attempt, the retry strategy, and a hard budget's cost bound.
    """
    is_hard, model = has_hard_limit(), requested_model(llm, request)
    if policy.replaces_default_retries and not _has_chosen_retries(llm, request):
        strategy = policy.strategy_for(stage, model, with_retries=True)
    elif is_hard:
        strategy = _requested_retries(llm, request)
    else:  # The client retries, so retries of ours on top would multiply the requests.
        return partial(send, request), policy.strategy_for(stage, model, with_retries=False), None
    cost_bound = _cost_bound_of(llm, request, stage, policy) if is_hard else None
    return partial(_send_copy, llm, request, send, cost_bound), strategy, cost_bound


def _cost_bound_of(llm: BaseLlm, request: LlmRequest, stage: str, policy: CallPolicy) -> CostBound:
    is_fallback = is_fallback_model(llm)  # Each of its models is metered, and adds its own cap.

    def advice() -> str:
        first = primary_model_of(llm) if is_fallback else llm
        return policy.reservation_advice(stage, has_own_cap=has_chosen_cap(first, request))

    cap = None if is_fallback else cap_to_add(llm, request)
    return CostBound(partial(tokens_needed, llm, request), cap, advice, type(llm), request)


def _send_copy(
    llm: BaseLlm, request: LlmRequest, send: Send, cost_bound: CostBound | None
) -> Responses:
    """Send one attempt, with the client's retries off and a hard budget's cap in place.

    Clients write to a request, so each attempt starts from a copy of the original.
    """
    update = {"config": private_copy(request.config), "contents": private_copy(request.contents)}
    copied = request.model_copy(update=update)
    if cost_bound is not None and is_fallback_model(llm):
        return send(copied)  # Its metered models each prepare the request themselves.
    # LiteLlm reads `attempts` as the number of retries. google-genai counts the first attempt too.
    http = copied.config.http_options = copied.config.http_options or types.HttpOptions()
    http.retry_options = types.HttpRetryOptions(attempts=1 if is_gemini(llm) else 0)
    if cost_bound is not None:
        turn_off_continuation(llm, copied)
        set_cap(llm, copied, cost_bound.added_cap)
        cost_bound.last_request = copied
    return send(copied)


def _retry_options(llm: BaseLlm, request: LlmRequest) -> types.HttpRetryOptions | None:
    http = request.config.http_options
    return (http.retry_options if http else None) or getattr(llm, "retry_options", None)


def _has_chosen_retries(llm: BaseLlm, request: LlmRequest) -> bool:
    """Whether the user set retry options, as opposed to the defaults that ADK's evaluation adds."""
    options = _retry_options(llm, request)
    return options is not None and options != default_retry_options()


def _requested_retries(llm: BaseLlm, request: LlmRequest) -> RetryStrategy:
    """Return a strategy that follows the request's retry options, with google-genai's defaults."""
    options = _retry_options(llm, request)
    if options is None or is_fallback_model(llm):  # Its metered models make the retries.
        return ONE_ATTEMPT
    first, base = options.initial_delay or 1, options.exp_base or 2
    retries = max((5 if options.attempts is None else options.attempts) - 1, 0)
    waits = (min(first * base ** min(n, 30), options.max_delay or 60) for n in range(retries))
    return RequestedRetryStrategy(waits, options.http_status_codes)


def private_copy(value: Any) -> Any:
    """Copy a config or a message that ADK and its clients will write to.

    A deep copy would fail on the HTTP clients and SSL contexts that a config can hold.
    """
    if isinstance(value, BaseModel):
        clone = value.model_copy()
        fields = vars(value).items()
        vars(clone).update({name: private_copy(item) for name, item in fields if item is not None})
        return clone
    if type(value) is dict:
        return {key: private_copy(item) for key, item in value.items()}
    if type(value) is list:
        return [private_copy(item) for item in value]
    return value
