"""Replaces the defaults of a built-in optimizer's config that would work against a job."""

from typing import Any

from google.adk.models.base_llm import BaseLlm
from google.adk.workflow import BaseNode
from google.genai import types

from .._adk.evaluation.borrowing import borrowed_model
from .._adk.optimizers.table import BuiltIn


def borrow_for(config: Any, root: BaseNode) -> BaseLlm:
    """Name the agent's model in `config` and return it. ADK's thinking settings may not suit it."""
    model = borrowed_model(root)
    config.optimizer_model = model.model
    if "model_configuration" not in config.model_fields_set:
        config.model_configuration = types.GenerateContentConfig()
    return model


def make_room_for(rounds: int, built_in: BuiltIn, config: Any, validation_cases: int) -> None:
    """Let the config pay for validating a proposal in every round, unless it has its own limit."""
    if built_in.compares_on_training_batches:
        name, limit = "num_iterations", rounds
    else:
        one_round = 2 * config.reflection_minibatch_size + validation_cases
        name, limit = "max_metric_calls", validation_cases + rounds * one_round
    if name not in config.model_fields_set:
        setattr(config, name, limit)
