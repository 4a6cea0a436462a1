"""`saved_work.sqlite`: the cases, verdicts and proposals that a job has paid for.

The connection holds SQLite's exclusive lock from its opening to its close, and that is the lock on
the whole folder. It ends with its process, even after `kill -9`. Every method blocks.
"""

import json
import os
import sqlite3
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import convert, structs, to_builtins

from .._core.answers import Answers
from .._core.errors import BadInput
from .._record.spend import Cost
from .._runtime.files import FolderInUse
from .._runtime.text_files import MAX_DEPTH
from .formats import FORMAT_VERSION, NewerFormat
from .migration import upgraded_case, upgraded_digests, upgraded_proposal
from .setup import Setup

SPENT_KEY = "spent"
_APPLICATION_ID = int.from_bytes(b"ARCX")
_SCHEMA = f"""
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = {FORMAT_VERSION};
    CREATE TABLE job (part TEXT PRIMARY KEY, digest TEXT NOT NULL);
    CREATE TABLE work (key TEXT PRIMARY KEY, value TEXT NOT NULL, checksum INTEGER NOT NULL);
"""
# This table is created on first use. `show`, `report` and a reflection's feedback read it.
_ANSWERS = "CREATE TABLE IF NOT EXISTS answers (key TEXT PRIMARY KEY, value TEXT NOT NULL)"
_SETUP = "CREATE TABLE IF NOT EXISTS setup (id INTEGER PRIMARY KEY, value TEXT NOT NULL)"
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class Database:
    """The open, locked file."""

    def __init__(self, path: Path) -> None:
        """Lock the file and verify its contents. A new file stays empty until `create`."""
        self._path = path
        self.identity: dict[str, str] = {}
        self.setup: Setup | None = None
        self.values: dict[str, Any] = {}
        """Every saved value by its key. A case is large, so it is `True` here: use `get`."""
        with suppress(FileExistsError):  # Only the owner may read the agent's answers.
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        self._connection = sqlite3.connect(path, timeout=0, isolation_level=None)
        try:
            self._read()
        except BaseException:
            self.close()
            raise

    def create(self, identity: Mapping[str, str], setup: Setup) -> None:
        # A commit is then one append to the log, with no wait for the disk.
        self._connection.execute("PRAGMA journal_mode = WAL")
        self._connection.executescript(f"BEGIN; {_SCHEMA}")
        self._connection.executemany("INSERT INTO job VALUES (?, ?)", identity.items())
        self.put_setup(setup)
        self._connection.execute("COMMIT")

    def put_setup(self, setup: Setup) -> None:
        if setup != self.setup:
            text = json.dumps(to_builtins(setup))
            self._connection.execute(_SETUP)
            self._connection.execute("INSERT OR REPLACE INTO setup VALUES (1, ?)", [text])
            self.setup = setup

    def add_parts(self, digests: Mapping[str, str]) -> None:
        """Record further parts of the job's identity, where they are new."""
        self._connection.executemany("INSERT OR IGNORE INTO job VALUES (?, ?)", digests.items())

    def put(self, key: str, value: object) -> None:
        text = json.dumps(_as_plain_data(value, MAX_DEPTH))
        row = key, text, _checksum(key, text)
        self._connection.execute("INSERT OR REPLACE INTO work VALUES (?, ?, ?)", row)

    def put_case(self, key: str, value: object, answers: Answers | None, spent: Cost) -> None:
        """Save a case. `spent` is the job's total by now, which `journal_check` looks at."""
        with self._connection:
            self._connection.execute("BEGIN")
            self.put(key, value)
            self.put(SPENT_KEY, to_builtins(spent))
            if answers is not None:
                self._connection.execute(_ANSWERS)
                row = key, json.dumps(to_builtins(answers))
                self._connection.execute("INSERT OR REPLACE INTO answers VALUES (?, ?)", row)

    def get(self, keys: Iterable[str]) -> dict[str, Any]:
        query = "SELECT value FROM work WHERE key = ?"
        return {key: upgraded_case(json.loads(self._one(query, key))) for key in keys}

    def answers_of(self, key: str) -> Answers | None:
        self._connection.execute(_ANSWERS)
        row = self._connection.execute("SELECT value FROM answers WHERE key = ?", [key]).fetchone()
        return convert(json.loads(row[0]), Answers) if row else None

    def forget(self, keys: Iterable[str]) -> None:
        self._connection.executemany("DELETE FROM work WHERE key = ?", [(key,) for key in keys])

    def close(self) -> None:
        self._connection.close()

    def _read(self) -> None:
        try:
            self._connection.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = NORMAL; "
                "BEGIN EXCLUSIVE; ROLLBACK"
            )
            if self._one("SELECT count(*) FROM sqlite_master"):
                self._read_tables()
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
            if code == sqlite3.SQLITE_BUSY:
                raise FolderInUse(self._path.parent) from None
            if code in _DAMAGE:
                raise self._damaged(str(error)) from error
            raise

    def _read_tables(self) -> None:
        if self._one("PRAGMA application_id") != _APPLICATION_ID:
            raise self._damaged("it is another program's database")
        if (version := self._one("PRAGMA user_version")) > FORMAT_VERSION:
            raise NewerFormat(str(self._path), version)
        if self._one("PRAGMA quick_check(1)") != "ok":
            raise self._damaged("it fails SQLite's own check")
        self.identity = upgraded_digests(dict(self._connection.execute("SELECT * FROM job")))
        if not self.identity:
            raise self._damaged("it does not say which job made it")
        try:
            self.setup = setup_in(self._connection)
        except ValueError as error:
            raise self._damaged(str(error)) from error
        for key, text, checksum in self._connection.execute("SELECT * FROM work ORDER BY rowid"):
            if checksum != _checksum(key, text):
                raise self._damaged("an entry does not match its checksum")
            value: Any = key.startswith("case:") or json.loads(text)
            self.values[key] = upgraded_proposal(value) if key.startswith("proposal:") else value

    def _one(self, query: str, *values: str) -> Any:
        return self._connection.execute(query, values).fetchone()[0]

    def _damaged(self, how: str) -> BadInput:
        return BadInput(f"{self._path} is damaged ({how}): restore it, or use a new folder")


def setup_in(connection: sqlite3.Connection) -> Setup | None:
    has_table = connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'setup'").fetchone()
    row = has_table and connection.execute("SELECT value FROM setup").fetchone()
    if not row:
        return None
    setup = convert(json.loads(row[0]), Setup)
    if connection.execute("SELECT 1 FROM work WHERE key LIKE 'case:%'").fetchone():
        return setup
    return structs.replace(setup, code=None, test_code=None)  # No score depends on the code yet.


def _checksum(key: str, text: str) -> int:
    return zlib.crc32(f"{key}{text}".encode())


def _as_plain_data(value: object, depth: int) -> Any:
    """Return JSON data. Any other value becomes its `str`, which is all that GEPA shows of it."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if depth and isinstance(value, dict):
        return {str(key): _as_plain_data(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [_as_plain_data(item, depth - 1) for item in value]
    return str(value)
