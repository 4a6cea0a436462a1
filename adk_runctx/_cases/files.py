"""Reads `.env` and JSON configs without importing ADK, which takes seconds."""

from __future__ import annotations

import difflib
import io
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dotenv

from .._core.errors import BadInput
from .._runtime.text_files import parse_json, read_text
from . import input_log

EVAL_SET_SUFFIX = ".evalset.json"
TEST_FILE_SUFFIX = ".test.json"
TEST_CONFIG = "test_config.json"
_DEFAULT_CRITERIA = {"tool_trajectory_avg_score": 1.0, "response_match_score": 0.8}
_USUAL_EVAL_FOLDERS = ("eval", "evals", "test", "tests")
_set_by_dotenv: dict[str, str] = {}
_in_use: list[tuple[Path, dict[str, str]]] = []  # for each job that is running


@contextmanager
def using_folder(agent_dir: Path) -> Iterator[None]:
    """Load the folder's `.env`. In the block, no other load replaces its variables or modules."""
    load_dotenv(agent_dir)
    _in_use.append(held := (agent_dir, dict(_set_by_dotenv)))
    try:
        yield
    finally:
        _in_use.remove(held)


def folders_in_use() -> list[Path]:
    return [folder for folder, _ in _in_use]


def load_dotenv(agent_dir: Path) -> None:
    """Load the nearest `.env`, in any encoding.

    A variable that is already set keeps its value, unless an earlier call here set it.
    """
    if os.environ.get("ADK_DISABLE_LOAD_DOTENV", "").lower() in ("1", "true"):
        return
    candidates = (folder / ".env" for folder in (agent_dir, *agent_dir.parents))
    if path := next(filter(Path.is_file, candidates), None):
        set_by_user = os.environ.items() - _set_by_dotenv.items()
        before = dict(os.environ)
        try:
            # As in ADK, `${NAME}` within the file means the file's own value.
            dotenv.load_dotenv(stream=io.StringIO(read_text(path)), override=True)
        except ValueError as error:
            raise BadInput(f"{path}: {error}") from error
        os.environ.update(set_by_user)
        if taken := [n for _, held in _in_use for n in held if os.environ.get(n) != before.get(n)]:
            for name in os.environ.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)
            raise BadInput(
                f"{path} would change {taken[0]}, which a running job has from another .env: wait "
                "for that job, or pass agents as objects that hold their own keys"
            )
        _set_by_dotenv.update(os.environ.items() - set_by_user)


def read_config(path: Path) -> Any:
    """Read JSON as pydantic does for ADK: NaN is a number, and a key's last value counts."""

    def note_repeated_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if len(mapping := dict(pairs)) < len(pairs):
            repeated.append(Counter(key for key, _ in pairs).most_common(1)[0][0])
        return mapping

    repeated: list[str] = []
    data = parse_json(read_text(path), str(path), object_pairs_hook=note_repeated_keys)
    if repeated:
        input_log.warning(f"{path}: the key {repeated[0]!r} is given twice; its last value counts")
    return data


def read_sampler_config(path: Path, agent_dir: Path) -> tuple[Any, dict[str, str]]:
    """Return a sampler config's JSON, not yet validated, and the set that it names for a part."""
    try:
        data = read_config(path)
    except BadInput as problem:
        raise with_sampler_config_advice(problem, agent_dir) from problem
    keys = data if isinstance(data, dict) else {}
    names = {
        "train": keys.get("train_eval_set"),
        "validation": keys.get("validation_eval_set") or None,
    }
    return data, {part: name for part, name in names.items() if isinstance(name, str)}


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a phrase that suggests the choice nearest to `word`, or else lists the choices."""
    choices = sorted(choices)
    if close := difflib.get_close_matches(word[:200], choices, n=1):
        return f"did you mean {close[0]!r}?"
    return f"expected one of: {', '.join(choices[:20])}" if choices else "there are none"


def with_sampler_config_advice(problem: object, agent_dir: Path) -> BadInput:
    """Return a refusal that states the problem, and then gives a working sampler config."""
    period = "" if str(problem).endswith("?") else "."
    return BadInput(f"{problem}{period} {sampler_config_advice(agent_dir)}")


def sampler_config_advice(agent_dir: Path) -> str:
    """Return a sentence with the smallest sampler config that would work for this agent."""
    names = eval_sets_near(agent_dir)
    validation = next((name for name in names if Path(name).name.startswith("val")), None)
    others = sorted((name for name in names if name != validation), key=lambda n: "train" not in n)
    config: dict[str, object] = {
        "app_name": agent_dir.name,
        "train_eval_set": others[0] if others else validation or "train",
    }
    if others and validation:
        config["validation_eval_set"] = validation
    config["eval_config"] = {"criteria": _DEFAULT_CRITERIA}
    condition = "" if names else f", once its folder has a train{EVAL_SET_SUFFIX}"
    return f"A minimal sampler config for this agent{condition}: {json.dumps(config)}"


def eval_sets_near(agent_dir: Path) -> list[str]:
    """List the eval set names that a config could use: eval sets, test folders and test files."""
    folders = {
        _config_name_of(path.parent, agent_dir)
        for base in (agent_dir, *(agent_dir.parent / name for name in _USUAL_EVAL_FOLDERS))
        for depth in range(3)
        for path in base.glob("[!.]*/" * depth + f"*{TEST_FILE_SUFFIX}")
    }
    sets, tests = (
        sorted(path.name.removesuffix(suffix) for path in agent_dir.glob(f"[!.]*{suffix}"))
        for suffix in (EVAL_SET_SUFFIX, TEST_FILE_SUFFIX)
    )
    return [*sets, *sorted(folders), *tests]


def _config_name_of(folder: Path, agent_dir: Path) -> str:
    """Return the path by which a config should name a folder of test files.

    For a folder outside the agent's, a path from the current folder reads best. That works only if
    the agent's folder, which is searched first, has nothing at the same path.
    """
    from_here = os.path.relpath(folder)
    is_unambiguous = not from_here.startswith("..") and not (agent_dir / from_here).exists()
    is_inside = folder.is_relative_to(agent_dir)
    return from_here if is_unambiguous and not is_inside else os.path.relpath(folder, agent_dir)
