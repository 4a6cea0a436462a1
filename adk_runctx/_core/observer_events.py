"""The records that observers receive."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from .values import ModelCallEvent, OptimizationBudgets, OptimizationRunSnapshot


class RunStarted(Struct, frozen=True, kw_only=True, tag="run_started"):
    """A run context was attached."""

    run_id: str
    budgets: OptimizationBudgets


class _CallRecord(Struct, frozen=True, kw_only=True):
    """The fields that `CallStarted` and `CallSettled` share."""

    call: ModelCallEvent
    run_id: str | None
    """The governed run that the call was made in, if any."""
    root_id: str | None = None
    """Set when a root reports the call. `call.sequence` then counts that object's calls."""
    in_ledger: bool = True
    """Whether it is the optimizer's own call, which both the run and the root report."""
    call_id: int | None = None
    """Set when a root reports the call. Each root of a chain gives the same one."""
    reserved_tokens: int = 0
    """What the call holds as it starts under a hard root, or what stays reserved at its end."""


class CallStarted(_CallRecord, frozen=True, kw_only=True, tag="call_started"):
    """A model call was admitted."""


class CallSettled(_CallRecord, frozen=True, kw_only=True, tag="call_settled"):
    """A model call ended."""

    charged_tokens: int = 0
    """What the call adds to a root's count."""
    usage_is_lower_bound: bool = False
    """Whether more may have been spent than was reported, as when a stream broke."""


class TokensHeld(Struct, frozen=True):
    """The tokens that a call holds have changed, as for a retry. Only a job's journal gets it."""

    sequence: int
    reserved_tokens: int


class BatchScored(Struct, frozen=True, kw_only=True, tag="batch_scored"):
    """A governed run's sampler returned scores."""

    run_id: str
    example_set: str
    example_ids: tuple[str, ...]
    mean_score: float | None
    """`None` if there were no scores, or their mean is not finite."""


class JobProgress(Struct, frozen=True, kw_only=True, tag="job_progress"):
    """How far a job has come. It is sent after each case, proposal and change of phase."""

    phase: str
    """`search`, `test`, `comparison`, `eval` or `estimate`."""
    cases_done: int
    """How many runs of a case have ended, those that a resume has replayed included."""
    calls: int
    """With `tokens`, what the job has spent on every model, over all of its runs."""
    tokens: int
    proposals: int
    """How many rounds have asked for a proposal."""
    best_score: float | None
    """The search's best score so far, or that of a comparison's candidate."""


class RunEnded(Struct, frozen=True, kw_only=True, tag="run_ended"):
    """A run is over, and this is its final snapshot."""

    snapshot: OptimizationRunSnapshot


Record = RunStarted | CallStarted | CallSettled | BatchScored | JobProgress | RunEnded
Observer = Callable[[Any], object]
"""Takes `Any`, so that a new kind of record breaks no caller's type check."""
