"""Finds and reads the file or folder behind each set of cases that the user names."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from .._core.errors import BadInput
from .columns import Columns, chosen_columns
from .datasets import table_of_dataset, table_of_objects
from .files import (
    EVAL_SET_SUFFIX,
    TEST_CONFIG,
    TEST_FILE_SUFFIX,
    eval_sets_near,
    read_config,
    suggestion,
    with_sampler_config_advice,
)
from .rows import Table, table_of_rows
from .tables import objects, read_json_lines, read_table

LIST_OF_ROWS = "the list of cases"
"""What messages call a set that is no file."""
_OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")


class AdkFile(NamedTuple):
    """The JSON of a file in one of ADK's formats. `prefix` goes before the ids of its cases."""

    data: Any
    path: Path
    stem: str
    prefix: str = ""


class SetFile(NamedTuple):
    """What was found under a set's name. A set with no `content` may be in remote storage."""

    name: str
    path: Path | None
    content: Table | list[AdkFile] | None


def read_sets(
    names: Mapping[str, str],
    agent_dir: Path,
    config_dir: Path | None,
    columns: Mapping[str, str | Sequence[str]],
) -> dict[str, SetFile]:
    """Read the set that is named for each part. `config_dir` is a sampler config's folder."""
    chosen = chosen_columns(columns)
    paths = {name: _find_path(name, agent_dir, config_dir) for name in names.values()}
    train, validation = (paths.get(names.get(part, "")) for part in ("train", "validation"))
    if config_dir and train and validation and train.samefile(validation):
        # Two names for one file. The job must know that it validates on the training set.
        names = {**names, "validation": names["train"]}
    sets = {}
    for name in dict.fromkeys(names.values()):
        if not (path := paths[name]) and not may_be_remote(name):
            raise not_found(name, agent_dir, in_a_config=config_dir is not None)
        content = _read(path, chosen, in_a_config=config_dir is not None) if path else None
        sets[name] = SetFile(name, path, content)
    return {part: sets[name] for part, name in names.items()}


def read_rows(rows: Any, columns: Mapping[str, str | Sequence[str]]) -> SetFile:
    """Read a program's list of mappings as a JSON file of them would be read."""
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise TypeError(f"cases must be a path or a list of mappings; got {type(rows).__name__}")
    path, items = Path(LIST_OF_ROWS), [dict(r) if isinstance(r, Mapping) else r for r in rows]
    try:
        data = msgspec.to_builtins(items, str_keys=True)
        data = json.loads(json.dumps(data))  # Tuples become lists, and nothing is the caller's.
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"{path} holds a value that is no JSON data: {error}") from error
    table = table_of_objects(objects(enumerate(data, 1), path), chosen_columns(columns), path)
    return SetFile(LIST_OF_ROWS, None, table)


def refuse_configs_in_subfolders(found: SetFile) -> None:
    """ADK scores a test file by the config in its own folder, but a job has one set of metrics."""
    if not (found.path and found.path.is_dir() and isinstance(found.content, list)):
        return
    top = found.path / TEST_CONFIG
    for own in sorted({file.path.with_name(TEST_CONFIG) for file in found.content} - {top}):
        if own.is_file() and not (top.is_file() and read_config(own) == read_config(top)):
            raise BadInput(
                f"{own} has metrics for its own folder, but all the cases of a run share theirs. "
                f"Pass --cases {own.parent}, or name the metrics of all with --metric"
            )


def refuse_unreadable_cells(files: Iterable[SetFile]) -> None:
    """Check the columns that have no role, for a metric that takes `row`."""
    for _, _, content in files:
        if isinstance(content, Table) and content.unreadable:
            raise BadInput(f"{content.unreadable}. A metric takes `row`, so every column is used")


def is_a_session(data: Any) -> bool:
    """Whether it is what `adk run --save_session` or `adk web` saves."""
    return isinstance(data, dict) and "events" in data and not _has_eval_keys(data)


def _has_eval_keys(data: dict[str, Any]) -> bool:
    return any(key.lower().startswith("eval") for key in data)


def may_be_remote(name: str) -> bool:
    is_a_name = os.sep not in name and name != LIST_OF_ROWS
    return is_a_name and bool(os.environ.get("ADK_EVAL_STORAGE_URI"))


