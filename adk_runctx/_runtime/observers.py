"""Validates and notifies observers."""

import inspect
from collections.abc import Iterable

from .._core.observer_events import Observer, Record
from .log import logger


def checked_observers(observers: Iterable[Observer]) -> tuple[Observer, ...]:
    """Return the observers as a tuple. Raise `TypeError` unless each is a synchronous callable."""
    if not isinstance(observers, Iterable):
        raise TypeError("observers must be a list of callables, such as observers=[print]")
    checked = tuple(observers)
    for observer in checked:
        if not callable(observer) or inspect.iscoroutinefunction(observer):
            raise TypeError(f"an observer must be a synchronous callable; got {observer!r}")
    return checked


def notify(observers: Iterable[Observer], record: Record) -> None:
    """Call each observer, and log any error that it raises. The caller must hold no lock."""
    for observer in observers:
        try:
            observer(record)
        except Exception:
            logger.exception("observer %r failed on %s", observer, type(record).__name__)
