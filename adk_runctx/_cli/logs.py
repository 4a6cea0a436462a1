"""The command's log."""

from __future__ import annotations

import logging
import sys
import warnings

from .._jobs.terminal import inert, note
from .._project import doubts


class _Log(logging.Handler):
    def __init__(self, *, in_full: bool) -> None:
        super().__init__()
        self._in_full = in_full

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if self._in_full and record.name != doubts.name:
                print(inert(self.format(record)), file=sys.stderr)
            else:
                note(f"{record.levelname.lower()}: {_with_its_error(record)}")
        except Exception:
            self.handleError(record)


def _with_its_error(record: logging.LogRecord) -> str:
    """With no traceback, some of ADK's messages would say only that something failed."""
    message, error = record.getMessage(), record.exc_info and record.exc_info[1]
    if not error:
        return message
    details = "" if str(error) in message else f": {error}"
    return f"{message} ({type(error).__name__}{details})"


def set_up_logging(level: str) -> None:
    """Log to stderr, a line for each record. Only DEBUG shows tracebacks."""
    logging.basicConfig(level=level, handlers=[_Log(in_full=level == "DEBUG")], force=True)
    doubts.setLevel(logging.WARNING)  # They are shown at any level.
    logging.captureWarnings(True)
    warnings.filterwarnings("ignore", message=r".*\[EXPERIMENTAL\]")
