"""Masks the log records of a run, whoever makes them.

A filter sees only its own logger's records. ADK has a logger for each module, and LiteLLM has
handlers of its own. The record factory is the one place that all records pass. Ours changes only a
record that has a secret, and leaves alone what the rest of the process logs.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .._core.masking import Secrets
from .inherited import inherited
from .log import mask_record


def secrets_of_case() -> Secrets:
    """Return the secrets in the errors of the case that this task works for. With no case, none."""
    return getattr(inherited().case, "secrets", None) or Secrets()


class _MaskingFactory:
    def __init__(self, make: Callable[..., logging.LogRecord], *, masks_all: bool) -> None:
        self._make, self._masks_all = make, masks_all

    def __call__(self, *args: Any, **kwargs: Any) -> logging.LogRecord:
        record = self._make(*args, **kwargs)
        if self._masks_all or inherited().run is not None:
            mask_record(record, secrets_of_case())
        return record


def mask_logs_of_runs() -> None:
    """From now on, mask what any task of a run logs. Calling this twice is safe."""
    if not isinstance(make := logging.getLogRecordFactory(), _MaskingFactory):
        logging.setLogRecordFactory(_MaskingFactory(make, masks_all=False))


@contextmanager
def masking_all_logs() -> Iterator[None]:
    """Mask whatever the process logs in this block."""
    make = logging.getLogRecordFactory()
    logging.setLogRecordFactory(_MaskingFactory(make, masks_all=True))
    try:
        yield
    finally:
        logging.setLogRecordFactory(make)
