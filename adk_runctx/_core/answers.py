"""What is behind one case's score. It holds the agent's answers, so it is never in a receipt."""

from typing import Literal

from msgspec import Struct

MAX_CHARACTERS = 4000
"""Of each text."""
MAX_ITEMS = 30
"""Of a case's turns, and of a turn's tool calls."""


class ToolCall(Struct, frozen=True, kw_only=True):
    agent: str | None = None
    name: str
    arguments: str
    result: str | None = None


class Turn(Struct, frozen=True, kw_only=True):
    input: str
    expected_answer: str | None = None
    expected_tool_calls: list[ToolCall] = []
    answer: str | None = None
    answered_by: str | None = None
    tool_calls: list[ToolCall] = []


class FailedRubric(Struct, frozen=True):
    rubric: str
    reason: str | None
    """The judge's, where ADK keeps one."""


class Metric(Struct, frozen=True, kw_only=True):
    name: str
    status: Literal["passed", "failed", "no verdict", "skipped"]
    score: float | None = None
    threshold: float | None = None
    failed_rubrics: list[FailedRubric] = []


class Answers(Struct, frozen=True, kw_only=True):
    """One run of a case."""

    turns: list[Turn] = []
    metrics: list[Metric] = []
    reused_a_verdict: bool = False
    error_message: str | None = None
    """What the agent raised."""
    left_out: int = 0
    """How many turns and tool calls were past the limit."""


def truncate(text: str) -> str:
    more = len(text) - MAX_CHARACTERS
    return text if more <= 0 else f"{text[:MAX_CHARACTERS]} [cut: {more:,} more characters]"
