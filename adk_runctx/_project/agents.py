"""Loads the agent in any folder that `adk run` or `adk optimize` takes.

The two differ. `adk run` imports the folder under its own name, and puts it and its parent on
`sys.path`. `adk optimize` imports it as `agent`, whatever its name. We import it once, and let
both names lead to that import. Neither command loads a second time, so we first make Python
forget the modules that it would otherwise hand back from an earlier load.
"""

from __future__ import annotations

import importlib.util
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from google.adk.apps import App
from google.adk.workflow import BaseNode

from .._adk.seams.projects import find_as_adk_run_does
from .._adk.tree import llm_agents_in
from .._core.errors import BadInput
from .._runtime.asyncio_host import AsyncioHost
from . import input_log
from .configs import as_bad_input
from .keys import check_key

_ALIAS = "agent"
# What earlier loads have left in this process.
_added_to_path: list[str] = []
_package_names: set[str] = set()
_loose_modules: set[str] = set()  # imported from in or beside a folder, but not by its name


@contextmanager
def own_modules(folder: Path) -> Iterator[str]:
    """Let the code in and beside `folder` be imported afresh. Yield a name for its package."""
    importlib.invalidate_caches()
    name = _package_name(folder)
    places = [str(folder.parent), str(folder)]
    # A folder that was loaded earlier may be a neighbour that this one imports.
    neighbours = (n for n in _package_names if n == _ALIAS or PathFinder.find_spec(n, places))
    stale = {name, *neighbours, *_loose_modules}
    for module in [each for each in sys.modules if each.partition(".")[0] in stale]:
        del sys.modules[module]
    _loose_modules.clear()
    _package_names.add(name)
    others = [each for each in sys.path if each not in _added_to_path]
    _added_to_path[:] = [each for each in places if each not in others]
    sys.path[:] = others + _added_to_path  # last, so that they hide no installed package
    before = {name, *sys.modules}
    try:
        yield name
    finally:
        places = [each for each in places if not each.endswith("-packages")]  # not libraries
        for new in (each for each in sys.modules.keys() - before if "." not in each):
            spec = PathFinder.find_spec(new, places)
            file = getattr(sys.modules[new], "__file__", None)
            if new == _ALIAS or (spec and spec.origin == file):
                _loose_modules.add(new)


def _package_name(folder: Path) -> str:
    """The folder's own name, unless another module has it and the folder can do without it."""
    name = folder.name
    if "." not in name:
        other = None if name in _package_names else importlib.util.find_spec(name)
        if other is None or str(folder) in (other.submodule_search_locations or ()):
            return name
        is_indispensable = name in sys.stdlib_module_names and name in sys.modules
        if not is_indispensable and _imports_itself_as(name, folder):
            return name
    return f"agent_{zlib.crc32(bytes(folder)):08x}"


def _imports_itself_as(name: str, folder: Path) -> bool:
    """Whether its Python or YAML refers to one of the folder's own modules as a part of `name`."""
    own = "|".join(re.escape(path.stem) for path in folder.iterdir())
    use = re.compile(rf"(from|import|:) +{re.escape(name)}(\.| import )({own})\b")
    files = (f for glob in ("*", "[!.]*/**/*") for f in folder.glob(glob) if f.is_file())
    return any(use.search(f.read_text("latin-1")) for f in files if f.suffix in (".py", ".yaml"))


async def load_agent(folder: Path, name: str) -> tuple[BaseNode, App | None]:
    with as_bad_input(f"cannot load the agent in {folder}"):
        package = _import_package(folder, name)
        found = await _find_as_adk_optimize_does(package) or find_as_adk_run_does(folder, name)
    if sys.modules.setdefault(_ALIAS, package) is package:  # for a metric such as `agent.agent.fn`
        for module in [each for each in sys.modules if each.startswith(f"{name}.")]:
            sys.modules.setdefault(_ALIAS + module.removeprefix(name), sys.modules[module])
    agent, app = (found.root_agent, found) if isinstance(found, App) else (found, None)
    if not isinstance(agent, BaseNode):
        raise BadInput(
            f"{folder} is not an agent folder: it has no root_agent.yaml, and neither agent.py "
            "nor __init__.py defines an App named app, or an agent named root_agent"
        )
    return agent, app


def _import_package(folder: Path, name: str) -> ModuleType:
    init = folder / "__init__.py"
    spec = PathFinder.find_spec(name, [str(folder.parent)])
    # A namespace package is left as Python makes it, or it could not serve its resources.
    if spec is None or spec.origin is not None:
        spec = importlib.util.spec_from_file_location(name, init) if init.is_file() else None
        spec = spec or ModuleSpec(name, None)
        spec.submodule_search_locations = [str(folder)]
    package = sys.modules[name] = importlib.util.module_from_spec(spec)
    if _imports_itself_as(_ALIAS, folder):
        sys.modules.setdefault(_ALIAS, package)
    if spec.loader:
        spec.loader.exec_module(package)
    return package


async def _find_as_adk_optimize_does(package: ModuleType) -> object:
    """This comes first: `adk run` misses the `app` of a package that exports only `root_agent`."""
    module = getattr(package, "agent", package)
    for owner in (package, module):
        if isinstance(app := getattr(owner, "app", None), App):
            return app
    roots = [each.root_agent for each in (package, module) if hasattr(each, "root_agent")]
    if roots and roots[0] is not roots[-1]:
        input_log.warning("__init__.py and agent.py define different roots; agent.py's is used")
    if hasattr(module, "root_agent") or not hasattr(module, "get_agent_async"):
        return root if isinstance(root := getattr(module, "root_agent", None), BaseNode) else None
    async with aclosing(AsyncioHost()) as host:
        agent, _ = await host.run(module.get_agent_async)
    return agent


def check_models(root: BaseNode, app: App | None) -> None:
    """Only a model that is sure to be called can keep the job from starting."""
    for agent in llm_agents_in(root):
        try:
            with as_bad_input(f"the model of agent {agent.name!r}"):
                check_key(agent.canonical_model)
        except BadInput as problem:
            has_callback = agent.before_agent_callback or agent.before_model_callback
            if agent is root and not has_callback and not (app and app.plugins):
                raise
            input_log.warning(str(problem))
