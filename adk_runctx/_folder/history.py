"""Adds up a journal: what all the runs of a job have spent, and how the latest one ended."""

from collections.abc import Iterable

from msgspec import Struct, structs

from .._core.values import UsageCoverage
from .._record.receipt import EarlierRuns, Savings
from .._record.spend import Spend, SpendRow, total
from .journal import (
    CallsLostLine,
    CallStartedLine,
    JournalLine,
    RunEndedLine,
    RunStartedLine,
    TokensHeldLine,
)


class SpendTotals(Struct, frozen=True, kw_only=True):
    """The fields of a `Receipt` that the journal alone can supply. `Receipt` documents them."""

    usage_coverage: UsageCoverage | None
    spend: tuple[SpendRow, ...]
    tokens_at_most: int | None
    retries: int
    judge_calls_saved: Savings
    earlier_runs: EarlierRuns


class History:
    """The sum of a journal's lines."""

    def __init__(self, lines: Iterable[JournalLine] = ()) -> None:
        self.spend = Spend()
        self.runs = 0
        """How many runs have started, not counting estimates."""
        self.earlier_runs = EarlierRuns()
        self.retries = 0
        self.savings = Savings()
        self.ending: RunEndedLine | None = None
        """How the latest run ended. An estimate counts only if no search came before it."""
        self.killed_runs = 0
        """How many runs before the latest have no ending, estimates included."""
        self.has_only_estimates = False
        self._current_run: RunStartedLine | None = None
        # By sequence. `None` is a call that reserved nothing, so its cost has no upper bound.
        self._reserved_by_open_calls: dict[int, int | None] = {}
        self._permanently_reserved = 0
        self._estimates_of_open_calls: dict[int, int] = {}
        self.unreported_tokens = 0
        """The estimates of the calls that ended with no report of their usage."""
        self._has_an_unbounded_call = False
        for line in lines:
            self.add(line)

    def add(self, line: JournalLine) -> None:
        if isinstance(line, RunStartedLine):
            spent = total(self.spend.rows())
            self.earlier_runs = EarlierRuns(self.runs, spent.started_calls, spent.charged_tokens)
            self.runs += not line.is_estimate
            self.killed_runs += self._current_run is not None
            self._current_run = line
            self.has_only_estimates = self.runs == 0
            if not self._is_a_later_estimate():
                self.ending = None
        elif isinstance(line, RunEndedLine):
            pairs = map(structs.astuple, (self.savings, line.judge_calls_saved))
            self.savings = Savings(*map(sum, zip(*pairs, strict=True)))
            self.retries += line.retries
            if not self._is_a_later_estimate():
                self.ending = line
            self._current_run = None
        elif isinstance(line, CallsLostLine):
            known = max(total(self.spend.rows()).settled_calls, 1)  # They were like the others.
            estimate = self.unreported_tokens * line.calls // known
            self.unreported_tokens += estimate
            self._permanently_reserved += estimate
            self.spend.add_lost(line.calls, line.tokens)
            self._has_an_unbounded_call = True
        elif isinstance(line, TokensHeldLine):
            self._reserved_by_open_calls[line.sequence] = line.reserved_tokens
        elif isinstance(line, CallStartedLine):
            self.spend.add_start(line.call)
            self._reserved_by_open_calls[line.call.sequence] = line.reserved_tokens or None
            self._estimates_of_open_calls[line.call.sequence] = line.estimated_tokens
        else:
            self.spend.add_settlement(line.call, line.charge, line.usage_is_lower_bound)
            self._permanently_reserved += line.reserved_tokens or line.estimated_tokens
            self.unreported_tokens += line.estimated_tokens
            self._estimates_of_open_calls.pop(line.call.sequence, None)
            reserved = self._reserved_by_open_calls.pop(line.call.sequence, None)
            is_verified = line.call.total_tokens is not None and not line.usage_is_lower_bound
            self._has_an_unbounded_call |= reserved is None and not is_verified

    def totals(self) -> SpendTotals:
        return SpendTotals(
            usage_coverage=self.spend.coverage(),
            spend=self.spend.rows(),
            tokens_at_most=self._tokens_at_most(),
            retries=self.retries,
            judge_calls_saved=self.savings,
            earlier_runs=self.earlier_runs,
        )

    def _is_a_later_estimate(self) -> bool:
        """Whether the current run is an estimate that follows a search."""
        return self._current_run is not None and self._current_run.is_estimate and self.runs > 0

    @property
    def estimated_tokens(self) -> int:
        """The tokens that an ordinary limit must keep reserved, those of killed calls included."""
        return self.unreported_tokens + sum(self._estimates_of_open_calls.copy().values())

    @property
    def reserved_tokens(self) -> int:
        """The same for a hard limit. A call that was made without one counts by its estimate."""
        return self._permanently_reserved + sum(
            self._estimates_of_open_calls.get(sequence, 0) if tokens is None else tokens
            for sequence, tokens in self._reserved_by_open_calls.items()
        )

    def _tokens_at_most(self) -> int | None:
        """The most that was spent, or `None` if some call had neither a total nor a reservation."""
        if self._has_an_unbounded_call or None in self._reserved_by_open_calls.values():
            return None
        return total(self.spend.rows()).charged_tokens + self.reserved_tokens
