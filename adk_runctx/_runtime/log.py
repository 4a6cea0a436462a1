"""The package's logger, and the masking of a log record."""

import logging
from contextlib import suppress
from weakref import WeakKeyDictionary

from .._core.masking import Secrets, mask

# These cannot stay on the record, since some formatters print all of its attributes.
_errors_of_masked: WeakKeyDictionary[logging.LogRecord, list[BaseException]] = WeakKeyDictionary()


def errors_in(record: logging.LogRecord) -> list[BaseException]:
    """Return the exception that was logged, and then any among the arguments, even if masked."""
    logged = (*(record.exc_info or ()), *(record.args if isinstance(record.args, tuple) else ()))
    return _errors_of_masked.get(record) or [e for e in logged if isinstance(e, BaseException)]


def mask_record(record: logging.LogRecord, secrets: Secrets | None = None) -> bool:
    """Replace a message or a traceback that has a secret by its masked text. Keep the record."""
    errors, known = errors_in(record), secrets or Secrets()
    with suppress(Exception):  # A handler reports a record that cannot be formatted.
        if record.exc_info:
            text = logging.Formatter().formatException(record.exc_info)
            if (masked := mask(known.hidden_in(text))) != text:
                _errors_of_masked[record] = errors
                record.exc_info, record.exc_text = None, masked
        text = record.getMessage()
        if (masked := mask(known.hidden_in(text))) != text:
            _errors_of_masked[record] = errors
            record.msg, record.args = masked, ()
    return True


logger = logging.getLogger("adk_runctx")
logger.addFilter(mask_record)
