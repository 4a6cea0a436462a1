"""How ADK's own command finds a user's files."""

from __future__ import annotations

import importlib
from typing import Any

from .lookup import need


def eval_storage(agents_dir: str) -> Any:
    """Return the eval sets manager that `adk optimize` would use."""
    try:
        storage = importlib.import_module("google.adk.cli.utils._eval_storage")
    except ImportError:  # older ADKs read only the agent's folder
        from google.adk.evaluation.local_eval_sets_manager import LocalEvalSetsManager

        return LocalEvalSetsManager(agents_dir=agents_dir)
    return need(storage, "create_eval_managers")(None, agents_dir)[0]


def is_local_storage(storage: object) -> bool:
    """Whether an eval sets manager keeps its sets as files in the agent's folder."""
    return hasattr(storage, "_get_eval_set_file_path")
