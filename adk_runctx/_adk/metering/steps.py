"""Logs which agents of a tree take part in a case, and what the traced ones receive and do.

ADK's own data for a case names no agent, and leaves out all that happens behind an `AgentTool`.
An agent's model calls show both, with any sampler that runs the candidate.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import aclosing
from typing import cast

from google.adk.models.llm_request import LlmRequest
from google.genai import types
from msgspec import Struct

from ..._runtime.inherited import inherited
from ..._runtime.masked_logs import secrets_of_case
from ..seams.plugins import agent_name_of
from .requests import Responses

# A reflection prompt holds the steps of several cases, and must fit its model's context window.
_MAX_STEPS = 12  # for each agent
_MAX_CHARACTERS = 4000  # for each text of a step
_PLACEHOLDER = re.compile(r"\{[\w:.]+\??\}")


class Step(Struct):
    """One model call of an agent. The field names are stored keys."""

    received: str
    """What the request held beyond the agent's instruction and its previous step."""
    did: str = ""
    """The model's answer: its text and its tool calls."""


class StepLog:
    """Lists every agent that calls its model during one case, with the steps of the traced ones.

    `traced` maps an agent's name to its instruction, before the placeholders are filled.
    """

    def __init__(self, traced: Mapping[str, str]) -> None:
        self.steps: dict[str, list[Step]] = {}
        self._traced = traced
        self._last_request: dict[str, list[str]] = {}  # by agent, as lines

    def begin_step(self, agent: str, request: LlmRequest) -> Step | None:
        """Log a request. Return the step to which its answer belongs, if steps are kept."""
        steps = self.steps.setdefault(agent, [])
        if agent not in self._traced or len(steps) == _MAX_STEPS:
            return None
        lines = _lines_of(request.contents)
        seen = [*self._last_request.get(agent, ()), *(steps[-1].did.splitlines() if steps else ())]
        self._last_request[agent] = lines
        is_continuation = len(lines) > len(seen) and lines[: len(seen)] == seen
        new_lines = lines[len(seen) :] if is_continuation else lines
        filled = [] if steps else _filled_instruction_lines(self._traced[agent], request)
        steps.append(Step(_join_and_shorten([*filled, *new_lines])))
        return steps[-1]


def with_step_logged(request: LlmRequest, responses: Responses) -> Responses:
    """Pass on the responses to an agent's request, and add the call to the case's `StepLog`."""
    log = cast(StepLog | None, inherited().step_log)
    agent = agent_name_of(request)
    step = log.begin_step(agent, request) if log and agent else None
    return responses if step is None else _log_responses(step, responses)


async def _log_responses(step: Step, responses: Responses) -> Responses:
    contents: list[types.Content] = []
    async with aclosing(responses):
        async for response in responses:
            if response.content and not response.partial:
                contents.append(response.content)
                step.did = _join_and_shorten(_lines_of(contents))
            yield response


def _filled_instruction_lines(template: str, request: LlmRequest) -> list[str]:
    """Return the lines of the system instruction that differ from a template with placeholders.

    In a pipeline, what an earlier agent wrote reaches the next through a `{placeholder}`.
    """
    sent = request.config.system_instruction
    if not (_PLACEHOLDER.search(template) and isinstance(sent, str)):
        return []
    written = set(template.splitlines())
    return [f"instruction: {line}" for line in sent.splitlines() if line and line not in written]


def _lines_of(contents: Iterable[types.Content]) -> list[str]:
    masked = secrets_of_case().hidden_in(list(contents))  # before `repr` escapes a secret
    parts = ((content.role, part) for content in masked for part in content.parts or ())
    texts = (f"{role}: {_describe_part(part)}" for role, part in parts if not part.thought)
    return [line for text in texts for line in text.splitlines()]


def _describe_part(part: types.Part) -> str:
    if call := part.function_call:
        return f"called {call.name} with {call.args}"
    if result := part.function_response:
        return f"{result.name} returned {result.response}"
    return "(something other than text)" if part.text is None else part.text


def _join_and_shorten(lines: list[str]) -> str:
    """Join the lines, and cut out the middle if the text is too long."""
    text = secrets_of_case().hidden_in("\n".join(lines))  # before a cut can split a secret
    half = _MAX_CHARACTERS // 2
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:half]} (...) {text[-half:]}"
