"""What a job's folder remembers of its first run, so that a resume goes on in the same way."""

from pathlib import Path

from msgspec import Struct, structs

from .._core.candidates import join_names
from .._core.errors import BadInput
from .._record.receipt import RootLimits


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
    """Whether a model that is not named is the agent's.

    If not, it is ADK's default. ADK's metrics then score just as in ADK, and a sampler config's
    cases are read as ADK reads them.
    """
    code: dict[str, str] | None = None
    """The name of each of the user's source files, by its digest."""
    test_code: dict[str, str] | None = None
    """The same with the files of the test, which a job may gain later."""
    changed_code: list[str] = []
    """The files whose change the user has allowed."""
    limits: RootLimits | None = None
    """Those of the latest run."""
    written: dict[str, list[str]] = {}
    """For each `best_` file, the digests of what the job may have left in it."""


def with_code(
    setup: Setup,
    files: dict[Path, str],
    with_the_test: dict[Path, str] | None,
    folder: Path,
    *,
    allowed: bool,
) -> Setup:
    """Put these files' digests in the setup. Refuse a change that is not `allowed`."""
    code, test_code = (
        _by_digest(files),
        None if with_the_test is None else _by_digest(with_the_test),
    )
    names = sorted(_changes(setup.code, code) | _changes(setup.test_code, test_code))
    if names and not allowed:
        raise BadInput(
            f"{join_names(names)} changed since the job in {str(folder)!r} began, so its saved "
            "scores may no longer apply: undo the change, or use a new folder. For a fix that "
            "changes no answer, such as a new address, add --allow-changed-code "
            "(allow_changed_code=True)"
        )
    changed = sorted({*setup.changed_code, *names})
    return structs.replace(setup, code=code, test_code=test_code, changed_code=changed)


def _by_digest(files: dict[Path, str]) -> dict[str, str]:
    """A file is known by its content, so moving or renaming it is no change."""
    return {key: f"{file.parent.name}/{file.name}" for file, key in sorted(files.items()) if key}


def _changes(before: dict[str, str] | None, now: dict[str, str] | None) -> set[str]:
    if before is None or now is None:
        return set()
    new = {now[each] for each in now.keys() - before.keys()}
    return new or {before[each] for each in before.keys() - now.keys()}
