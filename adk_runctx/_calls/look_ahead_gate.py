"""Makes a call wait while the calls in flight may use up a job's token limit (`look_ahead`)."""

from collections.abc import Hashable

from .._budgets.look_ahead import LookAhead
from .._core.faults import fault_of
from .._core.outcome import Outcome
from .._runtime.inherited import inherited
from .._runtime.sampler_calls import discard_batches
from .call_size import CallSize, tokens_in
from .gates import AdmissionRequest, OutcomeFor, Reservation, wait_in_line


class LookAheadGate(Reservation):
    """The gate of a job's `LookAhead`. It serves one call, so it is also its reservation."""

    def __init__(self, look_ahead: LookAhead, size: CallSize, *, may_wait: bool) -> None:
        self._look_ahead = look_ahead
        self._key = look_ahead.counter.key
        self._size = size
        self._may_wait = may_wait
        self._model: Hashable = None
        self._spent_earlier = 0  # by the attempts that have failed

    async def reserve(self, call: AdmissionRequest) -> Reservation:
        """Hold what the next attempt may cost. No text has more tokens than bytes."""
        look_ahead, size, room = self._look_ahead, self._size, self._look_ahead.waiting_room
        # A new prompt can make the same model's answers far longer.
        self._model = call.stage, call.model, inherited().batch_key

        async def try_hold() -> bool:
            tokens = size.request_bytes + look_ahead.expected_answer(self._model, size.output_cap)
            return look_ahead.try_hold(self, tokens, may_wait=self._may_wait)

        if (self._may_wait and room.has_waiters) or not await try_hold():
            try:
                await wait_in_line(room, call, try_hold, may_leave=bool)
            except Exception as error:
                discard_batches(error, [self._key])
                raise
        return self

    def pause(self, outcome_for: OutcomeFor) -> None:
        """Between two attempts, count what the call has spent so far, and hold nothing more."""
        self._count_as_spent(outcome_for(self._key).spent_tokens)

    async def resume(self, call: AdmissionRequest) -> None:
        """Hold tokens for a retry, or raise a refusal. No other gate is asked again."""
        await self.reserve(call)
        if refusal := self._look_ahead.counter.refusal_for_tokens():
            discard_batches(refusal, [self._key])
            raise refusal

    async def settle(self, outcome_for: OutcomeFor) -> None:
        outcome = outcome_for(None)
        if outcome.cause is None and fault_of(outcome) is None:
            self._look_ahead.record_answer(self._model, self._tokens_beyond_the_text(outcome))
        await self.release()

    async def release(self) -> None:
        self._count_as_spent(0)  # The root has been charged for all the attempts by now.

    def _count_as_spent(self, tokens: int) -> None:
        if tokens != self._spent_earlier:
            self._look_ahead.counter.add_reserved(tokens - self._spent_earlier)
            self._spent_earlier = tokens
        self._look_ahead.release(self)

    def _tokens_beyond_the_text(self, outcome: Outcome) -> int:
        """Return the tokens of the answer, and of whatever the provider added to the request."""
        text = tokens_in(self._size.request_bytes)
        last_attempt = outcome.spent_tokens - self._spent_earlier
        return last_attempt - min(text, outcome.usage.prompt_token_count or text)
