"""The metrics that ADK lacks: `exact_match`, `field_match` and the user's functions."""

import asyncio
import copy
import inspect
import reprlib
from collections.abc import Callable
from numbers import Real
from typing import Any, ClassVar

from google.adk.evaluation.eval_case import Invocation, get_all_tool_calls
from google.adk.evaluation.eval_metrics import EvalMetric, EvalStatus
from google.adk.evaluation.eval_rubrics import RubricScore
from google.adk.evaluation.evaluator import EvaluationResult, Evaluator, PerInvocationResult

from ..._core.matching import has_other_words, is_equal, object_in, wrong_fields
from ..._core.metric_failed import MetricFailed
from ..._runtime.inherited import inherited
from .turn_data import turn_data_of
from .turns import cells_in, right_answers, text_of

ARGUMENTS = ("input", "answer", "expected", "tool_calls", "row")
"""Those that a user's function may name."""
REASON = "adk_runctx_reason"
"""The id of the rubric score that carries a reason, for which ADK's results have no other place."""
NOT_ALONE = "the reply must be the answer alone, with no other words"

Scored = tuple[float, str | None]
"""A turn's score, and the reason for it."""


def turn_result(actual: Invocation, scored: Scored, threshold: float) -> PerInvocationResult:
    score, reason = scored
    return PerInvocationResult(
        actual_invocation=actual,
        score=score,
        eval_status=EvalStatus.PASSED if score >= threshold else EvalStatus.FAILED,
        rubric_scores=[RubricScore(rubric_id=REASON, rationale=reason)] if reason else None,
    )


def with_lowest_turn(result: EvaluationResult) -> EvaluationResult:
    """Give a conversation the score of its lowest turn, and fail it if any turn failed."""
    turns = result.per_invocation_results
    if any(turn.eval_status is EvalStatus.FAILED for turn in turns):
        result.overall_eval_status = EvalStatus.FAILED
    if result.overall_eval_status is not EvalStatus.NOT_EVALUATED:
        scores = (turn.score for turn in turns if turn.score is not None)
        result.overall_score = min(scores, default=result.overall_score)
    return result


class TurnMetric(Evaluator):
    """Scores each turn from 0 to 1."""

    def __init__(self, eval_metric: EvalMetric) -> None:
        self.name, self._threshold = eval_metric.metric_name, eval_metric.threshold or 0

    async def score(self, actual: Invocation, expected: Invocation | None) -> Scored:
        raise NotImplementedError

    async def evaluate_invocations(
        self,
        actual_invocations: list[Invocation],
        expected_invocations: Any = None,
        conversation_scenario: object = None,
    ) -> EvaluationResult:
        wanted = expected_invocations or [None] * len(actual_invocations)
        try:
            turns = [
                turn_result(actual, await self.score(actual, expected), self._threshold)
                for actual, expected in zip(actual_invocations, wanted, strict=True)
            ]
        except MetricFailed as error:  # ADK would log it, and score the case without this metric.
            batches = inherited().owning_batches
            refusals = [each for batch in batches if (each := batch.refusal())]
            for batch in batches:  # A refused model call may be why the function failed.
                batch.discard(refusals[0] if refusals else error)
            return EvaluationResult()
        status = EvalStatus.PASSED if turns else EvalStatus.NOT_EVALUATED
        return with_lowest_turn(
            EvaluationResult(overall_eval_status=status, per_invocation_results=turns)
        )


class ExactMatch(TurnMetric):
    async def score(self, actual: Invocation, expected: Invocation | None) -> Scored:
        answer, right = text_of(actual.final_response), right_answers(expected)
        if any(is_equal(answer, each, cells_in(expected)) for each in right):
            return 1, None
        reason = _by_field(actual, expected, names_others=True)[1]
        is_wordy = any(has_other_words(answer, each) for each in right)
        return 0, reason or (NOT_ALONE if is_wordy else None)


class FieldMatch(TurnMetric):
    async def score(self, actual: Invocation, expected: Invocation | None) -> Scored:
        return _by_field(actual, expected, names_others=False)


def _by_field(actual: Invocation, expected: Invocation | None, *, names_others: bool) -> Scored:
    """Score the answer against the nearest expected object, and name the fields that differ."""
    answer = object_in(text_of(actual.final_response))

    def against(fields: dict[str, Any]) -> Scored:
        if answer is None:
            return 0, "the answer is not a JSON object"
        wrong = wrong_fields(answer, fields, cells_in(expected))
        names = [name if name in answer else f"{name} (missing)" for name in wrong]
        names += [f"{name} (not expected)" for name in answer if name not in fields] * names_others
        share = (len(fields) - len(wrong)) / len(fields) if fields else 1
        return share, f"fields that differ: {', '.join(names)}" if names else None

    objects = [each for each in map(object_in, right_answers(expected)) if each is not None]
    return max(map(against, objects), key=lambda scored: scored[0], default=(0, None))


class FunctionMetric(TurnMetric):
    """Each of the user's functions gets a subclass, which names it and the arguments it takes."""

    function: ClassVar[Callable[..., Any]]
    arguments: ClassVar[list[str]]

    async def score(self, actual: Invocation, expected: Invocation | None) -> Scored:
        data, calls = turn_data_of(expected), get_all_tool_calls(actual.intermediate_data)
        as_text = next(iter(right_answers(expected)), None)
        values = {
            "input": text_of(actual.user_content),
            "answer": text_of(actual.final_response),
            "expected": as_text if data.expected is None else data.expected,
            "tool_calls": [{"name": call.name, "args": call.args or {}} for call in calls],
            "row": data.row,
        }
        given = {name: copy.deepcopy(values[name]) for name in self.arguments}

        def call() -> Any:
            try:
                return type(self).function(**given)
            except (StopIteration, SystemExit) as error:  # Neither can pass through a future.
                raise RuntimeError(f"the function raised {error!r}") from error

        try:
            returned = await asyncio.to_thread(call)
            return _as_scored(await returned if inspect.isawaitable(returned) else returned)
        except (Exception, SystemExit) as error:
            raise MetricFailed(
                f"the metric {self.name!r} gave no score: fix it, and resume with "
                "--allow-changed-code (allow_changed_code=True)"
            ) from error


def _as_scored(returned: Any) -> Scored:
    is_a_pair = isinstance(returned, tuple | list) and len(returned) == 2
    score, reason = returned if is_a_pair else (returned, None)
    score = score.item() if getattr(score, "shape", None) == () else score  # NumPy's bool
    if isinstance(score, Real) and 0 <= float(score) <= 1 and isinstance(reason, str | None):
        return float(score), reason
    raise TypeError(
        f"the function returned {reprlib.repr(returned)}. It must return a bool, a number from 0 "
        "to 1, or a pair of either and a reason"
    )
