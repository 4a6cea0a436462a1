"""Digests the user's own source files behind an agent and its metrics, for a resume to check.

A file's digest is that of its syntax tree, so comments and formatting do not count. Imports are
followed in the text and never run, which also finds those inside functions.
"""

import ast
import functools
import importlib.util
import inspect
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from google.adk.models.base_llm import BaseLlm
from google.adk.optimization.sampler import Sampler
from google.adk.plugins.base_plugin import BasePlugin
from google.adk.tools.base_toolset import BaseToolset

from .._adk.declarations import declared
from .._adk.metering.samplers import AnySampler, local_evals_in
from .._adk.seams.evaluation import evaluator_class, is_local_eval, local_eval_config
from .._adk.seams.scoring import registry_of
from .._adk.tree import children_of
from .._core.candidates import digest

Code = dict[Path, str]
"""The digest of each file, which is empty for a file with no code.

The values that are bound to a metric's function count as a file, named `metrics/NAME`.
"""

_NOT_THE_USERS = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])
# A script often holds both its tools and its job, whose limits are raised in order to resume.
# Whatever else these calls say that bears on a score, the job's identity covers.
_CALLS_WITH_LIMITS = {
    *("Job", "Comparison", "OptimizationRunContext", "OptimizationBudgets", "RootBudget"),
    *("GEPARootAgentPromptOptimizerConfig", "GEPARootAgentOptimizerConfig"),
    "SimplePromptOptimizerConfig",
}
_FUNCTIONS_WITH_LIMITS = ("optimize", "compare", "evaluate")  # A user's own may have these names.
_MAY_HOLD_CODE = ("agent", "baseline", "candidate", "sampler", "app", "metric", "metrics")


class _Source(NamedTuple):
    digest: str
    imports: list[tuple[int, str]]
    """Each name that may be a module, with the number of dots before it."""


def code_behind(objects: Iterable[object], sampler: AnySampler, known: Code) -> Code:
    """Add to `known` the files of these agents and plugins, and of the sampler's metrics."""
    held, files, known = [*objects, sampler], list[Path](), dict(known)
    for local in local_evals_in(sampler):
        config, registry = local_eval_config(local), registry_of(local)
        for metric in (config.custom_metrics or {}).values():
            files += _files_of_module(metric.code_config.name)
        for name in config.criteria:
            with suppress(KeyError):
                evaluator = evaluator_class(registry, name)
                held += [evaluator, function := getattr(evaluator, "function", None)]
                if bound := _values_bound_to(function):
                    known[Path("metrics", name)] = digest([name, bound])
    return code_in([*files, *filter(_is_the_users, _files_defining(held, {}))], known)


def _values_bound_to(function: Any) -> object:
    """Describe what a metric was made with.

    A value may be a log or a cache that scoring fills, so each keeps its first description. That is
    stored on the function, in order to be freed with it.
    """
    if not inspect.isfunction(function):
        return declared(function)
    values = list(function.__defaults__ or ())
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is still empty.
            values.append(cell.cell_contents)
    earlier = vars(function).get("_adk_runctx_bound", {})
    # Holding a value keeps its id from being reused.
    bound = {id(v): earlier.get(id(v)) or (v, declared(v)) for v in values}
    vars(function)["_adk_runctx_bound"] = bound
    return [bound[id(v)][1] for v in values]


def code_in(files: Iterable[Path], known: Mapping[Path, str] = {}) -> Code:
    """Add to `known` these files, and the user's own that they import."""
    code, waiting = dict(known), list(files)
    while waiting:
        if (file := waiting.pop().resolve()) not in code and file.suffix == ".py":
            with suppress(OSError):  # A notebook's cell has a name, but no file.
                code[file], imports = _parsed(file.read_bytes())
                for dots, name in imports:
                    folders = file.parents[dots - 1 : dots] if dots else None
                    waiting += _files_of_module(name, folders)
    return code


def _files_defining(value: Any, seen: dict[int, object]) -> Iterator[Path]:
    """Yield the files of the functions and classes that `value` is made of, models aside."""
    if id(value) in seen or issubclass(type(value), str | int | float | BaseLlm):
        return
    seen[id(value)] = value
    inner: Iterable[object] = children_of(value).values()
    if inspect.isfunction(value):
        yield Path(value.__code__.co_filename)
        inner = [getattr(value, "__wrapped__", None)]
    elif inspect.ismethod(value):
        inner = [value.__func__]
    elif type(value) is functools.partial:
        inner = [value.func, *value.args, *value.keywords.values()]
    else:
        for cls in (value if issubclass(type(value), type) else type(value)).__mro__:
            if file := getattr(sys.modules.get(cls.__module__), "__file__", None):
                yield Path(file)
        if issubclass(type(value), BaseToolset | BasePlugin | Sampler) and not is_local_eval(value):
            inner = list(vars(value).values())
    for each in inner:
        yield from _files_defining(each, seen)


