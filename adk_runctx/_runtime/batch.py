"""One sampler call, as the model calls inside it see it. `sampler_calls` puts it around them."""

from __future__ import annotations

import copy
from collections.abc import Hashable

from .._core.outcome import Outcome


class BatchAbandoned(RuntimeError):
    """Refuses a model call whose answer nobody will use, as its batch or its run has stopped."""


class Batch:
    def __init__(self, root_keys: frozenset[Hashable]) -> None:
        self.root_keys = root_keys
        """The roots that the batch runs under: the bound one and its ancestors."""
        self.saw_a_call = False
        self.fault: Exception | None = None
        self.is_interrupted = False

    def discard(self, fault: Exception) -> None:
        self.fault = self.fault or fault

    def refusal(self) -> Exception | None:
        """Return what a further model call is refused with, if the scores will be discarded."""
        if self.fault is not None:
            return copy.copy(self.fault)
        if self.is_interrupted:
            return BatchAbandoned("the sampler call that this model call was for was interrupted")
        return None

    def record_call(self, stage: str, model: str | None, outcome: Outcome) -> None:
        """One of the batch's model calls has ended."""

    def wait_began(self) -> None:
        """One of the batch's model calls waits for a retry, for its turn or for room.

        Several calls can wait at once, in any thread. Each wait is followed by its `wait_ended`.
        """

    def wait_ended(self) -> None:
        """That wait is over, however it ended."""
