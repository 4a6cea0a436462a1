"""The agent's `.env` file."""

from __future__ import annotations

import io
import os
from pathlib import Path

import dotenv

from .._jobs.reading import BadInput, read_text


def load_dotenv(agent_dir: Path) -> None:
    """Load the nearest `.env` as `adk optimize` does, but in any encoding. Set variables win."""
    if os.environ.get("ADK_DISABLE_LOAD_DOTENV", "").lower() in ("1", "true"):
        return
    candidates = (folder / ".env" for folder in (agent_dir, *agent_dir.parents))
    if path := next(filter(Path.is_file, candidates), None):
        set_before = dict(os.environ)
        try:
            # As in ADK, `${NAME}` within the file means the file's own value.
            dotenv.load_dotenv(stream=io.StringIO(read_text(path)), override=True)
        except ValueError as error:
            raise BadInput(f"{path}: {error}") from error
        os.environ.update(set_before)
