"""The work of one run as it is known beforehand, and the checks that it must pass to start."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.adk.workflow import BaseNode
from msgspec import structs

from .._adk.evaluation.media import refuse_cases_with_media
from .._adk.evaluation.scorability import (
    gives_partial_credit,
    metrics_that_cannot_fail,
    refuse_unscorable_sets,
)
from .._adk.metering.samplers import AnySampler, local_evals_in, scores_by_lowest_metric
from .._adk.seams.evaluation import local_eval_config
from .._adk.tree import llm_agents_in
from .._budgets.root import has_hard_limit
from .._cases.origin import origin_of
from .._cases.source_code import code_behind
from .._core.candidates import ExampleSet
from .._core.errors import BadInput
from .._folder.migration import upgraded_setup
from .._folder.read_only import job_in
from .._folder.scores_file import read_record
from .._folder.setup import Setup, with_code
from .._record.record import JobRecord
from .identity import Identity
from .settings import Settings


@dataclass(kw_only=True)
class Work:
    """What a search or a comparison is to run. Building one calls no model and writes nothing."""

    agents: Sequence[BaseNode]
    """Those that it starts from."""
    sampler: AnySampler
    """The user's, fitted to the folder."""
    example_sets: Sequence[ExampleSet]
    test: AnySampler | None = None
    setup: Setup
    identity: Identity
    record: JobRecord
    """It has no evaluations yet."""


def models_of_agents(root: BaseNode) -> dict[str, str]:
    models = {each.name: each.model for each in llm_agents_in(root) if each.model}
    return {name: each if isinstance(each, str) else each.model for name, each in models.items()}


def facts_of_the_scoring(sampler: AnySampler) -> dict[str, Any]:
    """Return the fields of a `JobRecord` that describe its metrics."""
    criteria = (local_eval_config(each).criteria for each in local_evals_in(sampler))
    return {
        "metrics": list(dict.fromkeys(name for each in criteria for name in each)),
        "has_partial_credit": gives_partial_credit(sampler),
        "has_a_known_scale": scores_by_lowest_metric(sampler),
    }


def setup_of(
    folder: Path | None, digests: Mapping[str, str], stored: Setup | None, sampler: AnySampler
) -> Setup:
    """Return the setup of the job that has these stored digests, or that of a new job."""
    if stored or not (digests and folder):
        return stored or Setup()
    record = None
    with suppress(BadInput):
        record = read_record(folder)
    return upgraded_setup(folder, record, origin_of(sampler).file)


def check_cases(work: Work, settings: Settings) -> None:
    """Refuse cases that no metric can score, or that a hard budget is sure to refuse."""
    is_hard = settings.limits.hard or has_hard_limit()
    if settings.output_cap is not None and not is_hard:
        raise BadInput("output_cap (--output-cap) needs a hard limit: add --hard, or leave it out")
    for local in local_evals_in(work.sampler) if work.setup.borrows_models else ():
        for refusal in metrics_that_cannot_fail(local).values():
            raise refusal
    for sampler, sets in ((work.sampler, work.example_sets), (work.test, ["validation"])):
        if sampler is not None:
            refuse_unscorable_sets(sampler, sets)
            if is_hard:
                refuse_cases_with_media(sampler, sets, work.agents, settings.app)


def setup_to_store(work: Work, settings: Settings, digests: Mapping[str, str]) -> Setup:
    """Refuse work that is not the stored job's. Return its setup, with today's limits and code."""
    work.identity.require_same_job(digests, settings.path)
    if settings.path is None:
        return work.setup
    plugins = settings.app.plugins if settings.app else []
    files = code_behind([*work.agents, *plugins], work.sampler, origin_of(work.sampler).code)
    of_the_test = None if work.test is None else code_behind((), work.test, files)
    setup = structs.replace(work.setup, limits=settings.limits)
    return with_code(setup, files, of_the_test, settings.path, allowed=settings.allow_changed_code)


def check_without_running(prepare: Callable[[Setup], Work], settings: Settings) -> None:
    """Raise what a run would raise as it starts. This takes no lock, and writes nothing."""
    digests, stored = job_in(settings.path) if settings.path else ({}, None)
    work = prepare(setup_of(settings.path, digests, stored, settings.sampler))
    check_cases(work, settings)
    setup_to_store(work, settings, digests)
