"""Every use of a private name of ADK's, so that an upgrade has one file to check."""

from __future__ import annotations

import copy
import functools
import importlib
import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any

import google.adk
from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.models.registry import LLMRegistry
from google.adk.optimization import gepa_root_agent_optimizer as root_module
from google.adk.optimization import gepa_root_agent_prompt_optimizer as prompt_module
from google.adk.tools.skill_toolset import SkillToolset
from google.genai import types

from .._core.errors import SafeToQuoteError
from . import deriving

Candidate = dict[str, str]
Reflect = Callable[[Any], str]
Step = Callable[..., Awaitable[Any]]


class UnsupportedAdkError(SafeToQuoteError):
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


@functools.cache
def _module(name: str) -> Any:
    try:
        return importlib.import_module(f"google.adk.{name}")
    except ModuleNotFoundError as error:
        if not str(error.name).startswith("google.adk"):
            raise
        raise _unsupported(name) from error


def _is_a(value: object, module: str, class_name: str) -> bool:
    """Many of ADK's modules need extras. If one is not loaded, nothing is of its classes."""
    return isinstance(value, getattr(sys.modules.get(f"google.adk.{module}"), class_name, ()))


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


class SimpleParts:
    """ADK's steps of a `SimplePromptOptimizer`, on a copy that serves one run."""

    def __init__(self, optimizer: Any, config: object) -> None:
        self.llm: BaseLlm = _need(optimizer, "_llm")
        self._plain = copy.copy(optimizer)
        self._plain._config = config
        self._propose = _need(self._plain, "_generate_candidate_prompt")
        self.score: Step = _need(self._plain, "_score_agent_on_batch")
        self.validate: Step = _need(self._plain, "_run_final_validation")

    async def propose(self, llm: BaseLlm, best: LlmAgent, best_score: float) -> str:
        self._plain._llm = llm
        text: str = await self._propose(best, best_score)
        return text

    def with_steps(self, propose: Step, score: Step, validate: Step) -> Any:
        """Return an optimizer whose loop takes these steps in place of its own."""
        worker = copy.copy(self._plain)
        worker._generate_candidate_prompt = propose
        worker._score_agent_on_batch = score
        worker._run_final_validation = validate
        return worker


def placeholders_in(instruction: str) -> dict[str, bool]:
    """Return the names that ADK would fill in, each with whether it is required."""
    templates = _module("flows.llm_flows.prompt._instructions_utils")
    is_state_name = _need(templates, "_is_valid_state_name")
    found: dict[str, bool] = {}
    for match in _need(templates, "_TEMPLATE_VAR_PATTERN").finditer(instruction):
        inside = match[0].strip("{}").strip()
        name = inside.removesuffix("?")
        if name.startswith("artifact.") or is_state_name(name):
            found[name] = found.get(name, False) or name == inside
    return found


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
        shared = _module("optimization._gepa_utils")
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


def agent_with(seed: LlmAgent, prompt: str, skills: dict[str, str]) -> LlmAgent:
    """Return a copy of `seed` with this instruction, and these instructions for its skills."""
    if skills == skills_of(seed):
        return seed.clone(update={"instruction": prompt})
    key = _need(root_module, "_SKILL_KEY_TEMPLATE")
    candidate = {key.format(skill_name=name): text for name, text in skills.items()}
    candidate[_need(root_module, "_AGENT_PROMPT_KEY")] = prompt
    built: LlmAgent = _need(root_module, "_create_agent_from_candidate")(seed, candidate)
    return built


@functools.cache
def _adapter_class(create: Callable[[], type[Any]]) -> type[Any]:
    return create()


# Evaluation


def is_local_eval(sampler: object) -> bool:
    return _is_a(sampler, "optimization.local_eval_sampler", "LocalEvalSampler")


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


def default_retry_options() -> types.HttpRetryOptions:
    """What ADK's evaluation puts on a request that has no retry options."""
    module = _module("evaluation._retry_options_utils")
    options: types.HttpRetryOptions = _need(module, "_DEFAULT_HTTP_RETRY_OPTIONS")
    return options


def eval_sets_of(sampler: object) -> Any:
    return _need(sampler, "_eval_sets_manager")


def metric_registry_of(sampler: object) -> Any:
    return _need(sampler, "_metric_evaluator_registry")


def evaluator_class(registry: object, metric_name: str) -> Any:
    return _need(registry, "_registry")[metric_name][0]


def local_eval_reading(sampler: Any, eval_sets: object, registry: object) -> Any:
    """Copy a `LocalEvalSampler`, with another eval sets manager and metric registry."""
    clone = copy.copy(sampler)
    clone._eval_sets_manager, clone._metric_evaluator_registry = eval_sets, registry
    return clone


