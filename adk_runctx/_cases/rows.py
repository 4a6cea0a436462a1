"""Turns rows into ADK's eval cases. A row is a table's, a JSON object or an agents-cli case."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from google.adk.evaluation.eval_case import EvalCase
from google.genai import types
from msgspec import Struct

from .._adk.evaluation.metrics import FINAL_RESPONSE_TYPE, RUBRIC_TYPES
from .._core.candidates import digest
from .._core.errors import BadInput
from .._runtime.text_files import parse_json
from . import input_log
from .tables import Rows, find_columns
from .validation import as_bad_input

_DATASET_COLUMNS = {
    "input": "prompt",
    "expected": "reference",
    "rubric": "rubrics",
    "id": "eval_case_id",
}
_RUBRIC_TEXT_KEYS = (
    *("rubric_content", "rubricContent", "text_property", "textProperty"),  # ADK's
    *("content", "property", "description"),  # agents-cli's
)
_EMPTY_CONTENT, _EMPTY_PART = types.Content(), types.Part()
_HISTORY = object()  # the key of a row's earlier events, which no column can have
_TOOLS_EXAMPLE = '[{"tool_name": "find_order", "tool_input": {"id": 7}}], or [] for no calls'


class CaseSet(Struct, frozen=True):
    """The cases of one file or folder, with the columns that they came from, by role."""

    cases: list[EvalCase]
    columns: dict[str, str] = {}
    split_cells: dict[str, tuple[str, str]] = {}
    """Where a row fills the split column: by the case's id, the row's name and the cell."""


def cases_of_rows(
    rows: Rows, chosen: Mapping[str, str], path: Path, header: Sequence[str] = ()
) -> CaseSet:
    """Make a case of each row that is not blank. Without a `header`, the rows' keys are used."""
    _require_objects(rows, path)
    keys = {key: None for row in rows.values() for key in row if key is not _HISTORY}
    found = CaseSet([], find_columns(header or list(keys), chosen, path))
    ids: set[str] = set()
    repeated = []
    for number, row in rows.items():
        cells = {r: row[name] for r, name in found.columns.items() if not _is_blank(row.get(name))}
        if not cells and (header or not row):
            continue
        where = f"{path}: row {number}"
        if "input" not in cells:
            raise BadInput(f"{where} has no {found.columns['input']!r}: fill it, or delete the row")
        with as_bad_input(where):
            case = _case(cells, row.get(_HISTORY), number, where, found.columns)
        if case.eval_id in ids:
            repeated.append(number)
        while case.eval_id in ids:
            case.eval_id += f"#{number}"
        ids.add(case.eval_id)
        found.cases.append(case)
        if "split" in cells:
            found.split_cells[case.eval_id] = where, str(cells["split"])
    if repeated:
        input_log.warning(
            f"{path}: row {repeated[0]} repeats an id. Such a row's id gets its number, as in "
            f"'ID#{repeated[0]}'"
        )
    return found


def cases_of_objects(rows: Rows, chosen: Mapping[str, str], path: Path) -> CaseSet:
    """Read JSON objects, which may be plain rows or the cases of an agents-cli dataset."""
    read = cases_of_dataset if any(map(_has_nested_data, rows.values())) else cases_of_rows
    return read(rows, chosen, path)


def _has_nested_data(row: object) -> bool:
    match row:
        case {"agent_data": {}} | {"rubric_groups": {}} | {"reference": {"response": {"parts": _}}}:
            return True
    return False


def cases_of_dataset(rows: Rows, chosen: Mapping[str, str], path: Path) -> CaseSet:
    """Read the `eval_cases` of an agents-cli dataset. Its own keys win over a user's other ones."""
    _require_objects(rows, path)
    for number, row in rows.items():
        with as_bad_input(f"{path}: row {number} is not an agents-cli case"):
            _flatten(row)
    keys = {key for row in rows.values() for key in row}
    own = {role: key for role, key in _DATASET_COLUMNS.items() if key in keys}
    return cases_of_rows(rows, own | dict(chosen), path)


def _flatten(row: dict[Any, Any]) -> None:
    """Move an agents-cli case's nested data to plain keys.

    A recorded trace goes on after the user's last message. That part is what the agent must redo.
    """
    turns = (row.get("agent_data") or {}).get("turns") or ()
    events = [event for turn in turns for event in turn.get("events") or () if event.get("content")]
    asked = [index for index, event in enumerate(events) if _is_user_message(event)]
    if asked and not row.get("prompt"):
        row["prompt"] = events[asked[-1]]["content"]
        row[_HISTORY] = [_event(event) for event in events[: asked[-1]]]
    if isinstance(reference := row.get("reference"), dict) and "parts" not in reference:
        row["reference"] = reference.get("response")
    for group in (row.get("rubric_groups") or {}).values():
        rubrics = group if isinstance(group, list) else group.get("rubrics") or ()
        row["rubrics"] = [*(row.get("rubrics") or ()), *rubrics]


