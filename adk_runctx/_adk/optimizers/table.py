"""The table of built-in optimizers. Code that depends on the optimizer reads a field here."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from google.adk.optimization.gepa_root_agent_optimizer import GEPARootAgentOptimizerConfig
from google.adk.optimization.gepa_root_agent_prompt_optimizer import (
    GEPARootAgentPromptOptimizerConfig,
)
from google.adk.optimization.simple_prompt_optimizer import SimplePromptOptimizerConfig

from ..seams.gepa import GepaParts, GepaSkillParts
from . import OptimizerName
from .built_in import GEPARootAgentOptimizer, GEPARootAgentPromptOptimizer, SimplePromptOptimizer


class Plan(NamedTuple):
    """The size of a search at its longest, which is when every proposal is accepted."""

    seed: int
    """The cases run to score the seed."""
    candidate: int
    """The cases run to get one new candidate scored and validated."""
    whole: int
    """The cases run in the whole search."""
    proposals: int
    cases_per_proposal: int = 0
    """The cases whose details go into each proposal's request."""


class BuiltIn(NamedTuple):
    """One built-in optimizer: how to build it, and the traits in which it differs from others."""

    name: OptimizerName
    """The name on the command line and in the receipt."""
    optimizer_class: type[Any]
    config_class: type[Any]
    plan: Callable[[Any, int, int], Plan]
    """Takes the config, and the sizes of the training set and the validation set."""
    gepa_parts: type[GepaParts] | None = None
    """ADK's adapter and prompts, if the optimizer runs on the gepa engine."""
    rewrites_several_agents: bool = False
    """Whether one search can have more than one target."""
    rewrites_skills: bool = False
    compares_on_training_batches: bool = False
    """Whether it scores each candidate on a random training batch, and validates only the best."""


def _plan_simple(config: SimplePromptOptimizerConfig, train: int, validation: int) -> Plan:
    """A round scores one candidate on a training batch. Only the winner is validated."""
    batch, rounds = min(config.batch_size, train), config.num_iterations
    return Plan(batch, batch + validation, batch + rounds * batch + validation, rounds)


def _plan_gepa(config: GEPARootAgentOptimizerConfig, train: int, validation: int) -> Plan:
    """A round scores the parent and its child on a minibatch, and then validates the child."""
    minibatch = config.reflection_minibatch_size
    cases_per_round = max(2 * min(minibatch, train) + validation, 1)
    # GEPA fills a minibatch from a small set by repeating cases, and counts the repeats.
    metric_calls_per_round = max(2 * minibatch + validation, 1)
    rounds = max(math.ceil((config.max_metric_calls - validation) / metric_calls_per_round), 0)
    whole = validation + rounds * cases_per_round
    return Plan(validation, cases_per_round, whole, rounds, minibatch)


BUILT_IN = (
    BuiltIn(
        "gepa-prompt",
        GEPARootAgentPromptOptimizer,
        GEPARootAgentPromptOptimizerConfig,
        _plan_gepa,
        GepaParts,
        rewrites_several_agents=True,
    ),
    BuiltIn(
        "gepa-root",
        GEPARootAgentOptimizer,
        GEPARootAgentOptimizerConfig,
        _plan_gepa,
        GepaSkillParts,
        rewrites_several_agents=True,
        rewrites_skills=True,
    ),
    BuiltIn(
        "simple",
        SimplePromptOptimizer,
        SimplePromptOptimizerConfig,
        _plan_simple,
        compares_on_training_batches=True,
    ),
)


def built_in_named(name: OptimizerName) -> BuiltIn:
    return next(each for each in BUILT_IN if each.name == name)


def built_in_of(optimizer: object) -> BuiltIn | None:
    """Return an optimizer's row of the table, or `None` for a custom optimizer."""
    return next((each for each in BUILT_IN if isinstance(optimizer, each.optimizer_class)), None)


def rewrites_several_agents(optimizer: object) -> bool:
    """Whether one search by this optimizer can have several targets. A custom one's cannot."""
    built_in = built_in_of(optimizer)
    return built_in is not None and built_in.rewrites_several_agents
