"""Meters the mock tools of an environment simulation, which build a new model for each call.

All that they take from us is the model's name. So they get one that `LLMRegistry` resolves to a
class of ours, which sends the request on to the real model under its real name.
"""

from __future__ import annotations

import functools

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.registry import LLMRegistry

from .models import Meter, routed
from .requests import Responses

SIMULATION_STAGE = "tool_simulator"
_PREFIX = "AdkRunctxMetered:"  # The registry looks a prefix up among its classes' names.


class AdkRunctxMetered(BaseLlm):
    @classmethod
    def supported_models(cls) -> list[str]:
        return [f"{_PREFIX}.*"]

    def generate_content_async(self, llm_request: LlmRequest, stream: bool = False) -> Responses:
        name = llm_request.model = self.model.removeprefix(_PREFIX)
        llm = routed(LLMRegistry.resolve(name)(model=name), Meter(SIMULATION_STAGE))
        return llm.generate_content_async(llm_request, stream)


def metered_name(model: str) -> str:
    _register()
    return _PREFIX + model.removeprefix(_PREFIX)


@functools.cache
def _register() -> None:
    LLMRegistry.register(AdkRunctxMetered)
