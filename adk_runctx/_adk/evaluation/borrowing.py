"""Lends the agent's own model object, with its address and key, to judges and simulated users.

Theory of operation. ADK builds those from a model's name, which would lose the address and the
key. So their config holds a *placeholder* name. ADK builds a model from it that can send nothing,
and `lend` then puts the real model and its name in its place. The placeholder has a digest of the
model's settings, so saved scores and verdicts depend on those as they would on a name.
"""

import copy
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

from google.adk.evaluation.simulation import llm_backed_user_simulator as backed
from google.adk.evaluation.simulation.user_simulator import register_user_simulator
from google.adk.models.base_llm import BaseLlm
from google.adk.models.registry import LLMRegistry
from google.adk.workflow import BaseNode
from google.genai import types
from pydantic import BaseModel, Field

from ..._core.candidates import digest
from ..._core.errors import BadInput
from ..declarations import declared
from ..metering.models import Meter, routed
from ..seams.clients import client_arguments
from ..seams.scoring import set_client_arguments
from ..tree import llm_agents_in

_PREFIX = "AdkRunctxBorrowed:"
# What shapes the agent's own answers, under the names that the clients and providers use.
_NOT_BORROWED = {
    *("thinking", "think", "thinking_config", "thinkingConfig", "thinking_budget", "effort"),
    *("reasoning", "reasoning_effort", "enable_thinking", "include_reasoning"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict"),
    *("stop", "stop_sequences"),
    *("response_format", "response_schema", "response_mime_type", "format", "output_config"),
    *("guided_json", "guided_choice", "guided_regex", "structured_outputs"),
}
_NESTED_SETTINGS = {"extra_body", "extra_request_args", "chat_template_kwargs", "options", "text"}


def borrowed_model(root: BaseNode) -> BaseLlm:
    """Return the first model in a tree, without what shapes the agent's own answers.

    If no agent names a model, it is ADK's default one, to which the agents send the cases anyway.
    """
    agents = llm_agents_in(root)
    if not agents:
        raise BadInput(f"{root.name!r} has no model to borrow: name one, as with --judge-model")
    plain: BaseLlm = _plain(next((a for a in agents if a.model), agents[0]).canonical_model)
    return plain


def _plain(value: Any) -> Any:
    """Return a model or a list of models without those settings, and any other value as it is."""
    if type(value) is list and any(isinstance(item, BaseLlm) for item in value):
        return list(map(_plain, value))
    if not isinstance(value, BaseLlm):
        return value
    clone = copy.copy(value)
    for name, field in type(value).model_fields.items():
        if name in _NOT_BORROWED and not field.is_required():
            vars(clone)[name] = field.get_default(call_default_factory=True)
            clone.model_fields_set.discard(name)
        elif (held := vars(value)[name]) is not value:
            vars(clone)[name] = _plain_settings(held) if name in _NESTED_SETTINGS else _plain(held)
    if arguments := client_arguments(value):
        set_client_arguments(clone, _plain_settings(arguments))
    return clone


def _plain_settings(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    kept = ((name, each) for name, each in settings.items() if name not in _NOT_BORROWED)
    return {n: _plain_settings(each) if n in _NESTED_SETTINGS else each for n, each in kept}


def placeholder_for(llm: BaseLlm) -> str:
    """Return the name to put in a config. It is the same at every load of the same model."""
    return f"{_PREFIX}{llm.model}#{digest(declared(llm))[:12]}"


def real_name(name: str) -> str:
    """Return the name of the model that a placeholder stands for. Any other name is unchanged."""
    return name.removeprefix(_PREFIX).rpartition("#")[0] if name.startswith(_PREFIX) else name


def lend(borrow: Callable[[], BaseLlm], owner: object) -> None:
    """Put the model and its name wherever a new evaluator or simulated user has a placeholder."""

    def is_placeholder(value: object) -> bool:
        return isinstance(value, str) and value.startswith(_PREFIX)

    for name, value in list(vars(owner).items()):
        if isinstance(value, AdkRunctxBorrowed):
            setattr(owner, name, borrow())
        elif is_placeholder(value):
            setattr(owner, name, real_name(value))
        elif isinstance(value, BaseModel) and any(is_placeholder(item) for _, item in value):
            update = {key: real_name(item) for key, item in value if is_placeholder(item)}
            setattr(owner, name, value.model_copy(update=update))


class AdkRunctxBorrowed(BaseLlm):
    """What ADK builds from a placeholder. `LLMRegistry` takes the prefix for this class's name."""

    @classmethod
    def supported_models(cls) -> list[str]:
        return [f"{_PREFIX}.*"]

    def generate_content_async(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError("this metric cannot borrow the agent's model: name a judge model")


class BorrowingUserConfig(backed.LlmBackedUserSimulatorConfig):
    """The config of a simulated user that speaks through `llm`, with no thinking settings."""

    is_metered: ClassVar[bool] = True
    llm: Any = Field(exclude=True, repr=False)
    model_configuration: types.GenerateContentConfig = types.GenerateContentConfig()


class _BorrowingUser(backed.LlmBackedUserSimulator):
    def __init__(self, *, config: Any, **arguments: Any) -> None:
        super().__init__(config=config, **arguments)
        lend(lambda: routed(config.llm, Meter("user_simulator")), self)


LLMRegistry.register(AdkRunctxBorrowed)
register_user_simulator(BorrowingUserConfig, _BorrowingUser)
