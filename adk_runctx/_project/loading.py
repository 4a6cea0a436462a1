"""Loads what `adk optimize` loads, and checks all of it before anything is spent."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .._core.errors import BadInput
from .files import load_dotenv, read_config, with_sampler_config_advice

if TYPE_CHECKING:
    from google.adk.apps import App
    from google.adk.optimization.local_eval_sampler import LocalEvalSampler
    from google.adk.workflow import BaseNode


@dataclass(frozen=True)
class Project:
    """A root agent or workflow, its `App` if it has one, and a sampler of its eval sets."""

    agent: BaseNode
    app: App | None
    sampler: LocalEvalSampler


async def load_project(
    agent_dir: str | os.PathLike[str],
    sampler_config: str | os.PathLike[str],
    *,
    validation_eval_set: str | os.PathLike[str] | None = None,
) -> Project:
    """Load an agent's folder, with its `.env`, and the eval sets that a sampler config names.

    Each call runs the agent's code anew. Bad input is a `ValueError`, and warnings are logged.

    Args:
        agent_dir: A folder that `adk run` or `adk optimize` takes.
        sampler_config: A JSON file that holds ADK's `LocalEvalSamplerConfig`.
        validation_eval_set: A set to validate on in place of the config's, with all its cases.
    """
    folder, config_path = Path(agent_dir).resolve(), Path(sampler_config)  # noqa: ASYNC240
    if not folder.is_dir():
        raise BadInput(f"{agent_dir} is not a folder")
    if validation_eval_set == "":
        raise BadInput("validation_eval_set is empty: name a set, or leave it out")
    load_dotenv(folder)  # Some libraries read the environment as they are imported.
    with with_sampler_config_advice(folder):
        config_data = read_config(config_path)
    try:  # These import ADK, which is slow, so the quick checks above come first.
        from .agents import check_models, fresh_imports, load_agent
        from .eval_sets import load_eval_sets
        from .sampler_config import build_sampler, checked_config
    except ImportError as error:
        problem = "load_project needs the 'cli' extra of adk-runctx"
        raise ImportError(f"{problem}; missing: {error.name or error}", name=error.name) from error
    with with_sampler_config_advice(folder):
        config = checked_config(config_data, config_path, folder)
    if validation_eval_set is not None:
        config.validation_eval_set = os.fspath(validation_eval_set)
        config.validation_eval_case_ids = None
    eval_sets = load_eval_sets(config, folder, config_path.parent)
    with fresh_imports(folder) as package_name:
        agent, app = await load_agent(folder, package_name)
        check_models(agent, app)
        return Project(agent, app, build_sampler(config, eval_sets, config_path))
