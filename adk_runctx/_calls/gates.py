"""Budgets as gates: each gives a call a reservation, which is later settled or released.

Theory of operation. A call must be admitted by all of its budgets or by none. Roots that share a
store form one gate (`root_gate`). `reserve_all` passes
the gates in order, and releases what it holds if one refuses. So the order matters:

1. The roots, from the bound one up. An ancestor is shared more widely, so it is the one that
   should least often hold a slot for a call that is then refused.
2. The run's ledger, last, because an event cannot be taken back.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import suppress
from typing import Protocol

from msgspec import Struct, structs

from .._core.errors import OptimizationStopped, RootBudgetExceeded
from .._core.handles import ModelCallHandle
from .._core.outcome import Outcome
from .._core.values import CallStatus
from .._runtime.run import Run
from .._runtime.sampler_calls import refuse_if_batch_discarded
from .ceiling import CostCeiling
from .policy import CallPolicy

OutcomeFor = Callable[[Hashable], Outcome]
"""Gives a call's outcome with the usage that one budget is owed."""

LastRound = Callable[[RootBudgetExceeded], bool]
"""Says whether a refused call may go ahead, over the token limit."""


def no_last_round(refusal: RootBudgetExceeded) -> bool:
    return False


class CallToAdmit(Struct, frozen=True):
    """What the gates are told of a call."""

    id: int
    stage: str
    model: str | None
    in_ledger: bool
    last_round: LastRound
    ceiling: CostCeiling | None = None
    """Under a hard root, the most that an attempt can cost."""
    may_wait: bool = True
    """False inside a call that holds tokens, which could be the very ones that it waits for."""


class Reservation(Protocol):
    waits_for_inner_calls: bool
    """Whether it can be settled after the call's consumer has moved on."""

    def confirm(self) -> None:
        """Every gate has let the call through. This is the last chance to refuse it."""

    def announce(self) -> None:
        """Tell the observers that the call starts."""

    async def settle(self, outcome_for: OutcomeFor) -> None: ...

    async def release(self) -> None: ...


class Gate(Protocol):
    def check(self) -> None:
        """Raise a refusal that is certain already, before any gate has given anything."""

    async def reserve(self, call: CallToAdmit) -> Reservation:
        """Admit the call or raise. This may wait."""


async def reserve_all(gates: Sequence[Gate], call: CallToAdmit) -> list[Reservation]:
    """Return a reservation from every gate, or raise with none held."""
    for gate in gates:
        gate.check()
    granted: list[Reservation] = []
    try:
        for gate in gates:
            granted.append(await gate.reserve(call))
        if not call.in_ledger:
            refuse_if_batch_discarded()  # which may have happened while a gate kept us waiting
        for reservation in granted:
            reservation.confirm()
    except BaseException:
        await _for_each(granted, lambda reservation: reservation.release())
        raise
    return granted


async def settle_all(reservations: Sequence[Reservation], outcome_for: OutcomeFor) -> None:
    await _for_each(reservations, lambda reservation: reservation.settle(outcome_for))


async def _for_each(
    reservations: Sequence[Reservation], close: Callable[[Reservation], Awaitable[None]]
) -> None:
    """Close them all, the latest first, whatever any raises. A cancellation outranks an error."""
    failure: BaseException | None = None
    for reservation in reversed(reservations):
        try:
            await close(reservation)
        except BaseException as error:
            if failure is None or not isinstance(error, Exception):
                failure = error
    if failure is not None:
        raise failure


class LedgerGate:
    """The run's ledger. A call passes it once, so the gate is its own reservation."""

    waits_for_inner_calls = False  # The optimizer must hear of a stop before it goes on.

    def __init__(self, run: Run, policy: CallPolicy) -> None:
        self._run = run
        self._policy = policy
        self._handle: ModelCallHandle

    def check(self) -> None:
        self._run.raise_if_refused()

    async def reserve(self, call: CallToAdmit) -> Reservation:
        self._handle = self._run.begin_call(call.stage, call.model)
        return self

    def confirm(self) -> None:
        pass

    def announce(self) -> None:
        """The run has told its observers already."""

    async def settle(self, outcome_for: OutcomeFor) -> None:
        outcome = outcome_for(self._run)
        if outcome.status is not CallStatus.COMPLETED:
            outcome = structs.replace(outcome, advice=self._policy.failure_advice(outcome))
        self._run.end_call(self._handle, outcome)

    async def release(self) -> None:
        with suppress(OptimizationStopped):  # An event cannot be taken back, only aborted.
            self._run.end_call(self._handle, Outcome(CallStatus.ABORTED))
