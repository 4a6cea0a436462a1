"""Loads the agent in any folder that `adk run` or `adk optimize` takes.

The two commands differ. `adk run` imports the folder under its own name, and puts it and its parent
on `sys.path`. `adk optimize` imports it as `agent`, whatever its name. We import it once, and
register that import under both names. Unlike those commands, we may load several times in one
process, so each load first removes the earlier loads' modules from `sys.modules`.
"""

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
from .api_keys import check_key
from .files import folders_in_use
from .source_code import Code, code_in
from .validation import as_bad_input

_ALIAS = "agent"
# What earlier loads have left in this process.
_added_to_path: list[str] = []
_package_names: set[str] = set()
_sibling_modules: set[str] = set()  # top-level modules imported from in or beside a folder


@contextmanager
def fresh_imports(folder: Path) -> Iterator[str]:
    """Make the code in and beside `folder` import anew. Yield the name to import the folder as."""
    importlib.invalidate_caches()
    name = _package_name(folder)
    search_path = [str(folder.parent), str(folder)]
    _unload_earlier_modules(name, search_path)
    others = [each for each in sys.path if each not in _added_to_path]
    _added_to_path[:] = [each for each in search_path if each not in others]
    sys.path[:] = others + _added_to_path  # last, so that they hide no installed package
    already_loaded = {name, *sys.modules}
    try:
        yield name
    finally:
        _remember_sibling_modules(sys.modules.keys() - already_loaded, search_path)


def _unload_earlier_modules(name: str, search_path: list[str]) -> None:
    """Remove from `sys.modules` whatever earlier loads imported and this one may import."""
    # A folder that was loaded earlier may be a neighbour that this one imports.
    neighbours = (n for n in _package_names if n == _ALIAS or PathFinder.find_spec(n, search_path))
    # A running job's tools may yet import from its package.
    stale = {name, *{*neighbours, *_sibling_modules} - {each.name for each in folders_in_use()}}
    for module in [each for each in sys.modules if each.partition(".")[0] in stale]:
        del sys.modules[module]
    _sibling_modules.clear()
    _package_names.add(name)


def _remember_sibling_modules(imported: set[str], search_path: list[str]) -> None:
    """Note which of the imported modules are the user's own, so the next load unloads them."""
    user_path = [each for each in search_path if not each.endswith("-packages")]
    for name in (each for each in imported if "." not in each):
        spec = PathFinder.find_spec(name, user_path)
        file = getattr(sys.modules[name], "__file__", None)
        if name == _ALIAS or (spec and spec.origin == file):
            _sibling_modules.add(name)


def _package_name(folder: Path) -> str:
    """Choose the name to import a folder as: its own if possible, or else a generated one.

    If another module has that name, the folder takes it only if its own code imports itself by that
    name, and never from a standard module that is already loaded.
    """
    name = folder.name
    is_taken = any(each.name == name and each != folder for each in folders_in_use())
    if is_taken and _imports_itself_as(name, folder):
        raise BadInput(f"a job on another folder named {name!r} is running: wait for it to end")
    if "." not in name and not is_taken:
        other = None if name in _package_names else importlib.util.find_spec(name)
        if other is None or str(folder) in (other.submodule_search_locations or ()):
            return name
        is_loaded_stdlib = name in sys.stdlib_module_names and name in sys.modules
        if not is_loaded_stdlib and _imports_itself_as(name, folder):
            return name
    return f"agent_{zlib.crc32(bytes(folder)):08x}"


def _imports_itself_as(name: str, folder: Path) -> bool:
    """Whether the folder's Python or YAML files refer to its own modules as `name.module`."""
    modules = "|".join(re.escape(path.stem) for path in folder.iterdir())
    reference = re.compile(rf"(from|import|:) +{re.escape(name)}(\.| import )({modules})\b")
    files = (f for glob in ("*", "[!.]*/**/*") for f in folder.glob(glob) if f.is_file())
    sources = (f.read_text("latin-1") for f in files if f.suffix in (".py", ".yaml"))
    return any(map(reference.search, sources))


async def load_agent(folder: Path, name: str) -> object:
    """Import the folder as package `name`. Return its `App`, or else its root agent."""
    with as_bad_input(f"cannot load the agent in {folder}"):
        package = _import_package(folder, name)
        found = await _find_as_adk_optimize_does(package) or find_as_adk_run_does(folder, name)
    # A custom metric may be named as `adk optimize` would import it, such as `agent.agent.fn`.
    if sys.modules.setdefault(_ALIAS, package) is package:
        for module in [each for each in sys.modules if each.startswith(f"{name}.")]:
            sys.modules.setdefault(_ALIAS + module.removeprefix(name), sys.modules[module])
    if not isinstance(found.root_agent if isinstance(found, App) else found, BaseNode):
        raise BadInput(
            f"{folder} is not an agent folder: it has no root_agent.yaml, and neither agent.py "
            "nor __init__.py defines an App named app, or an agent named root_agent"
        )
    return found


def root_and_app(given: object) -> tuple[BaseNode, App | None]:
    agent, app = (given.root_agent, given) if isinstance(given, App) else (given, None)
    if not isinstance(agent, BaseNode):
        raise TypeError(f"agent must be a folder, an agent or an App; got {type(given).__name__}")
    return agent, app


def loaded_code(package_name: str) -> Code:
    """Return the source files that the agent in this package has imported, or may import later."""
    modules = (m for n, m in list(sys.modules.items()) if n.partition(".")[0] == package_name)
    return code_in(Path(file) for each in modules if (file := getattr(each, "__file__", None)))


def _import_package(folder: Path, name: str) -> ModuleType:
    """Import the folder as a package called `name`, whether or not it has an `__init__.py`."""
    init = folder / "__init__.py"
    spec = PathFinder.find_spec(name, [str(folder.parent)])
    # A namespace package is left as Python makes it, or it could not serve its resources.
    if spec is None or spec.origin is not None:
        spec = importlib.util.spec_from_file_location(name, init) if init.is_file() else None
        spec = spec or ModuleSpec(name, None)
        spec.submodule_search_locations = [str(folder)]
    package = sys.modules[name] = importlib.util.module_from_spec(spec)
    # That of a namespace package would follow `sys.path`, which the next load changes.
    package.__path__ = list(package.__path__)
    if _imports_itself_as(_ALIAS, folder):
        sys.modules.setdefault(_ALIAS, package)
    if spec.loader:
        spec.loader.exec_module(package)
    return package


async def _find_as_adk_optimize_does(package: ModuleType) -> object:
    """Return the package's `App` or root agent as `adk optimize` finds it, or `None`.

    This is tried before `adk run`'s way, which misses the `app` of a package that exports only
    `root_agent`.
    """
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
    """Check that each agent's model exists and has an API key.

    A problem is an error only if the model is sure to be called: it is the root's, and no callback
    or plugin could answer in its place. Any other problem is a warning.
    """
    for agent in llm_agents_in(root):
        try:
            with as_bad_input(f"the model of agent {agent.name!r}"):
                check_key(agent.canonical_model)
        except BadInput as problem:
            has_callback = agent.before_agent_callback or agent.before_model_callback
            if agent is root and not has_callback and not (app and app.plugins):
                raise
            input_log.warning(str(problem))
