"""Atomic file writes, and an exclusive lock on a folder."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from .._core.errors import SafeToQuoteError

LOCK_FILE = "adk_runctx.lock"


class FolderInUse(SafeToQuoteError, ValueError):
    """Another run has locked the folder."""

    def __init__(self, folder: Path | str) -> None:
        super().__init__(str(folder))

    def __str__(self) -> str:
        return f"{self.args[0]!r} is in use by another run: wait for it, or use another folder"


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Write a file whole or not at all. The process's umask applies to `mode`."""
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        temporary.unlink(missing_ok=True)  # One that a kill has left would keep its own mode.
        with open(temporary, "wb", opener=partial(os.open, mode=mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def folder_lock(folder: Path) -> Iterator[None]:
    """Lock `folder` against every other thread and process, or raise `FolderInUse` at once.

    The lock is a transaction on an empty SQLite file. That is the standard library's one lock that
    works on every system, and that ends with its process, even after `kill -9`.
    """
    path = folder / LOCK_FILE
    try:
        lock = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
    except sqlite3.Error as error:
        raise OSError(f"cannot open {path}: {error}") from error
    with closing(lock):
        try:
            lock.executescript("PRAGMA journal_mode = OFF; BEGIN IMMEDIATE")
        except sqlite3.Error as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise OSError(f"cannot lock {path}: {error}") from error
            raise FolderInUse(folder) from None
        yield
