"""An asyncio loop whose clock jumps to its next timer whenever nothing else is ready."""

import asyncio
import selectors
from unittest import mock

from adk_runctx._calls import retries, throttle


class _JumpingSelector(selectors.DefaultSelector):
    """A selector that advances the simulated time where a real one would sleep."""

    now = 0.0

    def select(self, timeout=None):
        if timeout is None or timeout > 3600:  # Only another thread can have work for us.
            return super().select()
        if ready := super().select(0):
            return ready
        self.now += timeout + 1e-7  # so that a wait too short to be scheduled ends too
        return []


class _SimulatedLoop(asyncio.SelectorEventLoop):
    """An event loop that reads the time from its `_JumpingSelector`."""

    def __init__(self):
        self._clock = _JumpingSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


def now():
    return asyncio.get_running_loop().time()


def run(work):
    """Return the result of `work`, and the simulated seconds that it took. Computing takes none."""
    with (
        asyncio.Runner(loop_factory=_SimulatedLoop) as runner,
        mock.patch.object(throttle, "monotonic", now),
        mock.patch.object(retries, "monotonic", now),
    ):
        return runner.run(work), runner.get_loop().time()
