"""The receipt and the journal, as docs/formats.md describes them."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from .._core.records import CallSettled, CallStarted
from .._core.usage import charge_for
from .._core.values import (
    ModelCallEvent,
    OptimizationRunSnapshot,
    RootUsage,
    RunStatus,
    UsageCoverage,
)
from .inputs.reading import BadInput
from .spend import SpendRow

FORMAT_VERSION = 1
RECEIPT = "receipt.json"
JOURNAL = "calls.jsonl"
BEST_PROMPT = "best_prompt.txt"
BEST_SKILLS = "best_skills.json"


class NewerFormat(BadInput):
    """A file was written by a later adk-runctx."""


class RootLimits(Struct, frozen=True, kw_only=True):
    max_total_calls: int | None
    max_total_tokens: int | None


class Receipt(Struct, frozen=True, kw_only=True):
    format_version: int
    optimizer: str
    why: str
    baseline_score: float | None
    best_score: float | None
    score_basis: Literal["validation", "training_batch"]
    validation_score: float | None
    usage_coverage: UsageCoverage | None
    spend: tuple[SpendRow, ...]
    root_limits: RootLimits
    root: RootUsage
    run: OptimizationRunSnapshot
    versions: dict[str, str]


class _Line(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION


class CallStartedLine(_Line, frozen=True, kw_only=True, tag="call_started"):
    call: ModelCallEvent

    def record(self) -> CallStarted:
        return CallStarted(call=self.call, run_id=None)


class CallSettledLine(_Line, frozen=True, kw_only=True, tag="call_settled"):
    call: ModelCallEvent
    charged_tokens: int | None = None  # The earliest journals have neither of these.
    usage_is_lower_bound: bool = False

    @classmethod
    def of(cls, record: CallSettled) -> "CallSettledLine":
        return cls(
            call=record.call,
            charged_tokens=record.charged_tokens,
            usage_is_lower_bound=record.usage_is_lower_bound,
        )

    def record(self) -> CallSettled:
        call = self.call
        reported = charge_for(call.prompt_tokens, call.output_tokens, call.total_tokens)
        return CallSettled(
            call=call,
            run_id=None,
            charged_tokens=self.charged_tokens or reported,
            usage_is_lower_bound=self.usage_is_lower_bound,
        )


class RunEndedLine(_Line, frozen=True, kw_only=True, tag="run_ended"):
    run_status: RunStatus | None
    why: str


JournalLine = CallStartedLine | CallSettledLine | RunEndedLine


def convert(data: Any, shape: Any, source: str) -> Any:
    """Check parsed JSON against one of the formats. The version is checked before all else."""
    version = data.get("format_version") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise BadInput(f"{source} has no valid format_version")
    if version > FORMAT_VERSION:
        raise NewerFormat(
            f"{source} has format_version {version}, and this adk-runctx reads up to "
            f"{FORMAT_VERSION}: upgrade adk-runctx"
        )
    try:
        return msgspec.convert(data, shape)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        raise BadInput(f"{source} is damaged: {error}") from error
