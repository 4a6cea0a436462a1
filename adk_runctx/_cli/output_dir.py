"""Chooses the folder that a command writes to."""

import itertools
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .._api.options import Options
from .._core.errors import BadInput
from .._folder import formats
from .._folder.storage import make_private_folder


@contextmanager
def chosen_folder(options: Options) -> Iterator[Path | None]:
    """Yield the folder, relative to where the command started. A dry run may have none.

    A new folder is made at once, to claim its name, and is removed if nothing is written to it.
    """
    if (folder := options.output_dir) is None and not options.dry_run:
        folder = _new_folder(options.started_in)
    try:
        yield folder
    finally:
        remove_if_unused(options, folder)


def remove_if_unused(options: Options, folder: Path | None) -> None:
    with suppress(OSError):
        is_ours = options.output_dir is None and folder is not None
        if is_ours and os.listdir(path := options.started_in / str(folder)) == [formats.GITIGNORE]:
            (path / formats.GITIGNORE).unlink()
            path.rmdir()


def _new_folder(base: Path) -> Path:
    name = stem = time.strftime("adk-runctx-%Y%m%d-%H%M%S")
    numbers = itertools.count(2)
    while True:
        try:
            make_private_folder(base / name)
            return Path(name)
        except FileExistsError:
            name = f"{stem}-{next(numbers)}"
        except OSError as error:
            raise BadInput(f"cannot write to {base}: {error.strerror}") from error
