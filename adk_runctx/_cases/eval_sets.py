"""Finds and reads the eval sets that the user names: in ADK's three formats, or as rows."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from google.adk.evaluation.eval_case import EvalCase
from google.adk.evaluation.eval_set import EvalSet
from google.adk.evaluation.local_eval_sets_manager import convert_eval_set_to_pydantic_schema
from google.adk.optimization.local_eval_sampler import LocalEvalSamplerConfig
from google.genai.types import Part
from msgspec import structs
from pydantic import BaseModel

from .._adk.evaluation.copies import CaseIndex
from .._adk.seams.projects import eval_storage, is_local_storage
from .._core.errors import BadInput
from . import input_log
from .files import (
    EVAL_SET_SUFFIX,
    TEST_FILE_SUFFIX,
    eval_sets_near,
    read_config,
    with_sampler_config_advice,
)
from .rows import CaseSet, cases_of_dataset, cases_of_objects, cases_of_rows
from .tables import read_json_lines, read_table
from .validation import as_bad_input, suggestion, validated

_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_MOST_USUAL_TURNS = 10


def load_eval_sets(
    config: LocalEvalSamplerConfig, agent_dir: Path, config_dir: Path, columns: Mapping[str, str]
) -> dict[str, CaseSet]:
    """Return each eval set, by its name.

    Names and ids may be changed to keep them unambiguous. `config` is updated in place to match.
    """
    train, validation = config.train_eval_set, config.validation_eval_set or config.train_eval_set
    paths = {name: find_path(name, agent_dir, config_dir) for name in (train, validation)}
    first, second = paths[train], paths[validation]
    if config.validation_eval_set and first and second and first.samefile(second):
        # Two names for one file. The job must know that it validates on the training set.
        config.validation_eval_set = validation = train
    names = dict.fromkeys([train, validation])
    loaded = {name: load_set(name, paths[name], agent_dir, columns) for name in names}
    sets = {name: {case.eval_id: case for case in each.cases} for name, each in loaded.items()}
    train_cases = _select(sets[train], config.train_eval_case_ids, train)
    if config.validation_eval_set or config.validation_eval_case_ids:
        validation_cases = _select(sets[validation], config.validation_eval_case_ids, validation)
        if validation != train:
            _warn_of_shared_cases(train_cases, validation_cases)
    if validation != train and sets[train].keys() & sets[validation].keys():
        # ADK infers a batch's set from its ids, and would run the training case of a shared id.
        # So the validation ids get their set's name as a prefix.
        for case in sets[validation].values():
            case.eval_id = f"{validation}/{case.eval_id}"
        if wanted := config.validation_eval_case_ids:
            wanted[:] = [f"{validation}/{each}" for each in wanted]
    return loaded


def load_set(
    name: str,
    path: Path | None,
    agent_dir: Path,
    columns: Mapping[str, str],
    *,
    as_cases: bool = False,
) -> CaseSet:
    """Load one set, with unique ids. `as_cases` says that it is not for a sampler config."""
    with as_bad_input(f"eval set {name!r}"):
        found = _load_cases(name, path, agent_dir, columns, as_cases)
    if found.columns:  # Rows have been checked as they were read.
        return found
    return structs.replace(found, cases=list(_with_unique_ids(found.cases, name).values()))


def whole_set(cases: list[EvalCase], name: str, taken: Iterable[EvalCase] = ()) -> list[EvalCase]:
    """Check that all the cases can run. If one has an id that is taken, prefix each with `name`."""
    by_id = {case.eval_id: case for case in cases}
    if not _select(by_id, None, name):
        raise BadInput(f"eval set {name!r} has no cases")
    if by_id.keys().isdisjoint(case.eval_id for case in taken):
        return cases
    return [case.model_copy(update={"eval_id": f"{name}/{case.eval_id}"}) for case in cases]


def _warn_of_shared_cases(train: list[EvalCase], validation: list[EvalCase]) -> None:
    seen, index = CaseIndex(train).all_keys(), CaseIndex(validation)
    if shared := [each for each in index.exact if not seen.isdisjoint(index.keys_of(each))]:
        input_log.warning(
            f"{len(shared)} of the {len(validation)} validation cases, such as "
            f"{shared[0]!r}, are training cases too, so the best prompt's score may be too high"
        )


def find_path(name: str, agent_dir: Path, config_dir: Path) -> Path | None:
    """Look for an eval set in the agent's folder, beside the config and in the current folder."""
    bases = (agent_dir, config_dir, Path.cwd()) if name else ()
    paths = [agent_dir / f"{name}{EVAL_SET_SUFFIX}"]
    for suffix in ("", EVAL_SET_SUFFIX, TEST_FILE_SUFFIX):
        paths += [base / f"{name}{suffix}" for base in bases]
    return next((path for path in paths if os.path.exists(path)), None)


