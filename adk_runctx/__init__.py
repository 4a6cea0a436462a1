"""Google ADK's agent optimizers as jobs with a budget, a receipt and a way to resume."""

import importlib as _importlib
import typing as _typing

from ._budgets.root import RootBudget, current_root
from ._core.errors import (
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
from ._core.handles import ModelCallHandle
from ._core.observer_events import (
    BatchScored,
    CallSettled,
    CallStarted,
    JobProgress,
    RunEnded,
    RunStarted,
)
from ._core.rewrite_rules import RewriteRules
from ._core.values import (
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
from ._record.gain import Gain
from ._record.receipt import Estimate, Receipt
from ._runtime.context import OptimizationRunContext, capabilities_of, run_optimizer

# Importing ADK takes seconds, so the names that need it load on first use.
_NEEDS_ADK = {
    "Comparison": "_job.comparison",
    "ComparisonResult": "_job.results",
    "EvaluationResult": "_job.results",
    "GEPARootAgentOptimizer": "_adk.optimizers.built_in",
    "GEPARootAgentPromptOptimizer": "_adk.optimizers.built_in",
    "GovernedRun": "_adk.optimizers.governing",
    "Job": "_job.job",
    "JobResult": "_job.results",
    "Project": "_cases.loading",
    "RootBudgetPlugin": "_adk.metering.plugin",
    "SimplePromptOptimizer": "_adk.optimizers.built_in",
    "bounded_call": "_adk.metering.bounded",
    "compare": "_api.functions",
    "evaluate": "_api.functions",
    "govern": "_adk.optimizers.governing",
    "load_project": "_cases.loading",
    "metered_model": "_adk.metering.models",
    "metered_sampler": "_adk.metering.samplers",
    "optimize": "_api.functions",
    "with_prompts": "_job.prompt_files",
}

if _typing.TYPE_CHECKING:
    from ._adk.metering.bounded import bounded_call
    from ._adk.metering.models import metered_model
    from ._adk.metering.plugin import RootBudgetPlugin
    from ._adk.metering.samplers import metered_sampler
    from ._adk.optimizers.built_in import (
        GEPARootAgentOptimizer,
        GEPARootAgentPromptOptimizer,
        SimplePromptOptimizer,
    )
    from ._adk.optimizers.governing import GovernedRun, govern
    from ._api.functions import compare, evaluate, optimize
    from ._cases.loading import Project, load_project
    from ._job.comparison import Comparison
    from ._job.job import Job
    from ._job.prompt_files import with_prompts
    from ._job.results import ComparisonResult, EvaluationResult, JobResult
else:

    def __getattr__(name: str) -> object:
        if name not in _NEEDS_ADK:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _importlib.import_module(f".{_NEEDS_ADK[name]}", __name__)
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
    "Comparison",
    "ComparisonResult",
    "ContextAlreadyAttachedError",
    "Estimate",
    "EvaluationResult",
    "GEPARootAgentOptimizer",
    "GEPARootAgentPromptOptimizer",
    "Gain",
    "GovernedRun",
    "Job",
    "JobProgress",
    "JobResult",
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
    "Project",
    "Receipt",
    "RewriteRules",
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
    "compare",
    "current_root",
    "evaluate",
    "govern",
    "load_project",
    "metered_model",
    "metered_sampler",
    "optimize",
    "run_optimizer",
    "with_prompts",
]

# Pickles and tracebacks name a class by its module. The private layout must stay free to change.
# This reaches only the classes that are loaded by now. `_job.results` does it for its own.
for _name in __all__:
    if isinstance(globals().get(_name), type):
        globals()[_name].__module__ = __name__
del _name
