"""Knows what each metric needs of a case, what it costs, and what it adds to the score.

ADK would compare an answer with an empty reference, and take a missing list of tools for an empty
one. Both fail a case that says nothing on the matter. So a case of a loaded project is scored only
by the metrics that it has data for.
"""

import inspect
from typing import Any

from google.adk.evaluation.eval_case import EvalCase, Invocation, get_all_tool_calls
from google.adk.evaluation.eval_metrics import EvalMetric, EvalMetricResult, EvalStatus
from google.adk.evaluation.eval_rubrics import Rubric
from google.adk.evaluation.evaluator import EvaluationResult, PerInvocationResult

from .turns import right_answers

EXACT_MATCH = "exact_match"
FIELD_MATCH = "field_match"
WORD_MATCH = "response_match_score"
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
_COMPARE_ANSWERS = (MATCH_JUDGE, WORD_MATCH)
"""ADK's metrics that compare an answer with the expected one."""
_NEED_AN_ANSWER = (*_COMPARE_ANSWERS, EXACT_MATCH, FIELD_MATCH)
PARAMETER_MATCH = "tool_parameter_match"
PARTIAL_CREDIT = "gives_partial_credit"
"""The key that marks a criterion for which the user gave no threshold."""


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
    if name not in (*RUBRIC_TYPES, PARAMETER_MATCH) or _any_turn_has_data(name, criterion, case):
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
        return bool(right_answers(expected))
    tools = expected.intermediate_data if expected else None
    if name == PARAMETER_MATCH:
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

    if name in (*RUBRIC_TYPES, *_NEED_AN_ANSWER, TRAJECTORY, PARAMETER_MATCH):
        evaluator.evaluate_invocations = evaluate_turns_with_data


def has_partial_credit(criterion: object) -> bool:
    return getattr(criterion, PARTIAL_CREDIT, False) is True


def credit_from(result: EvalMetricResult) -> float:
    """Return the most that a case can score, given this metric's result."""
    if result.eval_status is not EvalStatus.FAILED:
        return 1.0
    return (result.score or 0.0) if has_partial_credit(result.criterion) else 0.0


def cost_rank(config: Any, name: str) -> int:
    """Order the metrics: those that call no model, then those that may, then those that do."""
    if name in (TRAJECTORY, WORD_MATCH, EXACT_MATCH, FIELD_MATCH):
        return 0
    if name in (PARAMETER_MATCH, *(config.custom_metrics or ()), *getattr(config, "functions", ())):
        return 1
    return 2 if name == MATCH_JUDGE and getattr(config, "labels", None) is not None else 3
