"""`OptimizationRunContext`: checks and normalizes what users pass, and hands it to a `Run`."""

import inspect
from collections.abc import Iterable
from typing import Any

from msgspec import structs

from .._core import arguments, endings
from .._core.errors import RunContextMisuseError, UnsupportedOptimizationContextError
from .._core.handles import ModelCallHandle
from .._core.normalize import Vocabulary, cancel_reason, identifier, model_name, stage_name
from .._core.observer_events import Observer
from .._core.outcome import Outcome
from .._core.usage import NO_USAGE, read_usage
from .._core.values import (
    CallStatus,
    OptimizationBudgets,
    OptimizationRunSnapshot,
    OptimizerCapabilities,
)
from .observers import checked_observers
from .run import Run

_COMPLETED = CallStatus.COMPLETED  # An enum lookup is slow enough to show on every call.


class OptimizationRunContext:
    """The ledger, limits and cancellation of one optimization run.

    Every method is synchronous and thread-safe.

    Args:
        budgets: Limits on the optimizer's own model calls. With `None` there are none.
        timeout: How many seconds after the run starts a cancel is requested.
        cancel_grace: How many seconds the work in flight may go on after any cancel. With `None`
            it may finish.
        observers: Callables that hear of the run's start, its calls, its batches and its end.
    """

    def __init__(
        self,
        budgets: OptimizationBudgets | None = None,
        *,
        timeout: float | None = None,
        cancel_grace: float | None = None,
        observers: Iterable[Observer] = (),
    ) -> None:
        if budgets is None:
            budgets = OptimizationBudgets()
        elif not isinstance(budgets, OptimizationBudgets):
            raise TypeError(f"budgets must be OptimizationBudgets; got {type(budgets).__name__}")
        self._run = Run(
            budgets,
            arguments.seconds("timeout", timeout),
            arguments.seconds("cancel_grace", cancel_grace),
            checked_observers(observers),
        )
        self._stages = Vocabulary(stage_name)
        self._models = Vocabulary(model_name)
        self._finish_reasons = Vocabulary(identifier)

    # For callers

    def snapshot(self) -> OptimizationRunSnapshot:
        """Return the ledger as it stands."""
        return self._run.snapshot()

    def request_cancel(self, reason: str = "requested", *, grace: float | None = None) -> None:
        """Ask the run to stop. Safe from any thread and from a signal handler.

        The first reason is kept. Of all graces given, here or as `cancel_grace`, the one that
        runs out first holds. Once the run is over this does nothing.
        """
        self._run.request_cancel(cancel_reason(reason), arguments.seconds("grace", grace))

    @property
    def cancel_requested(self) -> bool:
        """Whether a cancel was requested before the run was over."""
        return self._run.cancel_requested

    # For optimizer authors

    def attach(self, owner: object = None) -> None:
        """Claim this context for one run, and start its timeout. Call it in the event loop."""
        self._run.attach(owner)

    def raise_if_stopped(self) -> None:
        """Raise the stop error if the run has ended badly or a cancel is pending."""
        self._run.raise_if_stopped()

    def begin_model_call(self, stage: str, requested_model: str | None = None) -> ModelCallHandle:
        """Admit one model call, or raise the stop error."""
        try:
            stage, model = self._stages[stage], self._models[requested_model]
        except Exception:  # A value that cannot be hashed cannot be looked up.
            stage, model = stage_name(stage), model_name(requested_model)
        return self._run.begin_call(stage, model)

    def end_model_call(
        self,
        handle: ModelCallHandle,
        *,
        usage_metadata: object = None,
        returned_model_version: object = None,
        finish_reason: object = None,
        error_code: object = None,
        error_type: object = None,
        cancelled: bool = False,
    ) -> None:
        """Settle a call with what the provider sent, then raise the stop error if there is one.

        An `error_code` or `error_type` makes it a provider error. With `cancelled=True` no stop
        error is raised, so that the caller's own cancellation can go on. After a cancel or an
        `error_type`, the stream did not reach its end, so its usage counts as a lower bound.
        """
        if type(handle) is not ModelCallHandle:
            raise _invalid_handle_error(handle)
        try:
            version = self._models[returned_model_version]
            finish = self._finish_reasons[finish_reason]
        except Exception:
            version, finish = model_name(returned_model_version), identifier(finish_reason)
        outcome = Outcome(_COMPLETED, read_usage(usage_metadata), version, finish)
        if cancelled or error_code is not None or error_type is not None:
            outcome = _with_error_or_cancel(outcome, error_code, error_type, cancelled)
        self._run.end_call(handle, outcome)

    def abort_model_call(self, handle: ModelCallHandle, *, error_type: object = None) -> None:
        """Settle a call that failed on our side, fail the run, and raise the stop error."""
        if type(handle) is not ModelCallHandle:
            raise _invalid_handle_error(handle)
        self._run.end_call(handle, Outcome(CallStatus.ABORTED, error_type=identifier(error_type)))

    def finalize_success(self) -> None:
        """End the run as completed, or raise the ending that it has instead."""
        self._run.seal_or_raise()

    def finalize_cancelled(self, reason: str) -> None:
        """End the run as cancelled, unless it has an ending already. Raises no stop error."""
        self._run.seal_as_cancelled(cancel_reason(reason))

    def finalize_failed(self, *, error_type: object = None) -> None:
        """End the run as failed, unless it has an ending or a cancel. Raises no stop error."""
        self._run.seal(endings.failed(identifier(error_type)))


def run_of(context: object) -> Run:
    """Return the internal `Run` of a context that a user passed as `run_context`."""
    if not isinstance(context, OptimizationRunContext):
        raise TypeError(
            f"run_context must be an OptimizationRunContext; got {type(context).__name__}"
        )
    return context._run


def phase_of(context: OptimizationRunContext, *, keeps_the_ledger: bool) -> OptimizationRunContext:
    """Return a new context for one phase of `context`'s run. See `Run.adopt_phase`."""
    outer = run_of(context)
    phase = OptimizationRunContext(outer.budgets, cancel_grace=outer.cancel_grace)
    outer.adopt_phase(run_of(phase), keeps_the_ledger=keeps_the_ledger)
    return phase


def _with_error_or_cancel(
    outcome: Outcome, error_code: object, error_type: object, cancelled: bool
) -> Outcome:
    """Return `outcome` changed to describe a call that failed or was cancelled."""
    code, kind = identifier(error_code), identifier(error_type)
    status = CallStatus.PROVIDER_ERROR if code or kind else CallStatus.COMPLETED
    return structs.replace(
        outcome,
        status=CallStatus.CANCELLED if cancelled else status,
        error_code=code,
        error_type=kind,
        usage_is_lower_bound=bool(cancelled or kind) and outcome.usage is not NO_USAGE,
    )


def _invalid_handle_error(value: object) -> RunContextMisuseError:
    return RunContextMisuseError(f"expected a ModelCallHandle; got {type(value).__name__}")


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
    limits_tokens = capabilities.reported_token_limit_enforced
    can_cancel = capabilities.cooperative_cancellation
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
