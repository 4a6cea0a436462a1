"""GEPA's `run_dir`: its checkpoint, its log and its stop file.

GEPA resumes from any checkpoint that it finds, even if the seed, the cases or the criteria have
changed since. Its result then compares scores that have nothing to do with each other. So we keep
digests of the cases and criteria beside the checkpoint, and refuse one that is not this run's.
"""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec
from google.adk.workflow import BaseNode

from ..._core.errors import SafeToQuoteError
from ..._core.masking import mask
from ..._runtime.files import folder_lock, write_atomically
from ..._runtime.log import mask_record
from ..evaluation.fingerprint import cases_digest, criteria_digest
from ..metering.samplers import AnySampler
from ..prompts import prompts_of

logger = logging.getLogger("adk_runctx.gepa")
logger.addFilter(mask_record)

_CHECKPOINT_FILE = "gepa_state.bin"
_PROVENANCE_FILE = "adk_runctx.json"


class ForeignCheckpointError(SafeToQuoteError, ValueError):
    """The `run_dir` holds the checkpoint of another optimization."""


class UnwritableRunDir(SafeToQuoteError, OSError):
    """The `run_dir` cannot be written to, so the run stops before it spends anything."""


class _Provenance(msgspec.Struct, frozen=True, kw_only=True):
    """Digests of what a checkpoint's scores were measured on. It is saved beside them."""

    format_version: Literal[1] = 1
    validation_cases: str
    criteria: str
    prompts: str | None = None
    """A digest of the seed's whole tree: scores also depend on agents that are not rewritten."""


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
        """Lock the folder and check its checkpoint. If it has none, record this run's digests.

        `on_checkpoint` is called with the state that GEPA will resume from.
        """
        with ExitStack() as stack:
            if (folder := self._path) is not None:
                lock_error = None
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(folder_lock(folder))
                except OSError as error:  # Raised below: the checkpoint can be the partial result.
                    lock_error = error
                if self.checkpoint_dir is not None:
                    current = self._provenance(sampler)
                    if (folder / _CHECKPOINT_FILE).exists():
                        on_checkpoint(_load_matching_checkpoint(folder, seed, sampler, current))
                    elif lock_error is None:
                        encoded = msgspec.json.encode(current)
                        write_atomically(folder / _PROVENANCE_FILE, encoded + b"\n")
                if lock_error is not None:
                    raise UnwritableRunDir(f"cannot write to run_dir: {lock_error}") from lock_error
            yield

    def _provenance(self, sampler: AnySampler) -> _Provenance:
        return _Provenance(
            validation_cases=cases_digest(sampler, "validation"),
            criteria=criteria_digest(sampler),
            prompts=prompts_of(self._tree).candidate,
        )

    def has_stop_file(self) -> bool:
        return self._path is not None and (self._path / "gepa.stop").exists()

    def log(self, message: str) -> None:
        """Log a line of GEPA's, which may be the traceback of an error that it caught."""
        if sys.exception() is not None:
            message = mask(message)
        logger.info("%s", message)
        if self._path is not None:
            log_path = self._path / "run_log.txt"
            with log_path.open("a", encoding="utf-8", errors="backslashreplace") as log:
                log.write(f"{message}\n")


def _load_matching_checkpoint(
    folder: Path, seed: dict[str, str], sampler: AnySampler, current: _Provenance
) -> Any:
    """Load GEPA's state. Raise `ForeignCheckpointError` if another optimization wrote it."""
    from gepa.core.state import GEPAState

    state: Any = GEPAState.load(str(folder))
    saved = _read_provenance(folder / _PROVENANCE_FILE)
    if state.program_candidates[0] != seed:
        raise _mismatch_error(folder, "another seed prompt", "prompt and skills")
    seed_scores = state.prog_candidate_val_subscores[0]
    same_size = len(seed_scores) == len(sampler.get_validation_example_ids())
    if not same_size or (saved and not _has_same_cases(saved, current, sampler)):
        raise _mismatch_error(folder, "other validation cases", "cases")
    if saved and saved.criteria != current.criteria:
        raise _mismatch_error(folder, "other criteria", "criteria")
    if saved and saved.prompts not in (None, current.prompts):
        raise _mismatch_error(folder, "a tree whose other agents had other prompts", "prompts")
    if saved is None:  # The digests are not written now, as they may not fit the old scores.
        warnings.warn(
            f"the checkpoint in {str(folder)!r} does not say which validation cases and "
            "criteria it was scored on: if they have changed, use a new run_dir",
            stacklevel=2,
        )
    return state


def _has_same_cases(saved: _Provenance, current: _Provenance, sampler: AnySampler) -> bool:
    """Compare the validation cases. An older release's digest included their events' ids."""
    older_digest = cases_digest(sampler, "validation", with_event_ids=True)
    return saved.validation_cases in (current.validation_cases, older_digest)


def _read_provenance(path: Path) -> _Provenance | None:
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=_Provenance)
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeError) as error:
        problem = f"{path} is damaged, or from a later adk-runctx: {error}"
        raise ForeignCheckpointError(problem) from error


def _mismatch_error(folder: Path, difference: str, remedy: str) -> ForeignCheckpointError:
    return ForeignCheckpointError(
        f"run_dir {str(folder)!r} holds a checkpoint for {difference}: "
        f"use a new run_dir, or resume with the {remedy} that it started from"
    )
