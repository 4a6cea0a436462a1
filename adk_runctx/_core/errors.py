"""The library's exceptions: a run's stop errors, a root's refusal, and a caller's mistakes."""

import pickle
from collections.abc import Iterator
from typing import Any

from .masking import mask
from .values import OptimizationRunSnapshot, RootUsage


class OptimizationStopped(Exception):
    """A governed run ended in some way other than success.

    Attributes:
        snapshot: The run's final ledger.
        partial_result: The best result so far, in the type that the run would have returned.
    """

    def __init__(
        self, message: str, snapshot: OptimizationRunSnapshot, partial_result: Any = None
    ) -> None:
        super().__init__(message)
        self.snapshot = snapshot
        self.partial_result = partial_result

    def __reduce__(self) -> tuple[Any, ...]:
        state = dict(vars(self))
        try:
            pickle.dumps(self.partial_result)
        except Exception:
            # An agent may hold a lambda or a live client. The error must still be picklable.
            note = "partial_result was left out of this copy: it cannot be pickled"
            state.update(partial_result=None, __notes__=[*state.get("__notes__", ()), note])
        return type(self), (str(self), self.snapshot), state


class OptimizationBudgetExceeded(OptimizationStopped):
    """A limit ended the run. `snapshot.exceeded_limit` names it."""


class OptimizationCancelledError(OptimizationStopped):
    """A cancel request, the timeout or GEPA's stop file ended the run."""


class OptimizationProviderError(OptimizationStopped):
    """One of the optimizer's own model calls raised, or answered with an error code."""

    @property
    def error_code(self) -> str | None:
        return self.snapshot.terminal_error_code


class OptimizationFailedError(OptimizationStopped):
    """Something other than the optimizer's model failed. `__cause__` is the original error."""


class RunContextMisuseError(RuntimeError):
    """A run context was used against its rules."""


class ContextAlreadyAttachedError(RunContextMisuseError):
    """A run context was used for a second run. Each serves only one."""


class UnsupportedOptimizationContextError(RunContextMisuseError):
    """The optimizer cannot honour the run context. The context is still unused."""


class RootBudgetExceeded(Exception):
    """A root budget refused a model call. No request was sent.

    `root_name` and `usage` are those of the root that refused, which may be an ancestor of the
    bound one. `exceeded_limit` is `"max_model_calls"` or `"max_total_tokens"`.
    """

    def __init__(
        self,
        message: str,
        usage: RootUsage,
        *,
        root_name: str | None = None,
        exceeded_limit: str | None = None,
    ) -> None:
        super().__init__(message)
        self.usage = usage
        self.root_name = root_name
        self.exceeded_limit = exceeded_limit

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.usage), vars(self)


class _Masked(Exception):
    """An error of ours whose message may repeat another's, such as a Redis client's."""

    def __str__(self) -> str:
        return mask(super().__str__())


class BadInput(_Masked, ValueError):
    """A job or the command cannot start. Nothing has been spent."""


class SafeToQuoteError(_Masked):
    """The base of errors whose message this library wrote, so that a stop error may repeat it.

    Any other exception's message could quote a prompt.
    """


class RootStoreError(SafeToQuoteError):
    """A root budget's store failed, so spending cannot be counted."""


def causes(error: BaseException) -> Iterator[BaseException]:
    """Yield `error`, and every error that it wraps as a `__cause__` or in an exception group."""
    seen: set[int] = set()
    pending = [error]
    while pending:
        current = pending.pop()
        if id(current) in seen:
            continue
        seen.add(id(current))
        yield current
        if current.__cause__ is not None:
            pending.append(current.__cause__)
        if isinstance(current, BaseExceptionGroup):
            pending.extend(reversed(current.exceptions))


def refusal_in(error: BaseException) -> RootBudgetExceeded | None:
    """Find a root's refusal, which ADK or a task group may have wrapped."""
    return next((each for each in causes(error) if isinstance(each, RootBudgetExceeded)), None)


def is_raised_by_this_library(error: BaseException) -> bool:
    """Whether the error is ours, such as a budget's refusal, and not the provider's."""
    return refusal_in(error) is not None or isinstance(error, SafeToQuoteError)
