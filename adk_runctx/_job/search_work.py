"""Turns the arguments of a `Job` into the work of its search."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.workflow import BaseNode
from google.genai import types
from msgspec import structs

from .._adk.evaluation.borrowing import borrowed_model
from .._adk.evaluation.copies import CaseIndex
from .._adk.evaluation.fingerprint import settings_of
from .._adk.metering.samplers import AnySampler
from .._adk.optimizers.examples import NO_EXAMPLES, Examples, choose_examples
from .._adk.optimizers.table import BuiltIn, Plan, built_in_of
from .._adk.prompts import prompts_of
from .._adk.seams.optimizers import config_of, with_config
from .._adk.targets import Targets
from .._cases.origin import samplers_for
from .._cases.seen_cases import searches_behind, unseen_ids
from .._core.candidates import ExampleSet, join_names
from .._core.errors import BadInput
from .._core.rewrite_rules import (
    NO_RULES,
    RewriteRules,
    described,
    has_a_block,
    identity_of,
    max_chars_for,
)
from .._folder.setup import Setup
from .._record.receipt import ScoreBasis
from .._record.record import SIDES, JobRecord, Shortening, TargetSpec, Title
from .estimator import adjusted
from .identity import Identity
from .settings import Settings
from .work import Work, facts_of_the_scoring, models_of_agents

# These config fields set the search's length, its log and its transport. They do not affect what
# it finds, so they may change between runs.
_MAY_CHANGE = {
    "max_metric_calls": True,
    "num_iterations": True,
    "run_dir": True,
    "model_configuration": {"http_options"},
}
_SETS: tuple[ExampleSet, ...] = ("train", "validation")


class Optimizer(Protocol):
    """Any optimizer that a job accepts."""

    @property
    def optimize(self) -> Callable[..., Awaitable[Any]]:
        """Takes the agent, the sampler and `run_context=`."""


class SearchArguments(NamedTuple):
    """The arguments of a `Job` that a `Comparison` does not have."""

    optimizer: Optimizer
    targets: Targets
    test: AnySampler | None
    rewrite: RewriteRules | None
    rounds: int | None


@dataclass(kw_only=True)
class SearchWork(Work):
    """The work of a search, or of its estimate."""

    arguments: SearchArguments
    optimizer: Optimizer
    """The user's, or a copy without the defaults that would work against a job."""
    built_in: BuiltIn | None
    examples: Examples
    size: Plan | None
    """The search at its longest, with its test. A custom optimizer's is not known."""


def prepare_search(arguments: SearchArguments, settings: Settings, setup: Setup) -> SearchWork:
    optimizer, targets = arguments.optimizer, arguments.targets
    sampler, test, split = samplers_for(setup, settings.sampler, arguments.test, targets.root)
    train, validation = (CaseIndex.of(sampler, each) for each in _SETS)
    test_ids = None if test is None else setup.test_ids or _usable_ids(test, train, validation)
    setup = structs.replace(setup, split=split, test_ids=test_ids)
    built_in, size, optimizer_settings = built_in_of(optimizer), None, None
    examples = _examples_for(arguments, sampler, train, validation)
    record = _new_record(arguments, built_in, sampler, train, validation, examples)
    if test is not None and test_ids:
        record.test_ids = test_ids
        record.test_cases_left_out = len(set(test.get_validation_example_ids())) - len(test_ids)
    if built_in is not None:
        targets.require_text_instruction()
        config, model = config_of(optimizer).model_copy(), None
        if setup.borrows_models and "optimizer_model" not in config.model_fields_set:
            model = borrow_for(config, targets.root)
        if arguments.rounds is not None:
            _make_room_for(arguments.rounds, built_in, config, len(record.validation_ids))
        optimizer = with_config(optimizer, config, model)
        to_learn_from = len(examples.without(sampler.get_train_example_ids()))
        size = built_in.plan(config, to_learn_from, len(record.validation_ids))
        one_round = size.seed if built_in.compares_on_training_batches else size.candidate
        others = len(SIDES) * len(record.test_ids) + len(record.validation_ids) * bool(examples.ids)
        size = adjusted(size, arguments.rounds, one_round, others)
        # The model is named even where it is the default, since a later ADK may have another.
        optimizer_settings = [config.optimizer_model, settings_of(config, exclude=_MAY_CHANGE)]
    parts = {
        "the optimizer": record.title.optimizer,
        "the optimizer's settings": optimizer_settings,
        "the targets": None if targets.is_root_only else targets.names,
        "the rewrite rules": identity_of(arguments.rewrite or NO_RULES),
    }
    return SearchWork(
        agents=[targets.root],
        sampler=sampler,
        example_sets=_SETS,
        test=test,
        setup=setup,
        identity=Identity(targets.root, sampler, settings.app, parts, _SETS, test),
        record=record,
        arguments=arguments,
        optimizer=optimizer,
        built_in=built_in,
        examples=examples,
        size=size,
    )


