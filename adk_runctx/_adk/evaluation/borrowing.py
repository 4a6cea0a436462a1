"""Lends the agent's own model object, with its address and key, to judges and simulated users.

ADK builds those from a model's name, which would lose the address and the
key. So their config holds a *placeholder* name. ADK builds a model from it that can send nothing,
and `lend` then puts the real model and its name in its place. The placeholder has a digest of the
model's settings, so saved scores and verdicts depend on those as they would on a name.
"""

import copy
import functools
import re
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, TypeVar, cast

from google.adk.evaluation.eval_metrics import BaseCriterion
from google.adk.evaluation.simulation import llm_backed_user_simulator as backed
from google.adk.evaluation.simulation.user_simulator import register_user_simulator
from google.adk.models.base_llm import BaseLlm
from google.adk.models.registry import LLMRegistry
from google.adk.utils.model_name_utils import is_gemini_model
from google.adk.workflow import BaseNode
from google.genai import types
from pydantic import BaseModel, Field
from pydantic.alias_generators import to_snake

from ..._core.candidates import digest
from ..._core.errors import BadInput
from ..declarations import declared
from ..metering.models import Meter, routed
from ..seams.clients import client_arguments
from ..seams.evaluation import adapt_local_eval, evaluator_class, local_eval_config, local_eval_set
from ..seams.scoring import registry_of, set_client_arguments
from ..tree import llm_agents_in

S = TypeVar("S")

_PREFIX = "AdkRunctxBorrowed:"
_AS_WRITTEN = "_adk_runctx_as_written"
# What shapes the agent's own answers, under the names that the clients and providers use.
_THINKING = {
    *("thinking", "think", "thinking_config", "thinkingConfig", "thinking_budget", "effort"),
    *("reasoning", "reasoning_effort", "enable_thinking", "include_reasoning"),
}
_CAPS = {"max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict"}
_FORM = {
    *("stop", "stop_sequences"),
    *("response_format", "response_schema", "response_mime_type", "format", "output_config"),
    *("guided_json", "guided_choice", "guided_regex", "structured_outputs"),
}
_TOOL_SETTINGS = {"parallel_tool_calls", "tool_choice", "function_call", "max_tool_calls"}
_NESTED_SETTINGS = {"extra_body", "extra_request_args", "chat_template_kwargs", "options", "text"}
_NO_THINKING = (0, "none", "off", "false", "disable", "disabled", "minimal")
_THINKING_SWITCHES = re.compile(r"type|enabled|effort|budget|level", re.IGNORECASE)
_LOWEST_DEFAULT_CAP = 4096

_IsDropped = Callable[[str, Any, Any], bool]
"""Takes a setting's name, its value and its default."""


def borrowed_model(root: BaseNode) -> BaseLlm:
    """Return the first model in a tree, without the settings that suit only the agent's answers.

    If no agent names a model, it is ADK's default one, to which the agents send the cases anyway.
    """
    plain: BaseLlm = _without(_suits_only_the_agent, _first_model_in(root))
    return plain


def placeholder_for(root: BaseNode) -> str:
    """Return the name to put in a config. It is the same at every load of the same model."""
    llm = _without(lambda name, *_: name in _THINKING | _CAPS | _FORM, _first_model_in(root))
    return f"{_PREFIX}{llm.model}#{digest(declared(llm))[:12]}"


def _first_model_in(root: BaseNode) -> BaseLlm:
    if not (agents := llm_agents_in(root)):
        raise BadInput(f"{root.name!r} has no model to borrow: name one, as with --judge-model")
    return next((each for each in agents if each.model), agents[0]).canonical_model


def _suits_only_the_agent(name: str, value: Any, default: Any) -> bool:
    """Borrowing must neither make a model think, nor leave it less room for an answer."""
    if name in _CAPS:
        return not (isinstance(value, int) and value > (default or _LOWEST_DEFAULT_CAP))
    return not _turns_thinking_off(value) if name in _THINKING else name in _FORM | _TOOL_SETTINGS


def _turns_thinking_off(value: Any) -> bool:
    if isinstance(value, dict | BaseModel):
        switches = (item for key, item in dict(value).items() if _THINKING_SWITCHES.search(key))
        return any(map(_turns_thinking_off, switches))
    return (value.lower() if isinstance(value, str) else value) in _NO_THINKING


def _without(is_dropped: _IsDropped, value: Any) -> Any:
    """Return a model or a list of models without some settings, and any other value as it is."""
    if type(value) is list and any(isinstance(item, BaseLlm) for item in value):
        return [_without(is_dropped, item) for item in value]
    if not isinstance(value, BaseLlm):
        return value
    clone = copy.copy(value)
    for name, field in type(value).model_fields.items():
        held = vars(value)[name]
        if not field.is_required() and is_dropped(name, held, field.get_default()):
            vars(clone)[name] = field.get_default(call_default_factory=True)
            clone.model_fields_set.discard(name)
        elif held is not value:
            strip = _settings_without if name in _NESTED_SETTINGS else _without
            vars(clone)[name] = strip(is_dropped, held)
    if arguments := client_arguments(value):
        set_client_arguments(clone, _settings_without(is_dropped, arguments))
    return clone


