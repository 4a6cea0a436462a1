"""GEPA's `run_dir`: its checkpoint, its log and its stop file.

GEPA resumes from any checkpoint that it finds, even if the seed, the cases or the criteria have
changed since. Its result then compares scores that have nothing to do with each other. So we keep
digests of the cases and criteria beside the checkpoint, and refuse one that is not this run's.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec
from google.adk.workflow import BaseNode

from ..._core.errors import SafeToQuoteError
from ..._runtime.files import folder_lock, write_atomically
from ..evaluation.fingerprint import cases_digest, criteria_digest
from ..metering.samplers import AnySampler
from ..prompts import prompts_of

logger = logging.getLogger("adk_runctx.gepa")

_CHECKPOINT = "gepa_state.bin"
_ORIGIN = "adk_runctx.json"


class ForeignCheckpointError(SafeToQuoteError, ValueError):
    """The `run_dir` holds the checkpoint of another optimization."""


class UnwritableRunDir(SafeToQuoteError, OSError):
    """No checkpoint could be saved, so nothing more is spent."""


class _Origin(msgspec.Struct, frozen=True, kw_only=True):
    """What a checkpoint's scores were measured on."""

    format_version: Literal[1] = 1
    validation_cases: str
    criteria: str
    prompts: str | None = None
    """Of the seed's whole tree, since scores also depend on the agents that are left alone."""


class RunDir:
    """Locks and checks GEPA's folder, and keeps its log.

    With no path, there is no checkpoint and the log goes to `logging` alone.
    """

    def __init__(self, path: str | None, tree: BaseNode, *, has_checkpoint: bool = True) -> None:
        self._tree = tree
        self._path = None if path is None else Path(path)
        self.checkpoint_dir = path if has_checkpoint else None
        """What GEPA is given as its `run_dir`."""

    @contextmanager
    def claimed(
        self,
        seed: dict[str, str],
        sampler: AnySampler,
        on_checkpoint: Callable[[Any], object] = lambda _: None,
    ) -> Iterator[None]:
        """Hold the folder. `on_checkpoint` gets the state that GEPA will resume from, if any."""
        with ExitStack() as held:
            if self._path is not None:
                try:
                    self._path.mkdir(parents=True, exist_ok=True)
                    held.enter_context(folder_lock(self._path))
                except OSError as error:  # What the checkpoint holds is still the result.
                    self._resume(self._path, seed, sampler, on_checkpoint, may_write=False)
                    raise UnwritableRunDir(f"cannot write to run_dir: {error}") from error
                self._resume(self._path, seed, sampler, on_checkpoint, may_write=True)
            yield

    def _resume(
        self,
        folder: Path,
        seed: dict[str, str],
        sampler: AnySampler,
        on_checkpoint: Callable[[Any], object],
        *,
        may_write: bool,
    ) -> None:
        if self.checkpoint_dir is None:
            return
        ours = _Origin(
            validation_cases=cases_digest(sampler, "validation"),
            criteria=criteria_digest(sampler),
            prompts=prompts_of(self._tree).candidate,
        )
        if (folder / _CHECKPOINT).exists():
            on_checkpoint(_checked_checkpoint(folder, seed, sampler, ours))
        elif may_write:
            write_atomically(folder / _ORIGIN, msgspec.json.encode(ours) + b"\n")

    def has_stop_file(self) -> bool:
        return self._path is not None and (self._path / "gepa.stop").exists()

    def log(self, message: str) -> None:
        logger.info("%s", message)
        if self._path is not None:
            log_path = self._path / "run_log.txt"
            with log_path.open("a", encoding="utf-8", errors="backslashreplace") as log:
                log.write(f"{message}\n")


def _checked_checkpoint(
    folder: Path, seed: dict[str, str], sampler: AnySampler, ours: _Origin
) -> Any:
    from gepa.core.state import GEPAState

    state: Any = GEPAState.load(str(folder))
    theirs = _read_origin(folder / _ORIGIN)
    if state.program_candidates[0] != seed:
        raise _foreign(folder, "another seed prompt", "prompt and skills")
    is_same_size = len(state.prog_candidate_val_subscores[0]) == len(
        sampler.get_validation_example_ids()
    )
    is_other = theirs and theirs.validation_cases not in (
        ours.validation_cases,
        cases_digest(sampler, "validation", with_event_ids=True),
    )
    if not is_same_size or is_other:
        raise _foreign(folder, "other validation cases", "cases")
    if theirs and theirs.criteria != ours.criteria:
        raise _foreign(folder, "other criteria", "criteria")
    if theirs and theirs.prompts not in (None, ours.prompts):
        raise _foreign(folder, "a tree whose other agents had other prompts", "prompts")
    if theirs is None:  # We never add the record later, since it could not vouch for old scores.
        warnings.warn(
            f"the checkpoint in {str(folder)!r} does not say which validation cases and "
            "criteria it was scored on: if they have changed, use a new run_dir",
            stacklevel=2,
        )
    return state


def _read_origin(path: Path) -> _Origin | None:
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=_Origin)
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ForeignCheckpointError(
            f"{path} is damaged, or from a later adk-runctx: {error}"
        ) from error


def _foreign(folder: Path, difference: str, remedy: str) -> ForeignCheckpointError:
    return ForeignCheckpointError(
        f"run_dir {str(folder)!r} holds a checkpoint for {difference}: "
        f"use a new run_dir, or resume with the {remedy} that it started from"
    )
