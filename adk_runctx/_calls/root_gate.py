"""Admits calls to root budgets, and holds tokens for them at hard roots.

At an ordinary root, a reservation is one slot of the call limit. When the call settles, the
reported tokens are charged, and an estimate of the others is reserved for good. The journal and
Redis outlive a kill, so they get an estimate of the request before it is sent.

At a hard root a reservation also *holds* tokens: the most that the attempt in flight can cost. A
retry, or a metered model inside the call, holds more. When the call settles, those that may have
been spent unreported stay reserved for good, and the rest are given back.

A call that does not fit waits in a queue, if it would fit once the calls in flight have settled. To
rule out a deadlock, a call never waits while it has tokens in flight itself.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from time import time
from typing import TypeVar

import anyio
from msgspec import structs

from .._budgets.root import Root, bound_chain
from .._budgets.store import NO_HOLD, Hold, Refused, Ticket
from .._budgets.waiting_room import WaitingRoom
from .._core.errors import RootBudgetExceeded
from .._core.handles import ModelCallHandle, open_event, settled_event
from .._core.observer_events import CallSettled, CallStarted, TokensHeld
from .._runtime.inherited import inherited
from .._runtime.log import logger
from .._runtime.observers import notify
from .._runtime.sampler_calls import discard_batches
from .attempt import Attempt
from .call_size import tokens_in
from .cost_bound import TokensNeeded, unreported_tokens
from .gates import AdmissionRequest, Gate, OutcomeFor, Reservation, wait_in_line

T = TypeVar("T")
_NO_TOKENS = TokensNeeded()


def root_gates(roots: Sequence[Root]) -> list[Gate]:
    """Return one gate for each group of roots that a store can update in one atomic step."""
    groups: dict[object, list[Root]] = {}
    for root in roots:
        groups.setdefault(root.counter.group, []).append(root)
    return [RootGate(group) for group in groups.values()]


class RootGate:
    """The gate of one or more roots that share a store."""

    def __init__(self, roots: list[Root]) -> None:
        self.roots = roots
        self.hard_roots = [root for root in roots if root.is_hard]

    async def reserve(self, call: AdmissionRequest) -> Reservation:
        """Admit the call, if need be as a last round. A refusal discards the enclosing batches."""
        to_blame = self.roots
        try:
            needed = self.tokens_needed(call)
            answer = await self._admit(call, needed.total, overdraft=False)
            if isinstance(answer, Refused) and call.last_round(
                self.refusal(answer, call, needed.total)
            ):
                needed = self.tokens_needed(call)  # A last round has had its tools removed.
                answer = await self._admit(call, needed.total, overdraft=True)
            if isinstance(answer, Refused):
                to_blame = [self.roots[answer.position]]
                raise self.refusal(answer, call, needed.total)
        except Exception as error:
            discard_batches(error, [root.key for root in to_blame])
            raise
        return RootReservation(self, answer, call, needed)

    def tokens_needed(self, call: AdmissionRequest) -> TokensNeeded:
        bound = call.cost_bound
        return bound.tokens_needed() if self.hard_roots and bound else _NO_TOKENS

    def refusal(self, refused: Refused, call: AdmissionRequest, tokens: int) -> RootBudgetExceeded:
        """Turn the store's refusal into the exception that the caller gets."""
        root = self.roots[refused.position]
        is_ancestor = root is not next(iter(bound_chain()), root)
        advice = call.cost_bound.advice() if call.cost_bound else ""
        return root.counter.terms.refusal(
            refused.usage, tokens, refused.tokens_in_flight, advice, is_ancestor=is_ancestor
        )

    def _admit(
        self, call: AdmissionRequest, tokens: int, overdraft: bool
    ) -> Awaitable[Ticket | Refused]:
        store, counters = self.roots[0].store, [root.counter for root in self.roots]
        estimate = _estimate_of_request(call) if store.outlives_a_kill else 0
        ask = partial(
            store.admit,
            counters,
            call.stage,
            reserve=tokens,
            estimate=estimate,
            overdraft=overdraft,
        )
        return self.ask_until_decided(ask, call, tokens) if tokens else ask()

    async def ask_until_decided(
        self, ask: Callable[[], Awaitable[T | Refused]], call: AdmissionRequest, tokens: int
    ) -> T | Refused:
        """Ask the store for `tokens` until it grants them, or until waiting cannot help."""
        if not call.may_wait:
            return await ask()
        rooms = (root.counter.waiting_room for root in self.hard_roots)
        room = next((room for room in rooms if room.has_waiters), None)
        while True:
            answer = await (ask() if room is None else self._wait_in(room, ask, call, tokens))
            if (room := self._room_to_wait_in(answer, tokens)) is None:
                return answer

    async def _wait_in(
        self,
        room: WaitingRoom,
        ask: Callable[[], Awaitable[T | Refused]],
        call: AdmissionRequest,
        tokens: int,
    ) -> T | Refused:
        """Queue in `room`. Return once the answer is not to stay there."""
        return await wait_in_line(
            room, call, ask, lambda answer: self._room_to_wait_in(answer, tokens) is not room
        )

    def _room_to_wait_in(self, answer: object, tokens: int) -> WaitingRoom | None:
        """Return the queue of the root that refused, if the calls in flight may yet make room."""
        if not isinstance(answer, Refused) or not answer.tokens_in_flight:
            return None
        counter, usage = self.roots[answer.position].counter, answer.usage
        stays_used = usage.charged_tokens + usage.reserved_tokens - answer.tokens_in_flight
        may_fit = counter.terms.is_hard and counter.terms.has_room_for(stays_used + tokens)
        is_out_of_calls = counter.terms.calls_spent(usage.started_calls)
        return counter.waiting_room if may_fit and not is_out_of_calls else None

    def wake_waiting_calls(self) -> None:
        for root in self.hard_roots:
            root.counter.waiting_room.wake_first()


