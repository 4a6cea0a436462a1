"""What Ctrl-C and SIGTERM do."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from contextlib import suppress

from .._runtime.context import OptimizationRunContext

EXIT_STATUS = {"SIGINT": 130, "SIGTERM": 143}
if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup
    EXIT_STATUS["SIGHUP"] = 129


def exit_on_signal(tidy_up: Callable[[], object]) -> None:
    """Exit at once on a signal. For start-up, where an import could swallow an exception."""

    def handle(number: int, frame: object) -> None:
        tidy_up()
        os._exit(EXIT_STATUS[signal.Signals(number).name])

    for name in EXIT_STATUS:
        signal.signal(signal.Signals[name], handle)


def cancel_on_signal(run: OptimizationRunContext) -> None:
    """The first signal cancels the run, the second cuts its grace, and the third exits."""
    received = 0

    def handle(number: int, frame: object) -> None:
        nonlocal received
        received += 1
        name = signal.Signals(number).name
        if received > 2:
            os._exit(EXIT_STATUS[name])
        run.request_cancel(name, grace=None if received == 1 else 0)
        first = b"stopping after the step in flight; signal again to stop it now\n"
        with suppress(OSError):  # Not `print`, which this handler may have interrupted.
            os.write(2, first if received == 1 else b"stopping now\n")

    for name in EXIT_STATUS:
        signal.signal(signal.Signals[name], handle)
