"""Makes ADK's metrics score each turn as its row means it, and a conversation by its lowest."""

import asyncio
import inspect
import json
from typing import Any

from google.adk.evaluation.eval_case import IntermediateData, Invocation, get_all_tool_calls
from google.adk.evaluation.eval_metrics import EvalMetric, EvalStatus
from google.adk.evaluation.evaluator import EvaluationResult, PerInvocationResult
from google.genai import types

from ..._core.matching import verdict_by_value
from ..seams.judges import change_summing_up
from .judge_answers import hide_judges_thinking
from .metrics import MATCH_JUDGE, PARAMETER_MATCH, TRAJECTORY, WORD_MATCH
from .own_metrics import turn_result, with_lowest_turn
from .turn_data import turn_data_of
from .turns import cells_in, right_answers, text_of

_BY_VALUE = "decided by the values, with no judge"


class UnjudgedResult(EvaluationResult):
    """The result of a judged metric whose judge was not needed."""


def score_each_turn(evaluator: Any, metric: EvalMetric) -> None:
    """Change one of ADK's evaluators, which is newly built."""
    evaluate = evaluator.evaluate_invocations
    change_summing_up(evaluator, with_lowest_turn)  # which decides whether a missing verdict counts

    async def evaluate_each_turn(
        actual_invocations: list[Invocation], expected_invocations: Any = None, **others: Any
    ) -> EvaluationResult:
        hide_judges_thinking(evaluator)  # By now its models are the final ones.
        wanted = expected_invocations or [None] * len(actual_invocations)
        turns = zip(actual_invocations, wanted, strict=True)
        forms = [_forms_of(metric.metric_name, actual, expected) for actual, expected in turns]
        pairs = [pair for each in forms for pair in each]
        arguments = others | {
            "actual_invocations": [actual for actual, _ in pairs],
            "expected_invocations": expected_invocations and [expected for _, expected in pairs],
        }
        if inspect.iscoroutinefunction(evaluate):
            result = await evaluate(**arguments)
        else:  # A hosted metric blocks.
            result = await asyncio.to_thread(evaluate, **arguments)
        if len(pairs) > len(forms):
            scored = iter(result.per_invocation_results)
            best = [max((next(scored) for _ in each), key=lambda t: t.score) for each in forms]
            result = EvaluationResult(
                overall_eval_status=EvalStatus.PASSED, per_invocation_results=best
            )
        return with_lowest_turn(result)

    evaluator.evaluate_invocations = evaluate_each_turn


def _forms_of(name: str, actual: Invocation, expected: Any) -> list[tuple[Invocation, Any]]:
    """Return the pairs of turns that ADK must compare. The best of them counts."""
    data = turn_data_of(expected)
    if data.has_tool_names_only and name in (TRAJECTORY, PARAMETER_MATCH):
        return [(_without_arguments(actual), _without_arguments(expected))]
    if data.any_of and name == WORD_MATCH:
        return [(actual, _expecting(text, expected)) for text in data.any_of]
    if len(data.any_of) > 1 and name == MATCH_JUDGE:
        texts = " or ".join(json.dumps(text, ensure_ascii=False) for text in data.any_of)
        return [(actual, _expecting(f"Any one of these is right: {texts}", expected))]
    return [(actual, expected)]


def _without_arguments(turn: Invocation) -> Invocation:
    calls = get_all_tool_calls(turn.intermediate_data)
    names = [types.FunctionCall(name=call.name, args={}) for call in calls]
    return turn.model_copy(update={"intermediate_data": IntermediateData(tool_uses=names)})


def _expecting(text: str, turn: Invocation) -> Invocation:
    answer = types.Content(role="model", parts=[types.Part(text=text)])
    return turn.model_copy(update={"final_response": answer})


def compare_values_first(evaluator: Any, metric: EvalMetric, labels: list[str]) -> None:
    """Make the judge of matching answers see only the turns that their values leave open."""
    judge = evaluator.evaluate_invocations

    def by_value(actual: Invocation, expected: Invocation) -> PerInvocationResult:
        answer, wanted = text_of(actual.final_response), right_answers(expected)
        if (verdict := verdict_by_value(answer, wanted, labels, cells_in(expected))) is None:
            return PerInvocationResult(actual_invocation=actual)
        return turn_result(actual, (float(verdict), _BY_VALUE), metric.threshold or 1)

    async def evaluate_values_first(
        actual_invocations: list[Invocation], expected_invocations: list[Invocation], **others: Any
    ) -> EvaluationResult:
        turns = list(map(by_value, actual_invocations, expected_invocations))
        left_open = [index for index, turn in enumerate(turns) if turn.score is None]
        result: EvaluationResult = UnjudgedResult(overall_eval_status=EvalStatus.PASSED)
        if left_open and not any(turn.score == 0 for turn in turns):
            result = await judge(
                [actual_invocations[index] for index in left_open],
                [expected_invocations[index] for index in left_open],
                **others,
            )
        judged = dict(zip(left_open, result.per_invocation_results, strict=False))
        result.per_invocation_results = [judged.get(i, turn) for i, turn in enumerate(turns)]
        return with_lowest_turn(result)

    evaluator.evaluate_invocations = evaluate_values_first
