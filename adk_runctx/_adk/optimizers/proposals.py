"""A job's proposals: each is saved and checked, and a rejected one is requested once more.

ADK's own code builds the request and reads the answer. We give it a model whose calls pass through
here, to add the user's rules and any reason for a rejection to the request, and to see whether an
answer was truncated. `checks` decides on the answer, and the decision is saved with it.

A request that still fails after its retries fails the run. A resume replays its way to the same
request, which could block the job for ever. So if the request fails again, we send the model a
one-line control request. If the control succeeds, the request itself is at fault, and the search
skips that round.
"""

from __future__ import annotations

from collections import Counter
from functools import partial

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types
from msgspec import convert, to_builtins

from ..._calls.attempt import Attempt
from ..._core.candidates import digest
from ..._core.copies import CopyCheck
from ..._core.errors import OptimizationProviderError, OptimizationStopped, SafeToQuoteError
from ..._core.rewrite_rules import NO_RULES, RewriteRules, statement_of
from ..._core.values import CallStatus
from ..._runtime.inherited import inherited
from ..._runtime.log import logger
from ..._runtime.saved import Occurrences, SavedWork
from ..metering import models
from ..metering.requests import Responses, Send, private_copy
from .checks import Check, Proposal, Rejection, RejectionReason, decided
from .host import Ask, TextToRewrite

_MAX_REJECTED_ROUNDS = 5
# The values saved under `rejected:KEY` when the provider fails a request. They are a stored format.
_FAILED_ONCE, _SKIPPED = 1, 2
_CONTROL_PROMPT = types.Content(role="user", parts=[types.Part(text="Answer with the word OK.")])


class NoFitProposal(SafeToQuoteError):
    """Every proposal was rejected. The class name is public, as a `terminal_error_type`."""


class _SkipRound(Exception):
    """The provider fails this request but answers the control, so the round is skipped."""


