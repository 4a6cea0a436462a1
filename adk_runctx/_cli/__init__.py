"""The `adk-runctx` command. Only `optimize` imports ADK, and only once it has to."""

from __future__ import annotations

import io
import sys
from typing import NoReturn

import click

from .commands import command
from .reading import BadInput
from .terminal import one_line


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        sys.exit(command.main(prog_name="adk-runctx", standalone_mode=False))
    except click.ClickException as error:
        problem = error.format_message()
    except BadInput as error:
        problem = str(error)
    except click.Abort:
        sys.exit(130)
    print(f"error: {one_line(problem)}", file=sys.stderr)
    sys.exit(2)
