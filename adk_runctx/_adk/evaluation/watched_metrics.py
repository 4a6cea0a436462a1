"""Reports to the running case each metric that fails to judge.

ADK gives a metric that raised the same status as one that had nothing to judge. And its judges
leave a turn or a rubric with no verdict out of their mean, so that the rest can pass the case.
"""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from ..metering.local_eval import HOSTED_METRICS
from ..metering.models import models_of
from ..seams import judges
from .case_scope import Dependency, current_case, without_secrets
from .each_turn import UnjudgedResult

_NO_VERDICT = "its judge gave no usable verdict"


def watch_metric(evaluator: Any, metric_name: str) -> None:
    """Make a newly built evaluator report whether it has judged the case."""
    evaluate = evaluator.evaluate_invocations
    has_a_judge = bool(models_of(evaluator)) or metric_name in HOSTED_METRICS
    evaluator.evaluate_invocations = _reporting(evaluate, metric_name, has_a_judge=has_a_judge)
    judges.on_unscored_step(evaluator, partial(_record_failure, metric_name, _NO_VERDICT))
    judges.on_missing_verdicts(evaluator, partial(_record_missing_verdicts, metric_name))


def record_metric_exception(metric_name: str, error: Exception) -> None:
    """A metric has raised, as it was built or as it ran."""
    if not judges.means_nothing_to_judge(error):
        _record_failure(metric_name, type(error).__name__)


def _reporting(
    evaluate: Callable[..., Any], metric_name: str, *, has_a_judge: bool
) -> Callable[..., Any]:
    """Wrap `evaluate_invocations`. It stays plain or async, as ADK runs a plain one in a thread."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if has_a_judge:  # Any other metric compares the very values that the agent gave.
            args, kwargs = without_secrets((args, kwargs))
        try:
            result = evaluate(*args, **kwargs)
            return finish(result) if inspect.isawaitable(result) else _checked(metric_name, result)
        except Exception as error:
            record_metric_exception(metric_name, error)
            raise

    async def finish(pending: Awaitable[Any]) -> Any:
        try:
            return _checked(metric_name, await pending)
        except Exception as error:
            record_metric_exception(metric_name, error)
            raise

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    return call_async if inspect.iscoroutinefunction(evaluate) else call


def _checked(metric_name: str, result: Any) -> Any:
    """Record what the metric's result shows, and return it."""
    if metric_name in HOSTED_METRICS:
        turns = result.per_invocation_results
        judged = turns[-1:] if metric_name.startswith("multi_turn") else turns
        if not judged or any(turn.score is None for turn in judged):
            _record_failure(metric_name, _NO_VERDICT)
    has_a_verdict = result.overall_eval_status.name in ("PASSED", "FAILED")
    if (case := current_case()) and has_a_verdict and not isinstance(result, UnjudgedResult):
        case.record_use(Dependency.metric(metric_name))
    return result


def _record_missing_verdicts(metric_name: str, could_pass: bool) -> None:
    _record_failure(metric_name, _NO_VERDICT)
    if could_pass and (case := current_case()):
        case.record_undecided_metric(metric_name)


def _record_failure(metric_name: str, reason: str) -> None:
    if case := current_case():
        case.record_failure(Dependency.metric(metric_name), reason)