def not_found(name: str, agent_dir: Path, *, in_a_config: bool) -> BadInput:
    if not in_a_config:
        return BadInput(f"{name!r} not found in the current folder or in the agent's")
    files = f" as {name}{TEST_FILE_SUFFIX} or {name}{EVAL_SET_SUFFIX}"
    file_names = "" if name.endswith(".json") else files
    problem = (
        f"eval set {name!r} not found in the agent's folder, beside the sampler config or in "
        f"the current folder{file_names}; {suggestion(name, eval_sets_near(agent_dir))}"
    )
    return with_sampler_config_advice(problem, agent_dir)


def _find_path(name: str, agent_dir: Path, config_dir: Path | None) -> Path | None:
    """A path at a shell means the current folder first, unlike a name in a sampler config."""
    paths = [] if config_dir else [Path(name)]
    paths.append(agent_dir / f"{name}{EVAL_SET_SUFFIX}")
    for suffix in ("", EVAL_SET_SUFFIX, TEST_FILE_SUFFIX):
        paths += [base / f"{name}{suffix}" for base in (agent_dir, config_dir, Path.cwd()) if base]
    return next(filter(os.path.exists, paths), None) if name else None


def _read(path: Path, columns: Columns, *, in_a_config: bool) -> Table | list[AdkFile]:
    if path.is_dir():
        return _read_folder(path)
    if (suffix := path.suffix.lower()) in _OTHER_SPREADSHEETS:
        raise BadInput(f"{path} cannot be read: save it as .xlsx or as CSV, and name that file")
    if suffix in (".xlsx", ".xlsm"):
        from .workbooks import read_workbook  # Its library is slow to import.

        header, rows, unreadable = read_workbook(path, columns)
        return table_of_rows(rows, columns, path, header)._replace(unreadable=unreadable)
    if suffix in (".csv", ".tsv"):
        header, rows = read_table(path, columns)
        return table_of_rows(rows, columns, path, header)
    if suffix in (".jsonl", ".ndjson"):
        return table_of_objects(read_json_lines(path), columns, path)
    data = read_config(path) if in_a_config else _read_cases_json(path)
    if _is_dataset(data):
        return table_of_dataset(objects(enumerate(data["eval_cases"], 1), path), columns, path)
    if _is_list_of_rows(data, in_a_config) and _without_suffix(path.name) == path.name:
        return table_of_objects(objects(enumerate(data, 1), path), columns, path)
    return [AdkFile(data, path, _without_suffix(path.name))]


def _read_cases_json(path: Path) -> Any:
    """Read a file of cases whose suffix names no other format. A refusal lists the formats."""
    formats = (
        "Name a table .csv, .tsv or .xlsx, and a file with an object on each line .jsonl. Any "
        "other must hold a JSON list of objects, an eval set, a session or an agents-cli dataset"
    )
    try:
        data = read_config(path)
    except BadInput as problem:
        raise BadInput(f"{problem}. {formats}") from problem
    if isinstance(data, dict) and not _has_eval_keys(data) and not is_a_session(data):
        raise BadInput(f"{path} holds one object, with no 'eval_cases'. {formats}")
    return data


def _is_dataset(data: Any) -> bool:
    """Whether it is agents-cli's. An `EvalSet` that lacks its id must still be refused as one."""
    if not isinstance(data, dict) or not isinstance(cases := data.get("eval_cases"), list):
        return False
    keys = {*data, *(key for case in cases if isinstance(case, dict) for key in case)}
    return keys.isdisjoint({"eval_set_id", "evalSetId", "conversation", "conversation_scenario"})


def _is_list_of_rows(data: Any, in_a_config: bool) -> bool:
    """Whether it is a list of cases, as opposed to one of ADK's lists of conversations or turns."""
    items = [item for item in data if isinstance(item, dict)] if isinstance(data, list) else []
    return bool(items) and not any(
        isinstance(item.get("data"), list) or ("query" in item and in_a_config) for item in items
    )


def _read_folder(path: Path) -> list[AdkFile]:
    """Read all the `.test.json` files under a folder. Each id gets its file's name as a prefix."""
    # Editors and macOS leave hidden copies beside a file.
    found = (file.relative_to(path) for file in path.rglob(f"*{TEST_FILE_SUFFIX}"))
    names = sorted(f.as_posix() for f in found if not any(p.startswith(".") for p in f.parts))
    if not names:
        raise BadInput(f"{path} holds no {TEST_FILE_SUFFIX} file")
    stems = {path / name: _without_suffix(name) for name in names}
    return [AdkFile(read_config(file), file, stem, f"{stem}/") for file, stem in stems.items()]


def _without_suffix(name: str) -> str:
    return name.removesuffix(TEST_FILE_SUFFIX).removesuffix(EVAL_SET_SUFFIX)
