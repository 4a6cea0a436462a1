"""The argument types and options that commands share."""

import json
import re
from fractions import Fraction
from pathlib import Path

import click
import msgspec

from .._core import arguments

_COUNT = re.compile(r"([0-9](?:_?[0-9]){0,18})(?:(\.[0-9]{1,6})?([km]))?", re.IGNORECASE)
_SCALE = {"": 1, "k": 1000, "m": 1_000_000}

JOB_FOLDER = click.argument(
    "folder",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
)
JSON_FLAG = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def echo_json(value: object) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))


def count(text: str) -> int:
    """Parse a limit. A decimal point needs a suffix, since "2.000" may mean two thousand."""
    if match := _COUNT.fullmatch(text.strip()):
        whole, decimals, suffix = match.groups("")
        value = Fraction(whole.replace("_", "") + decimals) * _SCALE[suffix.lower()]
        if value.denominator == 1:
            return int(value)
    raise ValueError(f"{text!r} is not a whole number such as 2_000_000, 500k or 2M")


def seconds(text: str) -> float | None:
    try:
        return arguments.seconds("it", float(text))
    except ValueError:
        raise ValueError(f"{text!r} is not a number of seconds from 0 up") from None
