"""Connects each model call to the listeners and the sampler calls (batches) that enclose it.

Samplers swallow errors and score the example as 0, so a budget's refusal cannot travel as an
exception alone. The refusal is also recorded on each enclosing `Batch`, and `sampler_call` raises
it when the sampler returns. A batch with such a record is *discarded*: its scores will not be used,
so its further model calls are refused too. So are the calls of tasks that outlive an interrupted
batch.
"""

import copy
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from .._core.outcome import Outcome
from .batch import Batch, CallListener
from .inherited import inherited, inheriting

B = TypeVar("B", bound=Batch)
L = TypeVar("L", bound=CallListener)


@contextmanager
def listening(listener: L) -> Iterator[L]:
    """Report to `listener` the model calls of this block, and of the tasks that it starts."""
    with inheriting(listeners=(*inherited().listeners, listener)):
        yield listener


@contextmanager
def sampler_call(batch: B) -> Iterator[B]:
    """Enclose one sampler call, and raise any refusal or store failure that happened in it."""
    with listening(batch), inheriting(owning_batches=(*inherited().owning_batches, batch)):
        try:
            yield batch
        except BaseException as error:
            batch.is_interrupted = True
            # After a refusal, another error is most likely its consequence. Raise the refusal.
            if batch.discarded_for is None or not isinstance(error, Exception):
                raise
    if batch.discarded_for is not None:
        raise batch.discarded_for


def report_call_started() -> None:
    """Tell the enclosing listeners that a metered model call has started."""
    for listener in inherited().listeners:
        listener.saw_a_call = True


def report_call_ended(stage: str, model: str | None, outcome: Outcome) -> None:
    """Tell the enclosing listeners how a model call ended."""
    for listener in inherited().listeners:
        listener.record_call(stage, model, outcome)


@contextmanager
def internal_wait() -> Iterator[None]:
    """Tell the enclosing listeners that the delay is this library's, not the model's or agent's."""
    listeners = inherited().listeners
    for listener in listeners:
        listener.wait_began()
    try:
        yield
    finally:
        for listener in listeners:
            listener.wait_ended()


def discard_batches(error: Exception, root_keys: Collection[Hashable]) -> None:
    """Discard the enclosing batches, because of an error that these root budgets caused.

    A batch under other roots is spared: whoever bound an inner root handles its refusals.
    """
    for batch in (each for each in inherited().listeners if isinstance(each, Batch)):
        if not batch.root_keys or not batch.root_keys.isdisjoint(root_keys):
            batch.discard(error)


def is_batch_discarded() -> bool:
    """Whether a batch would refuse a model call from this task."""
    return any(batch.refusal() for batch in inherited().owning_batches)


def refuse_if_batch_discarded() -> None:
    """Refuse a model call whose sampler call will never be scored."""
    batches = inherited().owning_batches
    for depth, batch in enumerate(batches):
        if refusal := batch.refusal():
            for affected in batches[depth:]:  # The batches nested inside it lose this call too.
                affected.discard(refusal)
            raise copy.copy(refusal)
