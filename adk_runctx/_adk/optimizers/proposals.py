"""A job's proposals: each is saved, checked, and asked for once more if it is unfit.

ADK's own code builds the request and reads the answer. To add our complaint to its second
request, and to see why an answer ended, we give it a model whose calls pass through here.

A request that fails for good fails the run. A replay leads to the same request, which could so
block the job for ever. If it fails again, we therefore send the model one line as a control. If
that is answered, the fault is the request's own, and its round is lost.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types
from msgspec import Struct, convert, structs

from ..._calls.attempt import Attempt
from ..._core.candidates import digest
from ..._core.errors import OptimizationProviderError, OptimizationStopped, SafeToQuoteError
from ..._core.values import CallStatus
from ..._runtime.inherited import inherited
from ..._runtime.log import logger
from ..._runtime.saved import Occurrences, SavedWork
from ..metering import models
from ..metering.requests import Responses, Send, private_copy
from .host import Ask
from .proposal_checks import Rejection, RejectionReason, check_proposal

UNFIT_ROUNDS_THAT_END_A_SEARCH = 5
# What is saved under `rejected:` for a request. Older folders hold the same numbers.
_FAILED_A_RUN, _LOST_ITS_ROUND = 1, 2
_ONE_LINE = types.Content(role="user", parts=[types.Part(text="Answer with the word OK.")])


class NoFitProposal(SafeToQuoteError):
    """The optimizer's model never gave a text that could be used."""


class _RoundLost(Exception):
    """The request fails by its own fault."""


class _Answer(Struct, frozen=True):
    text: str
    was_cut_off: bool


class Proposals:
    def __init__(self, saved: SavedWork) -> None:
        self.unfit: Counter[RejectionReason] = Counter()
        self.lost_rounds = 0
        self._saved = saved
        self._occurrences = Occurrences()
        self._any_was_fit = False
        self._unfit_rounds_in_a_row = 0
        self._keys_of_those_rounds: list[str] = []
        self._lost_requests: list[list[types.Content]] = []  # Simple repeats its request.

    @property
    def is_stalled(self) -> bool:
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
        """Return the model's whole answer, or `None` if it was unfit twice or cannot be had.

        `text_in` takes the proposed text out of an answer, as the optimizer will.
        """
        flaw = None
        for _ in range(2):
            key = self._occurrences.next(f"proposal:{digest(current)}")
            if (answer := await self._answer(key, llm, ask, flaw)) is None:
                logger.warning("a round is skipped, since the provider keeps rejecting its request")
                self.lost_rounds += 1
                return None
            proposed = text_in(answer.text)
            flaw = check_proposal(
                proposed, was_cut_off=answer.was_cut_off, current=current, seed=seed
            )
            if flaw is None:
                self._any_was_fit, self._unfit_rounds_in_a_row = True, 0
                self._keys_of_those_rounds.clear()
                return answer.text
            self.unfit[flaw.reason] += 1
            self._keys_of_those_rounds.append(key)
        self._unfit_rounds_in_a_row += 1
        if self.is_stalled and not self._any_was_fit:
            # Otherwise a resumed job would replay its way to the same failure.
            await self._saved.forget(self._keys_of_those_rounds)
            raise NoFitProposal(
                f"no proposal of the optimizer's model was fit: {self.summary()}. "
                "A resume asks for new ones"
            )
        if self.is_stalled:
            logger.warning("the search ends early, after these unfit proposals: %s", self.summary())
        return None

    def summary(self) -> str:
        return ", ".join(f"{count} {reason}" for reason, count in self.unfit.most_common())

    async def _answer(
        self, key: str, llm: BaseLlm, ask: Ask, flaw: Rejection | None
    ) -> _Answer | None:
        if (rejected := self._saved.get(f"rejected:{key}") or 0) >= _LOST_ITS_ROUND:
            return None
        if (found := self._saved.get(key)) is not None:
            return convert(found, _Answer)
        attempt = Attempt(accepts_unfinished=True)

        async def route(_: BaseLlm, request: LlmRequest, stream: bool, send: Send) -> Responses:
            request = _with_complaint(request, flaw)
            if rejected or request.contents in self._lost_requests:
                responses = await self._send_again(request, send)
            else:
                responses = [each async for each in send(request)]
            for response in responses:
                attempt.record_response(response)
            for response in responses:
                yield response

        try:
            text = await ask(models.routed(llm, route))
        except OptimizationProviderError:
            await self._saved.put(f"rejected:{key}", _FAILED_A_RUN)
            raise
        except _RoundLost:
            await self._saved.put(f"rejected:{key}", _LOST_ITS_ROUND)
            return None
        # A client that gives no finish reason can still be caught by a fence that never closes.
        is_open = text.count("```") == 1 and not text.rstrip().endswith("```")
        says_nothing = attempt.outcome.finish_reason is None
        answer = _Answer(text, was_cut_off=attempt.has_failed or (says_nothing and is_open))
        await self._saved.put(key, structs.asdict(answer))
        return answer

    async def _send_again(self, request: LlmRequest, send: Send) -> list[LlmResponse]:
        """Send a request that has failed before. Only a failure of the control fails the run."""
        run, attempt = inherited().run, Attempt(accepts_unfinished=True)
        assert run is not None
        contents = private_copy(request.contents)  # A client may write to the request.
        # With the same settings, so that a setting which the model rejects loses no round.
        control = request.model_copy(update={"contents": [private_copy(_ONE_LINE)]})
        try:
            with run.surviving_provider_errors():
                responses = [each async for each in send(request)]
        except OptimizationStopped:
            raise
        except Exception:
            logger.debug("a proposal's request has failed again", exc_info=True)
        else:
            for response in responses:
                attempt.record_response(response)
            attempt.reach_end()
            if attempt.outcome.status is CallStatus.COMPLETED:
                return responses
        async for _ in send(control):
            pass
        self._lost_requests.append(contents)
        raise _RoundLost


def _with_complaint(request: LlmRequest, flaw: Rejection | None) -> LlmRequest:
    if flaw is None:
        return request
    contents = private_copy(request.contents)
    contents[-1].parts[-1].text += f"\n\nYour last answer could not be used: {flaw.complaint}."
    return request.model_copy(update={"contents": contents})