def _settings_without(is_dropped: _IsDropped, settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {
        name: _settings_without(is_dropped, each) if name in _NESTED_SETTINGS else each
        for name, each in settings.items()
        if not is_dropped(name, each, None)
    }


def with_borrowed_models(sampler: S, root: BaseNode) -> S:
    """Return a `LocalEvalSampler` that sends cases to no model which its config does not name.

    Its simulated user also gets ADK's thinking settings, which are Gemini's, only if it is Gemini.
    """
    written = local_eval_config(sampler)
    config = written.model_copy(update={"criteria": dict(written.criteria)})
    name_judges(config, registry_of(sampler), root)
    cases = (local_eval_set(sampler, each).eval_cases for each in ("train", "validation"))
    if any(case.conversation_scenario for each in cases for case in each):
        name_simulated_user(config, root)
        user = config.user_simulator_config
        is_unset = "model_configuration" in type(user).model_fields.keys() - user.model_fields_set
        if (
            is_unset
            and not isinstance(user, BorrowingUserConfig)
            and not is_gemini_model(user.model)
        ):
            plain = {"model_configuration": types.GenerateContentConfig()}
            config.user_simulator_config = user.model_copy(update=plain)
    if config == written:
        return sampler
    adapted: S = lending(sampler, root, config)
    vars(adapted)[_AS_WRITTEN] = sampler
    return adapted


def as_written(sampler: S) -> S:
    """Undo `with_borrowed_models`."""
    return cast(S, vars(sampler).get(_AS_WRITTEN, sampler))


def lending(
    sampler: Any, root: BaseNode, config: Any, prepare: Callable[[Any, Any], object] | None = None
) -> Any:
    """Return the sampler with this config, whose placeholders stand for the model of `root`."""
    borrow = functools.cache(lambda: borrowed_model(root))

    def lend_and_prepare(evaluator: Any, metric: Any) -> None:
        lend(borrow, evaluator)
        if prepare is not None:
            prepare(evaluator, metric)

    return adapt_local_eval(
        sampler,
        eval_config=config,
        prepare_evaluator=lend_and_prepare,
        wrap_run_cases=lambda _, run_cases: run_cases,
    )


def judge_options(config: Any, registry: Any) -> dict[str, dict[str, Any]]:
    """Return the judge's options as they were written, for each metric that has a judge."""
    judges = {}
    for name in (info.metric_name for info in registry.get_registered_metrics()):
        criterion_type = getattr(evaluator_class(registry, name), "criterion_type", BaseCriterion)
        if name in config.criteria and "judge_model_options" in criterion_type.model_fields:
            judges[name] = options_as_written(name, config.criteria[name])
    return judges


def options_as_written(name: str, criterion: Any) -> dict[str, Any]:
    """Return the judge's options that the user set for the metric `name`, in snake case."""
    written = _criterion_as_written(criterion)
    options = written.get("judge_model_options") or written.get("judgeModelOptions") or {}
    if not isinstance(options, dict):
        raise BadInput(f"the judge_model_options of {name!r} must be an object")
    return {to_snake(key): value for key, value in options.items()}


def _criterion_as_written(criterion: Any) -> dict[str, Any]:
    if isinstance(criterion, BaseModel):
        return criterion.model_dump(exclude_unset=True, warnings=False)
    return {"threshold": criterion}


def name_judges(
    config: Any, registry: Any, root: BaseNode, model: str | None = None, **defaults: Any
) -> None:
    """Give each judge `model`, or else the one that its config names, or else the agent's."""
    for name, options in judge_options(config, registry).items():
        if model or not options.get("judge_model"):
            named = defaults | options | {"judge_model": model or placeholder_for(root)}
            written = _criterion_as_written(config.criteria[name])
            written.pop("judgeModelOptions", None)
            written["judge_model_options"] = named
            config.criteria[name] = BaseCriterion.model_validate(written)


def name_simulated_user(config: Any, root: BaseNode) -> None:
    """Give the simulated user the agent's model, unless the config names another."""
    user = config.user_simulator_config or backed.LlmBackedUserSimulatorConfig()
    written = {name: getattr(user, name) for name in user.model_fields_set}
    if "model" in type(user).model_fields and "model" not in written:
        if not isinstance(user, backed.LlmBackedUserSimulatorConfig):
            raise BadInput("the simulated user needs a model in user_simulator_config")
        written |= {"model": placeholder_for(root), "llm": borrowed_model(root)}
        config.user_simulator_config = BorrowingUserConfig(**written)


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
