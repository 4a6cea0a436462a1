"""Every use of a private name of ADK's, so that an upgrade has one file to check."""

from __future__ import annotations

import copy
import functools
import importlib
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import google.adk
from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.optimization import gepa_root_agent_optimizer as root_module
from google.adk.optimization import gepa_root_agent_prompt_optimizer as prompt_module
from google.adk.tools.skill_toolset import SkillToolset
from google.genai import types

from .._core.errors import Explained

Candidate = dict[str, str]
Reflect = Callable[[Any], str]


class UnsupportedAdkError(Explained):
    """The installed ADK lacks a private name that we rely on."""


def _need(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise _unsupported(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}") from None


def _unsupported(name: str) -> UnsupportedAdkError:
    return UnsupportedAdkError(
        f"google-adk {google.adk.__version__} has no {name}, which adk-runctx relies on: "
        "install a google-adk in the range that adk-runctx requires"
    )


# The optimizers' own state


def adopt_model(optimizer: Any, config: Any, model: BaseLlm) -> None:
    """Stand in for ADK's constructor, which would look the config's model name up."""
    if not isinstance(model, BaseLlm):
        raise TypeError(
            f"model must be a BaseLlm; got {type(model).__name__}. "
            "A model's name goes in the config's optimizer_model"
        )
    # Clients send a request to the model that it names, and ADK takes that from the config.
    optimizer._config = config.model_copy(update={"optimizer_model": model.model})
    optimizer._llm = model
    optimizer._llm_class = lambda **_: optimizer._llm


def config_of(optimizer: object) -> Any:
    return _need(optimizer, "_config")


def simple_worker(
    optimizer: Any,
    config: object,
    govern_model: Callable[[BaseLlm], BaseLlm],
    on_best: Callable[[LlmAgent], None],
) -> Any:
    """Copy a `SimplePromptOptimizer` for one run. It tells `on_best` of each accepted agent."""
    worker = copy.copy(optimizer)
    worker._config = config
    worker._llm = govern_model(_need(optimizer, "_llm"))

    def reporting(step: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        def step_with_report(best_agent: LlmAgent, *args: Any, **kwargs: Any) -> Awaitable[Any]:
            on_best(best_agent)
            return step(best_agent, *args, **kwargs)

        return step_with_report

    for name in ("_generate_candidate_prompt", "_run_final_validation"):
        setattr(worker, name, reporting(_need(worker, name)))
    return worker


# GEPA


class _InlineLoop:
    """Takes the place of the asyncio loop that ADK's adapters post their sampler calls to.

    It runs the coroutine on the spot, in GEPA's thread. That frees `evaluate` from asyncio
    without a copy of it, provided that the sampler blocks and never suspends.
    """

    def call_soon_threadsafe(self, callback: Callable[[], None]) -> None:
        callback()

    def create_task(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        done: Future[Any] = Future()
        try:
            coroutine.send(None)
        except StopIteration as returned:
            done.set_result(returned.value)
        return done


class GepaParts:
    """ADK's pieces of `GEPARootAgentPromptOptimizer`. Building this finds every one of them."""

    module: Any = prompt_module
    _prompt_key_name = "_AGENT_PROMPT_NAME"

    def __init__(self, optimizer: object) -> None:
        try:
            shared = importlib.import_module("google.adk.optimization._gepa_utils")
        except ImportError as error:
            raise _unsupported("optimization._gepa_utils") from error
        self.generate_reflection = _need(shared, "generate_reflection_response")
        self._static_instruction = _need(shared, "require_static_instruction")
        self._prompt_key = _need(self.module, self._prompt_key_name)
        self._adapter_class = _adapter_class(_need(self.module, "_create_agent_gepa_adapter_class"))
        self.llm_class: Callable[..., BaseLlm] = _need(optimizer, "_llm_class")

    def adapter(self, agent: LlmAgent, blocking_sampler: object, reflect: Reflect) -> Any:
        return self._adapter_class(agent, blocking_sampler, _InlineLoop())

    def seed(self, agent: LlmAgent) -> Candidate:
        return {self._prompt_key: self._static_instruction(agent)}

    def agent(self, initial: LlmAgent, candidate: Candidate) -> LlmAgent:
        return initial.clone(update={"instruction": candidate[self._prompt_key]})

    def reflection_config(self, config: Any) -> Any:
        adjust = getattr(self.module, "_with_gemini_4_thinking_level", None)
        if adjust is None:  # older ADKs, and the other optimizer, send the config as it is
            return config.model_configuration
        return adjust(
            config.model_configuration,
            model=config.optimizer_model,
            default_thinking_config=_need(self.module, "_DEFAULT_THINKING_CONFIG"),
            thinking_level=types.ThinkingLevel.HIGH,
        )


class GepaRootParts(GepaParts):
    """ADK's pieces of `GEPARootAgentOptimizer`, which also rewrites skills."""

    module = root_module
    _prompt_key_name = "_AGENT_PROMPT_KEY"

    def __init__(self, optimizer: object) -> None:
        super().__init__(optimizer)
        self._skill_key = _need(self.module, "_SKILL_KEY_TEMPLATE")
        self._build_agent = _need(self.module, "_create_agent_from_candidate")

    def adapter(self, agent: LlmAgent, blocking_sampler: object, reflect: Reflect) -> Any:
        return self._adapter_class(agent, blocking_sampler, _InlineLoop(), reflect)

    def seed(self, agent: LlmAgent) -> Candidate:
        skills = {self._skill_key.format(skill_name=n): t for n, t in skills_of(agent).items()}
        return skills | super().seed(agent)  # GEPA takes the components in this order

    def agent(self, initial: LlmAgent, candidate: Candidate) -> LlmAgent:
        built: LlmAgent = self._build_agent(initial, candidate)
        return built


def skills_of(agent: LlmAgent) -> dict[str, str]:
    """Return each skill's instructions, by its name."""
    toolsets = [tool for tool in agent.tools if isinstance(tool, SkillToolset)]
    return {skill.name: skill.instructions for toolset in toolsets for skill in toolset.skills}


@functools.cache
def _adapter_class(create: Callable[[], type[Any]]) -> type[Any]:
    return create()


# Evaluation


def local_eval_config(sampler: object) -> Any:
    return _need(sampler, "_config").eval_config


def local_eval_set(sampler: object, example_set: str) -> Any:
    """Return the eval set from which a `LocalEvalSampler` takes these examples."""
    return _need(sampler, "_eval_sets_manager").get_eval_set(
        app_name=_need(sampler, "_config").app_name,
        eval_set_id=_need(sampler, "_get_selected_example_set_id")(example_set),
    )


def local_eval_copy(sampler: Any, eval_config: object, wrap_registry: Callable[[Any], Any]) -> Any:
    """Copy a `LocalEvalSampler`, with another eval config and a wrapped metric registry."""
    clone = copy.copy(sampler)
    clone._config = _need(sampler, "_config").model_copy(update={"eval_config": eval_config})
    clone._metric_evaluator_registry = wrap_registry(_need(sampler, "_metric_evaluator_registry"))
    return clone


# Plugins


def invocation_of(callback_context: object) -> Any:
    """Return the live invocation context. The public accessor returns a copy."""
    return _need(callback_context, "_invocation_context")


# The command line


def eval_storage(agents_dir: str) -> Any:
    """Return the eval sets manager that `adk optimize` would use."""
    try:
        storage = importlib.import_module("google.adk.cli.utils._eval_storage")
    except ImportError:  # older ADKs read only the agent's folder
        from google.adk.evaluation.local_eval_sets_manager import LocalEvalSetsManager

        return LocalEvalSetsManager(agents_dir=agents_dir)
    return _need(storage, "create_eval_managers")(None, agents_dir)[0]


def eval_set_path(storage: object, app_name: str, eval_set: str) -> Path | None:
    """Return where an eval set's file would be, or None for storage that is not local."""
    locate = getattr(storage, "_get_eval_set_file_path", None)
    return Path(locate(app_name, eval_set)) if locate else None


def litellm_arguments(llm: object) -> dict[str, Any]:
    return dict(_need(llm, "_additional_args"))
