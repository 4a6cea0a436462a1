"""The objects that can enclose a model call: listeners, which observe it, and batches.

A batch stands for one call of a sampler, and can also refuse the model calls made for it.
`sampler_calls.py` puts both kinds around a block of code.
"""

import copy
from collections.abc import Hashable

from .._core.faults import fault_of
from .._core.outcome import Outcome


class CallListener:
    """Observes the model calls that are made in a block. Any thread may call these methods."""

    saw_a_call = False
    """Whether a metered model call has started in the block."""

    def record_call(self, stage: str, model: str | None, outcome: Outcome) -> None:
        """A model call has ended, after any retries."""

    def wait_began(self) -> None:
        """A model call has begun to wait: for a retry, its turn, the budget or a shared vote.

        Several calls can wait at once. Each `wait_began` is followed by one `wait_ended`.
        """

    def wait_ended(self) -> None:
        """A wait is over, however it ended."""


class CallCounter(CallListener):
    """Adds up the cost of the model calls that are made in a block."""

    def __init__(self) -> None:
        self.calls = 0
        self.tokens = 0
        """As a token limit counts them: reported, or else estimated."""
        self.answered_by: set[str | None] = set()
        """The models that gave an answer."""
        self.saw_a_failure = False
        """Whether a call failed, or had its answer cut off by a hard budget's output cap."""

    def record_call(self, stage: str, model: str | None, outcome: Outcome) -> None:
        fault = fault_of(outcome)
        self.calls += 1
        self.tokens += outcome.spent_tokens
        self.saw_a_failure |= fault is not None or outcome.hit_added_cap
        if fault is None and outcome.cause is None:
            self.answered_by.add(model)


class BatchAbandoned(RuntimeError):
    """Refuses a model call whose answer nobody will use, as its batch or its run has stopped."""


class Batch(CallListener):
    """One call of a sampler. Once its scores are sure to be discarded, it refuses model calls."""

    def __init__(self, root_keys: frozenset[Hashable]) -> None:
        self.root_keys = root_keys
        """The root budgets that the batch runs under: the bound one and its ancestors."""
        self.discarded_for: Exception | None = None
        """The first error that made the scores unusable, such as a budget's refusal."""
        self.is_interrupted = False
        """Whether the sampler call ended with an exception. Its tasks may still be running."""

    def discard(self, error: Exception) -> None:
        """Mark the scores as unusable. `sampler_call` raises `error` when the sampler returns."""
        self.discarded_for = self.discarded_for or error

    def refusal(self) -> Exception | None:
        """Return the error that a further model call must raise, or `None` if it may go ahead."""
        if self.discarded_for is not None:
            return copy.copy(self.discarded_for)
        if self.is_interrupted:
            return BatchAbandoned("the sampler call that this model call was for was interrupted")
        return None
