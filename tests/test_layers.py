"""Imports point one way, and ADK's private names stay in one module."""

import ast
import sys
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
    ({"_budgets"}, set()),
    ({"_calls"}, set()),
    ({"_adk", "testing"}, {"google", "gepa", "pydantic"}),
    ({"redis", "otel"}, {"redis", "opentelemetry"}),
    ({"_cli", "__main__"}, {"click", "rich", "dotenv"}),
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
        if top == "google" and path.name != "seams.py":
            assert "._" not in name


def test_only_the_seams_touch_a_private_attribute_that_we_did_not_define():
    defined, used = set(), set()
    for path in MODULES:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if path.name == "seams.py":
                break
            if isinstance(node, ast.Attribute):
                (defined if isinstance(node.ctx, ast.Store) else used).add(node.attr)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                defined.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined.add(node.id)
    foreign = {name for name in used - defined if name.startswith("_") and not name.endswith("__")}
    assert foreign == {"_exit", "_adk_runctx_overrides"}  # os._exit, and a slot of ours
