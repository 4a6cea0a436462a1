"""Ties model calls to the sampler call that they were made for.

Samplers swallow errors and score the example as 0. A refusal therefore cannot travel as an
exception alone: it is also noted here, and raised when the sampler returns.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class BatchAbandoned(RuntimeError):
    """Refuses a model call from a task that outlived its interrupted sampler call."""


class Batch:
    def __init__(self, root: object) -> None:
        self.root = root
        self.saw_a_call = False
        self.fault: Exception | None = None
        self.abandoned = False


# The sampler calls that hear of a refusal, and those whose interruption refuses later calls.
# They differ in a background job, which binds the root itself and is cancelled by no one else.
_listeners: ContextVar[tuple[Batch, ...]] = ContextVar("adk_runctx.listeners", default=())
_owners: ContextVar[tuple[Batch, ...]] = ContextVar("adk_runctx.owners", default=())


@contextmanager
def sampler_call(root: object) -> Iterator[Batch]:
    """Enclose one sampler call, and raise any refusal or store failure that happened in it."""
    batch = Batch(root)
    listeners = _listeners.set((*_listeners.get(), batch))
    owners = _owners.set((*_owners.get(), batch))
    try:
        yield batch
    except BaseException as error:
        batch.abandoned = True
        # After a refusal, another error is most likely the sampler tripping over it.
        if batch.fault is None or not isinstance(error, Exception):
            raise
    finally:
        _owners.reset(owners)
        _listeners.reset(listeners)
    if batch.fault is not None:
        raise batch.fault


@contextmanager
def detached() -> Iterator[None]:
    """Let calls in this block go on when the enclosing sampler call is interrupted."""
    token = _owners.set(())
    try:
        yield
    finally:
        _owners.reset(token)


def note(fault: Exception, root: object) -> None:
    """Spoil the enclosing sampler calls, unless they run under another root than this one."""
    for batch in _listeners.get():
        if batch.root is None or batch.root is root:
            batch.fault = batch.fault or fault


def raise_if_pointless() -> None:
    """Refuse a model call whose sampler call will never be scored."""
    for batch in _listeners.get():
        batch.saw_a_call = True
    for batch in _owners.get():
        if batch.fault is not None:
            raise copy.copy(batch.fault)
        if batch.abandoned:
            raise BatchAbandoned("the sampler call that this model call was for was interrupted")
