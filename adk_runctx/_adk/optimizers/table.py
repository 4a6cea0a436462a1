"""The built-in optimizers: each one's name, config and plan."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from google.adk.optimization.gepa_root_agent_optimizer import GEPARootAgentOptimizerConfig
from google.adk.optimization.gepa_root_agent_prompt_optimizer import (
    GEPARootAgentPromptOptimizerConfig,
)
from google.adk.optimization.simple_prompt_optimizer import SimplePromptOptimizerConfig

from ..seams.gepa import GepaParts, GepaRootParts
from . import OptimizerName
from .built_in import GEPARootAgentOptimizer, GEPARootAgentPromptOptimizer, SimplePromptOptimizer


class Plan(NamedTuple):
    """How many cases a search runs if each proposal is accepted, which makes it longest."""

    seed: int
    candidate: int
    whole: int
    proposals: int
    shown_in_a_proposal: int = 0


class BuiltIn(NamedTuple):
    name: OptimizerName
    """As the command and the receipt call it."""
    optimizer_class: type[Any]
    config_class: type[Any]
    plan: Callable[[Any, int, int], Plan]
    """Takes the config, and the sizes of the training set and the validation set."""
    gepa_parts: type[GepaParts] | None = None
    compares_on_training_batches: bool = False
    """Whether it draws a batch for each candidate, and validates only its winner."""


def _simples_plan(config: SimplePromptOptimizerConfig, train: int, validation: int) -> Plan:
    batch, rounds = min(config.batch_size, train), config.num_iterations
    return Plan(batch, batch + validation, batch + rounds * batch + validation, rounds)


def _gepas_plan(config: GEPARootAgentOptimizerConfig, train: int, validation: int) -> Plan:
    """A round scores the parent and its child on a minibatch, and then validates the child."""
    minibatch = config.reflection_minibatch_size
    one_round = max(2 * min(minibatch, train) + validation, 1)
    counted = max(2 * minibatch + validation, 1)  # A small set's minibatch repeats its cases.
    rounds = max(math.ceil((config.max_metric_calls - validation) / counted), 0)
    return Plan(validation, one_round, validation + rounds * one_round, rounds, minibatch)


BUILT_IN = (
    BuiltIn(
        "gepa-prompt",
        GEPARootAgentPromptOptimizer,
        GEPARootAgentPromptOptimizerConfig,
        _gepas_plan,
        GepaParts,
    ),
    BuiltIn(
        "gepa-root",
        GEPARootAgentOptimizer,
        GEPARootAgentOptimizerConfig,
        _gepas_plan,
        GepaRootParts,
    ),
    BuiltIn(
        "simple",
        SimplePromptOptimizer,
        SimplePromptOptimizerConfig,
        _simples_plan,
        compares_on_training_batches=True,
    ),
)


def built_in_named(name: OptimizerName) -> BuiltIn:
    return next(each for each in BUILT_IN if each.name == name)


def built_in_of(optimizer: object) -> BuiltIn | None:
    """Return `None` for an optimizer of the user's own."""
    return next((each for each in BUILT_IN if isinstance(optimizer, each.optimizer_class)), None)


def is_gepa(optimizer: object) -> bool:
    built_in = built_in_of(optimizer)
    return built_in is not None and built_in.gepa_parts is not None
