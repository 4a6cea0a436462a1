"""Builds the samplers of a project's search and of its test."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from google.adk.evaluation.eval_config import EvalConfig
from google.adk.evaluation.in_memory_eval_sets_manager import InMemoryEvalSetsManager
from google.adk.optimization.local_eval_sampler import LocalEvalSampler, LocalEvalSamplerConfig
from google.adk.workflow import BaseNode

from .._adk.evaluation.borrowing import (
    judge_options,
    lending,
    name_judges,
    name_simulated_user,
    with_borrowed_models,
)
from .._adk.evaluation.each_turn import compare_values_first, score_each_turn
from .._adk.evaluation.metrics import MATCH_JUDGE, credit_from, skip_turns_without_data
from .._adk.evaluation.own_metrics import FunctionMetric
from .._adk.evaluation.votes import leave_samples_to_the_search
from .._adk.seams.evaluation import keeping_results
from .._adk.seams.scoring import set_registry
from .._budgets.root import bound_keys
from .._runtime.batch import Batch
from .._runtime.sampler_calls import sampler_call
from .case_metrics import registry_for
from .eval_sets import CasesByPart
from .metric_checks import check_evaluation
from .origin import Origin, set_origin
from .source import Source
from .source_code import Code

_JUDGE_SAMPLES = 3


class _ProjectSampler(LocalEvalSampler):
    """Gives a case the lowest of its metrics' scores, and raises if a user's function fails."""

    async def sample_and_score(self, *args: Any, **kwargs: Any) -> Any:
        results: list[Any] = []
        with sampler_call(Batch(bound_keys())):
            sampler = keeping_results(self, results)
            sampled = await LocalEvalSampler.sample_and_score(sampler, *args, **kwargs)
        for each in (each for each in results if each.final_eval_status.name == "FAILED"):
            credits = map(credit_from, each.overall_eval_metric_results)
            sampled.scores[each.eval_id] = min(credits, default=0.0)
        return sampled


def build_samplers(
    source: Source,
    app_name: str,
    agent: BaseNode,
    judge_model: str | None,
    code: Code,
    functions: Mapping[str, type[FunctionMetric]],
) -> tuple[LocalEvalSampler, LocalEvalSampler | None]:
    """Return the sampler of the search, and that of the test if there is one.

    Load the agent's code first, since it may register models and define metrics.
    """
    config, registry = source.config, registry_for(source.config, functions)
    config.reads_rows = any("row" in each.arguments for each in functions.values())
    options = judge_options(config, registry).get(MATCH_JUDGE, {})
    samples_are_ours = "num_samples" not in options and (
        judge_model or "judge_model" not in options
    )
    name_judges(config, registry, agent, judge_model, num_samples=_JUDGE_SAMPLES)
    if any(case.conversation_scenario for case in source.cases):
        name_simulated_user(config, agent)

    def skip_turns(evaluator: Any, metric: Any) -> None:
        if metric.metric_name not in (config.custom_metrics or ()):
            skip_turns_without_data(evaluator, metric)

    def prepare(evaluator: Any, metric: Any) -> None:
        name, is_adks = metric.metric_name, type(evaluator).__module__.startswith("google.adk.")
        if is_adks and name in config.criteria.keys() - (config.custom_metrics or ()):
            score_each_turn(evaluator, metric)
            if name == MATCH_JUDGE and config.labels is not None:
                compare_values_first(evaluator, metric, config.labels)
            if name == MATCH_JUDGE and samples_are_ours:
                leave_samples_to_the_search(evaluator)
        skip_turns(evaluator, metric)

    def sampler(parts: CasesByPart, *, is_a_test: bool) -> Any:
        set_name = source.set_names["test" if is_a_test else "validation"]
        over = partial(_sampler_over, app_name=app_name, set_name=set_name, is_a_test=is_a_test)
        plain, origin = over(parts, config), (code, source.file, both, is_a_test)
        set_registry(plain, registry)
        if source.as_written:
            written = over(*source.as_written)
        else:
            written = lending(plain, agent, config.model_copy(update={"labels": None}), skip_turns)
        set_origin(written, Origin(*origin))
        set_origin(plain, Origin(*origin, as_written=written, unchecked=source.unchecked))
        return with_borrowed_models(lending(plain, agent, config, prepare), agent)

    def both(parts: CasesByPart) -> tuple[Any, Any]:
        test = sampler(parts, is_a_test=True) if parts["test"] else None
        return sampler(parts, is_a_test=False), test

    search, test = both(source.parts)
    check_evaluation(search, source.cases, source.path)
    return search, test


def _sampler_over(
    parts: CasesByPart, config: EvalConfig, *, app_name: str, set_name: str, is_a_test: bool
) -> LocalEvalSampler:
    """No two cases of a project share an id, so one set holds them."""
    train, validation = [parts["test"]] * 2 if is_a_test else [parts["train"], parts["validation"]]
    manager = InMemoryEvalSetsManager()
    manager.create_eval_set(app_name, set_name)
    for case in {case.eval_id: case for case in train + validation}.values():
        manager.add_eval_case(app_name, set_name, case)
    settings = LocalEvalSamplerConfig(
        app_name=app_name,
        eval_config=config,
        train_eval_set=set_name,
        train_eval_case_ids=[case.eval_id for case in train],
        validation_eval_case_ids=[case.eval_id for case in validation],
    )
    return _ProjectSampler(settings, manager)
