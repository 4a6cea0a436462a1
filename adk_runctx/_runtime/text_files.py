"""Reads text and JSON files as people save them, and says in one line what is wrong."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn, TextIO

from .._core.errors import BadInput

MAX_FILE_BYTES = 64 * 2**20
MAX_DEPTH = 100
MAX_VALUES = 3_000_000


@contextmanager
def open_text(path: Path, errors: str = "strict") -> Iterator[TextIO]:
    """Open UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, with any line ends."""
    try:
        with path.open("rb") as raw:
            yield io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), errors)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise BadInput(f"{path} is not UTF-8 or UTF-16 text: save it as UTF-8") from error


def read_text(path: Path) -> str:
    with open_text(path) as file:
        # A pipe has no size, so the length is checked too.
        too_big = path.stat().st_size > MAX_FILE_BYTES
        if too_big or len(text := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
            raise BadInput(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
        return text


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), str(path))


def parse_json(text: str, source: str, **hooks: Any) -> Any:
    """Parse JSON within the limits. Unless `hooks` say otherwise, refuse repeated keys and NaN."""
    # A parsed value can take a hundred times the memory of its text.
    if (brackets := text.count("[") + text.count("{")) + text.count(",") > MAX_VALUES:
        raise BadInput(f"{source} has more than the limit of {MAX_VALUES:,} commas and brackets")
    too_deep = BadInput(f"{source} is nested deeper than the limit of {MAX_DEPTH} levels")
    hooks = hooks or {"object_pairs_hook": _without_repeats, "parse_constant": _not_a_number}
    try:
        data = json.loads(text, **hooks)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise BadInput(f"{source} is not valid JSON: {error}") from error
    level = [data] if brackets > MAX_DEPTH else []
    for _ in range(MAX_DEPTH):
        level = [inner for outer in level for inner in _containers_in(outer)]
        if not level:
            return data
    raise too_deep


def _containers_in(value: Any) -> list[Any]:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [item for item in items if isinstance(item, dict | list)]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is given twice")
        mapping[key] = value
    return mapping


def _not_a_number(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a number")