def _load_cases(
    name: str, path: Path | None, agent_dir: Path, columns: Mapping[str, str], as_cases: bool
) -> CaseSet:
    """Load an eval set from ADK's remote storage if it is there, or else from `path`."""
    storage = eval_storage(str(agent_dir.parent))
    may_be_remote = not is_local_storage(storage) and os.sep not in name
    if may_be_remote and (stored := storage.get_eval_set(agent_dir.name, name)):
        return CaseSet(list(stored.eval_cases))
    if path:
        return _read_set(path, columns, as_cases)
    if as_cases:
        raise BadInput(f"{name!r} not found in the current folder or in the agent's")
    files = f" as {name}{TEST_FILE_SUFFIX} or {name}{EVAL_SET_SUFFIX}"
    file_names = "" if name.endswith(".json") else files
    with with_sampler_config_advice(agent_dir):
        raise BadInput(
            f"eval set {name!r} not found in the agent's folder, beside the sampler config or in "
            f"the current folder{file_names}; {suggestion(name, eval_sets_near(agent_dir))}"
        )


def _with_unique_ids(cases: list[EvalCase], name: str) -> dict[str, EvalCase]:
    """Index cases by id, renaming a repeated id to `ID#2`. Warn of repeats and of empty turns.

    ADK would run both cases of a repeated id, and keep only one score.
    """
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
    has_other_content = part.model_dump(exclude={"text"}, exclude_none=True)
    return not has_other_content and not (part.text or "").strip()


def _select(cases: dict[str, EvalCase], wanted: list[str] | None, name: str) -> list[EvalCase]:
    """Return the `wanted` cases, or all of them. Raise `BadInput` if one cannot be run.

    A report may show an id as `SET/ID`. That prefix is removed from `wanted`, in place.
    """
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


# ADK reads its two legacy formats with no checks. These models find missing or misspelled keys.
class _ToolUse(BaseModel):
    tool_name: str
    tool_input: object


class _Turn(BaseModel):
    query: str
    reference: str | None = None
    expected_tool_use: list[_ToolUse] = []
    expected_intermediate_agent_responses: object = None


class _NamedConversation(BaseModel):
    name: str
    data: list[_Turn]
    initial_session: object = None


def _read_set(path: Path, columns: Mapping[str, str], as_cases: bool) -> CaseSet:
    """Read a file or a folder in any format."""
    if path.is_dir():
        return CaseSet(_cases_in_folder(path, as_cases))
    if (suffix := path.suffix.lower()) in _SPREADSHEET_SUFFIXES:
        raise BadInput(f"{path} is a spreadsheet: save it as CSV in UTF-8, and name that file")
    if suffix in (".csv", ".tsv"):
        header, rows = read_table(path, columns)
        return cases_of_rows(rows, columns, path, header)
    if suffix in (".jsonl", ".ndjson"):
        return cases_of_objects(read_json_lines(path), columns, path)
    data = _read_cases_json(path) if as_cases else read_config(path)
    if _is_dataset(data):
        return cases_of_dataset(dict(enumerate(data["eval_cases"], 1)), columns, path)
    if _is_list_of_rows(data, as_cases) and _without_suffix(path.name) == path.name:
        return cases_of_objects(dict(enumerate(data, 1)), columns, path)
    return CaseSet(_adk_cases(data, path, _without_suffix(path.name), "", as_cases))


