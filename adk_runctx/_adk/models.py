"""Models whose calls take our path, and `metered_model`."""

from __future__ import annotations

import copy
from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeVar

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse

from .._accounting.errors import RootBudgetExceeded
from .._accounting.normalize import attribute, stage_name
from .._accounting.root import RootBudget
from .._concurrency.call import ModelCall
from . import deriving

L = TypeVar("L", bound=BaseLlm)
Responses = AsyncGenerator[LlmResponse, None]
Send = Callable[[], Responses]
Route = Callable[[BaseLlm, LlmRequest, bool, Send], Responses]

_ROUTE = "_adk_runctx_route"
_TARGET = "_adk_runctx_target"


class _Routed:
    def generate_content_async(self: Any, llm_request: LlmRequest, stream: bool = False) -> Any:
        target: Any = vars(self)[_TARGET] or super()
        route: Route = vars(self)[_ROUTE]
        return route(
            self, llm_request, stream, lambda: target.generate_content_async(llm_request, stream)
        )

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        # A derived class cannot be found by name, so pickle the model in its own class.
        return _restore, (deriving.plain(self),)


def _restore(llm: L) -> L:
    return deriving.view(llm, _Routed)


def routed(llm: L, route: Route, *, independent: bool = False) -> L:
    """Return a copy of `llm` whose calls go through `route`.

    By default the calls end up at `llm` itself, which so keeps its state and its HTTP client.
    An `independent` copy answers them from its own fields.
    """
    check_model(llm)
    clone = deriving.view(copy.copy(llm), _Routed)
    governed = _ROUTE in vars(llm) and metered_stage(llm) is None
    if not (governed and isinstance(route, Meter)):  # a governed model charges the root already
        vars(clone).update({_ROUTE: route, _TARGET: None if independent else llm})
    return clone


def check_model(llm: object) -> None:
    if not isinstance(llm, BaseLlm):
        raise TypeError(
            f"expected a BaseLlm; got {type(llm).__name__}. "
            "LLMRegistry.new_llm(name) builds one from a model's name"
        )


def requested_model(llm: BaseLlm, request: LlmRequest) -> object:
    return attribute(request, "model") or llm.model


def needs_asyncio(llm: BaseLlm) -> bool:
    """Whether the model is one of ADK's own clients, or derives from one."""
    return any(
        cls is not BaseLlm and issubclass(cls, BaseLlm) and cls.__module__.startswith("google.adk.")
        for cls in type(llm).__mro__
    )


class Meter:
    """The route of a call that charges the bound root and nothing else."""

    def __init__(
        self,
        stage: str,
        last_round: Callable[[RootBudget, RootBudgetExceeded], bool] | None = None,
    ) -> None:
        self.stage = stage_name(stage)
        self._last_round = last_round

    def __call__(self, llm: BaseLlm, request: LlmRequest, stream: bool, send: Send) -> Responses:
        call = ModelCall(self.stage, requested_model(llm, request), last_round=self._last_round)
        return call.stream(send, hold=_ends_a_stream if stream else _is_whole)


def _is_whole(response: LlmResponse) -> bool:
    return not attribute(response, "partial")


def _ends_a_stream(response: LlmResponse) -> bool:
    return _is_whole(response) and bool(response.finish_reason or response.get_function_calls())


def metered_stage(llm: BaseLlm) -> str | None:
    route = vars(llm).get(_ROUTE)
    return route.stage if isinstance(route, Meter) else None


def metered_model(llm: L, *, stage: str) -> L:
    """Return a copy of `llm` whose calls charge the bound root, or run unchanged without one."""
    return routed(llm, Meter(stage), independent=True)
