"""What `load_project` knows about a sampler, and how a job fits its samplers to its folder."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from google.adk.workflow import BaseNode

from .._adk.evaluation.borrowing import as_written, with_borrowed_models
from .._adk.evaluation.copies import CaseIndex
from .._adk.metering.samplers import AnySampler, local_evals_in, replace_local_evals
from .._folder.setup import Setup, Split
from .source_code import Code

_ATTRIBUTE = "_adk_runctx_origin"


class FileOfCases(Protocol):
    """A file of cases, which can be split again."""

    index: CaseIndex
    split: Split

    def split_by(self, keys: dict[str, str], default: tuple[float, float, float]) -> Split:
        """Place each case by its key, in the shares that the user gave or else the `default`."""

    def held_out(self) -> list[str]:
        """Return the cases that a search on the file would keep for its test."""


class Origin(NamedTuple):
    """Where a sampler comes from."""

    code: Code = {}  # noqa: RUF012
    """The source files that were loaded with the agent."""
    file: FileOfCases | None = None
    samplers: Callable[[Split], tuple[Any, Any]] | None = None
    """Builds the samplers of the search and of the test, for another split of the `file`."""
    is_a_test: bool = False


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
        rebuilt = origin.samplers(stored)
        if not (own.test and stored.test) and (test is None or origin_of(test).file is origin.file):
            test = rebuilt[1]  # It may be that only one of the two splits has a test.

    def prepared(local: AnySampler) -> AnySampler:
        if rebuilt and origin_of(local).file is origin.file:
            local = rebuilt[origin_of(local).is_a_test] or local
        return with_borrowed_models(local, agent) if setup.borrows_models else as_written(local)

    test = None if test is None else replace_local_evals(test, prepared)
    return Samplers(replace_local_evals(sampler, prepared), test, stored if rebuilt else own)
