"""Gives each cell of a row its role. A row is a table's, a JSON object or an agents-cli case."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._core.errors import BadInput
from .tables import Rows, find_columns

_DATASET_COLUMNS = {
    "input": "prompt",
    "expected": "reference",
    "rubric": "rubrics",
    "id": "eval_case_id",
}
_HISTORY = object()  # the key of a row's earlier events, which no column can have


class Row(NamedTuple):
    """The cells that are not blank, by role, and the events that come before the input."""

    number: int
    cells: dict[str, Any]
    history: Sequence[dict[str, Any]]


class Table(NamedTuple):
    """The rows of a file that are not blank, and the column of each role that has one."""

    path: Path
    columns: dict[str, str]
    rows: list[Row]


def table_of_rows(
    rows: Rows, chosen: Mapping[str, str], path: Path, header: Sequence[str] = ()
) -> Table:
    """Without a `header`, the rows' keys are the columns."""
    _require_objects(rows, path)
    keys = {key: None for row in rows.values() for key in row if key is not _HISTORY}
    columns, filled = find_columns(header or list(keys), chosen, path), []
    for number, row in rows.items():
        cells = {role: row[name] for role, name in columns.items() if not is_blank(row.get(name))}
        if not cells and (header or not row):
            continue
        if "input" not in cells:
            raise BadInput(
                f"{path}: row {number} has no {columns['input']!r}: fill it, or delete the row"
            )
        filled.append(Row(number, cells, row.get(_HISTORY, ())))
    return Table(path, columns, filled)


def table_of_objects(rows: Rows, chosen: Mapping[str, str], path: Path) -> Table:
    """Read JSON objects, which may be plain rows or the cases of an agents-cli dataset."""
    read = table_of_dataset if any(map(_has_nested_data, rows.values())) else table_of_rows
    return read(rows, chosen, path)


def _has_nested_data(row: object) -> bool:
    match row:
        case {"agent_data": {}} | {"rubric_groups": {}} | {"reference": {"response": {"parts": _}}}:
            return True
    return False


def table_of_dataset(rows: Rows, chosen: Mapping[str, str], path: Path) -> Table:
    """Read the `eval_cases` of an agents-cli dataset. Its own keys win over a user's other ones."""
    _require_objects(rows, path)
    for number, row in rows.items():
        try:
            _flatten(row)
        except (AttributeError, KeyError, TypeError) as error:
            problem = f"{type(error).__name__}: {error}"
            raise BadInput(f"{path}: row {number} is not an agents-cli case: {problem}") from error
    keys = {key for row in rows.values() for key in row}
    own = {role: key for role, key in _DATASET_COLUMNS.items() if key in keys}
    return table_of_rows(rows, own | dict(chosen), path)


def _flatten(row: dict[Any, Any]) -> None:
    """Move an agents-cli case's nested data to plain keys.

    A recorded trace goes on after the user's last message. That part is what the agent must redo.
    """
    turns = (row.get("agent_data") or {}).get("turns") or ()
    events = [event for turn in turns for event in turn.get("events") or () if event.get("content")]
    asked = [index for index, event in enumerate(events) if _is_user_message(event)]
    if asked and not row.get("prompt"):
        row["prompt"], row[_HISTORY] = events[asked[-1]]["content"], events[: asked[-1]]
    if isinstance(reference := row.get("reference"), dict) and "parts" not in reference:
        row["reference"] = reference.get("response")
    for group in (row.get("rubric_groups") or {}).values():
        rubrics = group if isinstance(group, list) else group.get("rubrics") or ()
        row["rubrics"] = [*(row.get("rubrics") or ()), *rubrics]


def _is_user_message(event: dict[str, Any]) -> bool:
    parts = event["content"].get("parts") if isinstance(event["content"], dict) else None
    results = (part.get("function_response", part.get("functionResponse")) for part in parts or ())
    return event["author"] == "user" and all(each is None for each in results)


def _require_objects(rows: Rows, path: Path) -> None:
    if not rows:
        raise BadInput(f"{path} has no cases")
    if number := next((n for n, row in rows.items() if not isinstance(row, dict)), None):
        raise BadInput(f'{path}: row {number} must be an object, such as {{"input": "Hello"}}')


def is_blank(cell: object) -> bool:
    """An empty list is not blank. NaN is, since pandas writes it for an empty cell."""
    return not cell.strip() if isinstance(cell, str) else cell is None or cell != cell
