"""What a task inherits from the code that started it, in one context variable.

The library has two other context variables, in `_calls.call`. They cannot be fields here: they are
set between the steps of a generator, where a reset of this variable would undo them, or be undone.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from msgspec import Struct, structs

from .batch import Batch, CallListener
from .run import Run


class Inherited(Struct, frozen=True):
    """The values that a task inherits.

    A field whose class lives in a higher layer is typed as `object`, and that layer casts it.
    """

    root: object = None
    """The bound `RootBudget`."""
    run: Run | None = None
    """The governed run that the task works for."""
    listeners: tuple[CallListener, ...] = ()
    """All that observe the task's model calls, outermost first. Each enclosing `Batch` is one."""
    owning_batches: tuple[Batch, ...] = ()
    """The enclosing batches that may refuse the task's model calls. `RootBudget.bind` clears it."""
    outlives_run: bool = False
    """Whether this is a background task. A task declares that by binding a root inside its run."""
    invocation_id: str | None = None
    """Inside a tool, the id of the outermost ADK invocation. Its agents all share a last round."""
    retry_policy: object = None
    """In a job, its `RetryPolicy`."""
    host: object = None
    """In a job, the `SearchHost` of its search."""
    reason: object = None
    """In a sampler call of a job's search, the `EvaluationReason` for that call."""
    case: object = None
    """While a job runs a case, the `CaseScope` of that attempt."""
    batch_key: str | None = None
    """While a job runs a case, what identifies its candidate and its example set."""
    step_log: object = None
    """While a job runs a case, the `StepLog` of that attempt."""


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
    """Change fields of `Inherited` for the rest of this task. The change is never undone."""
    _inherited.set(structs.replace(inherited(), **changes))
