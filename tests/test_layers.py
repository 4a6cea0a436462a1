"""Imports point one way, and no module reaches into another."""

import ast
import graphlib
import re
import sys
import tomllib
from importlib.util import resolve_name
from pathlib import Path

import pytest

import adk_runctx

PACKAGE = Path(adk_runctx.__file__).parent
MODULES = [path for path in sorted(PACKAGE.rglob("*.py")) if path != PACKAGE / "__init__.py"]

# From the bottom up: each layer's modules, and the libraries that first appear in it.
LAYERS = [
    ({"_core"}, {"anyio", "msgspec"}),
    ({"_runtime"}, set()),
    ({"_budgets", "redis"}, {"redis"}),
    ({"_calls"}, set()),
    ({"_record"}, set()),
    ({"_folder"}, set()),
    ({"_report"}, {"jinja2"}),
    ({"_adk", "testing"}, {"google", "gepa", "pydantic"}),
    ({"otel"}, {"opentelemetry"}),
    ({"_cases"}, {"dotenv", "openpyxl"}),
    ({"_job", "_jobs"}, {"rich"}),
    ({"_api"}, set()),
    ({"_cli", "__main__"}, {"click"}),
]


def imports_of(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", MODULES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_a_module_imports_only_from_its_layer_and_below(path):
    own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    height = next(index for index, (modules, _) in enumerate(LAYERS) if own in modules)
    ours = {name for modules, _ in LAYERS[: height + 1] for name in modules}
    theirs = {name for _, libraries in LAYERS[: height + 1] for name in libraries}
    for name in imports_of(path):
        top, *rest = name.split(".")
        if top == "adk_runctx":
            assert rest[0] in ours, name
        else:
            assert top in theirs | sys.stdlib_module_names, name
        if top == "google" and path.parent.name != "seams":
            assert "._" not in name


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = [project["optional-dependencies"][name] for name in ("cli", "otel", "redis")]
    required = [each for group in (project["dependencies"], *extras) for each in group]
    declared = {re.match(r"[\w-]+", each)[0] for each in required}
    imported = {
        "-".join(name.split(".")[: 2 if name.startswith("google.") else 1])
        for path in PACKAGE.rglob("*.py")
        for name in imports_of(path)
    }
    renamed = {"dotenv": "python-dotenv", "opentelemetry": "opentelemetry-api"}
    libraries = imported - sys.stdlib_module_names - {"adk_runctx"}
    assert {renamed.get(name, name) for name in libraries} - declared == set()


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_own_object(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def foreign_private_names(source):
    """Private attributes that a module uses on objects, and that none of its classes defines."""
    nodes = list(ast.walk(ast.parse(source)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    members = [each for node in nodes if isinstance(node, ast.ClassDef) for each in node.body]
    defined = {
        a.attr for a in attributes if is_own_object(a.value) and isinstance(a.ctx, ast.Store)
    }
    defined |= {getattr(member, "name", None) for member in members}
    defined |= {member.target.id for member in members if isinstance(member, ast.AnnAssign)}
    used = {a.attr for a in attributes if not is_own_object(a.value)}
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if ast.unparse(call.func) in ("getattr", "setattr", "hasattr", "attribute"):
            used.add(str(getattr(call.args[1], "value", "")))
    used |= {name.name for node in nodes if isinstance(node, ast.ImportFrom) for name in node.names}
    return set(filter(is_private, used - defined))


def test_the_check_for_private_names_finds_each_kind():
    source = """
from other import _imported
class Ours:
    def __init__(self, peer, other):
        self._own = peer._own, other._read, getattr(other, "_fetched"), other._called()
"""
    assert foreign_private_names(source) == {"_imported", "_read", "_fetched", "_called"}


@pytest.mark.parametrize("path", MODULES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_no_module_but_the_seams_touches_the_private_names_of_another(path):
    # os._exit and a named tuple's _replace are public. The last is a slot of `deriving`.
    allowed = {"_exit", "_replace"} | (
        {"_adk_runctx_overrides"} if path.name == "deriving.py" else set()
    )
    assert path.parent.name == "seams" or foreign_private_names(path.read_bytes()) <= allowed


def test_the_core_has_no_clock_lock_log_or_file():
    imported = {name for path in (PACKAGE / "_core").glob("*.py") for name in imports_of(path)}
    tops = {name.partition(".")[0] for name in imported - {"os.environ"}}
    assert tops.isdisjoint({"time", "threading", "logging", "os", "pathlib", "asyncio"})


def test_imports_point_one_way_between_files_too():
    def name_of(path):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        return ".".join(parts).removesuffix(".__init__")

    names = set(map(name_of, MODULES))
    graph = {
        name_of(path): {n if n in names else n.rpartition(".")[0] for n in imports_of(path)} & names
        for path in MODULES
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) == names  # A cycle raises.
