"""Ties model calls to the sampler call, or batch, that they were made for.

Theory of operation. Samplers swallow errors and score the example as 0, so a budget's refusal
cannot travel as an exception alone. It is also noted on each enclosing batch, and `sampler_call`
raises it when the sampler returns. From then on the batch's scores will be discarded, so its
further model calls are refused too. So are those of tasks that outlive an interrupted batch.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from .._core.outcome import Outcome
from .batch import Batch
from .inherited import inherited, inheriting

B = TypeVar("B", bound=Batch)


@contextmanager
def sampler_call(batch: B) -> Iterator[B]:
    """Enclose one sampler call, and raise any refusal or store failure that happened in it."""
    outer = inherited()
    with inheriting(batches=(*outer.batches, batch), owning_batches=(*outer.owning_batches, batch)):
        try:
            yield batch
        except BaseException as error:
            batch.is_interrupted = True
            # After a refusal, another error is most likely the sampler tripping over it.
            if batch.fault is None or not isinstance(error, Exception):
                raise
    if batch.fault is not None:
        raise batch.fault


def report_call_started() -> None:
    """Tell the enclosing batches that metering reaches their model calls."""
    for batch in inherited().batches:
        batch.saw_a_call = True


def report_call_ended(stage: str, model: str | None, outcome: Outcome) -> None:
    """Tell the enclosing batches how one of their model calls ended."""
    for batch in inherited().batches:
        batch.record_call(stage, model, outcome)


@contextmanager
def internal_wait() -> Iterator[None]:
    """Tell the enclosing batches that this time is spent by us, and not by the model or agent."""
    batches = inherited().batches
    for batch in batches:
        batch.wait_began()
    try:
        yield
    finally:
        for batch in batches:
            batch.wait_ended()


def discard_batches(fault: Exception, root_keys: Collection[Hashable]) -> None:
    """Note a fault of these roots on the enclosing batches.

    A batch under other roots is spared: whoever bound an inner root handles its refusals.
    """
    for batch in inherited().batches:
        if not batch.root_keys or not batch.root_keys.isdisjoint(root_keys):
            batch.discard(fault)


def is_batch_discarded() -> bool:
    return any(batch.refusal() for batch in inherited().owning_batches)


def refuse_if_batch_discarded() -> None:
    """Refuse a model call whose sampler call will never be scored."""
    owners = inherited().owning_batches
    for place, batch in enumerate(owners):
        if refusal := batch.refusal():
            for spoiled in owners[place:]:  # The batches inside it lose this call too.
                spoiled.discard(refusal)
            raise copy.copy(refusal)
