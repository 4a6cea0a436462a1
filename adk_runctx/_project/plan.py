"""A description of what was loaded, for the plan that the command prints."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from google.adk.evaluation.eval_metrics import JudgeModelOptions
from google.adk.optimization.local_eval_sampler import LocalEvalSampler
from msgspec import Struct

from .._adk.evaluation.borrowing import real_name
from .._adk.evaluation.fingerprint import input_keys
from .._adk.seams.evaluation import local_eval_config
from .case_metrics import judge_options, registry_for
from .split import SEEN_BY_THE_SEARCH


class Plan(Struct, frozen=True, kw_only=True):
    """How many cases each part has, and how they are scored."""

    train: int
    validation: int
    test: int
    columns: dict[str, str]
    """The column of each role that has one. It is empty for ADK's own formats."""
    metrics: dict[str, float]
    """Each metric's threshold."""
    metrics_file: Path | None
    """The `test_config.json` beside a file of cases, if there is one."""
    judge_models: tuple[str, ...]
    """The name of each model that judges. It is empty if no metric has a judge."""
    left_out: dict[str, int]
    """How many cases are in no part, by a reason such as "with nothing to check"."""
    notes: tuple[str, ...]
    """Whole sentences on what was done with a small file."""


def describe(
    sampler: LocalEvalSampler,
    test_sampler: LocalEvalSampler | None,
    columns: dict[str, str],
    left_out: Mapping[str, int],
    notes: Iterable[str],
    *,
    test_is_named: bool,
    metrics_file: Path | None,
) -> Plan:
    """Describe the samplers. Only a test set that the user named can overlap the search's cases."""
    test = list(input_keys(test_sampler, "validation").values()) if test_sampler else []
    searched = ("train", "validation") if test_is_named else ()
    seen = {key for each in searched for key in input_keys(sampler, each).values()}
    overlap = sum(key in seen for key in test)
    config, default = local_eval_config(sampler), JudgeModelOptions().judge_model
    judges = judge_options(config, registry_for(config)).values()
    return Plan(
        train=len(sampler.get_train_example_ids()),
        validation=len(sampler.get_validation_example_ids()),
        test=len(test) - overlap,
        columns=columns,
        metrics={name: getattr(each, "threshold", each) for name, each in config.criteria.items()},
        metrics_file=metrics_file,
        judge_models=tuple(sorted({real_name(j.get("judge_model", default)) for j in judges})),
        left_out=dict(Counter(left_out) + Counter({SEEN_BY_THE_SEARCH: overlap})),
        notes=tuple(notes),
    )
