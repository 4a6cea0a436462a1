"""Checks a sampler config, and selects the cases that it names for each part."""

from collections.abc import Mapping
from pathlib import Path

from google.adk.evaluation.eval_case import EvalCase
from google.adk.optimization.local_eval_sampler import LocalEvalSamplerConfig

from .._adk.evaluation.copies import CaseIndex
from .._core.errors import BadInput
from . import input_log
from .eval_sets import CasesByPart, CaseSet, runnable, with_ids_apart_from
from .files import suggestion, with_sampler_config_advice
from .validation import validated


def checked_config(data: object, path: Path, agent_dir: Path) -> LocalEvalSamplerConfig:
    """Parse a sampler config, and check that it fits the agent's folder and has criteria."""
    try:
        config = validated(LocalEvalSamplerConfig, data, path)
        if (name := config.app_name) != agent_dir.name:
            folder = agent_dir.name
            raise BadInput(f"{path}: app_name is {name!r}, but the agent's folder is {folder!r}")
        if not config.eval_config.criteria:
            raise BadInput(f"{path}: eval_config.criteria is empty, so every score would be 0")
    except BadInput as problem:
        raise with_sampler_config_advice(problem, agent_dir) from problem
    return config


def selected_cases(
    config: LocalEvalSamplerConfig, sets: Mapping[str, CaseSet], path: Path
) -> CasesByPart:
    """Return the cases of each part. Validation defaults to the training cases, as in ADK."""
    first, second = sets["train"], sets.get("validation", sets["train"])
    train = validation = _select(first, config.train_eval_case_ids)
    if "validation" in sets or config.validation_eval_case_ids is not None:
        validation = _select(second, config.validation_eval_case_ids)
    if not train or not validation:
        raise BadInput(f"{path} selects no training cases or no validation cases")
    taken = first.cases
    if second is not first:
        _warn_of_shared_cases(train, validation)
        # Selecting other cases of a set must not rename any, so all of its ids count.
        renamed = with_ids_apart_from(taken, second.cases, second.name)
        by_old_id = {old.eval_id: new for old, new in zip(second.cases, renamed, strict=True)}
        validation, taken = [by_old_id[case.eval_id] for case in validation], taken + renamed
    marked = first if first.split_cells else second
    if marked.split_cells and not config.train_eval_case_ids:
        input_log.warning(
            f"a sampler config ignores the split column of {marked.name!r}, so the search "
            "also sees rows that are marked as test. To hold them out, use --cases"
        )
    parts = {"train": train, "validation": validation, "test": []}
    if test := sets.get("test"):
        parts["test"] = with_ids_apart_from(taken, runnable(test.cases, test.name), test.name)
    return parts


def _select(found: CaseSet, wanted: list[str] | None) -> list[EvalCase]:
    """Return the `wanted` cases, or all of them. An id may be `SET/ID`, as a report shows it."""
    name, by_id = found.name, {case.eval_id: case for case in found.cases}
    given = list(by_id) if wanted is None else wanted
    ids = [each if each in by_id else each.removeprefix(f"{name}/") for each in given]
    for each in ids:
        if each not in by_id:
            raise BadInput(f"eval set {name!r} has no case {each!r}; {suggestion(each, by_id)}")
    return runnable([by_id[each] for each in ids], name) if ids else []


def _warn_of_shared_cases(train: list[EvalCase], validation: list[EvalCase]) -> None:
    seen, index = CaseIndex(train).all_keys, CaseIndex(validation)
    if shared := [each for each in index.exact if not seen.isdisjoint(index.keys_of(each))]:
        input_log.warning(
            f"{len(shared)} of the {len(validation)} validation cases, such as "
            f"{shared[0]!r}, are training cases too, so the best prompt's score may be too high"
        )
