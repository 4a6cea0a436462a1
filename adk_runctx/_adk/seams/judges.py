"""The private parts of ADK's judges that take several samples and decide by majority."""

from __future__ import annotations

import sys
from typing import Any

from .lookup import Step, adk_module, require_attribute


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
        if not hasattr(self._evaluator, "create_effective_rubrics_list"):
            return []
        self._evaluator.create_effective_rubrics_list(turn[0].rubrics)
        return [rubric.rubric_id for rubric in self._evaluator.get_effective_rubrics_list()]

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
