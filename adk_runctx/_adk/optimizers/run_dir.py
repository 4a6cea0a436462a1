"""GEPA's `run_dir`: its log, its stop file and its checkpoint."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from ..._core.errors import Explained

logger = logging.getLogger("adk_runctx.gepa")


class ForeignCheckpointError(Explained, ValueError):
    """The `run_dir` holds the checkpoint of another optimization."""


class RunDir:
    """With no path, there is no checkpoint and the log goes to `logging` alone."""

    def __init__(self, path: str | None) -> None:
        self._path = None if path is None else Path(path)

    def open(self, seed: dict[str, str]) -> Any:
        """Make the folder, and return the state that GEPA will resume from, if there is one."""
        from gepa.core.state import GEPAState

        if self._path is None:
            return None
        self._path.mkdir(parents=True, exist_ok=True)
        if not (self._path / "gepa_state.bin").exists():
            return None
        state: Any = GEPAState.load(str(self._path))
        # GEPA itself would ignore the new seed, and return the old run's prompts.
        if state.program_candidates[0] != seed:
            raise ForeignCheckpointError(
                f"run_dir {str(self._path)!r} holds a checkpoint for another seed prompt: "
                "use a new run_dir, or resume with the prompt and skills that it started from"
            )
        return state

    def has_stop_file(self) -> bool:
        return self._path is not None and (self._path / "gepa.stop").exists()

    def log(self, message: str) -> None:
        logger.info("%s", message)
        if self._path is not None:
            log_path = self._path / "run_log.txt"
            with log_path.open("a", encoding="utf-8", errors="backslashreplace") as log:
                log.write(f"{message}\n")
