"""What a task inherits from the code that started it, in one context variable.

The library has two others, in `_calls.call`. They are set between the steps of a generator,
where a reset of this one would undo them, or be undone.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from msgspec import Struct, structs

from .batch import Batch
from .run import Run


class Inherited(Struct, frozen=True):
    """A field whose class lives in a higher layer is an `object`. That layer has its reader."""

    root: object = None
    """The bound `RootBudget`."""
    run: Run | None = None
    """The governed run that the task works for."""
    batches: tuple[Batch, ...] = ()
    """The sampler calls around the task, outermost first. They hear of its refused calls."""
    owning_batches: tuple[Batch, ...] = ()
    """Those whose discarding refuses this task's model calls. `RootBudget.bind` empties it."""
    outlives_run: bool = False
    """Whether it is a background task, which says so by binding a root inside its run."""
    invocation_id: str | None = None
    """Inside a tool, the outermost ADK invocation, whose last round the tool's agents share."""
    retry_policy: object = None
    """In a job, its `RetryPolicy`."""
    host: object = None
    """In a job, the `SearchHost` of its search."""
    reason: object = None
    """Around a sampler call of that search, its `EvaluationReason`."""


_inherited = ContextVar("adk_runctx.inherited", default=Inherited())  # noqa: B039 - it is frozen
inherited = _inherited.get


@contextmanager
def inheriting(**changes: object) -> Iterator[None]:
    """Change fields of `Inherited` in this block, and in the tasks that start from it."""
    token = _inherited.set(structs.replace(inherited(), **changes))
    try:
        yield
    finally:
        _inherited.reset(token)


def inherit_from_now_on(**changes: object) -> None:
    """Like `inheriting`, for the rest of a task whose variables end with it."""
    _inherited.set(structs.replace(inherited(), **changes))
