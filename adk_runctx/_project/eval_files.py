"""Reads the cases in a file, in any of ADK's three forms, or in a folder of `.test.json` files."""

from __future__ import annotations

from pathlib import Path

from google.adk.evaluation.eval_case import EvalCase
from google.adk.evaluation.eval_set import EvalSet
from google.adk.evaluation.local_eval_sets_manager import convert_eval_set_to_pydantic_schema
from pydantic import BaseModel

from .._core.errors import BadInput
from .configs import as_bad_input, validated
from .files import EVAL_SET_SUFFIX, TEST_FILE_SUFFIX, read_config


# ADK reads its two older forms with no checks. These say which key is missing or misspelled.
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


def cases_in(path: Path) -> list[EvalCase]:
    """In a folder, each case's id begins with its file's name, so that no two are the same."""
    if not path.is_dir():
        return _cases_in_file(path, _without_suffix(path.name), prefix="")
    # Editors and macOS leave hidden copies beside a file.
    found = (file.relative_to(path) for file in path.rglob(f"*{TEST_FILE_SUFFIX}"))
    names = sorted(f.as_posix() for f in found if not any(p.startswith(".") for p in f.parts))
    if not names:
        raise BadInput(f"{path} holds no {TEST_FILE_SUFFIX} file")
    stems = {path / name: _without_suffix(name) for name in names}
    return [case for file, stem in stems.items() for case in _cases_in_file(file, stem, f"{stem}/")]


def _cases_in_file(path: Path, stem: str, prefix: str) -> list[EvalCase]:
    data = read_config(path)
    if not isinstance(data, list):
        cases = validated(EvalSet, data, path, has_own_keys=True).eval_cases
    elif not data or any(isinstance(item, dict) and "data" in item for item in data):
        _check_each(_NamedConversation, data, f"{path}: case")
        cases = _converted(data, path)
    else:  # One conversation, with an item for each turn, as ADK's `AgentEvaluator` reads it.
        _check_each(_Turn, data, f"{path}: turn")
        return _converted([{"name": stem, "data": data}], path)
    return [case.model_copy(update={"eval_id": prefix + case.eval_id}) for case in cases]


def _check_each(model: type[BaseModel], items: list[object], label: str) -> None:
    for number, item in enumerate(items, 1):
        validated(model, item, f"{label} {number}", has_own_keys=True)


def _converted(conversations: list[dict[str, object]], path: Path) -> list[EvalCase]:
    with as_bad_input(str(path)):
        return convert_eval_set_to_pydantic_schema(path.name, conversations).eval_cases


def _without_suffix(name: str) -> str:
    return name.removesuffix(TEST_FILE_SUFFIX).removesuffix(EVAL_SET_SUFFIX)
