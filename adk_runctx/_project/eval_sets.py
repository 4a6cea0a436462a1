"""Loads the eval sets that a sampler config names."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path

from google.adk.evaluation.eval_case import EvalCase
from google.adk.optimization.local_eval_sampler import LocalEvalSamplerConfig
from google.genai.types import Part

from .._adk.evaluation.fingerprint import content_digest
from .._adk.seams.projects import eval_storage, is_local_storage
from .._core.errors import BadInput
from . import input_log
from .configs import as_bad_input, suggestion
from .eval_files import cases_in
from .files import EVAL_SET_SUFFIX, TEST_FILE_SUFFIX, advice_on_a_sampler_config, eval_sets_near


def load_eval_sets(
    config: LocalEvalSamplerConfig, agent_dir: Path, config_dir: Path
) -> dict[str, list[EvalCase]]:
    """Return each set's cases by its name, and make `config` use the names and ids given here."""
    train, validation = config.train_eval_set, config.validation_eval_set or config.train_eval_set
    paths = {name: _path_of(name, agent_dir, config_dir) for name in (train, validation)}
    first, second = paths[train], paths[validation]
    if config.validation_eval_set and first and second and first.samefile(second):
        # However its path is spelled, the job must know that it validates on the training set.
        config.validation_eval_set = validation = train
    sets: dict[str, dict[str, EvalCase]] = {}
    for name in dict.fromkeys([train, validation]):
        with as_bad_input(f"eval set {name!r}"):
            sets[name] = _by_id(_cases_of(name, paths[name], agent_dir), name)
    learnt_from = _select(sets[train], config.train_eval_case_ids, train)
    if config.validation_eval_set or config.validation_eval_case_ids:
        validated_on = _select(sets[validation], config.validation_eval_case_ids, validation)
        if validation != train:
            _warn_of_shared_cases(learnt_from, validated_on)
    if validation != train and sets[train].keys() & sets[validation].keys():
        # ADK tells a batch's set from its ids alone, and would validate on the training cases.
        for case in sets[validation].values():
            case.eval_id = f"{validation}/{case.eval_id}"
        if wanted := config.validation_eval_case_ids:
            wanted[:] = [f"{validation}/{each}" for each in wanted]
    return {name: list(cases.values()) for name, cases in sets.items()}


def _warn_of_shared_cases(train: list[EvalCase], validation: list[EvalCase]) -> None:
    learnt_from = set(map(content_digest, train))
    if shared := [case.eval_id for case in validation if content_digest(case) in learnt_from]:
        input_log.warning(
            f"{len(shared)} of the {len(validation)} validation cases, such as "
            f"{shared[0]!r}, are training cases too, so the scores may flatter the best prompt"
        )


def _path_of(name: str, agent_dir: Path, config_dir: Path) -> Path | None:
    bases = (agent_dir, config_dir, Path.cwd()) if name else ()
    places = [agent_dir / f"{name}{EVAL_SET_SUFFIX}"]
    for suffix in ("", EVAL_SET_SUFFIX, TEST_FILE_SUFFIX):
        places += [base / f"{name}{suffix}" for base in bases]
    return next((path for path in places if os.path.exists(path)), None)


def _cases_of(name: str, path: Path | None, agent_dir: Path) -> list[EvalCase]:
    """A name is that of a set in ADK's storage or, failing that, a path."""
    storage = eval_storage(str(agent_dir.parent))
    may_be_in_the_cloud = not is_local_storage(storage) and os.sep not in name
    if may_be_in_the_cloud and (stored := storage.get_eval_set(agent_dir.name, name)):
        return list(stored.eval_cases)
    if path:
        return cases_in(path)
    as_what = (
        "" if name.endswith(".json") else f" as {name}{TEST_FILE_SUFFIX} or {name}{EVAL_SET_SUFFIX}"
    )
    raise BadInput(
        f"eval set {name!r} not found in the agent's folder, beside the sampler config or in the "
        f"current folder{as_what}; {suggestion(name, eval_sets_near(agent_dir))} "
        + advice_on_a_sampler_config(agent_dir)
    )


def _by_id(cases: list[EvalCase], name: str) -> dict[str, EvalCase]:
    """ADK runs cases that share an id, and then keeps only one score. We keep them apart."""
    by_id: dict[str, EvalCase] = {}
    repeats: Counter[str] = Counter()
    for case in cases:
        case_id = case.eval_id
        while case_id in by_id:
            repeats[case.eval_id] += 1
            case_id = f"{case.eval_id}#{repeats[case.eval_id] + 1}"
        by_id[case_id] = case.model_copy(update={"eval_id": case_id})
        for number, turn in enumerate(case.conversation or (), 1):
            if all(map(_is_blank, turn.user_content.parts or ())):
                input_log.warning(
                    f"eval set {name!r}: case {case_id!r} has no input in turn {number}"
                )
    if first := next(iter(repeats), None):
        input_log.warning(f"eval set {name!r} repeats ids, so the second {first!r} is '{first}#2'")
    return by_id


def _is_blank(part: Part) -> bool:
    return not (part.text or "").strip() and not part.model_dump(
        exclude={"text"}, exclude_none=True
    )


def _select(cases: dict[str, EvalCase], wanted: list[str] | None, name: str) -> list[EvalCase]:
    """A report may show an id with its set's name in front, so that is taken off in `wanted`."""
    if wanted:
        wanted[:] = [each if each in cases else each.removeprefix(f"{name}/") for each in wanted]
    return [_checked_case(cases, case_id, name) for case_id in wanted or cases]


def _checked_case(cases: dict[str, EvalCase], case_id: str, name: str) -> EvalCase:
    if case_id not in cases:
        raise BadInput(f"eval set {name!r} has no case {case_id!r}; {suggestion(case_id, cases)}")
    if (session := cases[case_id].session_input) and not session.app_name:
        raise BadInput(
            f"eval set {name!r}: case {case_id!r} has an empty session_input.app_name, with which "
            "ADK cannot start its session: give it any name"
        )
    return cases[case_id]
