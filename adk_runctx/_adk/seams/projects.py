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


def eval_storage(agents_dir: str) -> Any:
    """Return the eval sets manager that `adk optimize` would use."""
    storage = adk_module("cli.utils._eval_storage")
    return require_attribute(storage, "create_eval_managers")(None, agents_dir)[0]


def is_local_storage(storage: object) -> bool:
    """Whether an eval sets manager keeps its sets as files in the agent's folder."""
    return hasattr(storage, "_get_eval_set_file_path")
