"""A job's proposals: each is saved, checked, and asked for once more if it is unfit.

ADK's own code builds the request and reads the answer. To add our complaint to its second
request, and to see why an answer ended, we give it a model whose calls pass through here.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from msgspec import Struct, convert, structs

from ..._calls.attempt import Attempt
from ..._core.candidates import digest
from ..._core.errors import OptimizationProviderError, SafeToQuoteError
from ..._core.faults import Fault, fault_of
from ..._core.outcome import Outcome
from ..._core.values import CallStatus
from ..._runtime.log import logger
from ..._runtime.saved import Occurrences, SavedWork
from ..metering import models
from ..metering.requests import Responses, Send, own_copy
from .host import Ask
from .proposal_checks import Flaw, Unfit, flaw_of

UNFIT_ROUNDS_THAT_END_A_SEARCH = 5
_RUNS_THAT_A_REQUEST_MAY_FAIL = 2


class NoFitProposal(SafeToQuoteError):
    """The optimizer's model never gave a text that could be used."""


class _Answer(Struct, frozen=True):
    text: str
    was_cut_off: bool


class Proposals:
    def __init__(self, saved: SavedWork) -> None:
        self.unfit: Counter[Unfit] = Counter()
        self._saved = saved
        self._occurrences = Occurrences()
        self._any_was_fit = False
        self._unfit_rounds_in_a_row = 0
        self._keys_of_those_rounds: list[str] = []

    @property
    def have_dried_up(self) -> bool:
        return self._unfit_rounds_in_a_row >= UNFIT_ROUNDS_THAT_END_A_SEARCH

    async def propose(
        self,
        llm: BaseLlm,
        ask: Ask,
        *,
        current: str,
        seed: str,
        text_in: Callable[[str], str] = str,
    ) -> str | None:
        """Return the model's whole answer, or `None` if it was unfit twice.

        `text_in` takes the proposed text out of an answer, as the optimizer will.
        """
        flaw = None
        for _ in range(2):
            key = self._occurrences.next(f"proposal:{digest(current)}")
            if (self._saved.get(f"rejected:{key}") or 0) >= _RUNS_THAT_A_REQUEST_MAY_FAIL:
                logger.warning("a round is skipped, since the provider keeps rejecting its request")
                return None
            try:
                answer = await self._answer(key, llm, ask, flaw)
            except OptimizationProviderError as stop:
                await self._note_if_rejected(key, stop)
                raise
            proposed = text_in(answer.text)
            flaw = flaw_of(proposed, was_cut_off=answer.was_cut_off, current=current, seed=seed)
            if flaw is None:
                self._any_was_fit, self._unfit_rounds_in_a_row = True, 0
                self._keys_of_those_rounds.clear()
                return answer.text
            self.unfit[flaw.reason] += 1
            self._keys_of_those_rounds.append(key)
        self._unfit_rounds_in_a_row += 1
        if self.have_dried_up and not self._any_was_fit:
            # Otherwise a resumed job would replay its way to the same failure.
            await self._saved.forget(self._keys_of_those_rounds)
            raise NoFitProposal(f"no proposal of the optimizer's model was fit: {self.summary()}")
        if self.have_dried_up:
            logger.warning("the search ends early, after these unfit proposals: %s", self.summary())
        return None

    def summary(self) -> str:
        return ", ".join(f"{count} {reason}" for reason, count in self.unfit.most_common())

    async def _note_if_rejected(self, key: str, stop: OptimizationProviderError) -> None:
        """A replay leads to the same request, which would otherwise block the job for good."""
        failed = Outcome(
            CallStatus.PROVIDER_ERROR, error_code=stop.error_code, cause=stop.__cause__
        )
        if fault_of(failed) in (Fault.BAD_REQUEST, Fault.UNEXPLAINED):
            await self._saved.put(f"rejected:{key}", (self._saved.get(f"rejected:{key}") or 0) + 1)

    async def _answer(self, key: str, llm: BaseLlm, ask: Ask, flaw: Flaw | None) -> _Answer:
        if (found := self._saved.get(key)) is not None:
            return convert(found, _Answer)
        attempt = Attempt(accepts_unfinished=True)

        async def route(_: BaseLlm, request: LlmRequest, stream: bool, send: Send) -> Responses:
            responses = [each async for each in send(_with_complaint(request, flaw))]
            for response in responses:
                attempt.record_response(response)
            for response in responses:
                yield response

        text = await ask(models.routed(llm, route))
        # A client that gives no finish reason can still be caught by a fence that never closes.
        is_open = text.count("```") == 1 and not text.rstrip().endswith("```")
        says_nothing = attempt.outcome.finish_reason is None
        answer = _Answer(text, was_cut_off=attempt.has_failed or (says_nothing and is_open))
        await self._saved.put(key, structs.asdict(answer))
        return answer


def _with_complaint(request: LlmRequest, flaw: Flaw | None) -> LlmRequest:
    if flaw is None:
        return request
    contents = own_copy(request.contents)
    contents[-1].parts[-1].text += f"\n\nYour last answer could not be used: {flaw.complaint}."
    return request.model_copy(update={"contents": contents})
