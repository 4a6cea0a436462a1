"""Reads what one of ADK's turns says, and what it expects."""

from google.adk.evaluation.eval_case import Invocation
from google.genai import types

from ..._core.matching import written_out
from .turn_data import turn_data_of


def text_of(content: types.Content | None) -> str:
    parts = (content.parts if content else None) or ()
    return "".join(part.text or "" for part in parts if not part.thought)


def right_answers(expected: Invocation | None) -> tuple[str, ...]:
    """Return the answers of which any is right. A turn that expects none has none."""
    data = turn_data_of(expected)
    text = written_out(data.expected) or text_of(expected.final_response if expected else None)
    return data.any_of or ((text,) if text.strip() else ())


def cells_in(expected: Invocation | None) -> tuple[str, ...]:
    """Return the fields of the expected object that are columns of its row."""
    return turn_data_of(expected).cells
