"""Chooses the job's folder."""

from __future__ import annotations

import itertools
import time
from pathlib import Path

from .._core.errors import BadInput
from .._jobs.storage import formats
from .._jobs.storage.folder import earlier_file_in
from .._jobs.storage.history import History
from .._jobs.storage.journal import read_journal
from .options import Options


def choose_folder(options: Options) -> str:
    """Return the folder's name, relative to where the command started."""
    if options.output_dir is None:
        try:
            return _new_folder(options.started_in)
        except OSError as error:
            raise BadInput(f"cannot write to {options.started_in}: {error.strerror}") from error
    path = options.started_in / options.output_dir
    name = earlier_file_in(path)
    if name and not (options.resume or options.estimate or _holds_only_estimates(path, name)):
        can_resume = (path / formats.SAVED_WORK).exists()
        remedy = "add --resume to continue it, or " if can_resume else ""
        raise BadInput(
            f"{path} already holds {name} from an earlier run: {remedy}choose another --output-dir"
        )
    return str(options.output_dir)


def _holds_only_estimates(path: Path, earlier_file: str) -> bool:
    if earlier_file != formats.JOURNAL or not (path / formats.SAVED_WORK).exists():
        return False
    return History(read_journal(path / formats.JOURNAL)).runs == 0


def _new_folder(base: Path) -> str:
    name = stem = time.strftime("adk-runctx-%Y%m%d-%H%M%S")
    numbers = itertools.count(2)
    while True:
        try:
            (base / name).mkdir()
        except FileExistsError:
            name = f"{stem}-{next(numbers)}"
        else:
            return name
