"""The private parts of ADK's judges: how they vote, and where a verdict can go missing."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any

from .lookup import Step, adk_module, is_adk_instance, require_attribute

_NOTHING_TO_JUDGE = re.compile(
    r"Rubrics are required\.|\w+ is (needed by|required for) this metric\."
)
_PER_TURN_JUDGE = (
    "evaluation.simulation.per_turn_user_simulator_quality_v1",
    "PerTurnUserSimulatorQualityV1",
)


class MajorityJudge:
    """Gives access to the sampling of one of ADK's match or rubric evaluators.

    `turn` is what ADK passes beside the request: the actual and the expected invocation.
    """

    _options_name = "_judge_model_options"
    _sample_name = "_evaluate_single_sample"

    def __init__(self, evaluator: Any) -> None:
        self._evaluator = evaluator
        self._options = require_attribute(evaluator, self._options_name)
        self.num_samples: int = self._options.num_samples
        self.sample: Step = require_attribute(evaluator, self._sample_name)

    def replace_sampling(self, vote: Step) -> None:
        """Make the evaluator call `vote` once for each turn, for all turns at once."""
        update = {"num_samples": 1, "parallelism_limit": sys.maxsize}
        setattr(self._evaluator, self._options_name, self._options.model_copy(update=update))
        setattr(self._evaluator, self._sample_name, vote)

    def rubric_ids(self, *turn: Any) -> list[str]:
        """Return the ids of the turn's rubrics, if the judge has rubrics."""
        return _rubric_ids(self._evaluator, turn[0]) if turn else []

    def aggregate(self, samples: list[Any]) -> Any:
        """Combine samples into one verdict, with ADK's own method."""
        return self._evaluator.aggregate_per_invocation_samples(samples)

    def restore_verdict(self, fields: dict[str, Any], *turn: Any) -> Any:
        """Build ADK's result for this turn from a verdict's saved fields."""
        result_class = adk_module("evaluation.evaluator").PerInvocationResult
        return result_class(actual_invocation=turn[0], expected_invocation=turn[1], **fields)


class _UserSimulatorJudge(MajorityJudge):
    """The judge of a simulated user's quality. Its samples are bare scores, with no turn."""

    _options_name = "_llm_options"
    _sample_name = "_sample_llm"

    def aggregate(self, samples: list[Any]) -> Any:
        return require_attribute(self._evaluator, "_aggregate_samples")(samples)

    def restore_verdict(self, fields: dict[str, Any], *turn: Any) -> Any:
        return adk_module("evaluation.llm_as_judge").AutoRaterScore(**fields)


def majority_judge(evaluator: Any) -> MajorityJudge | None:
    """Wrap an evaluator. Return `None` if it does not vote, or a subclass changes how it votes."""

    def is_from_adk(method_name: str, class_name: str) -> bool:
        method = getattr(evaluator, method_name, None)
        is_in_adk = getattr(method, "__module__", "").startswith("google.adk.")
        return is_in_adk and getattr(method, "__qualname__", "").startswith(f"{class_name}.")

    per_turn, aggregate = "PerTurnUserSimulatorQualityV1", "aggregate_per_invocation_samples"
    per_turn_methods = ("_aggregate_samples", "_evaluate_intermediate_turn")
    if all(is_from_adk(method_name, per_turn) for method_name in per_turn_methods):
        return _UserSimulatorJudge(evaluator)
    aggregator = type(getattr(evaluator, "_per_invocation_results_aggregator", None)).__name__
    by_majority = is_from_adk(aggregate, "FinalResponseMatchV2Evaluator") or (
        is_from_adk(aggregate, "RubricBasedEvaluator")
        and aggregator == "MajorityVotePerInvocationResultsAggregator"
    )
    return MajorityJudge(evaluator) if by_majority else None


def _rubric_ids(evaluator: Any, invocation: Any) -> list[str]:
    if not hasattr(evaluator, "create_effective_rubrics_list"):
        return []
    evaluator.create_effective_rubrics_list(invocation.rubrics)
    return [rubric.rubric_id for rubric in evaluator.get_effective_rubrics_list()]


def means_nothing_to_judge(error: Exception) -> bool:
    """Whether this is ADK's error for a case with no rubric, expected answer or scenario."""
    return type(error) is ValueError and _NOTHING_TO_JUDGE.fullmatch(str(error)) is not None


def on_missing_verdicts(evaluator: Any, report: Callable[[bool], object]) -> None:
    """Call `report` if a judge sums up a case in which a turn or a rubric has no verdict.

    Its argument is whether the metric would pass if each missing verdict were a pass.
    """
    if (name := _name_of_summing_up(evaluator)) is None:
        return
    sum_up = require_attribute(evaluator, name)

    def check_and_sum_up(turns: list[Any]) -> Any:
        at_best = [_with_missing_verdicts_passed(evaluator, turn) for turn in turns]
        if at_best != turns:
            report(sum_up(at_best).overall_eval_status.name != "FAILED")
        return sum_up(turns)

    setattr(evaluator, name, check_and_sum_up)


def change_summing_up(evaluator: Any, change: Callable[[Any], Any]) -> None:
    """Pass through `change` the result that a judge makes of its turns' verdicts."""
    if name := _name_of_summing_up(evaluator):
        sum_up = require_attribute(evaluator, name)
        setattr(evaluator, name, lambda turns: change(sum_up(turns)))


def _name_of_summing_up(evaluator: Any) -> str | None:
    if is_adk_instance(evaluator, *_PER_TURN_JUDGE):
        return "_aggregate_conversation_results"
    is_a_judge = is_adk_instance(evaluator, "evaluation.llm_as_judge", "LlmAsJudge")
    return "aggregate_invocation_results" if is_a_judge else None


def _with_missing_verdicts_passed(evaluator: Any, turn: Any) -> Any:
    scores = [each for each in turn.rubric_scores or () if each.score is not None]
    missing = set(_rubric_ids(evaluator, turn.actual_invocation)) - {s.rubric_id for s in scores}
    if turn.score is not None and not missing:
        return turn
    rubric_score = adk_module("evaluation.eval_rubrics").RubricScore
    scores += [rubric_score(rubric_id=each, score=1.0) for each in missing]
    passed = type(turn.eval_status).PASSED
    return turn.model_copy(update={"score": 1.0, "eval_status": passed, "rubric_scores": scores})


def on_unscored_step(evaluator: Any, report: Callable[[], object]) -> None:
    """Call `report` for a missing verdict that no turn's result need show.

    That is one on a step of the agent's, or on whether the simulated user stopped in time.
    """
    if is_adk_instance(evaluator, "evaluation.hallucinations_v1", "HallucinationsV1Evaluator"):
        name = "_evaluate_nl_response"  # It returns a score and a text.
    elif is_adk_instance(evaluator, *_PER_TURN_JUDGE):
        name = "_evaluate_stop_signal_turn"
    else:
        return
    judge = require_attribute(evaluator, name)

    async def judge_and_check(*args: Any, **kwargs: Any) -> Any:
        verdict = await judge(*args, **kwargs)
        if (verdict[0] if isinstance(verdict, tuple) else verdict.score) is None:
            report()
        return verdict

    setattr(evaluator, name, judge_and_check)
