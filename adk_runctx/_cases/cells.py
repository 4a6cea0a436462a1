"""Reads the values in a row's cells. A `ValueError` says what the cell should hold."""

import ast
import json
import re
import warnings
from contextlib import suppress
from itertools import product
from string import ascii_uppercase
from typing import Any

from .._core.matching import written_out
from .._runtime.text_files import parse_json

_LIST_OF_TEXTS = re.compile(r"""\s*(\[\s*['"]|[({]\s*['"].*[)}]\s*$|array\()""", re.DOTALL)
# As in `[4 5]` and `(4, 5)`. `(A)`, `[0, 1)` and `[A] Rome [B] Oslo` are texts.
_BARE_LIST = re.compile(r"\[(\[.*|[^\[\]]*)\]|[({][^(){},]*,[^(){}]*[)}]", re.DOTALL)
_LETTERS = [*ascii_uppercase, *map("".join, product(ascii_uppercase, repeat=2))]
_TOOLS = (
    'must be JSON such as ["find_order"], or [{"tool_name": "find_order", "tool_input": '
    '{"id": 7}}], or [] for no calls'
)


def is_blank(cell: object) -> bool:
    """An empty list is not blank. NaN is, since pandas writes it for an empty cell."""
    return not cell.strip() if isinstance(cell, str) else cell is None or cell != cell


def text_of(cell: object) -> str:
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)


def parsed(cell: Any, *, as_python: bool = True) -> Any:
    """Return the list or dict that a text spells, or else the cell. Pandas spells as Python."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    with suppress(ValueError):
        return parse_json(cell, "")
    if as_python and len(cell) < 2**20:  # A syntax tree takes far more memory than its text.
        errors = SyntaxError, ValueError, TypeError, MemoryError, RecursionError
        with suppress(*errors), warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(cell.strip())
            # Python would join the texts of numpy's `['a' 'b']` into one.
            if repr(value).replace(" ", "") == cell.strip().replace(" ", ""):
                return parse_json(json.dumps(value), "")
    return cell


def answers_in(cell: Any, *, in_a_table: bool) -> list[str]:
    """Return the answers of which any is right. Outside a table, a text is never a list."""
    value = parsed(cell) if in_a_table else cell
    items = value if isinstance(value, list) else [value]
    is_misspelled = isinstance(value, str) and (
        _looks_like_a_list(value)
        if in_a_table
        else _LIST_OF_TEXTS.match(value) and not isinstance(parsed(value, as_python=False), dict)
    )
    if is_misspelled or any(isinstance(item, dict | list) for item in items):
        raise ValueError('must be a text, or a JSON list of right answers such as ["NYC", "NY"]')
    texts = (written_out(item) or text_of(item) for item in items if not is_blank(item))
    return list(dict.fromkeys(texts))


def _looks_like_a_list(text: str) -> bool:
    return bool(_LIST_OF_TEXTS.match(text) or _BARE_LIST.fullmatch(text.strip()))


def lettered(cell: Any) -> str:
    """Return a list of choices as the lines `A) ...`, and anything else as its text."""
    if isinstance(choices := parsed(cell), str) and _looks_like_a_list(choices):
        raise ValueError('must be a JSON list such as ["Rome", "Oslo"], or a text with no brackets')
    if not isinstance(choices, list) or len(choices) > len(_LETTERS):
        return text_of(cell)
    return "\n".join(f"{_LETTERS[index]}) {text_of(each)}" for index, each in enumerate(choices))


def tool_calls_in(cell: Any) -> list[dict[str, Any]]:
    """Return each call's `name`, and its `args` unless the cell has only names."""
    if not isinstance(items := parsed(cell), list):
        raise ValueError(_TOOLS)
    calls = []
    for item in items:
        match item:
            case {"tool_name": str(name), "tool_input": dict() | None as args} if name.strip():
                calls.append({"name": name, "args": args})
            case str(name) if name.strip():
                calls.append({"name": name.strip()})
            case {"tool_name": str(name), **others} if name.strip() and not others:
                calls.append({"name": name})
            case _:
                raise ValueError(_TOOLS)
    if len(set(map(len, calls))) > 1:
        raise ValueError("must give the tool_input of every call, or of none")
    return calls


def state_in(cell: Any) -> dict[str, Any]:
    if not isinstance(state := parsed(cell), dict):
        raise ValueError('must be JSON such as {"plan": "gold"}')
    return state
