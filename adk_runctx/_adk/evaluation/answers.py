"""Extracts from ADK's result for a case the answers, tool calls and verdicts behind its score."""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from google.adk.evaluation.eval_case import (
    EvalCase,
    Invocation,
    InvocationEvents,
    get_all_tool_calls,
    get_all_tool_responses,
)
from google.adk.evaluation.eval_metrics import EvalMetricResult
from google.adk.evaluation.eval_result import EvalCaseResult
from google.adk.evaluation.eval_rubrics import Rubric
from google.adk.evaluation.evaluation_generator import EvaluationGenerator
from google.genai import types
from msgspec import structs

from ..._core.answers import MAX_ITEMS, Answers, FailedRubric, Metric, ToolCall, Turn, truncate
from .metrics import has_partial_credit
from .own_metrics import REASON
from .turn_data import turn_data_of

_MOST_EARLIER_MESSAGES = 6
_STATUSES: dict[str, Any] = {"PASSED": "passed", "FAILED": "failed"}


def answers_of(result: EvalCaseResult, case: EvalCase | None, criteria: Collection[str]) -> Answers:
    """Summarize a result. `case` is the case as written, and `criteria` names its metrics."""
    events = result.session_details.events if result.session_details else []
    finals = (each for each in events if each.author != "user" and _text_of(each.content))
    authors = {each.invocation_id: each.author for each in finals if each.is_final_response()}
    turns = [
        _turn(each.actual_invocation, each.expected_invocation, authors)
        for each in result.eval_metric_result_per_invocation
    ]
    if not turns:  # The agent raised, and only its session shows how far it got.
        completed = EvaluationGenerator.convert_events_to_eval_invocations(events)
        pairs = zip_longest(completed, (case and case.conversation) or ())
        turns = [_turn(actual, expected, authors) for actual, expected in pairs]
    if turns and case and case.session_input and (history := case.session_input.events):
        # The session starts with the history, and has its secrets masked.
        said = ((each.author == "user", _text_of(each.content)) for each in events[: len(history)])
        earlier = [f"{'user' if is_user else 'agent'}: {text}" for is_user, text in said if text]
        turns[0] = structs.replace(turns[0], earlier_messages=earlier[-_MOST_EARLIER_MESSAGES:])
    kept = [structs.replace(t, tool_calls=t.tool_calls[:MAX_ITEMS]) for t in turns[:MAX_ITEMS]]
    total, shown = (sum(1 + len(turn.tool_calls) for turn in each) for each in (turns, kept))
    judged = {each.metric_name: each for each in result.overall_eval_metric_results}
    metrics = [
        _metric(judged[name], result, case)
        if name in judged
        else Metric(name=name, status="skipped")
        for name in (criteria if judged else ())
    ]
    return Answers(turns=kept, metrics=metrics, left_out=total - shown)


def _turn(actual: Invocation | None, expected: Invocation | None, authors: dict[str, str]) -> Turn:
    """Build one turn. `authors` maps an invocation's id to the agent that answered it."""
    either, data = actual or expected, turn_data_of(expected)
    calls = _tool_calls(expected)[:MAX_ITEMS]
    if data.has_tool_names_only:
        calls = [structs.replace(call, arguments="...") for call in calls]
    return Turn(
        input=_text_of(either.user_content if either else None) or "",
        expected_answer=_text_of(expected.final_response) if expected else None,
        other_right_answers=list(map(truncate, data.any_of[1:MAX_ITEMS])),
        expected_tool_calls=calls,
        answer=(_text_of(actual.final_response) or "") if actual else None,
        answered_by=authors.get(actual.invocation_id) if actual else None,
        tool_calls=_tool_calls(actual),
    )


