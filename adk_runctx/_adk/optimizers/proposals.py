"""A job's proposals: each is saved and checked, and a rejected one is requested once more.

ADK's own code builds the request and reads the answer. We give it a model whose calls pass through
here, to add the user's rules and any reason for a rejection to the request, and to see whether an
answer was truncated.

A request that still fails after its retries fails the run. A resume replays its way to the same
request, which could block the job for ever. So if the request fails again, we send the model a
one-line control request. If the control succeeds, the request itself is at fault, and the search
skips that round.
"""

from __future__ import annotations

import re
from collections import Counter
from enum import StrEnum
from typing import NamedTuple

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types
from msgspec import Struct, convert, structs

from ..._calls.attempt import Attempt
from ..._core.candidates import digest
from ..._core.errors import OptimizationProviderError, OptimizationStopped, SafeToQuoteError
from ..._core.rewrite_rules import RewriteRules, excerpt, passages_in, statement_of
from ..._core.values import CallStatus
from ..._runtime.inherited import inherited
from ..._runtime.log import logger
from ..._runtime.saved import Occurrences, SavedWork
from ..metering import models
from ..metering.requests import Responses, Send, private_copy
from ..seams.optimizers import placeholders_in
from .host import Ask, TextToRewrite

_MAX_REJECTED_ROUNDS = 5
# The values saved under `rejected:KEY` when the provider fails a request. They are a stored format.
_FAILED_ONCE, _SKIPPED = 1, 2
_CONTROL_PROMPT = types.Content(role="user", parts=[types.Part(text="Answer with the word OK.")])


_THINK_TAG = re.compile(r"</?think>", re.IGNORECASE)


class RejectionReason(StrEnum):
    """Why a proposal cannot be used as a prompt. The values are keys in the receipt."""

    EMPTY = "empty"
    CUT_OFF = "cut_off"
    THINK_BLOCK = "think_block"
    MISSING_PLACEHOLDER = "missing_placeholder"
    NEW_PLACEHOLDER = "new_placeholder"
    TOO_LONG = "too_long"
    MISSING_PASSAGE = "missing_passage"


class Rejection(NamedTuple):
    """Why a proposal was rejected, and what to tell the model about it."""

    reason: RejectionReason
    feedback: str


class _Answer(Struct, frozen=True):
    """A model's answer to a proposal request, as it is saved."""

    text: str
    was_cut_off: bool
    has_placeholders: bool = True
    """Whether its braces are checked. An answer saved without this field had them checked even in
    a skill. A replay must reject what that run rejected, or it would leave the saved work behind.
    """


def _check_proposal(answer: _Answer, text: TextToRewrite) -> Rejection | None:
    """Return why the answer cannot take the place of `text`, or `None` if it can."""
    proposed, current, seed = text.extract(answer.text), text.current, text.seed
    if answer.was_cut_off:
        feedback = "it was cut off before its end. Write a shorter one"
        return Rejection(RejectionReason.CUT_OFF, feedback)
    if not proposed.strip():
        return Rejection(RejectionReason.EMPTY, "it was empty")
    if _THINK_TAG.search(proposed) and not _THINK_TAG.search(seed):
        feedback = "it held a <think> block. Leave your reasoning out"
        return Rejection(RejectionReason.THINK_BLOCK, feedback)
    if not answer.has_placeholders:
        return None
    placeholders = placeholders_in(proposed)
    if missing := _required(placeholders_in(current)) - placeholders.keys():
        feedback = f"it left out {_in_braces(missing)}. Keep each placeholder exactly as it is"
        return Rejection(RejectionReason.MISSING_PLACEHOLDER, feedback)
    if added := _required(placeholders) - _required(placeholders_in(seed)):
        names = _in_braces(added)
        feedback = f"it added {names}, which nothing fills in. Put no new name in braces"
        return Rejection(RejectionReason.NEW_PLACEHOLDER, feedback)
    return None


def _check_rules(answer: _Answer, text: TextToRewrite, rules: RewriteRules) -> Rejection | None:
    """Return how the answer breaks the user's rules. The feedback names every rule broken."""
    proposed, broken = text.extract(answer.text), {}
    if rules.max_chars is not None and len(proposed) > rules.max_chars:
        length = f"it had {len(proposed)} characters, and the limit is {rules.max_chars}"
        broken[RejectionReason.TOO_LONG] = length
    kept = passages_in(proposed, rules)
    if missing := [excerpt(each) for each in passages_in(text.seed, rules) if each not in kept]:
        passages = f"it left out or changed the passage {' and '.join(missing)}"
        broken[RejectionReason.MISSING_PASSAGE] = passages
    return Rejection(next(iter(broken)), "; ".join(broken.values())) if broken else None


def _required(placeholders: dict[str, bool]) -> set[str]:
    """Return the names of the placeholders that are not optional, as `{name?}` is."""
    return {name for name, is_required in placeholders.items() if is_required}


def _in_braces(names: set[str]) -> str:
    return ", ".join(f"{{{name}}}" for name in sorted(names))


class NoFitProposal(SafeToQuoteError):
    """Every proposal was rejected. The class name is public, as a `terminal_error_type`."""


class _SkipRound(Exception):
    """The provider fails this request but answers the control, so the round is skipped."""


class Proposals:
    """Gets a job's proposals from its saved work or from the model, and counts the rejected."""

    def __init__(self, saved: SavedWork, rules: RewriteRules) -> None:
        self.rejected: Counter[RejectionReason] = Counter()
        self.skipped_rounds = 0
        self._saved = saved
        self._rules = rules
        self._occurrences = Occurrences()
        self._any_accepted = False
        self._rejected_rounds_in_a_row = 0
        self._rejected_keys: list[str] = []
        self._skipped_requests: list[list[types.Content]] = []  # Simple sends a request again.

    @property
    def is_stalled(self) -> bool:
        """Whether so many rounds in a row were rejected that the search should end."""
        return self._rejected_rounds_in_a_row >= _MAX_REJECTED_ROUNDS

    async def propose(self, llm: BaseLlm, ask: Ask, text: TextToRewrite) -> str | None:
        """Return the model's whole answer, or `None` if it was rejected twice or cannot be had."""
        rejection = None
        for _ in range(2):
            key = self._occurrences.next(f"proposal:{digest(text.current)}")
            if (answer := await self._saved_or_new_answer(key, llm, ask, text, rejection)) is None:
                logger.warning("a round is skipped, since the provider keeps rejecting its request")
                self.skipped_rounds += 1
                return None
            if self._rules.max_chars is not None:
                # GEPA's two optimizers extract different texts from an answer with outer space.
                answer = structs.replace(answer, text=answer.text.strip())
            rejection = _check_proposal(answer, text) or _check_rules(answer, text, self._rules)
            if rejection is None:
                self._any_accepted, self._rejected_rounds_in_a_row = True, 0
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
        if not self._any_accepted:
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
    ) -> _Answer | None:
        """Replay the answer saved under `key`, or else ask and save. `None` skips the round."""
        if (failure_state := self._saved.get(f"rejected:{key}") or 0) >= _SKIPPED:
            return None
        if (found := self._saved.get(key)) is not None:
            return convert(found, _Answer)
        attempt, addition = Attempt(accepts_unfinished=True), statement_of(self._rules, text.seed)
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
        answer = _Answer(written, attempt.has_failed or looks_cut_off, text.has_placeholders)
        await self._saved.put(key, structs.asdict(answer))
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
