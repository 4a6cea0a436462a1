"""The command's log."""

import logging
import sys
import warnings

from .._cases import input_log
from .._core.masking import mask
from .._runtime.log import errors_in
from .._runtime.terminal import escape_controls, print_note


class _Log(logging.Handler):
    """Writes each record to stderr as one line or, `in_full`, with its traceback."""

    def __init__(self, *, in_full: bool) -> None:
        super().__init__()
        self._in_full = in_full

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if self._in_full and record.name != input_log.name:
                print(escape_controls(mask(self.format(record))), file=sys.stderr)
            else:
                print_note(f"{record.levelname.lower()}: {_with_its_error(record)}")
        except Exception:
            self.handleError(record)


def _with_its_error(record: logging.LogRecord) -> str:
    """Add the exception to a message, since some of ADK's say only that something failed."""
    message, errors = record.getMessage(), errors_in(record)
    if not (errors and (record.exc_info or record.exc_text)):
        return message
    error = errors[0]
    details = "" if mask(str(error)) in mask(message) else f": {error}"
    return f"{message} ({type(error).__name__}{details})"


def set_up_logging(level: str) -> None:
    """Log to stderr, a line for each record. Only DEBUG shows tracebacks."""
    logging.basicConfig(level=level, handlers=[_Log(in_full=level == "DEBUG")], force=True)
    input_log.setLevel(logging.WARNING)  # Warnings on the input are shown at any level.
    logging.captureWarnings(True)
    warnings.filterwarnings("ignore", message=r".*\[EXPERIMENTAL\]")
