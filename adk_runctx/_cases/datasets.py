"""Reads the cases of an agents-cli dataset, by moving their nested data to plain columns."""

from pathlib import Path
from typing import Any

from .._core.errors import BadInput
from .cells import is_blank, state_in
from .columns import Columns
from .messages import has_tool_results, marked, parts_of
from .rows import Table, table_of_rows
from .tables import Rows

_OWN_COLUMNS = {
    "input": "prompt",
    "history": "conversation_history",
    "expected": "reference",
    "rubric": "rubrics",
    "id": "eval_case_id",
}
_SNAKE_CASE = {
    "agentData": "agent_data",
    "conversationHistory": "conversation_history",
    "rubricGroups": "rubric_groups",
}


def table_of_objects(rows: Rows, chosen: Columns, path: Path) -> Table:
    """Read JSON objects, which may be plain rows or the cases of an agents-cli dataset."""
    read = table_of_dataset if any(map(_has_nested_data, rows.values())) else table_of_rows
    return read(rows, chosen, path)


def _has_nested_data(row: object) -> bool:
    match row:
        case {"agent_data": {}} | {"agentData": {}} | {"rubric_groups": {}} | {"rubricGroups": {}}:
            return True
        case {"reference": {"response": {"parts": _}}}:
            return True
    return False


def table_of_dataset(rows: Rows, chosen: Columns, path: Path) -> Table:
    """Read the `eval_cases` of an agents-cli dataset. Its own keys win over a user's other ones."""
    flat, histories = {}, {}
    for number, row in rows.items():
        try:
            flat[number], histories[number] = _flattened(row)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            problem = f"{type(error).__name__}: {error}"
            raise BadInput(f"{path}: row {number} is not an agents-cli case: {problem}") from error
    keys = {key for row in flat.values() for key in row}
    own = {role: [key] for role, key in _OWN_COLUMNS.items() if key in keys}
    table = table_of_rows(flat, chosen, path, own=own)
    is_as_written = chosen.get("history") == []
    for each in table.rows:
        events = histories[each.number]
        each.history = [*each.history, *(events if is_as_written else map(marked, events))]
        each.written = rows[each.number]
    return table


def _flattened(written: dict[str, Any]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return a case's columns, and the events before its last user message.

    A recorded trace goes on after that message. That part is what the agent must redo.
    """
    row, history = {_SNAKE_CASE.get(key, key): cell for key, cell in written.items()}, []
    turns = (row.pop("agent_data", None) or {}).get("turns") or ()
    events = [event for turn in turns for event in turn.get("events") or ()]
    asked = [index for index, event in enumerate(events) if _is_user_message(event)]
    if asked and not row.get("prompt"):
        row["prompt"] = events[asked[-1]]["content"]
        history = [event for event in events[: asked[-1]] if event.get("content")]
        for event in events[: asked[-1] + 1]:
            if delta := event.get("state_delta") or event.get("stateDelta"):
                row["state"] = (
                    {} if is_blank(row.get("state")) else state_in(row["state"])
                ) | delta
    if isinstance(reference := row.get("reference"), dict) and "parts" not in reference:
        row["reference"] = reference.get("response")
    for group in (row.pop("rubric_groups", None) or {}).values():
        rubrics = group if isinstance(group, list) else group.get("rubrics") or ()
        row["rubrics"] = [*(row.get("rubrics") or ()), *rubrics]
    return row, history


def _is_user_message(event: dict[str, Any]) -> bool:
    content = event.get("content")
    return bool(content) and event["author"] == "user" and not has_tool_results(parts_of(content))
