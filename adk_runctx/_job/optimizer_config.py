"""Builds the optimizer that a config describes, and checks that it can start on a project."""

from pathlib import Path
from typing import Any

from google.adk.models.base_llm import BaseLlm
from google.adk.models.registry import LLMRegistry
from google.adk.optimization.local_eval_sampler import LocalEvalSampler

from .._adk.optimizers.run_dir import RunDir
from .._adk.optimizers.table import BuiltIn
from .._adk.optimizers.target_group import parts_for
from .._adk.seams.optimizers import config_of
from .._adk.targets import Targets
from .._cases.api_keys import check_key
from .._cases.validation import as_bad_input, validated
from .._core.errors import BadInput
from .search import Optimizer

_MINIMUMS = {
    "max_metric_calls": 0,
    "num_iterations": 0,
    "reflection_minibatch_size": 1,
    "batch_size": 1,
}


def checked_config(built_in: BuiltIn, written: object, path: Path | None, started_in: Path) -> Any:
    """Return ADK's config from the JSON data `written`, which was read from `path`.

    A relative `run_dir` is resolved against `started_in`, since the agent's code may have changed
    the current directory.
    """
    config = validated(built_in.config_class, written, path)
    for name, minimum in _MINIMUMS.items():
        if getattr(config, name, minimum) < minimum:
            raise BadInput(f"{path}: {name} must be at least {minimum}")
    if getattr(config, "run_dir", None):
        config.run_dir = str(started_in / config.run_dir)
    return config


def build_optimizer(built_in: BuiltIn, config: Any, model: BaseLlm | None) -> Optimizer:
    """With no `model`, the optimizer uses the one that its config names."""
    with as_bad_input(f"optimizer_model {config.optimizer_model!r}"):
        optimizer: Optimizer = built_in.optimizer_class(config, model=model)
        check_key(model or LLMRegistry.new_llm(config.optimizer_model))
    return optimizer


def check_run_dir(
    built_in: BuiltIn, optimizer: Optimizer, targets: Targets, sampler: LocalEvalSampler
) -> None:
    """The run repeats this check. Failing here makes it bad input, and not a failed run."""
    if built_in.gepa_parts is not None:
        seed = targets.agent_for_optimizer()
        candidate = parts_for(built_in.gepa_parts(optimizer), seed).seed(seed)
        run_dir = RunDir(config_of(optimizer).run_dir, targets.root)
        with as_bad_input("run_dir"), run_dir.claimed(candidate, sampler):
            pass
