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
    if shortfall := _shortfall(optimizer, run):
        raise UnsupportedOptimizationContextError(
            f"{type(optimizer).__name__} {shortfall}. To limit any optimizer's evaluations, "
            "bind a RootBudget and pass it a metered_sampler"
        )


def _shortfall(optimizer: Any, run: Run) -> str | None:
    can = capabilities_of(optimizer)
    if not can.accepts_run_context or not _takes_context(optimizer):
        return "does not accept a run context"
    budgets = run.budgets
    tokens, cancels = can.reported_token_limit_enforced, can.cooperative_cancellation
    wanted = (
        ("max_model_calls", budgets.max_model_calls, can.logical_call_limit_enforced),
        ("max_provider_reported_tokens", budgets.max_provider_reported_tokens, tokens),
        ("require_verified_usage", budgets.require_verified_usage or None, tokens),
        ("timeout", run.timeout, cancels),
        ("cancel_grace", run.cancel_grace, cancels),
    )
    ignored = [name for name, value, enforced in wanted if value is not None and not enforced]
    return f"does not enforce {', '.join(ignored)}" if ignored else None


def _takes_context(optimizer: Any) -> bool:
    """A subclass can inherit the declaration and still override `optimize` in the old form."""
    try:
        inspect.signature(optimizer.optimize).bind_partial(run_context=None)
    except TypeError:
        return False
    return True
