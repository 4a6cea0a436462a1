"""Finds the user's own metrics, and checks that they can be called."""

import functools
import inspect
import runpy
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .._adk.evaluation.own_metrics import ARGUMENTS, FunctionMetric
from .._core.errors import BadInput
from .files import suggestion


class InAFile(NamedTuple):
    """A function that is yet to be imported."""

    file: Path
    name: str


Function = Callable[..., Any] | InAFile


def function_meant_by(metric: object, folder: Path) -> Function | None:
    """Return a function as it is, or find the file of `FILE.py:FUNCTION` from `folder`."""
    if callable(metric):
        return metric
    if not isinstance(metric, str):
        raise BadInput(f"a metric is a name or a function, and not {metric!r}")
    file, _, name = (f"{metric}:" if metric.endswith(".py") else metric).rpartition(":")
    if not file.endswith(".py"):
        return None
    if not name:
        raise BadInput(f"metric {metric!r} names no function: write {file}:FUNCTION")
    if not (path := folder / Path(file).expanduser()).is_file():
        raise BadInput(f"metric {metric!r}: there is no file {path}")
    return InAFile(path.resolve(), name)


def name_of(function: Function) -> str:
    if isinstance(function, InAFile):
        return function.name
    inner = function.func if isinstance(function, functools.partial) else function
    return getattr(inner, "__name__", type(inner).__name__).strip("<>")


def evaluators_for(
    functions: Mapping[str, Function], agent_dir: Path, package_name: str
) -> dict[str, type[FunctionMetric]]:
    """Load the agent first, since a function's file may import from its package."""
    names_in = functools.cache(lambda file: _run(file, agent_dir, package_name))

    def imported(function: Function) -> Any:
        if not isinstance(function, InAFile):
            return function
        file, name = function
        if not callable(found := names_in(file).get(name)):
            defined = [key for key, each in names_in(file).items() if inspect.isfunction(each)]
            raise BadInput(f"{file} has no function {name!r}; {suggestion(name, defined)}")
        return found

    return {name: _evaluator_for(name, imported(each)) for name, each in functions.items()}


def _run(file: Path, agent_dir: Path, package_name: str) -> dict[str, Any]:
    """Run a file anew, and return its names. It may import the files beside it."""
    module = f"adk_runctx_metrics_{file.stem}"
    if package_name and file.is_relative_to(agent_dir):
        module = ".".join([package_name, *file.relative_to(agent_dir).with_suffix("").parts])
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    try:
        return runpy.run_path(str(file), run_name=module)
    except (Exception, SystemExit) as error:
        raise BadInput(f"cannot import {file}: {type(error).__name__}: {error}") from error


def _evaluator_for(name: str, function: Callable[..., Any]) -> type[FunctionMetric]:
    parameters = inspect.signature(function).parameters.values()
    bound = function.keywords if isinstance(function, functools.partial) else ()
    named = [each for each in parameters if each.kind != each.VAR_KEYWORD]
    for each in named:
        is_by_name = each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        if not (is_by_name and each.name in (*ARGUMENTS, *bound)):
            raise BadInput(
                f"the metric {name!r} cannot be given {each.name!r}. A function may take any of "
                f"these by name: {', '.join(ARGUMENTS)}"
            )
    taken = [each.name for each in named] if len(named) == len(parameters) else ARGUMENTS
    arguments = [each for each in taken if each not in bound]
    members = {"function": staticmethod(function), "arguments": arguments}
    return type(name, (FunctionMetric,), members)