def own_way_to_run_cases(sampler: Any) -> Step | None:
    """Return the method that runs cases, if a subclass of `LocalEvalSampler` overrides it."""
    method: Step = _need(sampler, "_evaluate_agent")
    adks = _module("optimization.local_eval_sampler").LocalEvalSampler._evaluate_agent
    return None if getattr(method, "__func__", None) is adks else method


def run_cases_with(sampler: Any, run_cases: Step) -> None:
    sampler._evaluate_agent = run_cases


async def run_case(
    sampler: Any, agent: LlmAgent, eval_set_id: str, case_id: str, *, app: object
) -> Any:
    """Take ADK's two steps for one case, in this task. Return `None` if there is no such case."""
    adk, config = _module("optimization.local_eval_sampler"), _need(sampler, "_config")
    case = eval_sets_of(sampler).get_eval_case(config.app_name, eval_set_id, case_id)
    if case is None:
        return None
    service = adk.LocalEvalService(
        root_agent=agent,
        eval_sets_manager=eval_sets_of(sampler),
        metric_evaluator_registry=metric_registry_of(sampler),
        user_simulator_provider=adk.UserSimulatorProvider(config.eval_config.user_simulator_config),
        app=app,
    )
    how = adk.InferenceConfig()
    inference = await _need(service, "_perform_inference_single_eval_item")(
        config.app_name, eval_set_id, case, agent, how.use_live, how.live_timeout_seconds
    )
    metrics = adk.EvaluateConfig(eval_metrics=adk.get_eval_metrics_from_config(config.eval_config))
    _, result = await _need(service, "_evaluate_single_inference_result")(inference, metrics)
    return result


# Judges that decide by majority


class MajorityJudge:
    """One of ADK's match or rubric judges. A *turn* is an actual and an expected invocation."""

    _options_name = "_judge_model_options"
    _sample_name = "_evaluate_single_sample"

    def __init__(self, evaluator: Any) -> None:
        self._evaluator = evaluator
        self._options = _need(evaluator, self._options_name)
        self.num_samples: int = self._options.num_samples
        self.sample: Step = _need(evaluator, self._sample_name)

    def sample_with(self, vote: Step) -> None:
        """Have the judge take one sample for each turn, all turns at once, by calling `vote`."""
        update = {"num_samples": 1, "parallelism_limit": sys.maxsize}
        setattr(self._evaluator, self._options_name, self._options.model_copy(update=update))
        setattr(self._evaluator, self._sample_name, vote)

    def questions(self, *turn: Any) -> list[str]:
        """Return the ids of the turn's rubrics, if the judge has rubrics."""
        if not hasattr(self._evaluator, "create_effective_rubrics_list"):
            return []
        self._evaluator.create_effective_rubrics_list(turn[0].rubrics)
        return [rubric.rubric_id for rubric in self._evaluator.get_effective_rubrics_list()]

    def aggregate(self, samples: list[Any]) -> Any:
        return self._evaluator.aggregate_per_invocation_samples(samples)

    def rebuild(self, fields: dict[str, Any], *turn: Any) -> Any:
        """Make a sample of a verdict's saved fields."""
        result_class = _module("evaluation.evaluator").PerInvocationResult
        return result_class(actual_invocation=turn[0], expected_invocation=turn[1], **fields)


class _SimulatedUsersJudge(MajorityJudge):
    """Its samples are bare scores, which know nothing of their turn."""

    _options_name = "_llm_options"
    _sample_name = "_sample_llm"

    def aggregate(self, samples: list[Any]) -> Any:
        return _need(self._evaluator, "_aggregate_samples")(samples)

    def rebuild(self, fields: dict[str, Any], *turn: Any) -> Any:
        return _module("evaluation.llm_as_judge").AutoRaterScore(**fields)


def majority_judge(evaluator: Any) -> MajorityJudge | None:
    """Return `None` for a metric that does not vote, or that a subclass has vote differently."""

    def is_adks(method_name: str, class_name: str) -> bool:
        method = getattr(evaluator, method_name, None)
        is_shipped = getattr(method, "__module__", "").startswith("google.adk.")
        return is_shipped and getattr(method, "__qualname__", "").startswith(f"{class_name}.")

    per_turn, aggregate = "PerTurnUserSimulatorQualityV1", "aggregate_per_invocation_samples"
    if is_adks("_aggregate_samples", per_turn) and is_adks("_evaluate_intermediate_turn", per_turn):
        return _SimulatedUsersJudge(evaluator)
    aggregator = type(getattr(evaluator, "_per_invocation_results_aggregator", None)).__name__
    by_majority = is_adks(aggregate, "FinalResponseMatchV2Evaluator") or (
        is_adks(aggregate, "RubricBasedEvaluator")
        and aggregator == "MajorityVotePerInvocationResultsAggregator"
    )
    return MajorityJudge(evaluator) if by_majority else None


# Parts that build their model from a name, the first time that they need it


