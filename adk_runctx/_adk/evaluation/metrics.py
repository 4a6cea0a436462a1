"""Knows what each metric needs of a case, and defines `exact_match`.

ADK would compare an answer with an empty reference, and take a missing list of tools for an empty
one. Both fail a case that says nothing on the matter. So a case of a loaded project is scored only
by the metrics that it has data for.
"""

import inspect
from typing import Any

from google.adk.evaluation.eval_case import EvalCase, Invocation, get_all_tool_calls
from google.adk.evaluation.eval_metrics import EvalMetric, EvalStatus
from google.adk.evaluation.eval_rubrics import Rubric
from google.adk.evaluation.evaluator import EvaluationResult, Evaluator, PerInvocationResult
from google.genai import types

EXACT_MATCH = "exact_match"
MATCH_JUDGE = "final_response_match_v2"
TRAJECTORY = "tool_trajectory_avg_score"
RUBRIC_JUDGE = "rubric_based_final_response_quality_v1"
_CONVERSATION_JUDGE = "rubric_based_multi_turn_trajectory_quality_v1"
FINAL_RESPONSE_TYPE = "FINAL_RESPONSE_QUALITY"
RUBRIC_TYPES = {
    RUBRIC_JUDGE: FINAL_RESPONSE_TYPE,
    "rubric_based_tool_use_quality_v1": "TOOL_USE_QUALITY",
    _CONVERSATION_JUDGE: "TRAJECTORY_QUALITY",
}
"""The type of the rubrics that each metric reads."""
_COMPARE_ANSWERS = (MATCH_JUDGE, "response_match_score")
"""ADK's metrics that compare an answer with the expected one."""
_NEED_AN_ANSWER = (*_COMPARE_ANSWERS, EXACT_MATCH)
_PARAMETER_MATCH = "tool_parameter_match"
_DECORATION = "\"'`*_“”‘’„«»"  # noqa: RUF001


def criteria_for(config: Any, case: EvalCase | None) -> dict[str, Any]:
    """Return the criteria of an eval config that score this case."""
    criteria: dict[str, Any] = config.criteria
    if case is None or not getattr(config, "only_with_data", False):
        return criteria
    custom = config.custom_metrics or ()
    return {n: each for n, each in criteria.items() if n in custom or case_has_data(n, each, case)}


def unmet_need(name: str, criterion: object, case: EvalCase) -> str | None:
    """Name what one of ADK's metrics needs to give any verdict, if the case lacks that."""
    if name in (*_COMPARE_ANSWERS, TRAJECTORY, "response_evaluation_score"):
        scenario = "a conversation with expected results, which a scenario lacks"
        return None if case.conversation else scenario
    if name == "per_turn_user_simulator_quality_v1":
        return None if case.conversation_scenario else "a conversation_scenario"
    if name not in (*RUBRIC_TYPES, _PARAMETER_MATCH) or _any_turn_has_data(name, criterion, case):
        return None
    kind = RUBRIC_TYPES.get(name)
    return f"a rubric of the type {kind}" if kind else "an expected tool call"


def case_has_data(name: str, criterion: object, case: EvalCase) -> bool:
    return not unmet_need(name, criterion, case) and _any_turn_has_data(name, criterion, case)


def rubrics_in(case: EvalCase) -> list[Rubric]:
    """Return the rubrics of a case and of its turns."""
    owners: list[Any] = [case, *(case.conversation or ())]
    return [rubric for owner in owners for rubric in owner.rubrics or ()]


def _any_turn_has_data(name: str, criterion: object, case: EvalCase) -> bool:
    # A scenario has no expected turns, but may have rubrics.
    turns: list[Any] = [None] if case.conversation is None else case.conversation
    rubrics = rubrics_in(case)
    return any(_turn_has_data(name, criterion, turn, rubrics) for turn in turns)


def _turn_has_data(name: str, criterion: object, expected: Invocation | None, rubrics: Any) -> bool:
    if name in RUBRIC_TYPES:
        is_for_all = bool(getattr(criterion, "rubrics", None))
        return is_for_all or any(each.type == RUBRIC_TYPES[name] for each in rubrics or ())
    if name in _NEED_AN_ANSWER:
        return expected is not None and bool(_text_of(expected.final_response).strip())
    tools = expected.intermediate_data if expected else None
    if name == _PARAMETER_MATCH:
        return bool(get_all_tool_calls(tools))
    return name != TRAJECTORY or tools is not None


def skip_turns_without_data(evaluator: Any, metric: EvalMetric) -> None:
    """Make a newly built evaluator see only the turns that have data for its metric."""
    name, evaluate = metric.metric_name, evaluator.evaluate_invocations

    async def evaluate_turns_with_data(
        actual_invocations: list[Invocation], expected_invocations: Any = None, **others: Any
    ) -> Any:
        expected = expected_invocations or [None] * len(actual_invocations)
        turns = list(enumerate(zip(actual_invocations, expected, strict=True)))
        kept = [i for i, (a, e) in turns if _turn_has_data(name, metric.criterion, e, a.rubrics)]
        if not kept:
            return EvaluationResult()
        kept = [index for index, _ in turns] if name == _CONVERSATION_JUDGE else kept
        result = evaluate(
            actual_invocations=[actual_invocations[index] for index in kept],
            expected_invocations=expected_invocations and [expected[index] for index in kept],
            **others,
        )
        result = await result if inspect.isawaitable(result) else result
        scored = dict(zip(kept, result.per_invocation_results, strict=False))
        result.per_invocation_results = [
            scored.get(index) or PerInvocationResult(actual_invocation=a, expected_invocation=e)
            for index, (a, e) in turns
        ]
        return result

    if name in (*RUBRIC_TYPES, *_NEED_AN_ANSWER, TRAJECTORY, _PARAMETER_MATCH):
        evaluator.evaluate_invocations = evaluate_turns_with_data


class ExactMatch(Evaluator):
    """Scores the share of turns whose answer is the expected one. It calls no model."""

    def __init__(self, eval_metric: EvalMetric) -> None:
        self._threshold = eval_metric.threshold or 0

    def evaluate_invocations(
        self,
        actual_invocations: list[Invocation],
        expected_invocations: list[Invocation] | None = None,
        conversation_scenario: object = None,
    ) -> EvaluationResult:
        turns = []
        for actual, expected in zip(actual_invocations, expected_invocations or (), strict=True):
            answer, wanted = (_text_of(each.final_response) for each in (actual, expected))
            score = float(bare_answer(answer) == bare_answer(wanted))
            turn = PerInvocationResult(actual_invocation=actual, expected_invocation=expected)
            turn.score, turn.eval_status = score, self._status(score)
            turns.append(turn)
        mean = sum(turn.score or 0 for turn in turns) / len(turns)
        return EvaluationResult(
            overall_score=mean, overall_eval_status=self._status(mean), per_invocation_results=turns
        )

    def _status(self, score: float) -> EvalStatus:
        return EvalStatus.PASSED if score >= self._threshold else EvalStatus.FAILED


def bare_answer(text: str) -> str:
    """Drop letter case, a final full stop, and the space, quotes and emphasis around a text."""
    around = _DECORATION + "".join(filter(str.isspace, set(text)))
    # An answer that is all punctuation, such as "*", is compared as it is.
    return text.strip(around).removesuffix(".").strip(around).casefold() or text.strip()


def _text_of(content: types.Content | None) -> str:
    parts = (content.parts if content else None) or ()
    return "".join(part.text or "" for part in parts if not part.thought)
