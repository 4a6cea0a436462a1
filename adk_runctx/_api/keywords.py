"""The keywords of `optimize`, `compare` and `evaluate`. Each is the flag of the same name.

One that can be repeated at a shell takes a value or a list, and also goes by its plural.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from .._adk.optimizers import OptimizerName
from .._core.observer_events import Observer
from .._runtime.context import OptimizationRunContext

AnyPath = str | os.PathLike[str]
_Texts = str | Iterable[str] | None
_Metric = str | Callable[..., Any]
_Metrics = _Metric | Iterable[_Metric] | Mapping[Any, float | None] | None
_Columns = Mapping[str, str | Sequence[str]] | _Texts


class _Common(TypedDict, total=False):
    """What all three take."""

    cases: AnyPath | Iterable[Mapping[str, Any]] | None
    sampler_config_file_path: AnyPath | None
    column: _Columns
    columns: _Columns
    metric: _Metrics
    metrics: _Metrics
    rubric: _Texts
    rubrics: _Texts
    judge_model: str | None
    prompts: AnyPath | Mapping[str, str] | None
    target: _Texts
    targets: _Texts
    output_dir: AnyPath | None
    resume: bool
    max_total_tokens: int | None
    max_total_calls: int | None
    hard: bool
    output_cap: int | None
    budget: _Texts
    budgets: _Texts
    timeout: float | None
    case_timeout: float | None
    cancel_grace: float
    concurrency: int | None
    retries: int
    reuse_verdicts: bool
    allow_changed_code: bool
    run_context: OptimizationRunContext | None
    observers: Iterable[Observer]
    progress: bool


class _TwoSides(_Common, total=False):
    """The gates on a gain."""

    require: Literal["better", "not-worse"] | None
    max_worse_cases: int | None
    max_loss: float | None


class _NoSearch(_Common, total=False):
    """What `compare` and `evaluate` share."""

    model: str | None
    eval_set: AnyPath | None
    repeats: int


class OptimizeKeywords(_TwoSides, total=False):
    """The flags of `adk-runctx optimize`."""

    split: str | tuple[float, float, float] | None
    test_set: AnyPath | None
    examples: int
    guidance: str
    max_prompt_chars: int | None
    keep: AnyPath | Iterable[AnyPath] | None
    feedback: bool | None
    rounds: int | None
    optimizer: OptimizerName
    optimizer_model: str | None
    optimizer_config_file_path: AnyPath | None
    max_model_calls: int | None
    max_provider_reported_tokens: int | None
    require_verified_usage: bool


class CompareKeywords(_TwoSides, _NoSearch, total=False):
    """The flags of `adk-runctx compare`."""

    baseline_prompts: AnyPath | Mapping[str, str] | None


class EvaluateKeywords(_NoSearch, total=False):
    """The flags of `adk-runctx eval`."""

    min_score: float | None
