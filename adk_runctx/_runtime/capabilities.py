"""Running any optimizer, whether or not it knows about run contexts."""

from __future__ import annotations

import inspect
from typing import Any

from .._core.errors import UnsupportedOptimizationContextError
from .._core.values import OptimizerCapabilities
from .context import OptimizationRunContext, run_of
from .run import Run


def capabilities_of(optimizer: object) -> OptimizerCapabilities:
    """Return what the optimizer declares, or all-false if it declares nothing."""
    declared = getattr(optimizer, "capabilities", None)
    return declared if isinstance(declared, OptimizerCapabilities) else OptimizerCapabilities()


async def run_optimizer(
    optimizer: Any,
    initial_agent: Any,
    sampler: Any,
    *,
    run_context: OptimizationRunContext | None = None,
) -> Any:
    """Call any optimizer's `optimize` on `initial_agent` and `sampler`.

    If its `capabilities` say that it would not honour `run_context`, this raises
    `UnsupportedOptimizationContextError` before anything is spent.
    """
    if run_context is None:
        return await optimizer.optimize(initial_agent, sampler)
    require_support(optimizer, run_of(run_context))
    return await optimizer.optimize(initial_agent, sampler, run_context=run_context)


def require_support(optimizer: object, run: Run) -> None:
    """Raise `UnsupportedOptimizationContextError` if the optimizer would ignore a run's limit."""
    if reason := _why_unsupported(optimizer, run):
        raise UnsupportedOptimizationContextError(
            f"{type(optimizer).__name__} {reason}. To limit any optimizer's evaluations, "
            "bind a RootBudget and pass it a metered_sampler"
        )


def _why_unsupported(optimizer: Any, run: Run) -> str | None:
    """Say what the optimizer lacks for this run, or return `None` if it lacks nothing."""
    capabilities = capabilities_of(optimizer)
    if not capabilities.accepts_run_context or not _accepts_run_context(optimizer):
        return "does not accept a run context"
    budgets = run.budgets
    limits_tokens, can_cancel = (
        capabilities.reported_token_limit_enforced,
        capabilities.cooperative_cancellation,
    )
    settings = (
        ("max_model_calls", budgets.max_model_calls, capabilities.logical_call_limit_enforced),
        ("max_provider_reported_tokens", budgets.max_provider_reported_tokens, limits_tokens),
        ("require_verified_usage", budgets.require_verified_usage or None, limits_tokens),
        ("timeout", run.timeout, can_cancel),
        ("cancel_grace", run.cancel_grace, can_cancel),
    )
    ignored = [name for name, value, enforced in settings if value is not None and not enforced]
    return f"does not enforce {', '.join(ignored)}" if ignored else None


def _accepts_run_context(optimizer: Any) -> bool:
    """Whether `optimize` really takes `run_context`.

    A subclass can inherit `capabilities` and still override `optimize` without that parameter.
    """
    try:
        inspect.signature(optimizer.optimize).bind_partial(run_context=None)
    except TypeError:
        return False
    return True
