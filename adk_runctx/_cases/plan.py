"""A description of what was loaded, for the plan that the command prints."""

from collections import Counter
from pathlib import Path

from google.adk.evaluation.eval_metrics import JudgeModelOptions
from msgspec import Struct

from .._adk.evaluation.borrowing import judge_options, real_name
from .._adk.evaluation.copies import CaseIndex
from .._adk.evaluation.metrics import has_partial_credit
from .._adk.metering.samplers import AnySampler
from .._adk.seams.evaluation import local_eval_config
from .._adk.seams.scoring import registry_of
from .case_metrics import ProjectConfig
from .seen_cases import unseen_ids
from .source import Source
from .split import SEEN_BY_THE_SEARCH


class Plan(Struct, frozen=True, kw_only=True):
    """How many cases each part has, and how they are scored."""

    train: int
    validation: int
    test: int
    distinct_validation: int
    """With `distinct_test`, the part's size where copies and near-copies count as one."""
    distinct_test: int
    near_copies: int
    """How many cases repeat another, exactly or nearly."""
    columns: dict[str, str]
    """The column of each role that has one. It is empty for ADK's own formats."""
    ignored_columns: tuple[str, ...]
    metrics: dict[str, float | None]
    """Each metric's threshold, or `None` if it gives partial credit."""
    metrics_file: Path | None
    """The `test_config.json` beside a file of cases, if there is one."""
    judge_models: tuple[str, ...]
    """The name of each model that judges. It is empty if no metric has a judge."""
    left_out: dict[str, int]
    """How many cases are in no part, by a reason such as "with nothing to check"."""
    notes: tuple[str, ...]
    """Whole sentences on how a file was read, and on what was done with a small one."""


def describe(
    source: Source,
    sampler: AnySampler,
    test_sampler: AnySampler | None,
    test_ids: list[str] | None,
) -> Plan:
    """Describe the samplers. `test_ids` are those that a folder's test keeps, if it has any."""
    given = test_sampler.get_validation_example_ids() if test_sampler else []
    validation, index = sampler.get_validation_example_ids(), CaseIndex.of(sampler, "validation")
    test, distinct_test = list[str](), 0
    if test_sampler:
        of_the_test = CaseIndex.of(test_sampler, "validation")
        test = test_ids or unseen_ids(of_the_test, CaseIndex.of(sampler, "train"), index)
        distinct_test = _distinct(of_the_test, test)
    config, default = local_eval_config(sampler), JudgeModelOptions().judge_model
    judges = judge_options(config, registry_of(sampler)).values()
    left_out = Counter[str]()
    if isinstance(config, ProjectConfig):  # A sampler config as written leaves nothing out.
        left_out["with nothing to check"] = source.unchecked
    left_out.update(source.file.parts.left_out if source.file else {})
    left_out[SEEN_BY_THE_SEARCH] += len(given) - len(test)
    sets = source.sets
    notes = {note: None for each in sets for note in each.notes}
    ignored = {name: None for each in sets for name in each.ignored_columns}
    return Plan(
        train=len(sampler.get_train_example_ids()),
        validation=len(validation),
        test=len(test),
        distinct_validation=_distinct(index, validation),
        distinct_test=distinct_test,
        near_copies=source.near_copies,
        columns=source.columns,
        ignored_columns=() if source.config.reads_rows else tuple(ignored),
        metrics={
            name: None if has_partial_credit(each) else getattr(each, "threshold", each)
            for name, each in config.criteria.items()
        },
        metrics_file=source.metrics_file,
        judge_models=tuple(sorted({real_name(j.get("judge_model", default)) for j in judges})),
        left_out=dict(+left_out),
        notes=(*notes, *(source.file.parts.notes if source.file else ())),
    )


def _distinct(index: CaseIndex, ids: list[str]) -> int:
    return len(ids) - len(index.duplicates(each for each in ids if each in index.exact))