def with_wrapped_model(part: Any, wrap: Callable[[BaseLlm], BaseLlm]) -> Any:
    """Copy a semantic matcher or an `LlmClassifier`. Return `None` for any other part."""
    if _is_a(part, "labs.classifiers._llm_classifier", "LlmClassifier"):
        llm = _need(part, "_get_llm")()
        wrapped = wrap(llm)
        return part if wrapped is llm else part.model_copy(update={"model": wrapped})
    if _is_a(part, "tools.tool_args_matcher._semantic_arg_matcher", "SemanticArgMatcher"):
        name = part.model or _need(part, "_DEFAULT_MODEL")
        llm = _need(part, "_llm") or LLMRegistry.new_llm(name)
        if (wrapped := wrap(llm)) is not llm:
            part = part.model_copy()
            part._llm = wrapped
        return part
    return None


_SIMULATION = "tools.environment_simulation.environment_simulation_"


def simulation_behind(callback: Callable[..., object]) -> Any:
    """Return the engine of an environment simulation's callback, or `None` for another one."""
    if callback.__module__ != f"google.adk.{_SIMULATION}factory":
        return None
    return inspect.getclosurevars(callback).nonlocals["simulator_engine"]


def replace_simulation(plugin: Any, replace: Callable[[Any], Any]) -> None:
    """Change the engine of an `EnvironmentSimulationPlugin`. Leave any other plugin alone."""
    if _is_a(plugin, f"{_SIMULATION}plugin", "EnvironmentSimulationPlugin"):
        plugin._simulator_engine = replace(_need(plugin, "_simulator_engine"))


def simulation_with(
    engine: Any, rename: Callable[[str], str], wrap_parts: Callable[[Any], Any]
) -> Any:
    """Return an engine that shares this one's state, with another model name for its mocks."""
    config = _need(engine, "_config")
    name = rename(config.simulation_model)
    if name == config.simulation_model:
        return engine
    update = {"simulation_model": name}
    # Newer ADKs adjust the request's config by the model's name, so that is done first.
    if adjust := getattr(_module(f"{_SIMULATION}engine"), "_simulation_model_configuration", None):
        update["simulation_model_configuration"] = adjust(config)
    analyzer = _need(engine, "_analyzer")
    changed = {
        "_config": config.model_copy(update=update),
        "_analyzer": deriving.overlay(analyzer, {"_llm": wrap_parts(_need(analyzer, "_llm"))}),
        "_args_matchers": wrap_parts(getattr(engine, "_args_matchers", {})),
    }
    return deriving.overlay(engine, changed)


# Plugins


def calling_runner() -> Any:
    """In a plugin's callback, return the `Runner`, or `None` if it cannot be found.

    ADK hands a plugin the root only if that is an agent. A workflow is found on the call stack.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("google.adk."):
            for name in ("runner", "self"):
                if _is_a(found := frame.f_locals.get(name), "runners", "Runner"):
                    return found
        frame = frame.f_back
    return None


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


def is_local_storage(storage: object) -> bool:
    """Whether an eval sets manager keeps its sets as files in the agent's folder."""
    return hasattr(storage, "_get_eval_set_file_path")


# Model clients


def is_adk_client(llm: BaseLlm) -> bool:
    classes = (cls for cls in type(llm).__mro__ if issubclass(cls, BaseLlm) and cls is not BaseLlm)
    return any(cls.__module__.startswith("google.adk.") for cls in classes)


def client_arguments(llm: BaseLlm) -> dict[str, Any]:
    """Return the keywords that a `LiteLlm` adds to each request. Other clients have none."""
    is_litellm = _is_a(llm, "models.lite_llm", "LiteLlm")
    return dict(_need(llm, "_additional_args")) if is_litellm else {}


def is_fallback_model(llm: BaseLlm) -> bool:
    """Whether it only hands each request on to its models in turn, as ADK's class does."""
    method = _module("models._fallback_model").FallbackModel.generate_content_async
    written = (vars(cls).get("generate_content_async") for cls in type(llm).__mro__)
    not_ours = (each for each in written if each and not each.__module__.startswith("adk_runctx."))
    return next(not_ours, None) is method


def primary_of(fallback_model: Any) -> BaseLlm:
    primary: BaseLlm = _need(fallback_model, "_delegate")(fallback_model.models[0])
    return primary


def falling_back_through(fallback_model: BaseLlm, wrap: Callable[[BaseLlm], BaseLlm]) -> Any:
    """Return its `generate_content_async`, calling `wrap(model)` in the place of each model."""
    clone, resolve = copy.copy(fallback_model), _need(fallback_model, "_delegate")
    vars(clone)["_delegate"] = lambda entry: wrap(resolve(entry))
    return _module("models._fallback_model").FallbackModel.generate_content_async.__get__(clone)


def model_name_patterns() -> list[str]:
    """Return the regular expressions by which ADK knows a model's name."""
    return list(getattr(_module("models.registry"), "_llm_registry_dict", ()))
