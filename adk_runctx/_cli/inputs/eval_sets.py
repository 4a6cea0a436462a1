"""Loads the eval sets that a sampler config names."""

from __future__ import annotations

from pathlib import Path

from google.adk.evaluation.eval_set import EvalSet
from google.adk.evaluation.in_memory_eval_sets_manager import InMemoryEvalSetsManager
from google.adk.evaluation.local_eval_sets_manager import convert_eval_set_to_pydantic_schema
from google.adk.optimization.local_eval_sampler import LocalEvalSamplerConfig

from ..._adk import seams
from ..._jobs.reading import BadInput, read_json
from .configs import blaming, reject_unknown_keys, suggestion, validated


def load_eval_sets(config: LocalEvalSamplerConfig, agent_dir: Path) -> InMemoryEvalSetsManager:
    loaded = InMemoryEvalSetsManager()
    validation = config.validation_eval_set or config.train_eval_set
    for name, wanted in (
        (config.train_eval_set, config.train_eval_case_ids),
        (validation, config.validation_eval_case_ids),
    ):
        with blaming(f"eval set {name!r}"):
            eval_set = loaded.get_eval_set(config.app_name, name)
            if eval_set is None:
                eval_set = loaded.create_eval_set(config.app_name, name)
                for case in _eval_set(name, agent_dir).eval_cases:
                    loaded.add_eval_case(config.app_name, name, case)
        ids = {case.eval_id for case in eval_set.eval_cases}
        for missing in set(wanted or ()) - ids:
            raise BadInput(f"eval set {name!r} has no case {missing!r}; {suggestion(missing, ids)}")
    return loaded


def _eval_set(name: str, agent_dir: Path) -> EvalSet:
    storage = seams.eval_storage(str(agent_dir.parent))
    path = seams.eval_set_path(storage, agent_dir.name, name)
    if path is None or not path.exists():
        stored: EvalSet | None = storage.get_eval_set(agent_dir.name, name)
        if stored is None:
            hint = suggestion(name, storage.list_eval_sets(agent_dir.name))
            raise BadInput(f"eval set {name!r} not found at {path or 'the eval storage'}; {hint}")
        return stored
    data = read_json(path)
    if isinstance(data, list):  # ADK's older format
        return convert_eval_set_to_pydantic_schema(name, data)
    reject_unknown_keys(data, [EvalSet], path, likeness=0.88)
    return validated(EvalSet, data, path)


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
