"""Follows a run, and shows how far it has come."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.live import Live
from rich.text import Text

from .._core.records import BatchScored, CallSettled, CallStarted
from .._core.values import OptimizationBudgets
from .formats import RootLimits
from .spend import Spend, total
from .terminal import note


class Progress:
    """Observes the run for its batches, and the root for its calls.

    A batch counts towards the best score if it covers `validation_ids`. With `None`, as for
    an optimizer that validates only once, every training batch counts.
    """

    def __init__(
        self,
        budgets: OptimizationBudgets,
        limits: RootLimits,
        validation_ids: Collection[str] | None,
    ) -> None:
        self.spend = Spend()
        self.scores: list[float] = []
        self._own = Spend()
        self._budgets = budgets
        self._limits = limits
        self._validation_ids = None if validation_ids is None else set(validation_ids)
        self._evaluations = 0
        self._live: Live | None = None
        self._lines = self._figures()
        self._notice: list[str] = []

    def announce(self, notice: str) -> None:
        """For a signal handler, which may have interrupted a `print` and so cannot use one."""
        self._notice = [notice]
        if self._live is None:
            with suppress(OSError):
                os.write(2, f"{notice}\n".encode())

    @contextmanager
    def shown(self) -> Iterator[None]:
        console = Console(file=sys.stderr)
        if not (sys.stderr.isatty() and console.is_interactive):
            yield
            return
        self._live = Live(console=console, transient=True, get_renderable=self._panel)
        self._live.start(refresh=True)
        try:
            yield
        finally:
            with suppress(OSError):  # the terminal may have hung up
                self._live.stop()

    def observe(self, record: object) -> None:
        step = None
        if isinstance(record, BatchScored):
            self._evaluations += len(record.example_ids)
            if record.mean_score is not None and self._is_comparable(record):
                self.scores.append(record.mean_score)
            step = f"{record.example_set} batch scored {score_text(record.mean_score)}"
        elif isinstance(record, CallStarted | CallSettled) and record.root_id is not None:
            self.spend.add(record)
            if record.in_ledger:
                self._own.add(record)
                step = record.call.status and f"{record.call.stage} call {record.call.status}"
        self._lines = self._figures()  # the display reads these from a thread of its own
        if step and self._live is None:
            note(" | ".join([step, *self._lines]))

    def _is_comparable(self, batch: BatchScored) -> bool:
        if self._validation_ids is None:
            return batch.example_set == "train"
        return set(batch.example_ids) == self._validation_ids

    def _panel(self) -> Text:
        return Text("\n".join(self._lines + self._notice))

    def _figures(self) -> list[str]:
        budgets, limits = self._budgets, self._limits
        own = _against(self._own, budgets.max_model_calls, budgets.max_provider_reported_tokens)
        everything = _against(self.spend, limits.max_total_calls, limits.max_total_tokens)
        best = score_text(max(self.scores, default=None))
        return [
            f"{self._evaluations} evaluations, best {best}",
            f"optimizer: {own}",
            f"in all: {everything}",
        ]


def _against(spend: Spend, max_calls: int | None, max_tokens: int | None) -> str:
    spent = total(spend.rows())
    pairs = (
        (spent.started_calls, max_calls, "calls"),
        (spent.charged_tokens, max_tokens, "tokens"),
    )
    return ", ".join(
        f"{used:,}{'' if limit is None else f'/{limit:,}'} {unit}" for used, limit, unit in pairs
    )


def score_text(score: float | None) -> str:
    return "none" if score is None else f"{score:.3f}"
