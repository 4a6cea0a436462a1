"""Keeps text from users and models from acting on a terminal."""

from __future__ import annotations

import logging
import re
import sys
import warnings
from contextlib import suppress

# Control codes other than tab and newline, line separators, reordering marks and surrogates.
_ACTIVE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """Spell out whatever a terminal would act on."""
    return _ACTIVE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str, limit: int = 1000) -> str:
    line = inert(" ".join(text.split()))
    return line if len(line) <= limit else f"{line[:limit]}..."


def note(text: str) -> None:
    with suppress(OSError):  # Ctrl-C ends the reader of a pipe too, and the files are still owed
        print(one_line(text), file=sys.stderr, flush=True)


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
