"""The `adk-runctx` command. It imports ADK only to run cases, and only once it has to."""

import io
import os
import sys
import threading
import traceback
from typing import NoReturn

import click

from .._core.errors import BadInput
from .._core.masking import mask
from .._runtime.masked_logs import masking_all_logs
from .._runtime.terminal import print_note
from .commands import command

_EXIT_WAIT_SECONDS = 3


def main() -> NoReturn:
    sys.excepthook = lambda _, error, __: _print_traceback(error)
    threading.excepthook = lambda raised: _print_traceback(raised.exc_value)
    status = run()
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # the reader has gone, and Python's own flush would change the status
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    # All files are written. A stuck thread of the agent's must not keep the process alive.
    watchdog = threading.Timer(_EXIT_WAIT_SECONDS, os._exit, [status])
    watchdog.daemon = True
    watchdog.start()
    sys.exit(status)


def _print_traceback(error: BaseException | None) -> None:
    if error is not None and not isinstance(error, SystemExit):
        print(mask("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def run() -> int:
    """Run the command line, and return the exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with masking_all_logs():
            return int(command.main(prog_name="adk-runctx", standalone_mode=False) or 0)
    except click.ClickException as error:
        problem = error.format_message()
    except BadInput as error:
        problem = str(error)
    except click.Abort:
        return 130
    print_note(f"error: {problem}")
    return 2
