"""How many requests a job has in flight after a 429."""

import pytest

from adk_runctx._calls.throttle import Throttle

pytestmark = pytest.mark.anyio


async def test_a_429_narrows_the_window_and_successes_widen_it_again():
    throttle, windows = Throttle(), []
    for _ in range(3):
        await throttle.enter()
    throttle.leave(rate_limited=True)
    for _ in range(2):
        throttle.leave()
    for _ in range(12):
        await throttle.enter()
        throttle.leave(succeeded=True)
        windows.append(throttle.window)
    assert windows == [2] * 7 + [3] * 4 + [4]
