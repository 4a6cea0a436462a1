"""Runs the `adk-runctx` command in this process, which spares each test the import of ADK."""

import io
import json
import logging
import os
import re
import shlex
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace
from unittest import mock

from adk_runctx._cli import run


def run_command(*arguments):
    """Return the exit status, and undo what the command changed in the process."""
    handlers = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    level = logging.root.level
    with (
        mock.patch.object(sys, "argv", ["adk-runctx", *map(str, arguments)]),
        mock.patch.dict(os.environ),
        mock.patch.object(logging.root, "handlers", []),
    ):
        try:
            return run()
        finally:
            logging.captureWarnings(False)
            logging.root.setLevel(level)  # Only this clears the levels that loggers have cached.
            for number, handler in handlers.items():
                signal.signal(number, handler)


def report(folder, *flags):
    """Run `adk-runctx report`. Return its `status`, and what it wrote to `out` and `err`."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = run_command("report", folder, *flags)
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())


def json_report(folder):
    done = report(folder, "--json")
    assert done.status == 0, done.err
    return json.loads(done.out)


def printed_arguments(output, key_word):
    """Return the arguments of the one command in `output` that contains `key_word`."""
    (line,) = (line for line in re.findall(r"adk-runctx (.*)", output) if key_word in line)
    return shlex.split(line)


def resume_arguments(output):
    return printed_arguments(output, "--resume")
