"""The private parts of ADK's `LocalEvalSampler`, and of the service that runs its cases.

`adapt_local_eval` is the one place that changes a sampler. Metering uses it, and a job uses it
again on the metered copy, to run one case at a time.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any, cast

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.genai import types

from .lookup import Step, adk_module, is_adk_instance, require_attribute


def is_local_eval(sampler: object) -> bool:
    return is_adk_instance(sampler, "optimization.local_eval_sampler", "LocalEvalSampler")


def local_eval_config(sampler: object) -> Any:
    return require_attribute(sampler, "_config").eval_config


def local_eval_set(sampler: object, example_set: str) -> Any:
    """Return the eval set from which a `LocalEvalSampler` takes these examples."""
    return eval_sets_of(sampler).get_eval_set(
        app_name=require_attribute(sampler, "_config").app_name,
        eval_set_id=require_attribute(sampler, "_get_selected_example_set_id")(example_set),
    )


def default_retry_options() -> types.HttpRetryOptions:
    """Return the retry options that ADK's evaluation puts on a request that has none."""
    module = adk_module("evaluation._retry_options_utils")
    return cast(types.HttpRetryOptions, require_attribute(module, "_DEFAULT_HTTP_RETRY_OPTIONS"))


def eval_sets_of(sampler: object) -> Any:
    """Return the `EvalSetsManager` of a `LocalEvalSampler`."""
    return require_attribute(sampler, "_eval_sets_manager")


def evaluator_class(registry: object, metric_name: str) -> Any:
    """Return the class that a metric registry has for this metric."""
    return require_attribute(registry, "_registry")[metric_name][0]


def adapt_local_eval(
    sampler: Any,
    *,
    prepare_evaluator: Callable[[Any, Any], object],
    wrap_run_cases: Callable[[Any, Step], Step],
    on_evaluator_error: Callable[[str, Exception], object] = lambda *_: None,
    eval_config: object = None,
    eval_sets: object = None,
) -> Any:
    """Return a changed copy of a `LocalEvalSampler`.

    `prepare_evaluator` gets each new evaluator and its metric, after any earlier adaptation has.
    `on_evaluator_error` gets the name of a metric whose evaluator cannot be built, and the error.
    `wrap_run_cases` gets the copy and its method that runs cases, and returns the method to use.
    That takes the place of an earlier wrapper, which must have used `functools.wraps`.
    """
    clone = copy.copy(sampler)
    if eval_config is not None:
        config = require_attribute(sampler, "_config")
        clone._config = config.model_copy(update={"eval_config": eval_config})
    if eval_sets is not None:
        clone._eval_sets_manager = eval_sets
    registry = require_attribute(sampler, "_metric_evaluator_registry")
    registry = _PreparingRegistry(registry, prepare_evaluator, on_evaluator_error)
    clone._metric_evaluator_registry = registry
    clone._evaluate_agent = wrap_run_cases(clone, _unwrapped_run_cases(clone))
    return clone


class _PreparingRegistry:
    """Wraps a metric registry, which builds a new evaluator for each use, to prepare each one."""

    def __init__(
        self,
        registry: Any,
        prepare: Callable[[Any, Any], object],
        on_error: Callable[[str, Exception], object],
    ) -> None:
        self._inner = registry
        self._prepare = prepare
        self._on_error = on_error

    def get_evaluator(self, eval_metric: Any) -> Any:
        try:
            evaluator = self._inner.get_evaluator(eval_metric=eval_metric)
            self._prepare(evaluator, eval_metric)
        except Exception as error:
            self._on_error(eval_metric.metric_name, error)
            raise
        return evaluator

    def __getattr__(self, name: str) -> Any:
        return getattr(super().__getattribute__("_inner"), name)


def _unwrapped_run_cases(sampler: Any) -> Step:
    """Return the method that runs cases, without our wrapper and bound to this very copy."""
    method: Any = require_attribute(sampler, "_evaluate_agent")
    method = method if inspect.ismethod(method) else getattr(method, "__wrapped__", method)
    is_from_class = getattr(method, "__func__", None) is type(sampler)._evaluate_agent
    return cast(Step, MethodType(method.__func__, sampler) if is_from_class else method)


def is_overridden(run_cases: Step) -> bool:
    """Whether a sampler's method that runs cases is the user's, and not ADK's."""
    original = adk_module("optimization.local_eval_sampler").LocalEvalSampler._evaluate_agent
    return getattr(run_cases, "__func__", None) is not original


async def run_case(
    sampler: Any,
    agent: LlmAgent,
    eval_set_id: str,
    case_id: str,
    *,
    app: App | None,
    order: Callable[[str], int],
    ends_scoring: Callable[[Any], bool],
    on_simulated_user: Callable[[Any], object],
    on_agent_error: Callable[[str], object],
) -> Any:
    """Run and evaluate one case in this task, as ADK does. Return `None` if it does not exist.

    Metrics run in the `order` of their names, until one's result `ends_scoring`.
    `on_simulated_user` gets the case's simulated user, before its first message. `on_agent_error`
    gets the message of what the agent raised, which ADK's result leaves out.
    """
    adk = adk_module("optimization.local_eval_sampler")
    config = require_attribute(sampler, "_config")
    case = eval_sets_of(sampler).get_eval_case(config.app_name, eval_set_id, case_id)
    if case is None:
        return None
    users = adk.UserSimulatorProvider(config.eval_config.user_simulator_config)
    provide = users.provide

    def provide_and_report(case: Any) -> Any:
        on_simulated_user(user := provide(case))
        return user

    users.provide = provide_and_report
    service = adk.LocalEvalService(
        root_agent=agent,
        eval_sets_manager=eval_sets_of(sampler),
        metric_evaluator_registry=require_attribute(sampler, "_metric_evaluator_registry"),
        user_simulator_provider=users,
        app=app,
    )
    defaults = adk.InferenceConfig()
    inference = await require_attribute(service, "_perform_inference_single_eval_item")(
        config.app_name, eval_set_id, case, agent, defaults.use_live, defaults.live_timeout_seconds
    )
    if inference.error_message is not None:
        on_agent_error(inference.error_message)
    metrics = adk.get_eval_metrics_from_config(config.eval_config)
    metrics.sort(key=lambda metric: order(metric.metric_name))
    evaluate_metric = require_attribute(service, "_evaluate_metric_for_eval_case")

    async def evaluate_unless_ended(*arguments: Any) -> None:
        if not any(map(ends_scoring, arguments[-1])):  # It lists the results so far.
            await evaluate_metric(*arguments)

    service._evaluate_metric_for_eval_case = evaluate_unless_ended
    evaluate = require_attribute(service, "_evaluate_single_inference_result")
    _, result = await evaluate(inference, adk.EvaluateConfig(eval_metrics=metrics))
    return result


def keeping_results(sampler: Any, results: list[Any]) -> Any:
    """Return a copy of a `LocalEvalSampler` that adds each case's whole result to `results`."""
    run_cases = require_attribute(sampler, "_evaluate_agent")

    async def run_and_keep(*args: Any, **kwargs: Any) -> Any:
        results.extend(found := await run_cases(*args, **kwargs))
        return found

    clone = copy.copy(sampler)
    clone._evaluate_agent = run_and_keep
    return clone
