"""The gate of the root budgets that their store can admit a call to in one atomic step.

Theory of operation. At an ordinary root, a reservation is one slot of the call limit. At a hard
root it also *holds* tokens: the most that the attempt in flight can cost. A retry, or a metered
model inside the call, holds more. When the call settles, what was reported is charged, what may
have been spent unreported stays reserved for good, and the rest is given back.

A call that does not fit waits in line, if it would fit once the calls in flight have settled.
To rule out a deadlock, a call never waits while it has tokens in flight itself.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from functools import partial
from time import time
from typing import TypeVar

import anyio

from .._budgets.root import Root, bound_chain
from .._budgets.store import NO_HOLD, Hold, Refused, Ticket
from .._budgets.waiting_room import WaitingRoom
from .._core.errors import RootBudgetExceeded
from .._core.handles import ModelCallHandle, open_event, settled_event
from .._core.observer_events import CallSettled, CallStarted, TokensHeld
from .._runtime.batch import BatchAbandoned
from .._runtime.inherited import inherited
from .._runtime.log import logger
from .._runtime.observers import notify
from .._runtime.sampler_calls import discard_batches, internal_wait
from .._runtime.waiting import run_that_ends_waits
from .attempt import Attempt
from .ceiling import Need, unaccounted_for
from .gates import CallToAdmit, Gate, OutcomeFor, Reservation

T = TypeVar("T")
_NO_NEED = Need()


def root_gates(roots: Sequence[Root]) -> list[Gate]:
    groups: dict[object, list[Root]] = {}
    for root in roots:
        groups.setdefault(root.counter.group, []).append(root)
    return [RootGate(group) for group in groups.values()]


class RootGate:
    def __init__(self, roots: list[Root]) -> None:
        self.roots = roots
        self.hard_roots = [root for root in roots if root.is_hard]

    def check(self) -> None:
        """Only the store knows."""

    async def reserve(self, call: CallToAdmit) -> Reservation:
        at_fault = self.roots
        try:
            need = self.need_of(call)
            answer = await self._admit(call, need.total, overdraft=False)
            if isinstance(answer, Refused) and call.last_round(
                self.refusal(answer, call, need.total)
            ):
                need = self.need_of(call)  # without its tools
                answer = await self._admit(call, need.total, overdraft=True)
            if isinstance(answer, Refused):
                at_fault = [self.roots[answer.position]]
                raise self.refusal(answer, call, need.total)
        except Exception as fault:
            discard_batches(fault, [root.key for root in at_fault])
            raise
        return RootReservation(self, answer, call, need)

    def need_of(self, call: CallToAdmit) -> Need:
        return call.ceiling.need() if self.hard_roots and call.ceiling else _NO_NEED

    def refusal(self, refused: Refused, call: CallToAdmit, tokens: int) -> RootBudgetExceeded:
        root = self.roots[refused.position]
        is_ancestor = root is not next(iter(bound_chain()), root)
        advice = call.ceiling.advice if call.ceiling else ""
        return root.counter.terms.refusal(
            refused.usage, tokens, refused.tokens_in_flight, advice, is_ancestor=is_ancestor
        )

    def _admit(
        self, call: CallToAdmit, tokens: int, overdraft: bool
    ) -> Awaitable[Ticket | Refused]:
        store, counters = self.roots[0].store, [root.counter for root in self.roots]
        if not tokens:
            return store.admit(counters, call.stage, overdraft=overdraft)
        ask = partial(store.admit, counters, call.stage, reserve=tokens, overdraft=overdraft)
        return self.in_turn(ask, call, tokens)

    async def in_turn(
        self, ask: Callable[[], Awaitable[T | Refused]], call: CallToAdmit, tokens: int
    ) -> T | Refused:
        """Ask the store for `tokens` until it grants them, or refuses them for good."""
        if not call.may_wait:
            return await ask()
        rooms = (root.counter.waiting_room for root in self.hard_roots)
        room = next((room for room in rooms if room.has_a_line), None)
        while True:
            answer = await (ask() if room is None else self._wait_in(room, ask, call, tokens))
            if (room := self._room_to_wait_in(answer, tokens)) is None:
                return answer

    async def _wait_in(
        self,
        room: WaitingRoom,
        ask: Callable[[], Awaitable[T | Refused]],
        call: CallToAdmit,
        tokens: int,
    ) -> T | Refused:
        """Return the first answer that is no reason to stay in this room."""
        run = inherited().run if call.in_ledger else run_that_ends_waits()
        with room.joined() as place, run.listening_for_a_stop(place.wake) if run else nullcontext():
            while True:
                wakeup = place.listen()
                if run and run.is_stopping:
                    raise BatchAbandoned("the run stopped while this call waited for room")
                if room.is_first(place):
                    answer = await ask()
                    if self._room_to_wait_in(answer, tokens) is not room:
                        return answer
                with (
                    internal_wait(),
                    anyio.move_on_after(room.seconds_until_next_check(place)),
                ):
                    await wakeup.wait()

    def _room_to_wait_in(self, answer: object, tokens: int) -> WaitingRoom | None:
        if not isinstance(answer, Refused) or not answer.tokens_in_flight:  # No room will come.
            return None
        counter, usage = self.roots[answer.position].counter, answer.usage
        at_best = usage.charged_tokens + usage.reserved_tokens - answer.tokens_in_flight + tokens
        may_fit = counter.terms.is_hard and counter.terms.has_room_for(at_best)
        is_out_of_calls = counter.terms.calls_spent(usage.started_calls)
        return counter.waiting_room if may_fit and not is_out_of_calls else None

    def wake_those_waiting(self) -> None:
        for root in self.hard_roots:
            root.counter.waiting_room.wake_the_first()


class RootReservation:
    waits_for_inner_calls = True

    def __init__(self, gate: RootGate, ticket: Ticket, call: CallToAdmit, need: Need) -> None:
        tokens = need.total
        self.gate = gate
        self._first_need = need
        self._ticket = ticket
        self._call = call
        self._hold = Hold(tokens) if tokens else NO_HOLD
        self._reserved_for: dict[Attempt, int] = {}
        self._resizing = anyio.Lock() if tokens else None  # Inner calls can run side by side.
        self._listened_to: dict[Root, tuple[ModelCallHandle, CallStarted]] = {}

    def confirm(self) -> None:
        call, run = self._call, inherited().run
        for root in self.gate.roots:
            if root.observers or root.recorder:
                handle = ModelCallHandle(next(root.sequence), call.stage, call.model, time())
                started = CallStarted(
                    call=open_event(handle),
                    run_id=None if run is None else run.id,
                    root_id=root.id,
                    in_ledger=call.in_ledger,
                    call_id=call.id,
                    reserved_tokens=self._hold.total,
                )
                self._listened_to[root] = handle, started
                _record(root, started)

    def announce(self) -> None:
        for root, (_, started) in self._listened_to.items():
            notify(root.observers, started)

    async def hold_for(self, attempt: Attempt, call: CallToAdmit) -> None:
        """Reserve tokens for an attempt of this call, or of one inside it, or raise."""
        if self._resizing is None:
            return
        if not self._reserved_for:  # The admission has reserved for the first.
            self._reserved_for[attempt] = self._first_need.own
            return
        try:
            need = self.gate.need_of(call)
            refused = await self.gate.in_turn(partial(self._grow, attempt, need), call, need.total)
            if refused is not None:
                raise self.gate.refusal(refused, call, need.total)
        except Exception as fault:
            discard_batches(fault, [root.key for root in self.gate.roots])
            raise

    async def pause(self) -> None:
        """Between two attempts, hold only what the earlier ones may have cost."""
        if self._resizing is not None:
            async with self._resizing:
                await self._resize(Hold(kept=min(self._hold_by_now().total, self._hold.total)))
            self.gate.wake_those_waiting()

    async def settle(self, outcome_for: OutcomeFor) -> None:
        roots, end_time = self.gate.roots, time()
        outcomes = [outcome_for(root.key) for root in roots]
        stays_reserved = self._unaccounted_for() if self._reserved_for else 0
        try:
            await self._ticket.charge(outcomes, stays_reserved)
        finally:
            self.gate.wake_those_waiting()
            for root, (handle, started) in self._listened_to.items():
                outcome = outcomes[roots.index(root)]
                settled = CallSettled(
                    call=settled_event(handle, end_time, outcome),
                    run_id=started.run_id,
                    root_id=started.root_id,
                    in_ledger=started.in_ledger,
                    call_id=started.call_id,
                    reserved_tokens=stays_reserved,
                    charged_tokens=outcome.charged_tokens,
                    usage_is_lower_bound=outcome.usage_is_lower_bound,
                )
                _record(root, settled)
                notify(root.observers, settled)
        reserved = sum(self._reserved_for.values())
        if reserved and (reported := outcomes[0].charged_tokens) > reserved:
            logger.warning(
                f"a call reported {reported} tokens, more than the {reserved} that it had "
                "reserved: this provider can take a hard budget past its limit"
            )

    async def release(self) -> None:
        try:
            await self._ticket.release()
        finally:
            self.gate.wake_those_waiting()

    async def _grow(self, attempt: Attempt, need: Need) -> Refused | None:
        assert self._resizing is not None
        async with self._resizing:
            hold = self._hold_by_now()
            refused = await self._resize(Hold(hold.in_flight + need.total, hold.kept))
            if refused is None:
                self._reserved_for[attempt] = need.own
            return refused

    def _hold_by_now(self) -> Hold:
        """What the attempts in flight can cost, and what those that ended may have cost."""
        in_flight = kept = 0
        for attempt, tokens in self._reserved_for.items():
            if not attempt.has_ended:
                in_flight += tokens
            elif tokens:  # A wrapper that sends nothing itself only repeats its inner reports.
                kept += attempt.outcome.charged_tokens + unaccounted_for(attempt.outcome, tokens)
        return Hold(in_flight, kept)

    async def _resize(self, hold: Hold) -> Refused | None:
        if (refused := await self._ticket.resize(hold)) is None:
            self._hold = hold
            for root, (_, started) in self._listened_to.items():
                _record(root, TokensHeld(started.call.sequence, hold.total))
        return refused

    def _unaccounted_for(self) -> int:
        held = self._reserved_for.items()
        return sum(unaccounted_for(attempt.outcome, tokens) for attempt, tokens in held)


def _record(root: Root, record: CallStarted | TokensHeld | CallSettled) -> None:
    try:
        if root.recorder:
            root.recorder(record)
    except Exception as fault:
        discard_batches(fault, [root.key])
        raise
