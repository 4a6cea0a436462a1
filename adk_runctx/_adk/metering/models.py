"""Models whose calls take our path, and `metered_model`.

Theory of operation. `routed` copies a model and overrides one method, `generate_content_async`.
The override hands the call to a *route*, along with a function that really sends it. `Meter` is
the route that charges the bound root; a governed run has a route of its own. Both go on to
`ModelCall`, where the path continues.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from operator import is_
from typing import Any, TypeVar

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse

from ..._calls.call import ModelCall
from ..._calls.gates import LastRound, no_last_round
from ..._core.normalize import attribute, stage_name
from .. import deriving
from .quiet import keep_refusals_out_of_the_log
from .requests import Responses as Responses
from .requests import Send as Send
from .requests import sending

L = TypeVar("L", bound=BaseLlm)
Route = Callable[[BaseLlm, LlmRequest, bool, Send], Responses]

_ROUTE = "_adk_runctx_route"
_ORIGINAL = "_adk_runctx_original"


class _Routed:
    def generate_content_async(
        self: Any, llm_request: LlmRequest, *args: Any, **kwargs: Any
    ) -> Any:
        state = vars(self)
        original, fields = state[_ORIGINAL]
        unchanged = original is not None and all(map(is_, map(state.get, fields), fields.values()))
        target: Any = original if unchanged else super()
        stream = args[0] if args else kwargs.get("stream", False)

        def send(request: LlmRequest) -> Any:
            return target.generate_content_async(request, *args, **kwargs)

        return state[_ROUTE](self, llm_request, stream, send)


def _fields(llm: BaseLlm) -> dict[str, object]:
    return {name: vars(llm).get(name) for name in type(llm).model_fields}


def routed(llm: L, route: Route, *, independent: bool = False) -> L:
    """Return a copy of `llm` whose calls go through `route`.

    For as long as the copy's fields are left alone, its calls end up at `llm` itself, which so
    keeps its state and its HTTP client. An `independent` copy always answers them itself.
    """
    check_model(llm)
    clone = deriving.view(copy.copy(llm), _Routed)
    if not (is_governed(llm) and isinstance(route, Meter)):  # which charges the root already
        vars(clone).update({_ROUTE: route, _ORIGINAL: (None if independent else llm, _fields(llm))})
    return clone


def route_of(llm: BaseLlm) -> Route | None:
    return vars(llm).get(_ROUTE)


def is_governed(llm: BaseLlm) -> bool:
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


def requested_model(llm: BaseLlm, request: LlmRequest) -> object:
    return attribute(request, "model") or llm.model


class Meter:
    """The route of a call that charges the bound root and nothing else."""

    def __init__(self, stage: str, last_round: LastRound = no_last_round) -> None:
        self.stage = stage_name(stage)
        self._last_round = last_round

    def __call__(self, llm: BaseLlm, request: LlmRequest, stream: bool, send: Send) -> Responses:
        send_once, pacer, bound = sending(llm, request, send, self.stage)
        model = requested_model(llm, request)
        call = ModelCall(self.stage, model, last_round=self._last_round, pacer=pacer, bound=bound)
        return call.stream(send_once, hold=_ends_a_stream if stream else _is_whole)


def _is_whole(response: LlmResponse) -> bool:
    return not attribute(response, "partial")


def _ends_a_stream(response: LlmResponse) -> bool:
    return _is_whole(response) and bool(response.finish_reason or response.get_function_calls())


def metered_stage(llm: BaseLlm) -> str | None:
    route = route_of(llm)
    return route.stage if isinstance(route, Meter) else None


def metered_model(llm: L, *, stage: str) -> L:
    """Return a copy of `llm` whose calls charge the bound root, or run unchanged without one."""
    keep_refusals_out_of_the_log()
    return routed(llm, Meter(stage), independent=True)
