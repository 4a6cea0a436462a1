"""Call limits, a usage ledger and clean cancellation for Google ADK's agent optimizers."""

from __future__ import annotations

import importlib as _importlib
import typing as _typing

from ._accounting.capabilities import capabilities_of, run_optimizer
from ._accounting.context import OptimizationRunContext
from ._accounting.errors import (
    ContextAlreadyAttachedError,
    OptimizationBudgetExceeded,
    OptimizationCancelledError,
    OptimizationFailedError,
    OptimizationProviderError,
    OptimizationStopped,
    RootBudgetExceeded,
    RootStoreError,
    RunContextMisuseError,
    UnsupportedOptimizationContextError,
)
from ._accounting.handles import ModelCallHandle
from ._accounting.records import BatchScored, CallSettled, CallStarted, RunEnded, RunStarted
from ._accounting.root import RootBudget, current_root
from ._accounting.values import (
    BoundedCallResult,
    CallStatus,
    ModelCallEvent,
    OptimizationBudgets,
    OptimizationRunSnapshot,
    OptimizerCapabilities,
    RootUsage,
    RunStatus,
    StageUsage,
    TokenBudgetStatus,
    TokenUsage,
    UsageCoverage,
)

# Importing ADK takes seconds, so the names that need it load on first use.
_NEEDS_ADK = {
    "GEPARootAgentOptimizer": "optimizers",
    "GEPARootAgentPromptOptimizer": "optimizers",
    "GovernedRun": "governing",
    "RootBudgetPlugin": "plugin",
    "SimplePromptOptimizer": "optimizers",
    "bounded_call": "bounded",
    "govern": "governing",
    "metered_model": "models",
    "metered_sampler": "samplers",
}

if _typing.TYPE_CHECKING:
    from ._adk.bounded import bounded_call
    from ._adk.governing import GovernedRun, govern
    from ._adk.models import metered_model
    from ._adk.optimizers import (
        GEPARootAgentOptimizer,
        GEPARootAgentPromptOptimizer,
        SimplePromptOptimizer,
    )
    from ._adk.plugin import RootBudgetPlugin
    from ._adk.samplers import metered_sampler
else:

    def __getattr__(name: str) -> object:
        if name not in _NEEDS_ADK:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _importlib.import_module(f"._adk.{_NEEDS_ADK[name]}", __name__)
        value = globals()[name] = getattr(module, name)
        return value


def __dir__() -> list[str]:
    return list(__all__)


__all__ = [
    "BatchScored",
    "BoundedCallResult",
    "CallSettled",
    "CallStarted",
    "CallStatus",
    "ContextAlreadyAttachedError",
    "GEPARootAgentOptimizer",
    "GEPARootAgentPromptOptimizer",
    "GovernedRun",
    "ModelCallEvent",
    "ModelCallHandle",
    "OptimizationBudgetExceeded",
    "OptimizationBudgets",
    "OptimizationCancelledError",
    "OptimizationFailedError",
    "OptimizationProviderError",
    "OptimizationRunContext",
    "OptimizationRunSnapshot",
    "OptimizationStopped",
    "OptimizerCapabilities",
    "RootBudget",
    "RootBudgetExceeded",
    "RootBudgetPlugin",
    "RootStoreError",
    "RootUsage",
    "RunContextMisuseError",
    "RunEnded",
    "RunStarted",
    "RunStatus",
    "SimplePromptOptimizer",
    "StageUsage",
    "TokenBudgetStatus",
    "TokenUsage",
    "UnsupportedOptimizationContextError",
    "UsageCoverage",
    "bounded_call",
    "capabilities_of",
    "current_root",
    "govern",
    "metered_model",
    "metered_sampler",
    "run_optimizer",
]

# Pickles and tracebacks name a class by its module. The private layout must stay free to change.
for _name in __all__:
    if isinstance(globals().get(_name), type):
        globals()[_name].__module__ = __name__
del _name