def _usable_ids(test: AnySampler, train: CaseIndex, validation: CaseIndex) -> list[str]:
    if ids := unseen_ids(CaseIndex.of(test, "validation"), train, validation):
        return ids
    raise BadInput(
        "the test has no case that is not also a training or validation case, or a near-copy of "
        "one: give it other cases. The cases of a custom sampler are told apart by their ids"
    )


def _examples_for(
    arguments: SearchArguments, sampler: AnySampler, train: CaseIndex, validation: CaseIndex
) -> Examples:
    rules, targets = arguments.rewrite or NO_RULES, arguments.targets
    if not rules.examples:
        return NO_EXAMPLES
    if len(targets.names) > 1:
        raise BadInput(
            "examples follow one agent's instruction: name the target that writes the answer, "
            f"of these: {join_names(targets.names)}"
        )
    if has_a_block(seed := targets.texts[0]):
        raise BadInput("the seed already quotes examples: delete them, or leave out --examples")
    if len(seed) > max_chars_for(seed, rules):
        raise BadInput(
            "the seed is longer than max_chars (--max-prompt-chars), which leaves no room for "
            "examples: shorten it in one job, and add them in another"
        )
    examples = choose_examples(sampler, train, validation, seed, rules)
    if not examples.ids:
        raise BadInput(
            "no training case can be quoted as an example. That takes a case of one turn of text, "
            "from a file or an eval set, with an expected answer, a message of its own, and no "
            "email address or long number. It must fit in three quarters of what max_chars "
            "(--max-prompt-chars) leaves after the seed"
        )
    return examples


def shortening_for(
    targets: Targets, rules: RewriteRules, built_in: BuiltIn | None
) -> Shortening | None:
    """Return the job's task, if a text that it rewrites is longer than the user allows."""
    if built_in is None or not (limit := rules.max_chars):
        return None
    texts = targets.texts_by_name(with_skills=built_in.rewrites_skills)
    too_long = [name for name, text in texts.items() if len(text) > limit]
    return Shortening(limit, too_long) if too_long else None


def _new_record(
    arguments: SearchArguments,
    built_in: BuiltIn | None,
    sampler: AnySampler,
    train: CaseIndex,
    validation: CaseIndex,
    examples: Examples,
) -> JobRecord:
    targets, seed = arguments.targets, arguments.targets.root
    ids, trained_on = examples.without(validation.exact), train.all_keys
    basis: ScoreBasis = "training" if ids and train.exact.keys() >= set(ids) else "validation"
    if built_in and built_in.compares_on_training_batches:
        basis = "training_batch"
    name = built_in.name if built_in else type(arguments.optimizer).__name__
    root = seed.name if isinstance(seed, LlmAgent) else None
    return JobRecord(
        seed_prompts=prompts_of(seed),
        score_basis=basis,
        validation_ids=ids,
        examples=list(examples.ids),
        shortening=shortening_for(targets, arguments.rewrite or NO_RULES, built_in),
        target_spec=TargetSpec(targets.names, root, targets.is_the_default),
        case_digests=sorted(trained_on.union(validation.all_keys, *searches_behind(seed).values())),
        trained_on=[each for each in ids if trained_on & validation.keys_of(each)],
        duplicates=validation.duplicates(ids),
        title=Title(seed.name, name, time.time()),
        is_built_in=built_in is not None,
        models=[models_of_agents(seed)],
        rules=list(described(arguments.rewrite or NO_RULES, targets.texts)) if built_in else [],
        **facts_of_the_scoring(sampler),
    )


def borrow_for(config: Any, root: BaseNode) -> BaseLlm:
    """Name the agent's model in `config` and return it. ADK's thinking settings may not suit it."""
    model = borrowed_model(root)
    config.optimizer_model = model.model
    if "model_configuration" not in config.model_fields_set:
        config.model_configuration = types.GenerateContentConfig()
    return model


def _make_room_for(rounds: int, built_in: BuiltIn, config: Any, validation_cases: int) -> None:
    """Let the config pay for validating a proposal in every round, unless it has its own limit."""
    if built_in.compares_on_training_batches:
        name, limit = "num_iterations", rounds
    else:
        one_round = 2 * config.reflection_minibatch_size + validation_cases
        name, limit = "max_metric_calls", validation_cases + rounds * one_round
    if name not in config.model_fields_set:
        setattr(config, name, limit)
