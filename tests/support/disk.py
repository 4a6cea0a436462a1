"""A disk that fills up, for the files that a job writes."""

import errno

from adk_runctx._folder import storage as folder_module
from adk_runctx._folder.database import Database
from adk_runctx._folder.journal import JournalWriter


class Disk:
    """Full from a certain write on."""

    def __init__(self, monkeypatch, room):
        self.room, self.writes = room, 0
        for owner, name in (
            (Database, "put"),
            (JournalWriter, "append"),
            (folder_module, "write_atomically"),
        ):
            monkeypatch.setattr(owner, name, self.guarded(getattr(owner, name)))

    def guarded(self, write):
        def guarded_write(*arguments):
            self.writes += 1
            if self.writes > self.room:
                raise OSError(errno.ENOSPC, "No space left on device")
            write(*arguments)

        return guarded_write
