"""What a row says about a turn beyond what ADK's `Invocation` has fields for.

It travels with the expected `Invocation` through ADK's copies, and is in none of its dumps.
"""

from typing import Any

from msgspec import Struct

_ATTRIBUTE = "_adk_runctx_turn_data"


class TurnData(Struct, frozen=True, kw_only=True):
    """The defaults describe a turn of one of ADK's own eval sets."""

    row: dict[str, Any] = {}
    """All the row's columns, as the file has them."""
    expected: Any = None
    """The expected answer as the file has it. The turn's `final_response` is its text."""
    cells: tuple[str, ...] = ()
    """The columns that make up `expected`, if there are several."""
    any_of: tuple[str, ...] = ()
    """Answers of which any is right, if there are several. The first is the `final_response`."""
    has_tool_names_only: bool = False
    """Whether the expected tool calls say nothing about their arguments."""


_NONE = TurnData()


def set_turn_data(turn: object, data: TurnData) -> None:
    vars(turn)[_ATTRIBUTE] = data


def turn_data_of(turn: object) -> TurnData:
    data: TurnData = vars(turn).get(_ATTRIBUTE, _NONE) if turn is not None else _NONE
    return data
