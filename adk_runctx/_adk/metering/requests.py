"""Prepares a request for a job's retries or a hard budget. Any other is sent as it came."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import Any, NamedTuple

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types
from pydantic import BaseModel

from ..._budgets.root import is_under_a_hard_root
from ..._calls.ceiling import CostCeiling
from ..._calls.retries import (
    ONE_ATTEMPT,
    JobRetryStrategy,
    RequestedRetryStrategy,
    RetryStrategy,
    current_policy,
)
from ..._core.normalize import attribute, model_name
from ..seams.clients import is_fallback_model
from ..seams.evaluation import default_retry_options
from .caps import advice_on_the_cap, cap_to_set, set_cap
from .clients import is_gemini, turn_off_continuation
from .sizing import need_of

Responses = AsyncGenerator[LlmResponse, None]
Send = Callable[[LlmRequest], Responses]


class Attempts(NamedTuple):
    send: Callable[[], Responses]
    """Makes one attempt."""
    retry_strategy: RetryStrategy
    ceiling: CostCeiling | None


def requested_model(llm: BaseLlm, request: LlmRequest) -> object:
    return attribute(request, "model") or llm.model


def prepare_attempts(llm: BaseLlm, request: LlmRequest, send: Send, stage: str) -> Attempts:
    """Return how to send one attempt, who retries it, and the most that it can cost."""
    policy, is_hard = current_policy(), is_under_a_hard_root()
    if policy is None and not is_hard:
        return Attempts(partial(send, request), ONE_ATTEMPT, None)
    asked_for, model = _retry_options(llm, request), model_name(requested_model(llm, request))
    is_the_users_choice = asked_for is not None and asked_for != default_retry_options()
    if policy is not None and not is_hard and is_the_users_choice:
        # The client will follow them. Our retries on top would multiply them.
        return Attempts(partial(send, request), JobRetryStrategy(policy, stage, model, 0), None)
    # Each model of a `FallbackModel` is metered by then, and prepares the request for itself.
    only_hands_it_on = is_hard and is_fallback_model(llm)
    if policy is not None and not is_the_users_choice:
        retry_strategy: RetryStrategy = JobRetryStrategy(policy, stage, model, policy.limit)
    elif asked_for is None or only_hands_it_on:
        retry_strategy = ONE_ATTEMPT
    else:  # The client's retries would be requests with no reservation.
        retry_strategy = _pacer_for(asked_for)
    cap = cap_to_set(llm, request) if is_hard and not only_hands_it_on else None

    def send_once() -> Responses:
        # Clients write to a request, so each attempt starts from a copy of the original.
        update = {
            "config": private_copy(request.config),
            "contents": private_copy(request.contents),
        }
        copied = request.model_copy(update=update)
        if only_hands_it_on:
            return send(copied)
        _turn_off_retries(llm, copied)
        if ceiling is not None:
            turn_off_continuation(llm, copied)
            set_cap(llm, copied, cap)
            ceiling.last_request = copied
        return send(copied)

    ceiling = None
    if is_hard:
        need, advice = partial(need_of, llm, request), advice_on_the_cap(llm, request, stage)
        ceiling = CostCeiling(need, cap, advice, type(llm), request)
    return Attempts(send_once, retry_strategy, ceiling)


def _retry_options(llm: BaseLlm, request: LlmRequest) -> types.HttpRetryOptions | None:
    http = request.config.http_options
    of_the_request = http.retry_options if http else None
    return of_the_request or getattr(llm, "retry_options", None)


def _turn_off_retries(llm: BaseLlm, request: LlmRequest) -> None:
    # LiteLlm takes `attempts` for the number of retries. google-genai counts the first try.
    http = request.config.http_options = request.config.http_options or types.HttpOptions()
    http.retry_options = types.HttpRetryOptions(attempts=1 if is_gemini(llm) else 0)


def _pacer_for(options: types.HttpRetryOptions) -> RetryStrategy:
    """What the options leave unset is as in google-genai."""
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
