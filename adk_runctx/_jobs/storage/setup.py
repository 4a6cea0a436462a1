"""What a job's folder remembers of its first run, so that a resume goes on in the same way."""

from pathlib import Path

from msgspec import Struct

from ..._core.candidates import join_names
from ..._core.errors import BadInput
from ..receipt import RootLimits


class Split(Struct, frozen=True):
    """The ids of the cases in each part of a file."""

    source: str
    """A digest of what was split: the rows' ids, inputs and marks, and the shares asked for."""
    train: list[str]
    validation: list[str]
    test: list[str]


class Setup(Struct, frozen=True, kw_only=True):
    """The field names are stored keys. The defaults are those of a new job."""

    split: Split | None = None
    test_ids: list[str] | None = None
    """The cases that the test may use, once the job has a test."""
    borrows_models: bool = True
    """Whether a model that is not named is the agent's. If not, it is ADK's default."""
    code: dict[str, str] | None = None
    """The name of each of the user's source files, by its digest."""
    changed_code: list[str] = []
    """The files whose change the user has allowed."""
    limits: RootLimits | None = None
    """Those of the latest run."""
    written: dict[str, list[str]] = {}
    """For each `best_` file, the digests of what the job may have left in it."""


def changed_code(setup: Setup, code: dict[str, str], folder: Path, *, allowed: bool) -> list[str]:
    """Return the files that have changed in the folder's life. Refuse a change not `allowed`."""
    before = code if setup.code is None else setup.code
    names = [code[each] for each in code.keys() - before.keys()]
    names = sorted(names or (before[each] for each in before.keys() - code.keys()))
    if names and not allowed:
        raise BadInput(
            f"{join_names(names)} changed since the job in {str(folder)!r} began, so its saved "
            "scores may no longer apply: undo the change, or use a new folder. For a fix that "
            "changes no answer, such as a new address, add --allow-changed-code "
            "(allow_changed_code=True)"
        )
    return sorted({*setup.changed_code, *names})
