"""What `load_project` knows about a sampler, and how a job fits its samplers to its folder."""

from collections.abc import Callable
from typing import Any, NamedTuple

from google.adk.workflow import BaseNode

from .._adk.evaluation.borrowing import as_written, with_borrowed_models
from .._adk.metering.samplers import AnySampler, local_evals_in, replace_local_evals
from .._folder.setup import Setup, Split
from .case_file import CaseFile
from .eval_sets import CasesByPart
from .source_code import Code

_ATTRIBUTE = "_adk_runctx_origin"


class Origin(NamedTuple):
    """Where a sampler comes from."""

    code: Code = {}  # noqa: RUF012
    """The source files that were loaded with the agent."""
    file: CaseFile | None = None
    samplers: Callable[[CasesByPart], tuple[Any, Any]] | None = None
    """Builds the samplers of the search and of the test, for another split of the `file`."""
    is_a_test: bool = False
    as_written: AnySampler | None = None
    """The same with ADK's metrics as ADK scores them, and a sampler config as ADK reads it."""
    unchecked: int = 0
    """How many cases were left out, because they have nothing to check."""


def set_origin(sampler: AnySampler, origin: Origin) -> None:
    vars(sampler)[_ATTRIBUTE] = origin


def origin_of(sampler: AnySampler) -> Origin:
    origins = (getattr(each, _ATTRIBUTE, None) for each in local_evals_in(sampler))
    return next(filter(None, origins), Origin())


class Samplers(NamedTuple):
    """A job's sampler and that of its test, with the split that they have if a file gave it."""

    sampler: AnySampler
    test: AnySampler | None
    split: Split | None


def samplers_for(
    setup: Setup, sampler: AnySampler, test: AnySampler | None, agent: BaseNode
) -> Samplers:
    """Return the user's samplers with the folder's split, and with a model for each judge."""
    origin = origin_of(sampler)
    own, stored = origin.file.split if origin.file else None, setup.split
    rebuilt = None
    if origin.samplers and own and stored and stored != own and stored.source == own.source:
        assert origin.file is not None
        rebuilt = origin.samplers(origin.file.cases_in(stored))
        if not (own.test and stored.test) and (test is None or origin_of(test).file is origin.file):
            test = rebuilt[1]  # It may be that only one of the two splits has a test.

    def prepared(local: AnySampler) -> AnySampler:
        if rebuilt and origin_of(local).file is origin.file:
            local = rebuilt[origin_of(local).is_a_test] or local
        if setup.borrows_models:
            return with_borrowed_models(local, agent)
        return origin_of(local).as_written or as_written(local)

    test = None if test is None else replace_local_evals(test, prepared)
    return Samplers(replace_local_evals(sampler, prepared), test, stored if rebuilt else own)
