"""Writes the smallest sampler config that would run, for a message about a wrong or missing one."""

from __future__ import annotations

import json
import os
from pathlib import Path

EVAL_SET_SUFFIX = ".evalset.json"
TEST_FILE_SUFFIX = ".test.json"
_ADKS_DEFAULT_CRITERIA = {"tool_trajectory_avg_score": 1.0, "response_match_score": 0.8}
_USUAL_NEIGHBOURS = ("eval", "evals", "test", "tests")


def advice_on_a_sampler_config(agent_dir: Path) -> str:
    names = eval_sets_near(agent_dir)
    validation = next((name for name in names if Path(name).name.startswith("val")), None)
    others = sorted((name for name in names if name != validation), key=lambda n: "train" not in n)
    config: dict[str, object] = {
        "app_name": agent_dir.name,
        "train_eval_set": others[0] if others else validation or "train",
    }
    if others and validation:
        config["validation_eval_set"] = validation
    config["eval_config"] = {"criteria": _ADKS_DEFAULT_CRITERIA}
    lacking = "" if names else f", once its folder has a train{EVAL_SET_SUFFIX}"
    return f"A minimal sampler config for this agent{lacking}: {json.dumps(config)}"


def eval_sets_near(agent_dir: Path) -> list[str]:
    """Return the names that a config could give: ADK's own, and then folders of test files."""
    files = sorted(agent_dir.glob(f"*{EVAL_SET_SUFFIX}"))
    folders = {
        _name_of(path.parent, agent_dir)
        for base in (agent_dir, *(agent_dir.parent / name for name in _USUAL_NEIGHBOURS))
        for depth in range(3)
        for path in base.glob("[!.]*/" * depth + f"*{TEST_FILE_SUFFIX}")
    }
    return [path.name.removesuffix(EVAL_SET_SUFFIX) for path in files] + sorted(folders)


def _name_of(folder: Path, agent_dir: Path) -> str:
    """A path is looked for in the agent's folder first, but reads best from the current one."""
    from_here = os.path.relpath(folder)
    is_clear = not from_here.startswith("..") and not (agent_dir / from_here).exists()
    is_inside = folder.is_relative_to(agent_dir)
    return from_here if is_clear and not is_inside else os.path.relpath(folder, agent_dir)
