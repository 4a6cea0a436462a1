"""Shows how far a job has come, on stderr: live on a terminal, and elsewhere a line at a time."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic

from .._calls.retries import RetryPolicy, Wait
from .._core.observer_events import BatchScored, CallSettled, CallStarted
from .._folder.history import History
from .._record.receipt import RootLimits
from .._record.record import JobRecord
from .._record.spend import Spend, total
from .._runtime.terminal import counted, one_line, print_note, score_text

_BAR_WIDTH = 24
_SECONDS_BETWEEN_LINES = 30


@dataclass(eq=False, kw_only=True)
class Progress:
    """Counts cases and spend, and prints them. `planned_cases` is the whole search's, if known."""

    retries: RetryPolicy
    history: History
    limits: RootLimits
    record: JobRecord
    planned_cases: int | None

    def __post_init__(self) -> None:
        self._optimizer_spend = Spend()
        self._batch_name, self._batch_size, self._batch_done = "first", 0, 0
        self._cases = self._cases_run = 0
        self._started_at = self._last_line_at = monotonic()
        self._writes_lines = False
        self._slow_case = ""

    @contextmanager
    def shown(self) -> Iterator[None]:
        if sys.stderr.isatty() and importlib.util.find_spec("rich"):
            from .live_panel import live_panel

            with live_panel(self._panel) as is_live:
                self._writes_lines = not is_live
                yield
        else:
            self._writes_lines = True
            yield

    def batch_started(self, example_set: str, size: int) -> None:
        self._batch_name, self._batch_size, self._batch_done = example_set, size, 0
        self._slow_case = ""

    def case_ended(self, *, was_replayed: bool) -> None:
        self._batch_done += 1
        self._cases += 1
        self._cases_run += not was_replayed
        if monotonic() - self._last_line_at >= _SECONDS_BETWEEN_LINES:
            self._write_line(self._batch_text())

    def case_is_slow(self, case_id: str, seconds: float) -> None:
        self._slow_case = one_line(f"case {case_id!r} is slow: it has run for over {seconds:.0f} s")
        if self._writes_lines:
            print_note(self._slow_case)

    def retry_due(self, wait: Wait) -> None:
        if self._writes_lines:
            print_note(self._retry_text(wait))

    def observe(self, record: object) -> None:
        if isinstance(record, BatchScored):
            if self._cases_run:  # A replay would fill the screen.
                score = score_text(record.mean_score)
                self._write_line(f"{record.example_set} batch scored {score}")
        elif isinstance(record, CallStarted | CallSettled) and record.in_ledger:
            self._optimizer_spend.observe(record)
            if record.call.status:
                self._write_line(f"{record.call.stage} call {record.call.status}".replace("_", " "))

    def _write_line(self, step: str) -> None:
        self._last_line_at = monotonic()
        if self._writes_lines:
            print_note(" | ".join(filter(None, [step, self._share_done(), *self._figures()])))

    def _panel(self) -> list[str]:
        """Return the lines of the live display. Its own thread calls this."""
        bar = ""
        if self.planned_cases:
            filled = min(_BAR_WIDTH * self._cases // self.planned_cases, _BAR_WIDTH)
            bar = f"[{'#' * filled:-<{_BAR_WIDTH}}] {self._share_done()}"
        lines = [bar, self._batch_text(), *self._figures(), self._slow_case]
        if waits := tuple(self.retries.waits):
            others = f", and {len(waits) - 1} more calls wait" if len(waits) > 1 else ""
            lines.append(self._retry_text(min(waits, key=lambda wait: wait.until)) + others)
        if self.retries.run.is_stopping:
            lines.append("stopping after the cases in flight")
        return [line for line in lines if line]

    def _batch_text(self) -> str:
        return f"{self._batch_name} batch: {self._batch_done}/{self._batch_size} cases"

    def _share_done(self) -> str:
        if not self.planned_cases:
            return ""
        share = f"{min(self._cases / self.planned_cases, 1):.0%}"
        if not self._cases_run:
            return share
        left = max(self.planned_cases - self._cases, 0)
        seconds = round(left * (monotonic() - self._started_at) / self._cases_run)
        return f"{share}, about {seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02} left"

    def _retry_text(self, wait: Wait) -> str:
        retry = f"retry {wait.retry} of {self.retries.limit}"
        seconds = max(wait.until - monotonic(), 0)
        return f"{wait.stage} call failed with {wait.reason}: {retry} in {seconds:.0f} s"

    def _figures(self) -> list[str]:
        budgets, limits = self.retries.run.budgets, self.limits
        cases = f"{counted(self._cases, 'case')} scored"
        spent = _usage_text(self.history.spend, limits.max_total_calls, limits.max_total_tokens)
        if unreported := self.history.unreported_tokens:
            spent += f", and about {unreported:,} unreported"
        if self.record.is_a_comparison:
            return [cases, spent]
        best = self.record.best.compared.score
        own_limits = budgets.max_model_calls, budgets.max_provider_reported_tokens
        return [
            cases if best is None else f"{cases}, best {score_text(best)}",
            f"optimizer: {_usage_text(self._optimizer_spend, *own_limits)}",
            f"in all: {spent}",
        ]


def _usage_text(spend: Spend, max_calls: int | None, max_tokens: int | None) -> str:
    spent = total(spend.rows())
    figures = (spent.started_calls, max_calls, "call"), (spent.charged_tokens, max_tokens, "token")
    return ", ".join(
        counted(used, unit) if limit is None else f"{used:,}/{limit:,} {unit}s"
        for used, limit, unit in figures
    )
