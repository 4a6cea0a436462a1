"""The `adk-runctx` command. It imports ADK only to run cases, and only once it has to."""

import io
import os
import sys
import threading
from typing import NoReturn

import click

from .._core.errors import BadInput
from .._jobs.terminal import print_note
from .commands import command

_EXIT_WAIT_SECONDS = 3


def main() -> NoReturn:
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


def run() -> int:
    """Run the command line, and return the exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        return int(command.main(prog_name="adk-runctx", standalone_mode=False) or 0)
    except click.ClickException as error:
        problem = error.format_message()
    except BadInput as error:
        problem = str(error)
    except click.Abort:
        return 130
    print_note(f"error: {problem}")
    return 2
