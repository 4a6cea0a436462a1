"""Where a job keeps its work between runs: in a folder, or else in memory.

Each folder has one thread that does its slow I/O, in order. A cancel never interrupts that thread.
Only the journal's lines are written directly, since each must precede its request.
"""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from msgspec import structs

from .._core.answers import Answers
from .._core.candidates import Prompts
from .._core.errors import BadInput, SafeToQuoteError
from .._record.record import JobRecord
from .._record.spend import Cost, cost_of
from .._runtime.files import write_atomically
from .._runtime.log import logger
from .._runtime.loops import drain
from .._runtime.saved import SavedWork
from . import formats
from .best_files import BESIDE_AN_EDIT, Files, content_digest, is_a_best_file, is_edited
from .database import SPENT_KEY, Database
from .history import History
from .journal import CallStartedLine, JournalLine, JournalWriter, RunStartedLine, read_journal
from .journal_check import lost_calls
from .scores_file import read_record
from .setup import Setup

T = TypeVar("T")


_RESULTS = [name for name in formats.JOB_FILES if name not in (formats.JOURNAL, formats.SAVED_WORK)]


class CannotWrite(SafeToQuoteError):
    """One of the folder's files could not be written."""


class JobStorage:
    """The work of a job that has no folder. It lasts as long as the `Job` does."""

    def __init__(self) -> None:
        self.saved = SavedWork()
        self.history = History()
        self.record: JobRecord | None = None
        self.has_lost_its_record = False
        self.digests: Mapping[str, str] = {}
        """Those of the job that began here, if one did."""
        self.setup: Setup | None = None
        self._in_use = threading.Lock()

    @property
    def answers(self) -> Path | dict[str, Answers]:
        """Where a result can look the cases' answers up."""
        return dict(self.saved.answers)

    @property
    def may_hold_a_job(self) -> bool:
        return bool(self.digests)

    async def open(self) -> None:
        """Lock the work for one run and read its `digests` and `setup`, or raise a `ValueError`."""
        if not self._in_use.acquire(blocking=False):
            raise BadInput("this job is running already: wait for it, or make another Job")

    async def begin(self, digests: Mapping[str, str], seed: Prompts, setup: Setup) -> None:
        """Tie the work to this job, and make it ready for the run."""
        self.digests, self.setup = digests, setup

    def edited_among(self, files: Files) -> list[str]:
        """Return the names of those `best_` files that the user has edited."""
        return []

    def write_line(self, line: JournalLine) -> None:
        """Append a line to the journal."""

    async def write(self, files: Files) -> None:
        """Write each file atomically."""

    def write_soon(self, files: Files) -> None:
        """Write files without waiting. A failure is left for a later `write` to find."""

    async def close(self, files: Files, lines: Iterable[JournalLine]) -> list[CannotWrite]:
        """Write all that can be written, end the claim, and return what went wrong."""
        self._in_use.release()
        return []


