"""Builds the samplers of a project's search and of its test."""

from functools import partial
from typing import Any

from google.adk.evaluation.eval_config import EvalConfig
from google.adk.evaluation.in_memory_eval_sets_manager import InMemoryEvalSetsManager
from google.adk.optimization.local_eval_sampler import LocalEvalSampler, LocalEvalSamplerConfig
from google.adk.workflow import BaseNode

from .._adk.evaluation.borrowing import (
    lending,
    name_judges,
    name_simulated_user,
    with_borrowed_models,
)
from .._adk.evaluation.metrics import skip_turns_without_data
from .._adk.seams.scoring import set_registry
from .case_metrics import registry_for
from .eval_sets import CasesByPart
from .metric_checks import check_evaluation
from .origin import Origin, set_origin
from .source import Source
from .source_code import Code

_JUDGE_SAMPLES = 3


def build_samplers(
    source: Source, app_name: str, agent: BaseNode, judge_model: str | None, code: Code
) -> tuple[LocalEvalSampler, LocalEvalSampler | None]:
    """Return the sampler of the search, and that of the test if there is one.

    Load the agent's code first, since it may register models and define metrics.
    """
    config, registry = source.config, registry_for(source.config)
    name_judges(config, registry, agent, judge_model, num_samples=_JUDGE_SAMPLES)
    if any(case.conversation_scenario for case in source.cases):
        name_simulated_user(config, agent)

    def prepare(evaluator: Any, metric: Any) -> None:
        if metric.metric_name not in (config.custom_metrics or ()):
            skip_turns_without_data(evaluator, metric)

    def sampler(parts: CasesByPart, *, is_a_test: bool) -> Any:
        set_name = source.set_names["test" if is_a_test else "validation"]
        over = partial(_sampler_over, app_name=app_name, set_name=set_name, is_a_test=is_a_test)
        written = None
        if source.as_written:
            written = over(*source.as_written)
            set_origin(written, Origin(code))
        plain = over(parts, config)
        set_registry(plain, registry)
        set_origin(plain, Origin(code, source.file, both, is_a_test, written))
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
    """Return ADK's own sampler. No two cases of a project share an id, so one set holds them."""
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
    return LocalEvalSampler(settings, manager)