def _read_cases_json(path: Path) -> Any:
    """Read a file of cases whose suffix names no other format. A refusal lists the formats."""
    formats = (
        "Name a table .csv or .tsv, and a file with an object on each line .jsonl. Any other file "
        "must hold a JSON list of objects, an eval set or an agents-cli dataset"
    )
    try:
        data = read_config(path)
    except BadInput as problem:
        raise BadInput(f"{problem}. {formats}") from problem
    if isinstance(data, dict) and not any(key.lower().startswith("eval") for key in data):
        raise BadInput(f"{path} holds one object, with no 'eval_cases'. {formats}")
    return data


def _is_dataset(data: Any) -> bool:
    """Whether it is agents-cli's. An `EvalSet` that lacks its id must still be refused as one."""
    if not isinstance(data, dict) or not isinstance(cases := data.get("eval_cases"), list):
        return False
    keys = {*data, *(key for case in cases if isinstance(case, dict) for key in case)}
    return keys.isdisjoint({"eval_set_id", "evalSetId", "conversation", "conversation_scenario"})


def _is_list_of_rows(data: Any, as_cases: bool) -> bool:
    """Whether it is a list of cases, as opposed to one of ADK's lists of conversations or turns."""
    objects = [item for item in data if isinstance(item, dict)] if isinstance(data, list) else []
    return bool(objects) and not any(
        isinstance(item.get("data"), list) or ("query" in item and not as_cases) for item in objects
    )


def _cases_in_folder(path: Path, as_cases: bool) -> list[EvalCase]:
    """Read all the `.test.json` files under a folder. Each id gets its file's name as a prefix."""
    # Editors and macOS leave hidden copies beside a file.
    found = (file.relative_to(path) for file in path.rglob(f"*{TEST_FILE_SUFFIX}"))
    names = sorted(f.as_posix() for f in found if not any(p.startswith(".") for p in f.parts))
    if not names:
        raise BadInput(f"{path} holds no {TEST_FILE_SUFFIX} file")
    stems = {path / name: _without_suffix(name) for name in names}
    return [
        case
        for file, stem in stems.items()
        for case in _adk_cases(read_config(file), file, stem, f"{stem}/", as_cases)
    ]


def _adk_cases(data: Any, path: Path, stem: str, prefix: str, as_cases: bool) -> list[EvalCase]:
    """Read an `EvalSet`, a legacy list of named conversations, or a legacy list of turns."""
    if not isinstance(data, list):
        cases = validated(EvalSet, data, path, custom_keys=True).eval_cases
    elif not data or any(isinstance(item, dict) and "data" in item for item in data):
        _check_each(_NamedConversation, data, f"{path}: case")
        cases = _convert_legacy(data, path, as_cases)
    else:  # One conversation, with an item for each turn, as ADK's `AgentEvaluator` reads it.
        _check_each(_Turn, data, f"{path}: turn")
        if len(data) > _MOST_USUAL_TURNS and not as_cases:
            input_log.warning(
                f"{path} is read as one conversation of {len(data)} turns. If each is a case of "
                "its own, save them as JSONL or CSV"
            )
        return _convert_legacy([{"name": stem, "data": data}], path, as_cases)
    return [case.model_copy(update={"eval_id": prefix + case.eval_id}) for case in cases]


def _check_each(model: type[BaseModel], items: list[object], label: str) -> None:
    for number, item in enumerate(items, 1):
        validated(model, item, f"{label} {number}", custom_keys=True)


def _convert_legacy(conversations: list[Any], path: Path, as_cases: bool) -> list[EvalCase]:
    with as_bad_input(str(path)):
        cases = convert_eval_set_to_pydantic_schema(path.name, conversations).eval_cases
    for case, conversation in zip(cases, conversations, strict=True) if as_cases else ():
        for turn, written in zip(case.conversation or (), conversation["data"], strict=True):
            if "expected_tool_use" not in written:  # ADK has made that an empty list.
                turn.intermediate_data = None
    return cases


def _without_suffix(name: str) -> str:
    return name.removesuffix(TEST_FILE_SUFFIX).removesuffix(EVAL_SET_SUFFIX)
