"""The insides of a `LocalEvalSampler`, and of the service that runs its cases."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.genai import types

from .lookup import Step, adk_module, is_adk_instance, require_attribute

_METRICS_WITH_NO_MODEL = ("tool_trajectory_avg_score", "response_match_score")


def is_local_eval(sampler: object) -> bool:
    return is_adk_instance(sampler, "optimization.local_eval_sampler", "LocalEvalSampler")


def local_eval_config(sampler: object) -> Any:
    return require_attribute(sampler, "_config").eval_config


def local_eval_set(sampler: object, example_set: str) -> Any:
    """Return the eval set from which a `LocalEvalSampler` takes these examples."""
    return require_attribute(sampler, "_eval_sets_manager").get_eval_set(
        app_name=require_attribute(sampler, "_config").app_name,
        eval_set_id=require_attribute(sampler, "_get_selected_example_set_id")(example_set),
    )


def local_eval_copy(sampler: Any, eval_config: object, wrap_registry: Callable[[Any], Any]) -> Any:
    """Copy a `LocalEvalSampler`, with another eval config and a wrapped metric registry."""
    clone = copy.copy(sampler)
    clone._config = require_attribute(sampler, "_config").model_copy(
        update={"eval_config": eval_config}
    )
    clone._metric_evaluator_registry = wrap_registry(
        require_attribute(sampler, "_metric_evaluator_registry")
    )
    return clone


def default_retry_options() -> types.HttpRetryOptions:
    """What ADK's evaluation puts on a request that has no retry options."""
    module = adk_module("evaluation._retry_options_utils")
    options: types.HttpRetryOptions = require_attribute(module, "_DEFAULT_HTTP_RETRY_OPTIONS")
    return options


def eval_sets_of(sampler: object) -> Any:
    return require_attribute(sampler, "_eval_sets_manager")


def metric_registry_of(sampler: object) -> Any:
    return require_attribute(sampler, "_metric_evaluator_registry")


def evaluator_class(registry: object, metric_name: str) -> Any:
    return require_attribute(registry, "_registry")[metric_name][0]


def local_eval_with(sampler: Any, eval_sets: object, registry: object) -> Any:
    """Copy a `LocalEvalSampler`, with another eval sets manager and metric registry."""
    clone = copy.copy(sampler)
    clone._eval_sets_manager, clone._metric_evaluator_registry = eval_sets, registry
    return clone


def way_to_run_cases(sampler: Any) -> Step:
    """Return the method that runs cases, without our wrapper and bound to this very copy."""
    method: Any = require_attribute(sampler, "_evaluate_agent")
    method = method if inspect.ismethod(method) else getattr(method, "__wrapped__", method)
    is_the_classes = getattr(method, "__func__", None) is type(sampler)._evaluate_agent
    bound: Step = MethodType(method.__func__, sampler) if is_the_classes else method
    return bound


def is_adks_way_to_run_cases(method: Step) -> bool:
    adks = adk_module("optimization.local_eval_sampler").LocalEvalSampler._evaluate_agent
    return getattr(method, "__func__", None) is adks


def run_cases_with(sampler: Any, run_cases: Step) -> None:
    sampler._evaluate_agent = run_cases


async def run_case(
    sampler: Any,
    agent: LlmAgent,
    eval_set_id: str,
    case_id: str,
    *,
    app: App | None,
    until_one_fails: bool,
    watch_user: Callable[[Any], object],
    on_error: Callable[[str], object],
) -> Any:
    """Take ADK's two steps for one case, in this task. Return `None` if there is no such case.

    `watch_user` is given the case's simulated user, before its first message. `on_error` is given
    the message of what the agent raised, which ADK's result leaves out.
    """
    adk, config = (
        adk_module("optimization.local_eval_sampler"),
        require_attribute(sampler, "_config"),
    )
    case = eval_sets_of(sampler).get_eval_case(config.app_name, eval_set_id, case_id)
    if case is None:
        return None
    users = adk.UserSimulatorProvider(config.eval_config.user_simulator_config)
    provide = users.provide

    def provide_watched(case: Any) -> Any:
        watch_user(user := provide(case))
        return user

    users.provide = provide_watched
    service = adk.LocalEvalService(
        root_agent=agent,
        eval_sets_manager=eval_sets_of(sampler),
        metric_evaluator_registry=metric_registry_of(sampler),
        user_simulator_provider=users,
        app=app,
    )
    how = adk.InferenceConfig()
    inference = await require_attribute(service, "_perform_inference_single_eval_item")(
        config.app_name, eval_set_id, case, agent, how.use_live, how.live_timeout_seconds
    )
    if inference.error_message:
        on_error(inference.error_message)
    metrics = adk.get_eval_metrics_from_config(config.eval_config)
    if until_one_fails:
        metrics.sort(key=lambda metric: metric.metric_name not in _METRICS_WITH_NO_MODEL)
        service._evaluate_metric_for_eval_case = functools.partial(
            _unless_failed, require_attribute(service, "_evaluate_metric_for_eval_case")
        )
    evaluate = require_attribute(service, "_evaluate_single_inference_result")
    _, result = await evaluate(inference, adk.EvaluateConfig(eval_metrics=metrics))
    return result


async def _unless_failed(judge: Step, *arguments: Any) -> None:
    """The last argument has the results of the metrics so far. One failure fails the case."""
    if not any(result.eval_status.name == "FAILED" for result in arguments[-1]):
        await judge(*arguments)
