"""Turns the rows of a table into ADK's eval cases."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from google.adk.evaluation.eval_case import EvalCase
from google.adk.workflow import BaseNode
from google.genai import types
from msgspec import structs

from .._adk.evaluation.metrics import FINAL_RESPONSE_TYPE, RUBRIC_TYPES
from .._adk.evaluation.turn_data import TurnData, set_turn_data
from .._adk.tree import llm_agents_in, nodes_in
from .._core.candidates import digest
from . import input_log
from .cells import is_blank, parsed, text_of
from .messages import THE_AGENT, parts_of
from .rows import Row, Table
from .validation import as_bad_input

DEFAULT_SESSION = {"app_name": "EvaluationGenerator", "user_id": "test_user_id"}
"""The names that ADK gives to a case with no session input."""
_RUBRIC_TEXT_KEYS = (
    *("rubric_content", "rubricContent", "text_property", "textProperty"),  # ADK's
    *("content", "property", "description"),  # agents-cli's
)
_EMPTY_CONTENT, _EMPTY_PART = types.Content(), types.Part()


class RowCases(NamedTuple):
    """The fields of these names in a `CaseSet`."""

    cases: list[EvalCase]
    split_cells: dict[str, tuple[str, str]]
    split_as: dict[str, EvalCase]


def cases_of_table(table: Table) -> RowCases:
    """Make a case of each row, with a unique id."""
    by_id: dict[str, EvalCase] = {}
    split_cells, split_as, repeated = {}, {}, []
    for row in table.rows:
        case_id = " ".join(text_of(f"row_{row.number}" if row.id is None else row.id).split())
        if case_id in by_id:
            repeated.append(row.number)
        while case_id in by_id:
            case_id += f"#{row.number}"
        with as_bad_input(where := f"{table.path}: row {row.number}"):
            by_id[case_id] = _case(row, case_id)
            if row.system:
                split_as[case_id] = by_id[case_id]
                by_id[case_id] = _case(_with_its_system_messages(row), case_id)
        if row.split is not None:
            split_cells[case_id] = where, str(row.split)
    if repeated:
        input_log.warning(
            f"{table.path}: row {repeated[0]} repeats an id. Such a row's id gets its number, "
            f"as in 'ID#{repeated[0]}'"
        )
    return RowCases(list(by_id.values()), split_cells, split_as)


def name_the_agent_in(cases: Iterable[EvalCase], root: BaseNode) -> None:
    """Give the agent's name to the earlier messages that rows ascribe to "model" and the like.

    ADK would quote them to the agent as another agent's words.
    """
    names = {THE_AGENT + node.name: node.name for node in nodes_in(root)}
    first = next(iter(llm_agents_in(root)), root).name
    for session in filter(None, (case.session_input for case in cases)):
        for event in session.events or ():
            if event.author.startswith(THE_AGENT):
                event.author = names.get(event.author, first)


def _with_its_system_messages(row: Row) -> Row:
    if isinstance(row.input, str):
        return structs.replace(row, input="\n\n".join([*row.system, row.input]))
    parts = [{"text": f"{text}\n\n"} for text in row.system] + parts_of(row.input)
    return structs.replace(row, input={"parts": parts})


def _case(row: Row, case_id: str) -> EvalCase:
    turn: dict[str, Any] = {"user_content": _content(row.input, "user")}
    fields: dict[str, Any] = {"eval_id": case_id, "conversation": [turn]}
    if row.expected is not None:
        turn["final_response"] = _content(_answer_of(row), "model")
    if row.tools is not None:
        turn["intermediate_data"] = {"tool_uses": row.tools}
    if row.rubric is not None:
        listed = parsed(row.rubric, as_python=False)
        fields["rubrics"] = rubrics_of(
            listed if isinstance(listed, list) else [row.rubric], "rubric"
        )
    if row.state or row.history:
        events = {"events": list(map(_event, row.history))} if row.history else {}
        fields["session_input"] = DEFAULT_SESSION | {"state": row.state or {}} | events
    cells = case_id, row.input, row.expected, row.tools, row.rubric, row.state, row.history
    "".join(map(text_of, filter(None, cells))).encode()  # This refuses half of a surrogate pair.
    case = EvalCase.model_validate(fields)
    data = TurnData(
        row=row.written,
        expected=row.expected,
        cells=tuple(row.cells),
        any_of=tuple(row.any_of) if len(row.any_of) > 1 else (),
        has_tool_names_only=any("args" not in call for call in row.tools or ()),
    )
    assert case.conversation
    set_turn_data(case.conversation[0], data)
    return case


def _answer_of(row: Row) -> Any:
    """Return the first right answer: a `Content` as JSON data, or else a text."""
    is_listed = row.any_of and not isinstance(row.expected, float)
    match answer := row.any_of[0] if is_listed else row.expected:
        case {"parts": [] | [dict(), *_] | None, **rest} if rest.keys() <= {"role"}:
            return text_of(answer) if row.cells else answer
    return text_of(answer)


def _event(event: dict[str, Any]) -> dict[str, Any]:
    role = "user" if event["author"] == "user" else "model"
    return {"author": event["author"], "content": _content(event["content"], role)}


def _content(cell: Any, role: str) -> types.Content:
    if isinstance(cell, dict) and "parts" in cell:  # As JSON, which is how ADK reads media.
        return types.Content.model_validate_json(json.dumps({"role": role} | cell))
    # Copying is several times faster than google-genai's validation, which a text does not need.
    part = _EMPTY_PART.model_copy(update={"text": text_of(cell)})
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
        content = {"text_property": text_of(text)}
        rubrics[rubric_id] = {"rubric_id": rubric_id, "rubric_content": content, "type": kind}
    return list(rubrics.values())
