"""Turns what was read for a set into ADK's eval cases."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import compress
from pathlib import Path
from typing import Any

from google.adk.evaluation.eval_case import EvalCase, Invocation, SessionInput, get_all_tool_calls
from google.adk.evaluation.eval_set import EvalSet
from google.adk.evaluation.evaluation_generator import EvaluationGenerator
from google.adk.evaluation.local_eval_sets_manager import convert_eval_set_to_pydantic_schema
from google.adk.sessions import Session
from google.genai.types import Part
from msgspec import Struct
from pydantic import BaseModel

from .._adk.evaluation.metrics import FINAL_RESPONSE_TYPE, rubrics_in
from .._adk.evaluation.turn_data import TurnData, set_turn_data
from .._adk.seams.projects import remote_eval_set
from .._core.errors import BadInput
from . import input_log
from .row_cases import DEFAULT_SESSION, cases_of_table
from .rows import Table
from .set_files import AdkFile, SetFile, is_a_session, may_be_remote, not_found
from .validation import as_bad_input, validated

CasesByPart = dict[str, list[EvalCase]]
"""The cases of "train", "validation" and "test"."""

_MOST_USUAL_TURNS = 10


class CaseSet(Struct, frozen=True):
    """The cases of one set, with unique ids, and the columns that they came from, by role."""

    name: str
    path: Path | None
    cases: list[EvalCase]
    columns: dict[str, str] = {}
    split_cells: dict[str, tuple[str, str]] = {}
    """Where a row fills the split column: by the case's id, the row's name and the cell."""
    split_as: dict[str, EvalCase] = {}
    """By its id, a case without its system messages, which decide its part only if they must."""
    ignored_columns: list[str] = []
    notes: list[str] = []
    """Whole sentences on how the file was read."""


def load_sets(
    files: Mapping[str, SetFile], agent_dir: Path, *, in_a_config: bool
) -> dict[str, CaseSet]:
    """Return the set of each part. Parts that name the same set get the same object."""
    sets = {}
    for name, file in {file.name: file for file in files.values()}.items():
        with as_bad_input(f"eval set {name!r}"):
            sets[name] = _load_set(file, agent_dir, in_a_config)
    return {part: sets[file.name] for part, file in files.items()}


def _load_set(file: SetFile, agent_dir: Path, in_a_config: bool) -> CaseSet:
    """Take a set from ADK's remote storage if it is there, or else from what was read."""
    name, path, content = file
    if may_be_remote(name) and (stored := remote_eval_set(agent_dir, name)):
        cases = stored.eval_cases
    elif content is None:
        raise not_found(name, agent_dir, in_a_config=in_a_config)
    elif isinstance(content, Table):
        cases, split_cells, split_as = cases_of_table(content)
        columns = {role: " + ".join(names) for role, names in content.columns.items()}
        return CaseSet(
            name, path, cases, columns, split_cells, split_as, content.ignored, content.notes
        )
    else:
        cases = [case for each in content for case in _adk_cases(each, in_a_config)]
    for case in cases:
        if case.session_input and not case.session_input.app_name:  # ADK could not start it.
            case.session_input.app_name = DEFAULT_SESSION["app_name"]
    return CaseSet(name, path, _with_unique_ids(cases, name))


def runnable(cases: list[EvalCase], name: str) -> list[EvalCase]:
    """Return the cases of a set, or raise `BadInput` if there are none or one cannot be run."""
    if not cases:
        raise BadInput(f"eval set {name!r} has no cases")
    for case in cases:
        tools = (turn.intermediate_data for turn in case.conversation or ())
        if not all(call.name for each in tools for call in get_all_tool_calls(each)):
            raise BadInput(
                f"eval set {name!r}: case {case.eval_id!r} expects a tool call with no name: "
                "name the tool, or delete the call"
            )
    return cases


def with_ids_apart_from(
    taken: Iterable[EvalCase], cases: list[EvalCase], name: str
) -> list[EvalCase]:
    """If one of a set's cases has an id that is taken, prefix each with the set's name."""
    if {case.eval_id for case in cases}.isdisjoint(case.eval_id for case in taken):
        return cases
    return [case.model_copy(update={"eval_id": f"{name}/{case.eval_id}"}) for case in cases]


