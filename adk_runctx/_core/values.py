"""The frozen values that callers build and read."""

import reprlib
from enum import StrEnum
from typing import Literal

from msgspec import Struct, structs

from . import arguments


class CallStatus(StrEnum):
    """How a model call ended. `aborted` means that our side failed after admission."""

    COMPLETED = "completed"
    PROVIDER_ERROR = "provider_error"
    CANCELLED = "cancelled"
    ABORTED = "aborted"


class RunStatus(StrEnum):
    """How a run ended."""

    COMPLETED = "completed"
    BUDGET_EXCEEDED = "budget_exceeded"
    CANCELLED = "cancelled"
    FAILED = "failed"


class UsageCoverage(StrEnum):
    """What the provider reported: a total, other counters only, or nothing."""

    VERIFIED = "verified"
    PARTIAL = "partial"
    UNREPORTED = "unreported"


class TokenBudgetStatus(StrEnum):
    """Whether the token limit was kept. `indeterminate` means that the reports cannot tell."""

    WITHIN_LIMIT = "within_limit"
    EXCEEDED = "exceeded"
    INDETERMINATE = "indeterminate"


class OptimizationBudgets(Struct, frozen=True, kw_only=True):
    """Limits on the optimizer's own model calls. `None` is unlimited, and 0 admits no call."""

    max_model_calls: int | None = None
    """Exact: no more calls than this ever start."""
    max_provider_reported_tokens: int | None = None
    """No call starts once the reported totals are above this. The calls in flight finish."""
    on_budget_exceeded: Literal["raise", "return_partial"] = "raise"
    """Whether a budget stop raises, or returns the best result so far."""
    require_verified_usage: bool = False
    """End the run at the first completed call whose provider reports no total."""

    def __post_init__(self) -> None:
        for name in ("max_model_calls", "max_provider_reported_tokens"):
            structs.force_setattr(self, name, arguments.limit(name, getattr(self, name)))
        if self.on_budget_exceeded not in ("raise", "return_partial"):
            raise ValueError(
                "on_budget_exceeded must be 'raise' or 'return_partial'; "
                f"got {reprlib.repr(self.on_budget_exceeded)}"
            )
        if not isinstance(self.require_verified_usage, bool):
            raise ValueError(
                "require_verified_usage must be True or False; "
                f"got {reprlib.repr(self.require_verified_usage)}"
            )


class ModelCallEvent(Struct, frozen=True, gc=False):
    """One logical model call. A counter that the provider did not report is `None`, never 0."""

    sequence: int
    """The order of admission, from 1."""
    stage: str
    """What the call was for, such as `"reflection"`."""
    requested_model: str | None
    start_time: float
    """In seconds since the epoch, as is `end_time`."""
    end_time: float | None = None
    status: CallStatus | None = None
    """`None` while the call is open."""
    returned_model_version: str | None = None
    finish_reason: str | None = None
    error_code: str | None = None
    error_type: str | None = None
    usage_coverage: UsageCoverage | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    """Some providers count these in `output_tokens` too, and others do not."""
    cached_tokens: int | None = None
    """Part of `prompt_tokens`."""
    tool_use_tokens: int | None = None
    total_tokens: int | None = None
    """As the model's client reported it. It is never computed from the other counters."""


class OptimizationRunSnapshot(Struct, frozen=True, kw_only=True):
    """A run's ledger at one moment. It holds no prompt, response or exception text."""

    run_id: str
    run_status: RunStatus | None
    """`None` until the run has an ending."""
    budgets: OptimizationBudgets
    events: tuple[ModelCallEvent, ...]
    """One for each of the optimizer's own calls, open ones too."""
    started_calls: int
    settled_calls: int
    verified_total_tokens: int
    """The sum of the events' `total_tokens`."""
    usage_coverage: UsageCoverage | None
    """How complete the settled calls' reports are. `None` until one has settled."""
    token_budget_status: TokenBudgetStatus | None
    """`None` if there is no token limit."""
    exceeded_limit: str | None
    """The budgets field that ended the run, or `"root_budget"`."""
    terminal_sequence: int | None
    """The call that ended the run, if one did."""
    terminal_error_code: str | None
    terminal_error_type: str | None
    cancel_requested: bool
    cancel_reason: str | None


class OptimizerCapabilities(Struct, frozen=True, kw_only=True):
    """What an optimizer promises to do with a run context."""

    accepts_run_context: bool = False
    """Its `optimize` takes `run_context=`."""
    optimizer_calls_observable: bool = False
    """Each of its own model calls is recorded in the ledger."""
    logical_call_limit_enforced: bool = False
    """It keeps to `max_model_calls`."""
    reported_token_limit_enforced: bool = False
    """It keeps to `max_provider_reported_tokens`."""
    cooperative_cancellation: bool = False
    """It stops when a cancel is requested."""
    sampler_usage_included: bool = False
    """The ledger also holds the sampler's calls."""


class StageUsage(Struct, frozen=True, kw_only=True):
    """One stage's share of a `RootUsage`."""

    stage: str
    started_calls: int
    settled_calls: int
    charged_tokens: int
    unverified_calls: int


class RootUsage(Struct, frozen=True, kw_only=True):
    """What a root budget has counted."""

    started_calls: int
    settled_calls: int
    charged_tokens: int
    """Reported totals, plus the prompt and output counts of calls that reported no total."""
    unverified_calls: int
    """Settled calls with no final total. Unless this is 0, the true spend may be higher."""
    exhausted: bool
    """Whether a limit has been reached, so that the next call would be refused."""
    stages: tuple[StageUsage, ...]
    """In order of name."""
    reserved_tokens: int = 0
    """For what may have been spent unreported, and under a hard limit for the calls in flight."""


class TokenUsage(Struct, frozen=True):
    """One call's counters, as in `ModelCallEvent`."""

    usage_coverage: UsageCoverage
    prompt_tokens: int | None
    output_tokens: int | None
    reasoning_tokens: int | None
    cached_tokens: int | None
    tool_use_tokens: int | None
    total_tokens: int | None


class BoundedCallResult(Struct, frozen=True, kw_only=True):
    """The answer to a `bounded_call`."""

    text: str
    usage: TokenUsage
    finish_reason: str | None = None
    """`"MAX_TOKENS"` if the text was cut off at `max_output_tokens`."""
