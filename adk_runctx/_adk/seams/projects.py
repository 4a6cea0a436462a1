"""How ADK's own command finds a user's files."""

from pathlib import Path
from typing import Any

from .lookup import adk_module, require_attribute


def find_as_adk_run_does(folder: Path, package_name: str) -> object:
    """Return the folder's `App` or root agent, or `None`, by the steps of ADK's `AgentLoader`.

    Its public `load_agent` would also refuse a name with a hyphen, read `.env` again as UTF-8,
    and mark the agent so that each case logs an "app name mismatch".
    """
    loader_class = require_attribute(adk_module("cli.utils.agent_loader"), "AgentLoader")
    loader = loader_class(str(folder.parent))
    return (
        require_attribute(loader, "_load_from_module_or_package")(package_name)
        or require_attribute(loader, "_load_from_submodule")(package_name)
        or require_attribute(loader, "_load_from_yaml_config")(folder.name, str(folder.parent))
    )


def remote_eval_set(agent_dir: Path, name: str) -> Any:
    """Return a set from the storage that `adk optimize` would use, unless that is local files."""
    create = require_attribute(adk_module("cli.utils._eval_storage"), "create_eval_managers")
    storage = create(None, str(agent_dir.parent))[0]
    is_local = hasattr(storage, "_get_eval_set_file_path")
    return None if is_local else storage.get_eval_set(agent_dir.name, name)
