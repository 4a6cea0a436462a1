"""Forces threads to interleave. Without it, a race test passes even with no lock."""

import sys
import threading
import time
from contextlib import contextmanager


@contextmanager
def on_each_line(action):
    """Call `action` before each line of ours that this thread runs."""

    def trace(frame, event, arg):
        if "adk_runctx" not in frame.f_code.co_filename:
            return None
        if event == "line":
            action()
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


def race(*actions):
    """Run the actions at once, each yielding on every line. Return results and exceptions."""
    start = threading.Barrier(len(actions))
    outcomes = [None] * len(actions)

    def run(index, action):
        start.wait()
        try:
            with on_each_line(lambda: time.sleep(0.0002)):
                outcomes[index] = action()
        except Exception as error:
            outcomes[index] = error

    threads = [threading.Thread(target=run, args=pair) for pair in enumerate(actions)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return outcomes
