"""What happened in one run of a case. It holds the agent's answers, so it is never in a receipt."""

import json
import re
from typing import Literal

from msgspec import Struct

from .masking import Secrets

MAX_CHARACTERS = 4000
"""The longest text that is saved in full."""
MAX_ITEMS = 30
"""The most turns of a case, and tool calls of a turn, that are saved."""
_TEXT_FIELD = re.compile(r'"(\w+)": "((?:[^"\\]|\\.)*)')


class ToolCall(Struct, frozen=True, kw_only=True):
    """A tool call that an agent made, or that the case expected."""

    agent: str | None = None
    name: str
    arguments: str
    result: str | None = None


class Turn(Struct, frozen=True, kw_only=True):
    """One message of the user's, with the expected and the actual response."""

    earlier_messages: list[str] = []
    """The end of the history before a case's first turn, each as "user: ..." or "agent: ..."."""
    input: str
    expected_answer: str | None = None
    other_right_answers: list[str] = []
    expected_tool_calls: list[ToolCall] = []
    answer: str | None = None
    answered_by: str | None = None
    tool_calls: list[ToolCall] = []


class FailedRubric(Struct, frozen=True):
    """A rubric that the judge found unmet."""

    rubric: str
    reason: str | None
    """The judge's, where ADK keeps one."""


class Metric(Struct, frozen=True, kw_only=True):
    """One metric's result for the whole case."""

    name: str
    status: Literal["passed", "failed", "scored", "no verdict", "skipped"]
    """It is `scored` if the metric gives partial credit."""
    score: float | None = None
    threshold: float | None = None
    failed_rubrics: list[FailedRubric] = []
    reasons: list[str] = []
    """The fields that differ, or what a user's function said."""


class Answers(Struct, frozen=True, kw_only=True):
    """The conversation and the verdicts of one run of a case."""

    turns: list[Turn] = []
    metrics: list[Metric] = []
    reused_a_verdict: bool = False
    error_message: str | None = None
    """The masked message of what the agent raised. It is for users, and never for a request."""
    left_out: int = 0
    """How many turns and tool calls were past the limit."""
    error_type: str | None = None
    """The class of what the agent raised."""
    error_tool: str | None = None
    """The tool that raised it, if a tool did."""

    @property
    def raised(self) -> str | None:
        """What the agent raised and where, without the message."""
        if not (self.error_type or self.error_message):
            return None
        where = f" in the tool {self.error_tool}" if self.error_tool else ""
        return (self.error_type or "an exception") + where

    def masked(self) -> "Answers":
        """Hide the secrets of the errors in these answers, which a folder may hold unmasked."""
        secrets = Secrets()
        secrets.find_in_error(self.error_message)
        for text in (call.result for turn in self.turns for call in turn.tool_calls if call.result):
            try:
                secrets.find_in_result(json.loads(text))
            except (ValueError, RecursionError):  # It was cut short.
                secrets.find_in_result(dict(_TEXT_FIELD.findall(text)))
        return secrets.hidden_in(self)


def truncate(text: str) -> str:
    more = len(text) - MAX_CHARACTERS
    return text if more <= 0 else f"{text[:MAX_CHARACTERS]} [cut: {more:,} more characters]"
