"""Budgets as gates: each gives a call a reservation, which is later settled or released.

Theory of operation. A call must be admitted by all of its budgets or by none. Roots that share a
store form one gate, since the store can admit to them in one atomic step. `reserve_all` passes
the gates in order, and releases what it holds if one refuses. So the order matters:

1. The roots, from the bound one up. An ancestor is shared more widely, so it is the one that
   should least often hold a slot for a call that is then refused.
2. The run's ledger, last, because an event cannot be taken back.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import suppress
from time import time
from typing import Protocol

from msgspec import Struct

from .._budgets.root import Root, bound_chain
from .._budgets.store import Refused, Ticket
from .._core.errors import OptimizationStopped, RootBudgetExceeded
from .._core.handles import ModelCallHandle, open_event, settled_event
from .._core.outcome import Outcome
from .._core.records import CallSettled, CallStarted
from .._core.values import CallStatus
from .._runtime.batch import discard_batches, refuse_if_batch_discarded
from .._runtime.inherited import inherited
from .._runtime.observers import logger, notify
from .._runtime.run import Run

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
    held: list[Reservation] = []
    try:
        for gate in gates:
            held.append(await gate.reserve(call))
        if not call.in_ledger:
            refuse_if_batch_discarded()  # which may have happened while a gate kept us waiting
        for reservation in held:
            reservation.confirm()
    except BaseException:
        await _for_each(held, lambda reservation: reservation.release())
        raise
    return held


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

    def __init__(self, run: Run) -> None:
        self._run = run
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
        self._run.end_call(self._handle, outcome_for(self._run))

    async def release(self) -> None:
        with suppress(OptimizationStopped):  # An event cannot be taken back, only aborted.
            self._run.end_call(self._handle, Outcome(CallStatus.ABORTED))


class RootGate:
    """The roots of a chain that share one store."""

    def __init__(self, roots: list[Root]) -> None:
        self._roots = roots

    def check(self) -> None:
        """Only the store knows."""

    async def reserve(self, call: CallToAdmit) -> Reservation:
        at_fault, store = self._roots, self._roots[0].store
        counters = [root.counter for root in self._roots]
        try:
            answer = await store.admit(counters, call.stage)
            if isinstance(answer, Refused) and call.last_round(self._refusal(answer)):
                answer = await store.admit(counters, call.stage, overdraft=True)
            if isinstance(answer, Refused):
                at_fault = [self._roots[answer.position]]
                raise self._refusal(answer)
        except Exception as fault:
            discard_batches(fault, [root.key for root in at_fault])
            raise
        return _RootReservation(self._roots, answer, call)

    def _refusal(self, refused: Refused) -> RootBudgetExceeded:
        root = self._roots[refused.position]
        return root.counter.terms.refusal(refused.usage, is_ancestor=root is not bound_chain()[0])


def root_gates(roots: Sequence[Root]) -> list[Gate]:
    by_store: dict[object, list[Root]] = {}
    for root in roots:
        by_store.setdefault(root.store, []).append(root)
    return [RootGate(group) for group in by_store.values()]


class _RootReservation:
    waits_for_inner_calls = True

    def __init__(self, roots: list[Root], ticket: Ticket, call: CallToAdmit) -> None:
        self._roots = roots
        self._ticket = ticket
        self._call = call
        self._listened_to: dict[Root, tuple[ModelCallHandle, CallStarted]] = {}

    def confirm(self) -> None:
        call, run = self._call, inherited().run
        for root in self._roots:
            if root.observers or root.recorder:
                handle = ModelCallHandle(next(root.sequence), call.stage, call.model, time())
                started = CallStarted(
                    call=open_event(handle),
                    run_id=None if run is None else run.id,
                    root_id=root.id,
                    in_ledger=call.in_ledger,
                    call_id=call.id,
                )
                self._listened_to[root] = handle, started
                try:
                    if root.recorder:
                        root.recorder(started)
                except Exception as fault:
                    discard_batches(fault, [root.key])
                    raise

    def announce(self) -> None:
        for root, (_, started) in self._listened_to.items():
            notify(root.observers, started)

    async def settle(self, outcome_for: OutcomeFor) -> None:
        outcomes, end_time = [outcome_for(root.key) for root in self._roots], time()
        try:
            await self._ticket.charge(outcomes)
        except Exception as fault:
            discard_batches(fault, [root.key for root in self._roots])
            if outcomes[0].cause is None:
                raise
            # The error that ended the call goes on, above all a cancellation.
            logger.warning("a model call could not be charged yet: %s", fault)
        finally:
            for root, (handle, started) in self._listened_to.items():
                outcome = outcomes[self._roots.index(root)]
                settled = CallSettled(
                    call=settled_event(handle, end_time, outcome),
                    run_id=started.run_id,
                    root_id=started.root_id,
                    in_ledger=started.in_ledger,
                    call_id=started.call_id,
                    charged_tokens=outcome.charged_tokens,
                    usage_is_lower_bound=outcome.usage_is_lower_bound,
                )
                if root.recorder:
                    root.recorder(settled)
                notify(root.observers, settled)

    async def release(self) -> None:
        await self._ticket.release()
