"""Loads the eval sets that a sampler config names."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path

from google.adk.evaluation.eval_case import EvalCase
from google.adk.evaluation.in_memory_eval_sets_manager import InMemoryEvalSetsManager
from google.adk.optimization.local_eval_sampler import LocalEvalSamplerConfig

from ..._adk import seams
from ..._jobs.reading import BadInput
from ..._jobs.terminal import note
from .configs import as_bad_input, suggestion
from .eval_files import cases_in
from .minimal_config import EVAL_SET_SUFFIX, advice_on_a_sampler_config, eval_sets_near


def load_eval_sets(
    config: LocalEvalSamplerConfig, agent_dir: Path, config_dir: Path
) -> InMemoryEvalSetsManager:
    loaded = InMemoryEvalSetsManager()
    selections = [(config.train_eval_set, config.train_eval_case_ids)]
    if config.validation_eval_set or config.validation_eval_case_ids:
        name = config.validation_eval_set or config.train_eval_set
        selections.append((name, config.validation_eval_case_ids))
    sets: dict[str, dict[str, EvalCase]] = {}
    for name, wanted in selections:
        if name not in sets:
            with as_bad_input(f"eval set {name!r}"):
                sets[name] = _by_id(_cases_of(name, agent_dir, config_dir), name)
                loaded.create_eval_set(config.app_name, name)
                for case in sets[name].values():
                    loaded.add_eval_case(config.app_name, name, case)
        for case_id in wanted or sets[name]:
            _check_case(sets[name], case_id, name)
    return loaded


def _cases_of(name: str, agent_dir: Path, config_dir: Path) -> list[EvalCase]:
    """A name is that of a set in ADK's storage or, failing that, a path."""
    storage = seams.eval_storage(str(agent_dir.parent))
    own_file = agent_dir / f"{name}{EVAL_SET_SUFFIX}"
    if seams.is_local_storage(storage):
        if own_file.is_file():
            return cases_in(own_file)
    elif os.sep not in name and (stored := storage.get_eval_set(agent_dir.name, name)):
        return list(stored.eval_cases)
    for base in (agent_dir, config_dir, Path.cwd()):
        if name and (base / name).exists():
            return cases_in(base / name)
    if name.endswith(".json") or os.sep in name:
        where = "in the agent's folder, beside the sampler config or in the current folder"
    else:
        where = f"at {own_file}"
    raise BadInput(
        f"eval set {name!r} not found {where}; {suggestion(name, eval_sets_near(agent_dir))} "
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
    if first := next(iter(repeats), None):
        note(f"warning: eval set {name!r} repeats ids, so the second {first!r} is '{first}#2'")
    return by_id


def _check_case(cases: dict[str, EvalCase], case_id: str, name: str) -> None:
    if case_id not in cases:
        raise BadInput(f"eval set {name!r} has no case {case_id!r}; {suggestion(case_id, cases)}")
    if (session := cases[case_id].session_input) and not session.app_name:
        raise BadInput(
            f"eval set {name!r}: case {case_id!r} has an empty session_input.app_name, with which "
            "ADK cannot start its session: give it any name"
        )


def separate_shared_ids(config: LocalEvalSamplerConfig, loaded: InMemoryEvalSetsManager) -> None:
    """Rename the validation cases if the two sets share an id, as numbered cases do.

    ADK tells a batch's set from its ids alone, and would validate on the training cases.
    """
    app, name = config.app_name, config.validation_eval_set
    if name is None or name == config.train_eval_set:
        return
    cases = list(getattr(loaded.get_eval_set(app, name), "eval_cases", ()))
    if not any(loaded.get_eval_case(app, config.train_eval_set, case.eval_id) for case in cases):
        return
    config.validation_eval_set = renamed = f"{name}/renamed"
    loaded.create_eval_set(app, renamed)
    for case in cases:
        loaded.add_eval_case(
            app, renamed, case.model_copy(update={"eval_id": f"{name}/{case.eval_id}"})
        )
    if wanted := config.validation_eval_case_ids:
        config.validation_eval_case_ids = [f"{name}/{each}" for each in wanted]
