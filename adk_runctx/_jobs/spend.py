"""Sums up model calls by stage and model."""

from msgspec import Struct, structs

from .._core.records import CallSettled, CallStarted
from .._core.values import UsageCoverage


class SpendRow(Struct, frozen=True):
    stage: str
    model: str | None
    started_calls: int = 0
    settled_calls: int = 0
    charged_tokens: int = 0
    unverified_calls: int = 0


class Spend:
    """Takes each call twice: as it starts, and as it settles."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, str], SpendRow] = {}
        self._coverages: set[UsageCoverage | None] = set()
        self.started_calls = 0

    def add(self, record: CallStarted | CallSettled) -> None:
        call = record.call
        key = (call.stage, call.requested_model or "")
        row = self._rows.get(key) or SpendRow(call.stage, call.requested_model)
        if isinstance(record, CallStarted):
            self.started_calls += 1
            self._rows[key] = structs.replace(row, started_calls=row.started_calls + 1)
            return
        coverage = UsageCoverage.PARTIAL if record.usage_is_lower_bound else call.usage_coverage
        self._coverages.add(coverage)
        self._rows[key] = structs.replace(
            row,
            settled_calls=row.settled_calls + 1,
            charged_tokens=row.charged_tokens + record.charged_tokens,
            unverified_calls=row.unverified_calls + (coverage is not UsageCoverage.VERIFIED),
        )

    def rows(self) -> tuple[SpendRow, ...]:
        return tuple(row for _, row in sorted(self._rows.copy().items()))

    def coverage(self) -> UsageCoverage | None:
        """As a run's, except that a call that never settled keeps it from being verified."""
        coverages = set(self._coverages)
        if any(row.started_calls > row.settled_calls for row in self._rows.values()):
            coverages.add(UsageCoverage.UNREPORTED)
        return UsageCoverage.PARTIAL if len(coverages) > 1 else next(iter(coverages), None)


def total(rows: tuple[SpendRow, ...]) -> SpendRow:
    return SpendRow(
        "total", "", *map(sum, zip(*(structs.astuple(r)[2:] for r in rows), strict=True))
    )
