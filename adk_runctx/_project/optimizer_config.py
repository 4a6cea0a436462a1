"""Builds the optimizer that a config describes, and checks that it can start on a project."""

from pathlib import Path

from google.adk.models.registry import LLMRegistry
from google.adk.optimization.local_eval_sampler import LocalEvalSampler

from .._adk.optimizers import OptimizerName
from .._adk.optimizers.run_dir import RunDir
from .._adk.optimizers.table import built_in_named
from .._adk.optimizers.target_group import parts_for
from .._adk.targets import Targets
from .._core.errors import BadInput
from .._jobs.search import Optimizer
from .api_keys import check_key
from .validation import as_bad_input, validated

_MINIMUMS = {
    "max_metric_calls": 0,
    "num_iterations": 0,
    "reflection_minibatch_size": 1,
    "batch_size": 1,
}


def build_optimizer(
    kind: OptimizerName,
    written: object,
    path: Path | None,
    targets: Targets,
    sampler: LocalEvalSampler,
    started_in: Path,
) -> Optimizer:
    """Build the optimizer named `kind` from the JSON data `written`, which was read from `path`.

    A relative `run_dir` is resolved against `started_in`, since the agent's code may have changed
    the current directory.
    """
    built_in = built_in_named(kind)
    config = validated(built_in.config_class, written, path)
    for name, minimum in _MINIMUMS.items():
        if getattr(config, name, minimum) < minimum:
            raise BadInput(f"{path}: {name} must be at least {minimum}")
    if getattr(config, "run_dir", None):
        config.run_dir = str(started_in / config.run_dir)
    with as_bad_input(f"optimizer_model {config.optimizer_model!r}"):
        optimizer: Optimizer = built_in.optimizer_class(config)
        check_key(LLMRegistry.new_llm(config.optimizer_model))
    if built_in.gepa_parts is not None:
        seed = targets.agent_for_optimizer()
        candidate = parts_for(built_in.gepa_parts(optimizer), seed).seed(seed)
        run_dir = RunDir(config.run_dir, targets.root)
        with as_bad_input("run_dir"), run_dir.claimed(candidate, sampler):
            pass  # The run repeats this check. Failing here makes it bad input, not a failed run.
    return optimizer
