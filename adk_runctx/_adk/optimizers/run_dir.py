"""GEPA's `run_dir`: its checkpoint, its log and its stop file.

GEPA resumes from any checkpoint that it finds, even if the seed, the cases or the criteria have
changed since. Its result then compares scores that have nothing to do with each other. So we keep
digests of the cases and criteria beside the checkpoint, and refuse one that is not this run's.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec

from ..._core.errors import Explained
from ..._runtime.files import folder_lock, write_whole
from ..evaluation.fingerprint import cases_digest, criteria_digest

logger = logging.getLogger("adk_runctx.gepa")

_CHECKPOINT = "gepa_state.bin"
_ORIGIN = "adk_runctx.json"


class ForeignCheckpointError(Explained, ValueError):
    """The `run_dir` holds the checkpoint of another optimization."""


class _Origin(msgspec.Struct, frozen=True, kw_only=True):
    """What a checkpoint's scores were measured on."""

    format_version: Literal[1] = 1
    validation_cases: str
    criteria: str
    covers_all_scores: bool
    """False if the checkpoint had scores before this record was made."""


class RunDir:
    """With no path, there is no checkpoint and the log goes to `logging` alone."""

    def __init__(self, path: str | None, *, has_checkpoint: bool = True) -> None:
        self._path = None if path is None else Path(path)
        self.checkpoint_dir = path if has_checkpoint else None
        """What GEPA is given as its `run_dir`."""

    @contextmanager
    def claimed(self, seed: dict[str, str], sampler: Any) -> Iterator[Any]:
        """Hold the folder, and give the state that GEPA will resume from, if there is one."""
        if self._path is None:
            yield None
            return
        self._path.mkdir(parents=True, exist_ok=True)
        with folder_lock(self._path):
            yield _checked_checkpoint(self._path, seed, sampler) if self.checkpoint_dir else None

    def has_stop_file(self) -> bool:
        return self._path is not None and (self._path / "gepa.stop").exists()

    def log(self, message: str) -> None:
        logger.info("%s", message)
        if self._path is not None:
            log_path = self._path / "run_log.txt"
            with log_path.open("a", encoding="utf-8", errors="backslashreplace") as log:
                log.write(f"{message}\n")


def _checked_checkpoint(folder: Path, seed: dict[str, str], sampler: Any) -> Any:
    from gepa.core.state import GEPAState

    state: Any = GEPAState.load(str(folder)) if (folder / _CHECKPOINT).exists() else None
    ours = _Origin(
        validation_cases=cases_digest(sampler, "validation"),
        criteria=criteria_digest(sampler),
        covers_all_scores=state is None,
    )
    theirs = None if state is None else _read_origin(folder / _ORIGIN)
    if state is not None:
        seed_scores = state.prog_candidate_val_subscores[0]
        if state.program_candidates[0] != seed:
            raise _foreign(folder, "another seed prompt", "prompt and skills")
        if len(seed_scores) != len(sampler.get_validation_example_ids()) or (
            theirs and theirs.validation_cases != ours.validation_cases
        ):
            raise _foreign(folder, "other validation cases", "cases")
        if theirs and theirs.criteria != ours.criteria:
            raise _foreign(folder, "other criteria", "criteria")
        if not (theirs and theirs.covers_all_scores):
            warnings.warn(
                f"the checkpoint in {str(folder)!r} does not say which validation cases and "
                "criteria it was scored on: if they have changed, use a new run_dir",
                stacklevel=2,
            )
    if theirs is None:
        write_whole(folder / _ORIGIN, msgspec.json.encode(ours) + b"\n")
    return state


def _read_origin(path: Path) -> _Origin | None:
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=_Origin)
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise ForeignCheckpointError(
            f"{path} is damaged, or from a later adk-runctx: {error}"
        ) from error


def _foreign(folder: Path, difference: str, remedy: str) -> ForeignCheckpointError:
    return ForeignCheckpointError(
        f"run_dir {str(folder)!r} holds a checkpoint for {difference}: "
        f"use a new run_dir, or resume with the {remedy} that it started from"
    )