def _files_of_module(name: str, folders: Iterable[Path] | None = None) -> Iterator[Path]:
    """Yield the user's files that importing `name` runs. A relative one is in `folders`."""
    parts = name.split(".")
    if folders is None:
        try:
            spec = importlib.util.find_spec(parts.pop(0))  # A name with no dot imports nothing.
        except (ImportError, ValueError):
            return
        own = [Path(spec.origin)] if spec and spec.origin and spec.has_location else []
        yield from filter(_is_the_users, own)
        locations = (spec and spec.submodule_search_locations) or ()
        folders = filter(_is_the_users, map(Path, locations))
    for folder in folders:
        for depth in range(len(parts) + 1):
            path = folder.joinpath(*parts[:depth])
            files = [path / "__init__.py", *([path.with_name(f"{path.name}.py")] * bool(depth))]
            yield from filter(Path.is_file, files)


@functools.lru_cache(maxsize=4096)
def _is_the_users(path: Path) -> bool:
    is_installed = any(part.endswith("-packages") for part in path.parts)
    return not (is_installed or any(map(path.resolve().is_relative_to, _NOT_THE_USERS)))


@functools.lru_cache(maxsize=1024)
def _parsed(source: bytes) -> _Source:
    try:
        with warnings.catch_warnings(action="ignore"):  # Importing the file has given them.
            tree = ast.parse(source)
        nodes = list(ast.walk(tree))
        outline = _outline_of_module(tree, nodes)
    except (SyntaxError, ValueError, RecursionError):
        return _Source(digest(source.hex()), [])
    imports = []
    for node in nodes:
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            imports += [(node.level, prefix + alias.name) for alias in node.names]
        elif isinstance(node, ast.Call) and _name_of(node) in ("import_module", "__import__"):
            imports += [(0, str(a.value)) for a in node.args[:1] if isinstance(a, ast.Constant)]
    return _Source(digest(outline) if outline else "", imports)


def _outline_of_module(tree: ast.Module, nodes: list[ast.AST]) -> list[str]:
    """Leave out the order of the imports, and the constants that only set a job's limits."""
    aliases = (name for n in nodes if isinstance(n, ast.Import) for name in n.names)
    modules = {each.asname or each.name for each in aliases if each.name == "adk_runctx"}
    ours = {f"{module}.{name}" for module in modules for name in _FUNCTIONS_WITH_LIMITS}
    for node in (n for n in nodes if isinstance(n, ast.ImportFrom) and n.module == "adk_runctx"):
        ours |= {n.asname or n.name for n in node.names if n.name in _FUNCTIONS_WITH_LIMITS}
    calls = [n for n in nodes if isinstance(n, ast.Call)]
    calls = [n for n in calls if _name_of(n) in _CALLS_WITH_LIMITS or _full_name_of(n) in ours]
    dropped = [each for call in calls for each in call.keywords if each.arg not in _MAY_HOLD_CODE]
    in_limits = {node for keyword in dropped for node in ast.walk(keyword)}
    read = [n for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)]
    limits = {n.id for n in read if n in in_limits} - {n.id for n in read if n not in in_limits}
    for call in calls:
        call.keywords = [each for each in call.keywords if each not in dropped]
    imports, others = [], []
    for statement in tree.body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant()) if name in limits:
                pass
            case ast.Import(names=names) | ast.ImportFrom(names=names):
                source = [getattr(statement, field, None) for field in ("level", "module")]
                imports += [digest([source, each.name, each.asname]) for each in names]
            case _:
                others.append(digest(_outline(statement)))
    return [*sorted(imports), *others]


def _name_of(call: ast.Call) -> str | None:
    return getattr(call.func, "id", None) or getattr(call.func, "attr", None)


def _full_name_of(call: ast.Call) -> str:
    match call.func:
        case ast.Attribute(value=ast.Name(id=module), attr=name):
            return f"{module}.{name}"
    return getattr(call.func, "id", "")


def _outline(node: Any) -> object:
    """Return a syntax tree as JSON data, without the empty fields that a later Python may add."""
    match node:
        case ast.Expr(value=ast.Constant(value=str(docstring))):
            return docstring.split()
        case ast.Constant(value=value):
            return repr(value)
        case ast.AST():
            fields = {name: _outline(value) for name, value in ast.iter_fields(node) if value}
            return [type(node).__name__, fields]
    return list(map(_outline, node)) if isinstance(node, list) else node