class Folder(JobStorage):
    """The work of a job that has a folder. An object serves one run."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="adk-runctx-disk")
        self._database: Database | None = None
        self._journal: JournalWriter | None = None
        self._has_an_old_receipt = False

    @property
    def answers(self) -> Path:
        return self._path.absolute()

    @property
    def may_hold_a_job(self) -> bool:
        return os.path.exists(self._path / formats.SAVED_WORK)

    async def open(self) -> None:
        try:
            await self._on_disk(self._open)
        except BaseException:
            await self.close({}, ())
            raise

    async def begin(self, digests: Mapping[str, str], seed: Prompts, setup: Setup) -> None:
        await self._on_disk(partial(self._begin, digests, seed, setup))

    def edited_among(self, files: Files) -> list[str]:
        return [
            name for name in files if is_edited(self._path / name, self._own(name, files[name]))
        ]

    def _own(self, name: str, content: bytes | None) -> list[str]:
        """Return the digests of what the job may have left in a file, and of this new content."""
        setup = self._database and self._database.setup
        new = [] if content is None else [content_digest(content)]
        return list(dict.fromkeys([*(setup.written.get(name, ()) if setup else ()), *new]))

    def write_line(self, line: JournalLine) -> None:
        assert self._journal is not None
        # An estimate leaves the last run's receipt in place for as long as that stays true.
        if isinstance(line, RunStartedLine):
            self._has_an_old_receipt = line.is_estimate
        elif isinstance(line, CallStartedLine) and self._has_an_old_receipt:
            self._write(formats.RECEIPT, None)
            self._has_an_old_receipt = False
        with _writing(self._path / formats.JOURNAL):
            self._journal.append(line)

    async def write(self, files: Files) -> None:
        await self._on_disk(partial(self._write_all, files))

    def write_soon(self, files: Files) -> None:
        self._thread.submit(self._write_all, files)

    async def close(self, files: Files, lines: Iterable[JournalLine]) -> list[CannotWrite]:
        try:
            return await self._on_disk(partial(self._close, files, lines))
        finally:
            self._thread.shutdown()

    async def with_database(self, use: Callable[[Database], T]) -> T:
        """Call `use` in the folder's thread, which owns the SQLite connection."""

        def commit() -> T:
            assert self._database is not None
            with _writing(self._path / formats.SAVED_WORK):
                return use(self._database)

        return await self._on_disk(commit)

    async def _on_disk(self, work: Callable[[], T]) -> T:
        done = self._thread.submit(work)
        if interruption := await drain(done):
            raise interruption
        return done.result()

    # The rest runs in the folder's thread.

    def _open(self) -> None:
        with _opening(path := self._path):
            with suppress(FileExistsError):
                make_private_folder(path)
            if not (path / formats.SAVED_WORK).exists():
                self._refuse_files_without_saved_work()
            self._database = database = Database(path / formats.SAVED_WORK)
            if not database.identity:
                self._refuse_files_without_saved_work()
            self.digests, self.setup = database.identity, database.setup

    def _begin(self, digests: Mapping[str, str], seed: Prompts, setup: Setup) -> None:
        database = self._database
        assert database is not None
        with _opening(self._path):
            if not database.identity:
                database.create(digests, setup)
            self.saved = _SavedInFolder(self, database.values)
            self._read_record(seed)
            self._open_journal(database)
            database.put_setup(setup)
            database.add_parts({k: v for k, v in digests.items() if k == formats.THE_TEST})

    def _read_record(self, seed: Prompts) -> None:
        try:
            self.record = read_record(self._path, seed)
        except formats.NewerFormat:
            raise
        except BadInput as problem:
            self.has_lost_its_record = True
            logger.warning("%s. The job rebuilds that file from its saved work", problem)

    def _open_journal(self, database: Database) -> None:
        """Add the journal up, check that it is complete, and make it ready to append to."""
        path, torn = self._path / formats.JOURNAL, threading.Event()
        if path.exists():
            self.history = History(read_journal(path, on_torn_end=torn.set))
        elif database.values:
            raise BadInput(f"{path} is missing, so the spend is unknown")
        at_last_case = Cost(**database.values.get(SPENT_KEY, {}))
        lost = lost_calls(self._path, self.history, self.record, at_last_case)
        self._journal = JournalWriter(path, is_torn=torn.is_set())
        if lost is not None:
            self._journal.append(lost)
            self.history.add(lost)

    def _refuse_files_without_saved_work(self) -> None:
        if name := earlier_file_in(self._path):
            raise BadInput(
                f"{self._path} already holds {name} from an earlier run, but no saved work to "
                "resume from: use a new folder"
            )

    def _write_all(self, files: Files) -> None:
        for name, content in files.items():
            self._write(name, content)

    def _write(self, name: str, content: bytes | None) -> None:
        if is_a_best_file(name):
            with _writing(self._path / name):
                self._write_unless_edited(name, content)
        else:
            self._replace(name, content)

    def _write_unless_edited(self, name: str, content: bytes | None) -> None:
        """Write a `best_` file or, if the user has edited that, a file beside it."""
        database, beside = self._database, name + BESIDE_AN_EDIT
        assert database is not None
        assert database.setup is not None
        setup, own = database.setup, self._own(name, content)
        if is_edited(self._path / name, own):
            self._replace(beside, content)
            return
        new = [] if content is None else [content_digest(content)]
        # A kill may come before or after the write, so both contents are ours in between.
        database.put_setup(structs.replace(setup, written=setup.written | {name: own}))
        self._replace(name, content)
        database.put_setup(structs.replace(setup, written=setup.written | {name: new}))
        self._replace(beside, None)

    def _replace(self, name: str, content: bytes | None) -> None:
        with _writing(path := self._path / name):
            if content is None:
                path.unlink(missing_ok=True)
            else:
                path.parent.mkdir(exist_ok=True)
                write_atomically(path, content)

    def _close(self, files: Files, lines: Iterable[JournalLine]) -> list[CannotWrite]:
        steps = [partial(self.write_line, line) for line in lines]
        steps += [partial(self._write, name, content) for name, content in files.items()]
        problems = []
        for step in steps:
            try:
                step()
            except CannotWrite as problem:
                problems.append(problem)
        for opened in (self._journal, self._database):  # The database holds the folder's lock.
            if opened is not None:
                opened.close()
        return problems


class _SavedInFolder(SavedWork):
    """Saved work that commits each value to the database before it is used."""

    def __init__(self, folder: Folder, values: dict[str, object]) -> None:
        super().__init__(values)
        self._folder = folder

    async def put(self, key: str, value: object) -> None:
        await self._folder.with_database(lambda database: database.put(key, value))
        await super().put(key, value)

    async def cases(self, keys: list[str]) -> dict[str, Any]:
        saved = await super().cases(keys)
        return saved and await self._folder.with_database(lambda database: database.get(saved))

    async def put_case(self, key: str, value: object, answers: Answers | None) -> None:
        spent = cost_of(self._folder.history.spend.rows())
        await self._folder.with_database(lambda db: db.put_case(key, value, answers, spent))
        await super().put(key, True)

    async def answers_of(self, key: str) -> Answers | None:
        return await self._folder.with_database(lambda database: database.answers_of(key))

    async def forget(self, keys: Iterable[str]) -> None:
        keys = list(keys)
        await self._folder.with_database(lambda database: database.forget(keys))
        await super().forget(keys)


def make_private_folder(path: Path) -> None:
    """Make a new folder that only its owner can read, and that git ignores."""
    path.mkdir(0o700, parents=True)
    (path / formats.GITIGNORE).write_text("*\n", encoding="utf-8")


def earlier_file_in(path: Path) -> str | None:
    """Return the name of a file that an earlier run or estimate left."""
    return next((n for n in (*_RESULTS, formats.JOURNAL) if os.path.lexists(path / n)), None)


@contextmanager
def _opening(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise BadInput(f"cannot write to {folder}: {_reason(error)}") from error


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into `CannotWrite`."""
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise CannotWrite(f"cannot write {path}: {_reason(error)}") from error


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
