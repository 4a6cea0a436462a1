"""The command's log."""

from __future__ import annotations

import logging
import sys
import warnings

from .._jobs.terminal import inert, note


class _Log(logging.Handler):
    def __init__(self, *, in_full: bool) -> None:
        super().__init__()
        self._in_full = in_full

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if self._in_full:
                print(inert(self.format(record)), file=sys.stderr)
            else:
                note(f"{record.levelname.lower()}: {record.getMessage()}")
        except Exception:
            self.handleError(record)


def set_up_logging(level: str) -> None:
    """Log to stderr, a line for each record. Only DEBUG shows tracebacks."""
    logging.basicConfig(level=level, handlers=[_Log(in_full=level == "DEBUG")], force=True)
    logging.captureWarnings(True)
    warnings.filterwarnings("ignore", message=r".*\[EXPERIMENTAL\]")
