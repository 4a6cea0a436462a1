"""Notes which agents of a tree take part in a case, and what some of them receive and do.

ADK's own data for a case names no agent, and leaves out all that happens behind an `AgentTool`.
An agent's model calls show both, with any sampler that runs the candidate.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from contextlib import aclosing

from google.adk.models.llm_request import LlmRequest
from google.genai import types
from msgspec import Struct

from ..._budgets.root import bound_keys
from ..._runtime.batch import Batch
from ..._runtime.inherited import inherited
from ..seams.plugins import agent_behind
from .requests import Responses

# A reflection has to hold several cases, and must not outgrow its model's window.
MOST_STEPS = 12
MAX_CHARACTERS = 4000
_PLACEHOLDER = re.compile(r"\{[\w:.]+\??\}")


class Step(Struct):
    """One model call of an agent's."""

    received: str
    """What the request held beyond the agent's instruction and its previous step."""
    did: str = ""


class StepLog(Batch):
    """Lists every agent that calls its model, with the steps of those that are `followed`.

    `followed` has each one's instruction as it is written, before its placeholders are filled.
    """

    def __init__(self, followed: Mapping[str, str]) -> None:
        super().__init__(bound_keys())
        self.steps: dict[str, list[Step]] = {}
        self._followed = followed
        self._known_to: dict[str, list[str]] = {}

    def begin_step(self, agent: str, request: LlmRequest) -> Step | None:
        steps = self.steps.setdefault(agent, [])
        if agent not in self._followed or len(steps) == MOST_STEPS:
            return None
        lines = _lines_of(request.contents)
        known = [*self._known_to.get(agent, ()), *(steps[-1].did.splitlines() if steps else ())]
        self._known_to[agent] = lines
        goes_on = len(lines) > len(known) and lines[: len(known)] == known
        news = lines[len(known) :] if goes_on else lines
        filled = [] if steps else _filled_in(self._followed[agent], request)
        steps.append(Step(_shortened([*filled, *news])))
        return steps[-1]


def with_its_step_noted(request: LlmRequest, responses: Responses) -> Responses:
    log = next((each for each in reversed(inherited().batches) if isinstance(each, StepLog)), None)
    agent = agent_behind(request)
    step = log.begin_step(agent, request) if log and agent else None
    return responses if step is None else _noting(step, responses)


async def _noting(step: Step, responses: Responses) -> Responses:
    said: list[types.Content] = []
    async with aclosing(responses):
        async for response in responses:
            if response.content and not response.partial:
                said.append(response.content)
                step.did = _shortened(_lines_of(said))
            yield response


def _filled_in(instruction: str, request: LlmRequest) -> list[str]:
    """In a pipeline, what an earlier agent wrote reaches the next through a `{placeholder}`."""
    sent = request.config.system_instruction
    if not (_PLACEHOLDER.search(instruction) and isinstance(sent, str)):
        return []
    written = set(instruction.splitlines())
    return [f"instruction: {line}" for line in sent.splitlines() if line and line not in written]


def _lines_of(contents: Iterable[types.Content]) -> list[str]:
    parts = ((content.role, part) for content in contents for part in content.parts or ())
    texts = (f"{role}: {_in_words(part)}" for role, part in parts if not part.thought)
    return [line for text in texts for line in text.splitlines()]


def _in_words(part: types.Part) -> str:
    if call := part.function_call:
        return f"called {call.name} with {call.args}"
    if result := part.function_response:
        return f"{result.name} returned {result.response}"
    return "(something other than text)" if part.text is None else part.text


def _shortened(lines: list[str]) -> str:
    text, half = "\n".join(lines), MAX_CHARACTERS // 2
    return text if len(text) <= MAX_CHARACTERS else f"{text[:half]} (...) {text[-half:]}"