def _is_user_message(event: dict[str, Any]) -> bool:
    parts = _content(event["content"], "user").parts or ()
    return event["author"] == "user" and not any(part.function_response for part in parts)


def _event(event: dict[str, Any]) -> dict[str, Any]:
    role = "user" if event["author"] == "user" else "model"
    return {"author": event["author"], "content": _content(event["content"], role)}


def _require_objects(rows: Rows, path: Path) -> None:
    if not rows:
        raise BadInput(f"{path} has no cases")
    if number := next((n for n, row in rows.items() if not isinstance(row, dict)), None):
        raise BadInput(f'{path}: row {number} must be an object, such as {{"input": "Hello"}}')


def _is_blank(cell: object) -> bool:
    """An empty list is not blank. NaN is, since pandas writes it for an empty cell."""
    return not cell.strip() if isinstance(cell, str) else cell is None or cell != cell


def _case(
    cells: dict[str, Any], history: object, number: int, where: str, columns: dict[str, str]
) -> EvalCase:
    def refusal(role: str, example: str) -> BadInput:
        return BadInput(
            f"{where}: {columns[role]!r} must be JSON such as {example}. "
            f"To ignore the column, pass --column {role}="
        )

    if _is_chat(cells["input"]):  # The agent would be sent the JSON, system prompt and all.
        raise BadInput(
            f"{where}: {columns['input']!r} holds chat messages. Write only the text of the user's "
            "message there, or use a .test.json file for a conversation of several turns"
        )
    turn: dict[str, Any] = {"user_content": _content(cells["input"], "user")}
    case: dict[str, Any] = {"conversation": [turn]}
    case["eval_id"] = " ".join(_text(cells.get("id", f"row_{number}")).split())
    if "expected" in cells:
        turn["final_response"] = _content(cells["expected"], "model")
    if "tools" in cells:
        try:
            calls = _parsed(cells["tools"], list)
            uses = [{"name": call["tool_name"], "args": call["tool_input"]} for call in calls]
        except (KeyError, TypeError):
            raise refusal("tools", _TOOLS_EXAMPLE) from None
        turn["intermediate_data"] = {"tool_uses": uses}
    if "rubric" in cells:
        listed = _parsed(cells["rubric"], list)
        case["rubrics"] = rubrics_of([cells["rubric"]] if listed is None else listed, "rubric")
    if (state := _parsed(cells.get("state", {}), dict)) is None:
        raise refusal("state", '{"plan": "gold"}')
    if state or history:  # The names are those that ADK gives to a case with no session input.
        session = {"app_name": "EvaluationGenerator", "user_id": "test_user_id", "state": state}
        case["session_input"] = session | ({"events": history} if history else {})
    "".join(map(_text, cells.values())).encode()  # This refuses half of a surrogate pair.
    return EvalCase.model_validate(case)


def _is_chat(cell: object) -> bool:
    items = cell if isinstance(cell, list) else ()
    return any(
        isinstance(m, dict) and "role" in m and m.keys() & {"content", "parts"} for m in items
    )


def _parsed(cell: Any, kind: type) -> Any:
    """Return a cell as a list or a dict, parsing it if it is text, or `None` if it is not one."""
    try:
        value = parse_json(cell, "") if isinstance(cell, str) else cell
    except BadInput:
        return None
    return value if isinstance(value, kind) else None


def _text(cell: object) -> str:
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)


def _content(cell: Any, role: str) -> types.Content:
    if isinstance(cell, dict) and "parts" in cell:  # As JSON, which is how ADK reads media.
        return types.Content.model_validate_json(json.dumps({"role": role} | cell))
    # Copying is several times faster than google-genai's validation, which a text does not need.
    part = _EMPTY_PART.model_copy(update={"text": _text(cell)})
    return _EMPTY_CONTENT.model_copy(update={"role": role, "parts": [part]})


def rubrics_of(items: Sequence[Any], prefix: str) -> list[dict[str, Any]]:
    """Turn texts, and rubrics in ADK's or agents-cli's form, into ADK's rubrics as JSON data.

    The ids come from the texts, since ADK refuses an id that two groups of rubrics share.
    """
    rubrics = {}
    for item in filter(lambda item: not _is_blank(item), items):
        text, kind = item, item.get("type") if isinstance(item, dict) else None
        while isinstance(text, dict):
            if (text := next(filter(None, map(text.get, _RUBRIC_TEXT_KEYS)), None)) is None:
                raise ValueError('a rubric has no text: write it as "The answer is polite."')
        kind = kind if kind in RUBRIC_TYPES.values() else FINAL_RESPONSE_TYPE
        rubric_id = f"{prefix}_{digest([text, kind])[:8]}"
        content = {"text_property": _text(text)}
        rubrics[rubric_id] = {"rubric_id": rubric_id, "rubric_content": content, "type": kind}
    return list(rubrics.values())