def _text_of(content: types.Content | None) -> str | None:
    """Return the content's text without thoughts, and with a placeholder for media."""
    parts = [part for part in (content.parts if content else None) or () if not part.thought]
    media = ("[media or a file]" if p.inline_data or p.file_data else "" for p in parts)
    return truncate("".join(p.text or other for p, other in zip(parts, media, strict=True))) or None


def _tool_calls(turn: Invocation | None) -> list[ToolCall]:
    """Return a turn's tool calls, each with the agent that made it and its result."""
    data = turn.intermediate_data if turn else None
    events = data.invocation_events if isinstance(data, InvocationEvents) else []
    authors = {
        id(part.function_call): event.author
        for event in events
        for part in (event.content.parts if event.content else None) or ()
    }
    results: defaultdict[str | None, list[str]] = defaultdict(list)  # Some models reuse an id.
    for response in get_all_tool_responses(data):
        results[response.id].append(_as_text(response.response))
    return [
        ToolCall(
            agent=authors.get(id(call)),
            name=truncate(call.name or ""),
            arguments=_as_text(call.args or {}),
            result=results[call.id].pop(0) if results[call.id] else None,
        )
        for call in get_all_tool_calls(data)
    ]


def _as_text(value: object) -> str:
    try:
        return truncate(json.dumps(value, ensure_ascii=False, default=str))
    except (TypeError, ValueError):  # a tool may return anything
        return truncate(str(value))


def _metric(overall: EvalMetricResult, result: EvalCaseResult, case: EvalCase | None) -> Metric:
    """Summarize one metric's verdict on the whole case, with the rubrics that failed."""
    shared = [
        *(getattr(overall.criterion, "rubrics", None) or ()),
        *((case and case.rubrics) or ()),
    ]
    # ADK keeps the judge's reasons with each turn. Its overall rubric scores have none.
    turns = result.eval_metric_result_per_invocation
    scores = [
        (score, turn.actual_invocation.rubrics or [])  # Two turns' rubrics may have the same id.
        for turn in turns
        for each in turn.eval_metric_results
        if each.metric_name == overall.metric_name
        for score in each.details.rubric_scores or ()
    ]
    of_all_turns = [rubric for turn in turns for rubric in turn.actual_invocation.rubrics or ()]
    scores = scores or [(score, of_all_turns) for score in overall.details.rubric_scores or ()]
    failed = [
        FailedRubric(
            truncate(_rubric_text(s.rubric_id, [*of_turn, *shared, *of_all_turns])),
            s.rationale and truncate(s.rationale),
        )
        for s, of_turn in scores
        if s.score is not None and s.score < 1
    ]
    status = overall.eval_status.name
    threshold = overall.criterion.threshold if overall.criterion else overall.threshold
    is_partial = has_partial_credit(overall.criterion)
    return Metric(
        name=overall.metric_name,
        status="scored"
        if is_partial and status in _STATUSES
        else _STATUSES.get(status, "no verdict"),
        score=_finite(overall.score),
        threshold=None if is_partial else _finite(threshold),
        failed_rubrics=failed[:MAX_ITEMS],
        reasons=list(_reasons(overall.metric_name, result))[:MAX_ITEMS],
    )


def _reasons(name: str, result: EvalCaseResult) -> Iterator[str]:
    turns = result.eval_metric_result_per_invocation
    for number, turn in enumerate(turns, 1):
        for each in (each for each in turn.eval_metric_results if each.metric_name == name):
            for score in each.details.rubric_scores or ():
                if score.rubric_id == REASON:
                    yield truncate(f"turn {number}: " * (len(turns) > 1) + (score.rationale or ""))


def _rubric_text(rubric_id: str, rubrics: list[object]) -> str:
    """Return the text of the first rubric with this id, or else the id."""
    for each in rubrics:
        with suppress(ValueError):  # It may be raw JSON, or a custom metric's and not ADK's.
            if (rubric := Rubric.model_validate(each)).rubric_id == rubric_id:
                return rubric.rubric_content.text_property or rubric_id
    return rubric_id


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
