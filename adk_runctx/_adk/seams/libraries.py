"""Keeps ADK's metric registry from importing the libraries that only some metrics use.

The registry imports every evaluator. Two of their modules import Vertex AI, pandas and ROUGE,
which takes longer than all the rest of a start, although only their functions use them. So we run
those two modules ourselves, unchanged, and give them stand-ins that import a library on first use.

The stand-ins live in those modules' globals alone. `sys.modules` gets the finished modules and
nothing else, so other code, on any thread, imports the real libraries as it always does.
"""

import builtins
import importlib.util
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from .lookup import adk_module

_MODULES = ("vertex_ai_eval_facade", "final_response_match_v1")
HOSTED_LIBRARIES = ("pandas", "agentplatform", "vertexai")
ROUGE_LIBRARIES = ("rouge_score.rouge_scorer",)


def defer_metric_libraries() -> None:
    """Call this before ADK's metric registry is imported. After that it does nothing."""
    package = adk_module("evaluation")
    for short_name in _MODULES:
        name = f"{package.__name__}.{short_name}"
        spec = None if name in sys.modules else importlib.util.find_spec(name)
        if spec is None or spec.loader is None:
            continue
        module = importlib.util.module_from_spec(spec)
        own_builtins = vars(builtins) | {"__import__": _import_libraries_on_first_use}
        vars(module)["__builtins__"] = own_builtins
        spec.loader.exec_module(module)
        own_builtins["__import__"] = builtins.__import__
        if sys.modules.setdefault(name, module) is module:  # Another thread may have been first.
            setattr(package, short_name, module)


def _import_libraries_on_first_use(
    name: str, globals_: Any, locals_: Any, members: Sequence[str] | None, level: int
) -> object:
    """Take the place of `__import__`. ADK imports all but pandas through its `dependencies`."""
    load = partial(builtins.__import__, name, globals_, locals_, members or (), level)
    if name.partition(".")[0] not in ("pandas", "dependencies"):
        return load()
    if not members:
        return _StandIn(load)

    def stand_in(member: str) -> _StandIn:
        return _StandIn(lambda: getattr(load(), member))

    return SimpleNamespace(**{member: stand_in(member) for member in members})


class _StandIn:
    """Has the attributes of the module that `load` returns."""

    def __init__(self, load: Callable[[], object]) -> None:
        self._load = load

    def __getattr__(self, name: str) -> Any:
        return getattr(super().__getattribute__("_load")(), name)