class Proposals:
    """Gets a job's proposals from its saved work or from the model, and counts the rejected.

    Without `rules` the default checks are still made, but no request states them.
    """

    def __init__(self, saved: SavedWork, rules: RewriteRules | None, copies: CopyCheck) -> None:
        self.rejected: Counter[RejectionReason] = Counter()
        self.restored: list[str] = []
        """The distinct prohibitions that were put back into accepted proposals, in order."""
        self.skipped_rounds = 0
        self._saved = saved
        self._rules = rules
        self._decide = partial(decided, rules=rules or NO_RULES, copies=copies)
        self._occurrences = Occurrences()
        self.has_a_candidate = False
        """Whether the search has anything but its seed to offer."""
        self._rejected_rounds_in_a_row = 0
        self._rejected_keys: list[str] = []
        self._skipped_requests: list[list[types.Content]] = []  # Simple sends a request again.

    @property
    def is_stalled(self) -> bool:
        """Whether so many rounds in a row were rejected that the search should end."""
        return self._rejected_rounds_in_a_row >= _MAX_REJECTED_ROUNDS

    async def propose(self, llm: BaseLlm, ask: Ask, text: TextToRewrite) -> str | None:
        """Return the answer for the search, or `None` if it was rejected twice or cannot be had."""
        rejection = None
        for _ in range(2):
            key = self._occurrences.next(f"proposal:{digest(text.current)}")
            if (answer := await self._saved_or_new_answer(key, llm, ask, text, rejection)) is None:
                logger.warning("a round is skipped, since the provider keeps rejecting its request")
                self.skipped_rounds += 1
                return None
            if (rejection := answer.rejection) is None:
                self.restored += [each for each in answer.restored if each not in self.restored]
                self.has_a_candidate, self._rejected_rounds_in_a_row = True, 0
                self._rejected_keys.clear()
                return answer.text
            self.rejected[rejection.reason] += 1
            self._rejected_keys.append(key)
        await self._count_rejected_round()
        return None

    async def _count_rejected_round(self) -> None:
        """Count a round with no usable proposal. Raise if the search stalls and never had one."""
        self._rejected_rounds_in_a_row += 1
        if not self.is_stalled:
            return
        if not self.has_a_candidate:
            # Otherwise a resumed job would replay its way to the same failure.
            await self._saved.forget(self._rejected_keys)
            raise NoFitProposal(
                f"every proposal of the optimizer's model was rejected: {self.summary()}. "
                "A resume asks for new ones"
            )
        logger.warning("the search ends early, after these rejected proposals: %s", self.summary())

    def summary(self) -> str:
        """Return the counts of rejected proposals by reason, such as "2 empty, 1 cut_off"."""
        return ", ".join(f"{count} {reason}" for reason, count in self.rejected.most_common())

    async def _saved_or_new_answer(
        self, key: str, llm: BaseLlm, ask: Ask, text: TextToRewrite, rejection: Rejection | None
    ) -> Proposal | None:
        """Replay the answer saved under `key`, or else ask and save. `None` skips the round."""
        if (failure_state := self._saved.get(f"rejected:{key}") or 0) >= _SKIPPED:
            return None
        if (found := self._saved.get(key)) is not None:
            return self._decide(convert(found, Proposal), text)
        attempt = Attempt(accepts_unfinished=True)
        addition = ""
        if self._rules is not None:
            addition = statement_of(self._rules, text.seed, text.current, text.reserved)
        if rejection is not None:
            addition += f"\n\nYour last answer could not be used: {rejection.feedback}."

        async def route(_: BaseLlm, request: LlmRequest, stream: bool, send: Send) -> Responses:
            request = _with_text_added(request, addition)
            if failure_state or request.contents in self._skipped_requests:
                responses = await self._resend_with_control(request, send)
            else:
                responses = [each async for each in send(request)]
            for response in responses:
                attempt.record_response(response)
            for response in responses:
                yield response

        try:
            written = await ask(models.routed(llm, route))
        except OptimizationProviderError:
            await self._saved.put(f"rejected:{key}", _FAILED_ONCE)
            raise
        except _SkipRound:
            await self._saved.put(f"rejected:{key}", _SKIPPED)
            return None
        # With no finish reason, a code fence that never closes is the only sign of truncation.
        has_open_fence = written.count("```") == 1 and not written.rstrip().endswith("```")
        looks_cut_off = attempt.outcome.finish_reason is None and has_open_fence
        checks = [each for each in Check if text.has_placeholders or each is not Check.PLACEHOLDERS]
        answer = self._decide(Proposal(written, attempt.has_failed or looks_cut_off, checks), text)
        await self._saved.put(key, to_builtins(answer))
        return answer

    async def _resend_with_control(self, request: LlmRequest, send: Send) -> list[LlmResponse]:
        """Send a request that has failed before. If it fails again, send the control request.

        Raise `_SkipRound` if the control succeeds. Only a failure of the control fails the run.
        """
        run, attempt = inherited().run, Attempt(accepts_unfinished=True)
        assert run is not None
        contents = private_copy(request.contents)  # A client may write to the request.
        # The control keeps the request's settings, so a bad setting fails the run, not one round.
        control = request.model_copy(update={"contents": [private_copy(_CONTROL_PROMPT)]})
        try:
            with run.tolerating_provider_errors():
                responses = [each async for each in send(request)]
        except OptimizationStopped:
            raise
        except Exception:
            logger.debug("a proposal's request has failed again", exc_info=True)
        else:
            for response in responses:
                attempt.record_response(response)
            attempt.record_end()
            if attempt.outcome.status is CallStatus.COMPLETED:
                return responses
        async for _ in send(control):
            pass
        self._skipped_requests.append(contents)
        raise _SkipRound


def _with_text_added(request: LlmRequest, addition: str) -> LlmRequest:
    """Return the request, with `addition` at the end of its last message."""
    if not addition:
        return request
    contents = private_copy(request.contents)
    contents[-1].parts[-1].text += addition
    return request.model_copy(update={"contents": contents})
