"""Reads a folder's saved work without locking or changing it."""

import json
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import msgspec

from .._core.answers import Answers
from .._core.errors import BadInput
from .._core.masking import masked_data
from . import formats
from .database import setup_in
from .migration import answers_in_sampler_data, upgraded_digests
from .setup import Setup

FindAnswers = Callable[[str], Answers | None]
"""Takes the key of a saved case, and returns its answers if they were saved."""


@contextmanager
def answers_in(folder: Path, *, may_be_running_here: bool = False) -> Iterator[FindAnswers]:
    """Look up the cases' answers.

    A process that copies a file loses its own lock on that file. So if the job is unfinished and
    `may_be_running_here`, in this process, we find nothing.
    """
    path = folder / formats.SAVED_WORK
    if not path.exists() or (may_be_running_here and _log_of(path).exists()):
        yield lambda key: None
        return
    with _reading(path) as database:
        yield lambda key: _find(database, key)


def job_in(folder: Path) -> tuple[dict[str, str], Setup | None]:
    """Return the digests and the setup of the job that began in this folder, if one did."""
    if not (path := folder / formats.SAVED_WORK).exists():
        return {}, None
    with _reading(path) as database:
        rows = database.execute("SELECT * FROM job") if _has_table(database, "job") else ()
        return upgraded_digests(dict(rows)), setup_in(database)


@contextmanager
def _reading(path: Path) -> Iterator[sqlite3.Connection]:
    """Open the database, or a copy of it if the job is running or was killed.

    The latest work is then in SQLite's write-ahead log, which cannot be read without the lock.
    """
    try:
        with ExitStack() as opened:
            address = f"{path.absolute().as_uri()}?immutable=1"
            if _log_of(path).exists():
                scratch = opened.enter_context(tempfile.TemporaryDirectory())
                shutil.copy(_log_of(path), scratch)
                address = Path(shutil.copy(path, scratch)).as_uri()
            yield opened.enter_context(closing(sqlite3.connect(address, uri=True)))
    except (OSError, sqlite3.Error, msgspec.ValidationError, json.JSONDecodeError) as error:
        raise BadInput(f"cannot read {path}: {error}") from error


def _log_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


def _has_table(database: sqlite3.Connection, name: str) -> bool:
    return bool(database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [name]).fetchone())


def _find(database: sqlite3.Connection, key: str) -> Answers | None:
    def value_in(table: str) -> str | None:
        if not _has_table(database, table):
            return None
        row = database.execute(f"SELECT value FROM {table} WHERE key = ?", [key]).fetchone()
        return row[0] if row else None

    if text := value_in("answers"):
        return msgspec.convert(json.loads(text), Answers).masked()
    return answers_in_sampler_data(masked_data(json.loads(value_in("work") or "{}").get("data")))
