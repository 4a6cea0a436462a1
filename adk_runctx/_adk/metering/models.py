"""Copies of models whose calls go through `ModelCall`, and `metered_model`.

`routed` copies a model and overrides one method, `generate_content_async`. The override hands the
call to a *route*, along with a function that really sends the request. `Meter` is the route that
charges the bound root, and a governed run has a route of its own. Both build a `ModelCall` with
`call_for`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from operator import is_
from typing import Any, TypeVar

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse

from ..._budgets.root import has_hard_limit
from ..._calls.call import ModelCall
from ..._calls.gates import LastRound, no_last_round
from ..._calls.policy import current_policy
from ..._core.normalize import attribute, stage_name
from .. import deriving
from ..seams.clients import is_fallback_model, with_wrapped_fallbacks
from ..seams.finish_reasons import KeepsFailureReasons
from .clients import ROUTE, has_timeout, is_gemini, uses_adk_client
from .failed_answers import has_content, send_and_check
from .log_filter import filter_refusal_logs
from .requests import Responses, Send, prepare_attempts, requested_model
from .sizing import TextSize

L = TypeVar("L", bound=BaseLlm)
Route = Callable[[BaseLlm, LlmRequest, bool, Send], Responses]

_ORIGINAL = "_adk_runctx_original"


class _Routed:
    """A mixin that hands each call of a model to the model's route."""

    def generate_content_async(
        self: Any, llm_request: LlmRequest, *args: Any, **kwargs: Any
    ) -> Any:
        state = vars(self)
        original, fields = state[_ORIGINAL]
        unchanged = original is not None and all(map(is_, map(state.get, fields), fields.values()))
        stream = args[0] if args else kwargs.get("stream", False)

        def send(request: LlmRequest) -> Any:
            sender = original if unchanged else self
            if current_policy().checks_answers and uses_adk_client(sender):
                sender = deriving.view(sender, KeepsFailureReasons)
            target: Any = sender if unchanged else super(_Routed, sender)
            return target.generate_content_async(request, *args, **kwargs)

        return state[ROUTE](self, llm_request, stream, send)


def routed(llm: L, route: Route, *, independent: bool = False) -> L:
    """Return a copy of `llm` whose calls go through `route`.

    While the copy's fields are unchanged, `llm` itself sends the requests, and so keeps its state
    and its HTTP client. An `independent` copy always sends them itself.
    """
    check_model(llm)
    clone = deriving.view(copy.copy(llm), _Routed)
    if not (is_governed(llm) and isinstance(route, Meter)):  # Its run charges the root already.
        fields = {name: vars(llm).get(name) for name in type(llm).model_fields}
        vars(clone).update({ROUTE: route, _ORIGINAL: (None if independent else llm, fields)})
    return clone


def route_of(llm: BaseLlm) -> Route | None:
    return vars(llm).get(ROUTE)


def is_governed(llm: BaseLlm) -> bool:
    """Whether a run admits the model's calls. That holds for every route except `Meter`."""
    return not isinstance(route_of(llm), Meter | None)


def check_model(llm: object) -> None:
    if not isinstance(llm, BaseLlm):
        raise TypeError(
            f"expected a BaseLlm; got {type(llm).__name__}. "
            "LLMRegistry.new_llm(name) builds one from a model's name"
        )


def models_of(owner: object) -> dict[str, BaseLlm]:
    """Return the models that an evaluator, a tool or the like holds, by attribute."""
    attributes = getattr(owner, "__dict__", {})
    return {name: value for name, value in attributes.items() if isinstance(value, BaseLlm)}


def call_for(
    llm: BaseLlm, request: LlmRequest, stream: bool, send: Send, stage: str, **options: Any
) -> tuple[ModelCall, Callable[[], Responses]]:
    """Return the `ModelCall` for a request, and the function that sends one attempt.

    `options` are passed on to `ModelCall`.
    """
    if has_hard_limit() and is_fallback_model(llm):

        def metered(inner: BaseLlm) -> BaseLlm:  # Each fallback gets its own reservation.
            return inner if route_of(inner) else routed(inner, Meter(stage))

        send = partial(with_wrapped_fallbacks(llm, metered), stream=stream)
    policy = current_policy()
    if policy.checks_answers and uses_adk_client(llm):
        send = partial(send_and_check, send)
    send_once, retry_strategy, cost_bound = prepare_attempts(llm, request, send, stage, policy)
    needs_timeout = policy.idle_timeout is not None and not has_timeout(llm, request)
    call = ModelCall(
        stage,
        requested_model(llm, request),
        retry_strategy=retry_strategy,
        cost_bound=cost_bound,
        size=TextSize(request),
        idle_timeout=policy.idle_timeout if needs_timeout else None,
        expects_finish_reason=stream and is_gemini(llm),
        **options,
    )
    return call, send_once


class Meter:
    """The route of a call that charges the bound root and nothing else."""

    def __init__(self, stage: str, last_round: LastRound = no_last_round) -> None:
        self.stage = stage_name(stage)
        self._last_round = last_round

    async def __call__(
        self, llm: BaseLlm, request: LlmRequest, stream: bool, send: Send
    ) -> Responses:
        # As a generator, this looks for a hard root only when the first response is asked for.
        call, send_once = call_for(
            llm, request, stream, send, self.stage, last_round=self._last_round
        )
        may_end = _may_end_stream if stream else _is_not_partial
        holds_empty = current_policy().checks_answers

        def may_be_final(response: LlmResponse) -> bool:
            # Once an empty chunk has been handed over, the call can no longer be retried.
            return may_end(response) or (holds_empty and stream and not has_content(response))

        async with aclosing(call.stream(send_once, may_be_final)) as responses:
            async for response in responses:
                yield response


def _is_not_partial(response: LlmResponse) -> bool:
    return not attribute(response, "partial")


def _may_end_stream(response: LlmResponse) -> bool:
    return _is_not_partial(response) and bool(
        response.finish_reason or response.get_function_calls()
    )


def metered_stage(llm: BaseLlm) -> str | None:
    """Return the stage of a metered model, or `None` for any other model."""
    route = route_of(llm)
    return route.stage if isinstance(route, Meter) else None


def metered_model(llm: L, *, stage: str) -> L:
    """Return a copy of `llm` whose calls charge the bound root, or run unchanged without one.

    Args:
        llm: Any model. The copy is still an instance of its class.
        stage: The name that its calls are counted under, such as `"advisor"`.
    """
    filter_refusal_logs()
    return routed(llm, Meter(stage), independent=True)
