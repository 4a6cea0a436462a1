"""Looks a case's answers up in a job's folder."""

import json
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import msgspec

from ..._core.answers import Answers
from ..._core.errors import BadInput
from ..legacy.files import answers_in_sampler_data
from . import formats

FindAnswers = Callable[[str], Answers | None]
"""Takes the key of a saved case, and returns its answers if they were saved."""


@contextmanager
def answers_in(folder: Path, *, may_be_running_here: bool = False) -> Iterator[FindAnswers]:
    """Open the saved work for reading, without locking or changing it.

    If the job is running or was killed, its latest work is in SQLite's write-ahead log, which
    cannot be read without the lock. So we read a copy. But a process that copies a file loses its
    own lock on that file. If the job `may_be_running_here`, in this process, we find nothing.
    """
    path = folder / formats.SAVED_WORK
    log = path.with_name(f"{path.name}-wal")
    if not path.exists() or (may_be_running_here and log.exists()):
        yield lambda key: None
        return
    try:
        with ExitStack() as opened:
            address = f"{path.absolute().as_uri()}?immutable=1"
            if log.exists():
                scratch = opened.enter_context(tempfile.TemporaryDirectory())
                shutil.copy(log, scratch)
                address = Path(shutil.copy(path, scratch)).as_uri()
            database = opened.enter_context(closing(sqlite3.connect(address, uri=True)))
            yield lambda key: _find(database, key)
    except (OSError, sqlite3.Error, msgspec.ValidationError, json.JSONDecodeError) as error:
        raise BadInput(f"cannot read the answers in {path}: {error}") from error


def _find(database: sqlite3.Connection, key: str) -> Answers | None:
    def value_in(table: str) -> str | None:
        if not database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [table]).fetchone():
            return None
        row = database.execute(f"SELECT value FROM {table} WHERE key = ?", [key]).fetchone()
        return row[0] if row else None

    if text := value_in("answers"):
        return msgspec.convert(json.loads(text), Answers)
    return answers_in_sampler_data(json.loads(value_in("work") or "{}").get("data"))
