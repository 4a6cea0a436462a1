"""The folder that a run writes to."""

from __future__ import annotations

import itertools
import os
import time
from pathlib import Path

import msgspec

from .._core.records import CallSettled, CallStarted
from .._runtime.files import write_whole
from . import formats
from .inputs.reading import BadInput

_FILES = (formats.RECEIPT, formats.JOURNAL, formats.BEST_PROMPT, formats.BEST_SKILLS)


class OutputDir:
    """Claims a folder by creating its journal, so that two runs can never share one."""

    def __init__(self, path: Path | None, base: Path) -> None:
        try:
            self.name = str(path or _new_folder(base))
            self.path = base / self.name
            self.path.mkdir(parents=True, exist_ok=True)
            for name in _FILES:
                if os.path.lexists(self.path / name):
                    raise BadInput(
                        f"{self.path} already holds {name} from an earlier run: "
                        "choose another --output-dir"
                    )
            # Unbuffered, so that each line outlives a kill -9.
            self._journal = (self.path / formats.JOURNAL).open("xb", buffering=0)
        except OSError as error:
            raise BadInput(f"cannot write to {path or base}: {error.strerror}") from error

    def observe(self, record: object) -> None:
        if isinstance(record, CallStarted):
            self.append(formats.CallStartedLine(call=record.call))
        elif isinstance(record, CallSettled):
            self.append(formats.CallSettledLine.of(record))

    def append(self, line: formats.JournalLine) -> None:
        self._journal.write(msgspec.json.encode(line) + b"\n")

    def write(self, name: str, content: bytes) -> None:
        write_whole(self.path / name, content)


def _new_folder(base: Path) -> Path:
    stem = time.strftime("adk-runctx-%Y%m%d-%H%M%S")
    number = itertools.count(2)
    path = Path(stem)
    while True:
        try:
            (base / path).mkdir()
        except FileExistsError:
            path = Path(f"{stem}-{next(number)}")
        else:
            return path
