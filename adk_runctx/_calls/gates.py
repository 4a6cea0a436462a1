"""Admits a call to all of its budgets or to none.

A *gate* stands for the run's ledger, or for the roots that share a store (`root_gate`). It gives a
call a *reservation*, which is later settled or released. `reserve_all` asks the gates in order, and
releases the earlier reservations if one refuses. So the order matters:

1. A job's look-ahead (`look_ahead_gate`), so that a call which waits there holds nothing else.
2. The roots, from the bound one up. An ancestor is shared more widely, so it should least often
   hold a slot for a call that is then refused.
3. The run's ledger. It comes last because an event in the ledger cannot be taken back.
"""

from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import nullcontext, suppress
from typing import Protocol, TypeVar

import anyio
from msgspec import Struct

from .._budgets.waiting_room import WaitingRoom
from .._core.errors import OptimizationStopped, RootBudgetExceeded
from .._core.handles import ModelCallHandle
from .._core.outcome import Outcome
from .._core.values import CallStatus
from .._runtime.batch import BatchAbandoned
from .._runtime.inherited import inherited
from .._runtime.run import Run
from .._runtime.sampler_calls import internal_wait, refuse_if_batch_discarded
from .._runtime.waiting import interrupting_run
from .call_size import CallSize
from .cost_bound import CostBound

T = TypeVar("T")

OutcomeFor = Callable[[Hashable], Outcome]
"""Takes a budget's key, and returns the call's outcome with the usage to charge that budget."""

LastRound = Callable[[RootBudgetExceeded], bool]
"""Says whether a refused call may go over the token limit, as an agent's last round may."""


def no_last_round(refusal: RootBudgetExceeded) -> bool:
    return False


class AdmissionRequest(Struct, frozen=True):
    """What a gate needs to know about the call that asks to be admitted."""

    id: int
    stage: str
    model: str | None
    in_ledger: bool
    """Whether it is an optimizer's own call, which the run's ledger records."""
    last_round: LastRound
    cost_bound: CostBound | None = None
    """Under a hard root, the most that an attempt can cost."""
    size: CallSize | None = None
    may_wait: bool = True
    """Whether the call may wait for tokens. False where that could deadlock."""


class Reservation:
    """A gate's admission of one call. It ends with either `settle` or `release`."""

    waits_for_inner_calls = True
    """Whether it stays open until the inner calls that share it have ended."""

    def confirm(self) -> None:
        """Record that every gate has admitted the call. Raising here still refuses the call."""

    def announce(self) -> None:
        """Tell the observers that the call starts."""

    async def settle(self, outcome_for: OutcomeFor) -> None:
        """Charge the budget for a call that has ended."""
        raise NotImplementedError

    async def release(self) -> None:
        """Undo the reservation of a call that was never sent."""
        raise NotImplementedError


class Gate(Protocol):
    """One or more budgets that admit a call in one step."""

    async def reserve(self, call: AdmissionRequest) -> Reservation:
        """Admit the call or raise. This may wait."""


async def reserve_all(gates: Sequence[Gate], call: AdmissionRequest) -> list[Reservation]:
    """Return a reservation from every gate, or raise with none held."""
    granted: list[Reservation] = []
    try:
        for gate in gates:
            granted.append(await gate.reserve(call))
        if not call.in_ledger:
            refuse_if_batch_discarded()  # The batch may have been discarded during a wait.
        for reservation in granted:
            reservation.confirm()
    except BaseException:
        await _close_all(granted, lambda reservation: reservation.release())
        raise
    return granted


async def wait_in_line(
    room: WaitingRoom,
    call: AdmissionRequest,
    ask: Callable[[], Awaitable[T]],
    may_leave: Callable[[T], bool],
) -> T:
    """Queue in `room`, and ask whenever first. Return the first answer that ends the wait."""
    run = inherited().run if call.in_ledger else interrupting_run()
    with room.joined() as place, run.on_stop(place.set) if run else nullcontext():
        while True:
            place.clear()
            if run and run.is_stopping:
                raise BatchAbandoned("the run stopped while this call waited for room")
            if room.is_first(place) and may_leave(answer := await ask()):
                return answer
            with internal_wait(), anyio.move_on_after(room.seconds_until_next_check(place)):
                await place.wait()


async def settle_all(reservations: Sequence[Reservation], outcome_for: OutcomeFor) -> None:
    await _close_all(reservations, lambda reservation: reservation.settle(outcome_for))


async def _close_all(
    reservations: Sequence[Reservation], close: Callable[[Reservation], Awaitable[None]]
) -> None:
    """Close every reservation, the latest first, even if some raise.

    Then raise the first error, unless there was a cancellation, which takes precedence.
    """
    failure: BaseException | None = None
    for reservation in reversed(reservations):
        try:
            await close(reservation)
        except BaseException as error:
            if failure is None or not isinstance(error, Exception):
                failure = error
    if failure is not None:
        raise failure


class LedgerGate(Reservation):
    """The gate of the run's ledger. It serves one call, so it is also that call's reservation."""

    waits_for_inner_calls = False  # The optimizer must learn of a stop before it continues.

    def __init__(self, run: Run) -> None:
        self._run = run
        self._handle: ModelCallHandle

    async def reserve(self, call: AdmissionRequest) -> Reservation:
        self._handle = self._run.begin_call(call.stage, call.model)
        return self

    async def settle(self, outcome_for: OutcomeFor) -> None:
        self._run.end_call(self._handle, outcome_for(self._run))

    async def release(self) -> None:
        with suppress(OptimizationStopped):  # An event cannot be taken back, only aborted.
            self._run.end_call(self._handle, Outcome(CallStatus.ABORTED))
