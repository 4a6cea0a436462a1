"""Turns the rows of a table into ADK's eval cases."""

import json
from collections.abc import Sequence
from typing import Any

from google.adk.evaluation.eval_case import EvalCase
from google.genai import types

from .._adk.evaluation.metrics import FINAL_RESPONSE_TYPE, RUBRIC_TYPES
from .._core.candidates import digest
from .._core.errors import BadInput
from .._runtime.text_files import parse_json
from . import input_log
from .rows import Row, Table, is_blank
from .validation import as_bad_input

_RUBRIC_TEXT_KEYS = (
    *("rubric_content", "rubricContent", "text_property", "textProperty"),  # ADK's
    *("content", "property", "description"),  # agents-cli's
)
_EMPTY_CONTENT, _EMPTY_PART = types.Content(), types.Part()
_TOOLS_EXAMPLE = '[{"tool_name": "find_order", "tool_input": {"id": 7}}], or [] for no calls'


def cases_of_table(table: Table) -> tuple[list[EvalCase], dict[str, tuple[str, str]]]:
    """Return a case for each row, with a unique id, and the `split_cells` of a `CaseSet`."""
    by_id: dict[str, EvalCase] = {}
    split_cells, repeated = {}, []
    for row in table.rows:
        with as_bad_input(where := f"{table.path}: row {row.number}"):
            case = _case(row, where, table.columns)
        if case.eval_id in by_id:
            repeated.append(row.number)
        while case.eval_id in by_id:
            case.eval_id += f"#{row.number}"
        by_id[case.eval_id] = case
        if "split" in row.cells:
            split_cells[case.eval_id] = where, str(row.cells["split"])
    if repeated:
        input_log.warning(
            f"{table.path}: row {repeated[0]} repeats an id. Such a row's id gets its number, "
            f"as in 'ID#{repeated[0]}'"
        )
    return list(by_id.values()), split_cells


def _case(row: Row, where: str, columns: dict[str, str]) -> EvalCase:
    number, cells, history = row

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
        case["session_input"] = session | (
            {"events": list(map(_event, history))} if history else {}
        )
    "".join(map(_text, cells.values())).encode()  # This refuses half of a surrogate pair.
    return EvalCase.model_validate(case)


def _event(event: dict[str, Any]) -> dict[str, Any]:
    role = "user" if event["author"] == "user" else "model"
    return {"author": event["author"], "content": _content(event["content"], role)}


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
    for item in filter(lambda item: not is_blank(item), items):
        text, kind = item, item.get("type") if isinstance(item, dict) else None
        while isinstance(text, dict):
            if (text := next(filter(None, map(text.get, _RUBRIC_TEXT_KEYS)), None)) is None:
                raise ValueError('a rubric has no text: write it as "The answer is polite."')
        kind = kind if kind in RUBRIC_TYPES.values() else FINAL_RESPONSE_TYPE
        rubric_id = f"{prefix}_{digest([text, kind])[:8]}"
        content = {"text_property": _text(text)}
        rubrics[rubric_id] = {"rubric_id": rubric_id, "rubric_content": content, "type": kind}
    return list(rubrics.values())