def as_meant(cases: list[EvalCase]) -> list[EvalCase]:
    """Correct two of ADK's readings, in copies of the cases that they affect.

    A rubric with no type is about the final response, where ADK would never judge it. A turn that
    says nothing of tools expects nothing of them, where ADK would expect no call.
    """

    def corrected(case: EvalCase) -> EvalCase:
        if all(rubric.type for rubric in rubrics_in(case)) and not _silent_on_tools(case):
            return case
        case = case.model_copy(deep=True)
        for rubric in rubrics_in(case):
            rubric.type = rubric.type or FINAL_RESPONSE_TYPE
        for turn in _silent_on_tools(case):
            turn.intermediate_data = None
        return case

    return list(map(corrected, cases))


def _silent_on_tools(case: EvalCase) -> list[Invocation]:
    """Return the turns whose list of tools is ADK's, and not the user's. See `_convert_legacy`."""
    with_a_list = (turn for turn in case.conversation or () if turn.intermediate_data is not None)
    return [turn for turn in with_a_list if "intermediate_data" not in turn.model_fields_set]


def _with_unique_ids(cases: list[EvalCase], name: str) -> list[EvalCase]:
    """Rename a repeated id to `ID#2`. Warn of repeats and of empty turns.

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
    return list(by_id.values())


def _is_blank(part: Part) -> bool:
    has_other_content = part.model_dump(exclude={"text"}, exclude_none=True)
    return not has_other_content and not (part.text or "").strip()


# ADK reads its two legacy formats with no checks. These models find missing or misspelled keys.
class _ToolUse(BaseModel):
    tool_name: str
    tool_input: object


class _Turn(BaseModel):
    query: str
    reference: str | None = None
    expected_tool_use: list[_ToolUse] | list[str] = []
    expected_intermediate_agent_responses: object = None


class _NamedConversation(BaseModel):
    name: str
    data: list[_Turn]
    initial_session: object = None


def _adk_cases(file: AdkFile, in_a_config: bool) -> list[EvalCase]:
    """Read an `EvalSet`, a session, or a legacy list of named conversations or of turns."""
    data, path, stem, prefix = file
    if is_a_session(data):
        return [_case_of_session(validated(Session, data, path, custom_keys=True), stem)]
    if not isinstance(data, list):
        cases = validated(EvalSet, data, path, custom_keys=True).eval_cases
    elif not data or any(isinstance(item, dict) and "data" in item for item in data):
        _check_each(_NamedConversation, data, f"{path}: case")
        cases = _convert_legacy(data, path)
    else:  # One conversation, with an item for each turn, as ADK's `AgentEvaluator` reads it.
        _check_each(_Turn, data, f"{path}: turn")
        if len(data) > _MOST_USUAL_TURNS and in_a_config:
            input_log.warning(
                f"{path} is read as one conversation of {len(data)} turns. If each is a case of "
                "its own, save them as JSONL or CSV"
            )
        return _convert_legacy([{"name": stem, "data": data}], path)
    return [case.model_copy(update={"eval_id": prefix + case.eval_id}) for case in cases]


def _case_of_session(session: Session, name: str) -> EvalCase:
    """Make the case that `adk web` would. The saved state is the last, so undo the agent's part."""
    turn = 0
    for event in session.events:
        turn += event.author == "user"
        event.invocation_id = event.invocation_id or f"turn_{turn}"
    by_agents = (event for event in session.events if event.author != "user")
    changed = {key for event in by_agents for key in event.actions.state_delta}
    state = {key: value for key, value in session.state.items() if key not in changed}
    return EvalCase(
        eval_id=name.removesuffix(".json").removesuffix(".session"),
        conversation=EvaluationGenerator.convert_events_to_eval_invocations(session.events),
        session_input=SessionInput(app_name=session.app_name, user_id=session.user_id, state=state),
    )


def _check_each(model: type[BaseModel], items: list[object], label: str) -> None:
    for number, item in enumerate(items, 1):
        validated(model, item, f"{label} {number}", custom_keys=True)


def _convert_legacy(conversations: list[Any], path: Path) -> list[EvalCase]:
    turns = [turn for conversation in conversations for turn in conversation["data"]]
    by_name = [any(isinstance(use, str) for use in t.get("expected_tool_use", ())) for t in turns]
    for each in compress(turns, by_name):
        uses = each["expected_tool_use"]
        each["expected_tool_use"] = [{"tool_name": name, "tool_input": None} for name in uses]
    with as_bad_input(str(path)):
        cases = convert_eval_set_to_pydantic_schema(path.name, conversations).eval_cases
    made = (turn for case in cases for turn in case.conversation or ())
    for turn, written, has_names_only in zip(made, turns, by_name, strict=True):
        if "expected_tool_use" not in written:  # ADK has made that an empty list.
            turn.model_fields_set.discard("intermediate_data")
        if has_names_only:
            set_turn_data(turn, TurnData(has_tool_names_only=True))
    return cases
