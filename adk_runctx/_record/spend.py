"""Sums up model calls by stage and model."""

from msgspec import Struct, structs

from .._core.observer_events import CallSettled, CallStarted
from .._core.values import ModelCallEvent, UsageCoverage

LOST_STAGE = "lost_from_journal"


class Cost(Struct, frozen=True):
    """A number of model calls, and their tokens."""

    calls: int = 0
    tokens: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.calls + other.calls, self.tokens + other.tokens)


class SpendRow(Struct, frozen=True):
    """The calls and tokens of one model in one stage."""

    stage: str
    model: str | None
    started_calls: int = 0
    settled_calls: int = 0
    charged_tokens: int = 0
    unverified_calls: int = 0


class Spend:
    """Running totals. It is told of each call twice: as it starts, and as it settles."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, str], SpendRow] = {}
        self._coverages: set[UsageCoverage | None] = set()

    def add_start(self, call: ModelCallEvent) -> None:
        row = self._row_for(call)
        self._rows[_key(call)] = structs.replace(row, started_calls=row.started_calls + 1)

    def add_settlement(self, call: ModelCallEvent, charged: int, is_lower_bound: bool) -> None:
        coverage = UsageCoverage.PARTIAL if is_lower_bound else call.usage_coverage
        self._coverages.add(coverage)
        row = self._row_for(call)
        self._rows[_key(call)] = structs.replace(
            row,
            settled_calls=row.settled_calls + 1,
            charged_tokens=row.charged_tokens + charged,
            unverified_calls=row.unverified_calls + (coverage is not UsageCoverage.VERIFIED),
        )

    def add_lost(self, calls: int, tokens: int) -> None:
        """Count calls whose own lines are missing from the journal."""
        self._coverages.add(UsageCoverage.PARTIAL)
        earlier = self._rows.get((LOST_STAGE, ""), SpendRow(LOST_STAGE, None))
        calls, tokens = earlier.started_calls + calls, earlier.charged_tokens + tokens
        self._rows[LOST_STAGE, ""] = SpendRow(LOST_STAGE, None, calls, calls, tokens, calls)

    def observe(self, record: CallStarted | CallSettled) -> None:
        if isinstance(record, CallStarted):
            self.add_start(record.call)
        else:
            self.add_settlement(record.call, record.charged_tokens, record.usage_is_lower_bound)

    def _row_for(self, call: ModelCallEvent) -> SpendRow:
        return self._rows.get(_key(call)) or SpendRow(call.stage, call.requested_model)

    def rows(self) -> tuple[SpendRow, ...]:
        return tuple(row for _, row in sorted(self._rows.copy().items()))

    def has_stage(self, stage: str) -> bool:
        return any(row.stage == stage for row in self.rows())

    def coverage(self) -> UsageCoverage | None:
        """How complete the usage reports are. A call that never settled counts as unreported."""
        coverages = set(self._coverages)
        if any(row.started_calls > row.settled_calls for row in self._rows.values()):
            coverages.add(UsageCoverage.UNREPORTED)
        return UsageCoverage.PARTIAL if len(coverages) > 1 else next(iter(coverages), None)


def _key(call: ModelCallEvent) -> tuple[str, str]:
    return call.stage, call.requested_model or ""


def cost_of(rows: tuple[SpendRow, ...]) -> Cost:
    spent = total(rows)
    return Cost(spent.started_calls, spent.charged_tokens)


def total(rows: tuple[SpendRow, ...]) -> SpendRow:
    """Add up each count over the rows."""
    return SpendRow(
        "total", "", *map(sum, zip(*(structs.astuple(r)[2:] for r in rows), strict=True))
    )