class RootReservation(Reservation):
    """One call's slot at the roots of a gate, and the tokens that it holds at the hard ones."""

    def __init__(
        self, gate: RootGate, ticket: Ticket, call: AdmissionRequest, needed: TokensNeeded
    ) -> None:
        tokens = needed.total
        self.gate = gate
        self._first_needed = needed
        self._ticket = ticket
        self._call = call
        self._hold = Hold(tokens) if tokens else NO_HOLD
        self._reserved_for: dict[Attempt, int] = {}
        self._resizing = anyio.Lock() if tokens else None  # Inner calls can run concurrently.
        self._observed: dict[Root, tuple[ModelCallHandle, CallStarted]] = {}

    def confirm(self) -> None:
        """Build the `CallStarted` of each root that has listeners, and write it to the journal."""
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
                self._observed[root] = handle, started
                _write_to_journal(root, started, _estimate_of_request(call) if root.recorder else 0)

    def announce(self) -> None:
        for root, (_, started) in self._observed.items():
            notify(root.observers, started)

    async def hold_for(self, attempt: Attempt, call: AdmissionRequest) -> None:
        """Hold tokens for an attempt of this call or of an inner call, or raise a refusal."""
        if self._resizing is None:
            return
        if not self._reserved_for:  # Admission has already reserved for the first attempt.
            self._reserved_for[attempt] = self._first_needed.own
            return
        try:
            needed = self.gate.tokens_needed(call)
            refused = await self.gate.ask_until_decided(
                partial(self._grow, attempt, needed), call, needed.total
            )
            if refused is not None:
                raise self.gate.refusal(refused, call, needed.total)
        except Exception as error:
            discard_batches(error, [root.key for root in self.gate.roots])
            raise

    async def pause(self) -> None:
        """Between two attempts, shrink the hold to what the earlier attempts may have cost."""
        if self._resizing is not None:
            async with self._resizing:
                await self._resize(Hold(kept=min(self._current_hold().total, self._hold.total)))
            self.gate.wake_waiting_calls()

    async def settle(self, outcome_for: OutcomeFor) -> None:
        roots, end_time = self.gate.roots, time()
        outcomes = [outcome_for(root.key) for root in roots]
        stays_reserved = 0
        for attempt, tokens in self._reserved_for.items():
            stays_reserved += unreported_tokens(attempt.outcome, tokens)
        try:
            await self._ticket.charge(outcomes, stays_reserved)
        finally:
            self.gate.wake_waiting_calls()
            for root, (handle, started) in self._observed.items():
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
                _write_to_journal(root, settled, outcome.estimated_tokens)
                if not root.is_hard and settled.reserved_tokens != outcome.estimated_tokens:
                    settled = structs.replace(settled, reserved_tokens=outcome.estimated_tokens)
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
            self.gate.wake_waiting_calls()

    async def _grow(self, attempt: Attempt, needed: TokensNeeded) -> Refused | None:
        """Add one more attempt's tokens to the hold. Return the store's refusal, if any."""
        assert self._resizing is not None
        async with self._resizing:
            hold = self._current_hold()
            refused = await self._resize(Hold(hold.in_flight + needed.total, hold.kept))
            if refused is None:
                self._reserved_for[attempt] = needed.own
            return refused

    def _current_hold(self) -> Hold:
        """Add up what the attempts in flight can cost, and what the ended ones may have cost."""
        in_flight = kept = 0
        for attempt, tokens in self._reserved_for.items():
            if not attempt.has_ended:
                in_flight += tokens
            elif tokens:  # With none reserved, it is a wrapper that only repeats inner reports.
                kept += attempt.outcome.charged_tokens + unreported_tokens(attempt.outcome, tokens)
        return Hold(in_flight, kept)

    async def _resize(self, hold: Hold) -> Refused | None:
        if (refused := await self._ticket.resize(hold)) is None:
            self._hold = hold
            for root, (_, started) in self._observed.items():
                _write_to_journal(root, TokensHeld(started.call.sequence, hold.total), 0)
        return refused


def _estimate_of_request(call: AdmissionRequest) -> int:
    return 0 if call.size is None else tokens_in(call.size.request_bytes)


def _write_to_journal(
    root: Root, record: CallStarted | TokensHeld | CallSettled, estimate: int
) -> None:
    """Pass a record to the root's recorder, which a job sets. A failure discards the batches."""
    try:
        if root.recorder:
            root.recorder(record, estimate)
    except Exception as error:
        discard_batches(error, [root.key])
        raise
