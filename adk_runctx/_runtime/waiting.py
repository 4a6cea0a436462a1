"""Waits that another thread, or another event loop, can end."""

import anyio

from .inherited import inherited
from .loops import threadsafe_scheduler
from .run import Run


class Wakeup:
    """An event for one task to wait on. Unlike anyio's, any thread may set it."""

    def __init__(self) -> None:
        self._event = anyio.Event()
        self._call_soon = threadsafe_scheduler()

    def set(self) -> None:
        self._call_soon(self._event.set)

    def clear(self) -> None:
        """Forget any earlier `set`. Call this before checking, so that no wake-up is missed."""
        self._event = anyio.Event()

    async def wait(self) -> None:
        await self._event.wait()


def interrupting_run() -> Run | None:
    """Return the run whose stop interrupts this task's waits, or `None` in a background task."""
    state = inherited()
    return None if state.outlives_run else state.run


async def sleep_unless_stopped(seconds: float, run: Run) -> None:
    """Sleep, but no longer than until the run is asked to stop."""
    stopped = Wakeup()
    with run.on_stop(stopped.set), anyio.move_on_after(seconds):
        if not run.is_stopping:
            await stopped.wait()
