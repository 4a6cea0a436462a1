"""Tells how far a job has come: to its observers, and on stderr, where a terminal shows it live."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import monotonic

from .._calls.retries import RetryPolicy, Wait
from .._core.observer_events import (
    BatchScored,
    CallSettled,
    CallStarted,
    JobProgress,
    Observer,
    RunEnded,
)
from .._folder.history import History
from .._record.receipt import RootLimits
from .._record.record import JobRecord
from .._record.spend import Cost, Spend, cost_of, total
from .._runtime.observers import notify
from .._runtime.terminal import counted, one_line, print_note, score_text

_BAR_WIDTH = 24
_SECONDS_BETWEEN_LINES = 30
_CASES_TO_TELL_THE_PACE = 10


@dataclass
class _Phase:
    """A search has no `size`: how many of its proposals get validated is not known beforehand."""

    name: str
    size: int | None
    done: int = 0
    ends: list[tuple[float, Cost]] = field(default_factory=list)
    """For each case that was really run, when it ended and what the job had spent by then."""


@dataclass(eq=False, kw_only=True)
class Progress:
    """Counts cases and spend, and reports them."""

    retries: RetryPolicy
    history: History
    limits: RootLimits
    concurrency: int
    record: JobRecord
    observers: tuple[Observer, ...]

    def __post_init__(self) -> None:
        self.limits_in_sight = self.limits
        self._optimizer_spend = Spend()
        self._batch_name, self._batch_size, self._batch_done = "first", 0, 0
        self._cases = self._proposals = 0
        self._phase = _Phase("", None)
        self._has_started = False
        self._last_sent: JobProgress | None = None
        self._last_line_at = monotonic()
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

    def run_started(self) -> None:
        self._has_started = True
        self._send()

    def phase_started(self, name: str, cases: int | None) -> None:
        self._phase = _Phase(name, cases)
        self._send()

    def proposal_made(self) -> None:
        self._proposals += 1
        self._send()

    def _send(self) -> None:
        if not (self.observers and self._phase.name and self._has_started):
            return
        spent = cost_of(self.history.spend.rows())
        progress = JobProgress(
            phase=self._phase.name,
            cases_done=self._cases,
            calls=spent.calls,
            tokens=spent.tokens,
            proposals=self._proposals,
            best_score=self.record.best.compared.score,
        )
        if progress != self._last_sent:
            self._last_sent = progress
            notify(self.observers, progress)

    def batch_started(self, example_set: str, size: int) -> None:
        self._batch_name, self._batch_size, self._batch_done = example_set, size, 0
        self._slow_case = ""

    def case_ended(self, *, was_replayed: bool) -> None:
        self._batch_done += 1
        self._cases += 1
        self._phase.done += 1
        if not was_replayed:
            self._phase.ends.append((monotonic(), cost_of(self.history.spend.rows())))
        self._send()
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
        # The first and the last record stay the run's own. At its end, the progress gets the last
        # score and any calls that a stop has cut off.
        if isinstance(record, RunEnded):
            self._send()
        elif isinstance(record, BatchScored):
            if self._phase.ends:  # A replay would fill the screen.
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
        if size := self._phase.size:
            filled = min(_BAR_WIDTH * self._phase.done // size, _BAR_WIDTH)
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
        if not (size := self._phase.size):
            return ""
        share = f"{min(self._phase.done / size, 1):.0%} of the {self._phase.name}"
        if (seconds := self._seconds_left(size - self._phase.done)) is None:
            return share
        return f"{share}, about {seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02} left"

    def _seconds_left(self, cases: int) -> int | None:
        """Go by the later half of the cases so far. Return `None` if that may be far off.

        Cases end in waves, so a few of them tell nothing. A limit may end the run long before them.
        """
        ends, run, limits = self._phase.ends, self.retries.run, self.limits_in_sight
        if min(len(ends) // 2, cases) < max(_CASES_TO_TELL_THE_PACE, 2 * self.concurrency):
            return None
        (then, before), (now, spent) = ends[-1 - (recent := len(ends) // 2)], ends[-1]
        scale = cases / recent
        by_the_end = (
            (now + scale * (now - then), run.deadline),
            (spent.calls + scale * (spent.calls - before.calls), limits.max_total_calls),
            (spent.tokens + scale * (spent.tokens - before.tokens), limits.max_total_tokens),
        )
        is_cut_short = any(limit is not None and need > limit for need, limit in by_the_end)
        return None if is_cut_short else round(scale * (now - then)) or None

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
