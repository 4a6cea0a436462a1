"""Builds the optimizer that the options describe, and checks that it can start on a project."""

from typing import Any

from google.adk.models.registry import LLMRegistry

from .._adk.metering.samplers import AnySampler
from .._adk.optimizers.run_dir import RunDir
from .._adk.optimizers.table import BuiltIn, built_in_named
from .._adk.optimizers.target_group import parts_for
from .._adk.targets import Targets
from .._cases.api_keys import check_key
from .._cases.validation import as_bad_input, validated
from .._core.errors import BadInput
from .._job.search_work import Optimizer, borrow_for
from .options import Options

_MINIMUMS = {
    "max_metric_calls": 0,
    "num_iterations": 0,
    "reflection_minibatch_size": 1,
    "batch_size": 1,
}


def optimizer_for(
    options: Options, written: object, sampler: AnySampler, targets: Targets, *, borrows: bool
) -> Optimizer:
    """`written` is the config's JSON. If it `borrows`, a model that is not named is the agent's."""
    built_in, model = built_in_named(options.optimizer), None
    config = _checked_config(built_in, written, options)
    if options.optimizer_model is not None:
        config.optimizer_model = options.optimizer_model
    elif borrows and "optimizer_model" not in config.model_fields_set:
        with as_bad_input("the optimizer cannot borrow the agent's model: give --optimizer-model"):
            model = borrow_for(config, targets.root)
    with as_bad_input(f"optimizer_model {config.optimizer_model!r}"):
        optimizer: Optimizer = built_in.optimizer_class(config, model=model)
        check_key(model or LLMRegistry.new_llm(config.optimizer_model))
    # The run repeats this check, which may write. Failing here makes it bad input.
    if built_in.gepa_parts is not None and not options.dry_run:
        seed = targets.agent_for_optimizer()
        candidate = parts_for(built_in.gepa_parts(optimizer), seed).seed(seed)
        with (
            as_bad_input("run_dir"),
            RunDir(config.run_dir, targets.root).claimed(candidate, sampler),
        ):
            pass
    return optimizer


def _checked_config(built_in: BuiltIn, written: object, options: Options) -> Any:
    path = options.optimizer_config_file_path
    config = validated(built_in.config_class, written, path)
    for name, minimum in _MINIMUMS.items():
        if getattr(config, name, minimum) < minimum:
            raise BadInput(f"{path}: {name} must be at least {minimum}")
    if getattr(config, "run_dir", None):  # The agent's code may have changed the current folder.
        config.run_dir = str(options.started_in / config.run_dir)
    return config
