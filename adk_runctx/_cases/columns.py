"""Finds the columns of each role by their names."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from .._core.errors import BadInput

ROLES = {
    "input": ("input", "prompt", "question", "query", "text", "messages"),
    "history": ("history", "conversation_history"),
    "expected": (
        *("expected", "expected_answer", "expected_response", "expected_output"),
        *("reference", "reference_answer", "ground_truth", "answer", "label"),
    ),
    "any_of": ("any_of", "ideal", "target", "answers", "accepted_answers", "ground_truths"),
    "tools": ("expected_tool_use", "expected_tools", "reference_trajectory"),
    "rubric": ("rubric", "rubrics"),
    "state": ("state",),
    "id": ("id", "eval_id", "eval_case_id"),
    "split": ("split",),
}
"""The names by which the column of each role is found."""
CHOICES = ("choices", "options")
_MAY_BE_INPUT = ("context", "contexts", "passage", "document", *CHOICES)
_MAX_COLUMNS = 16_384  # as in Excel

Columns = dict[str, list[str]]
"""The names of the columns of each role. Among those that a user chose, `[]` means no column."""


def chosen_columns(given: Mapping[str, str | Sequence[str]]) -> Columns:
    chosen = {}
    for role, value in given.items():
        names = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(name, str) for name in names):
            raise BadInput(f"the column for {role!r} must be a name or a list of names")
        chosen[role] = [str(name) for name in dict.fromkeys(names) if name]
        if len(chosen[role]) > 1 and role not in ("input", "expected"):
            raise BadInput(f"give --column {role} once: only input and expected can be repeated")
    if chosen.get("expected") and chosen.get("any_of"):
        raise BadInput("give --column expected or --column any_of, and not both")
    return chosen


def find_columns(names: Sequence[str], chosen: Columns, path: Path) -> Columns:
    """Return the columns of each role that has any. `chosen` overrides the usual names."""
    if len(names) > _MAX_COLUMNS:
        raise BadInput(f"{path} has more than the limit of {_MAX_COLUMNS:,} columns")
    columns = matches(names, chosen)
    for role in ROLES:
        found = columns.get(role, [])
        for name in chosen.get(role, ()):
            _require_one(_named(name, names), role, f" named {name!r}", names, path)
        if not chosen.get(role) and (found or role == "input"):
            _require_one(found, role, "", names, path)
    if "expected" in columns and "any_of" in columns:
        (one,), (other,) = columns["expected"], columns["any_of"]
        raise BadInput(
            f"{path}: both {one!r} and {other!r} could hold the right answer. Choose one with "
            f"{flag('expected', one)} or {flag('any_of', other)}"
        )
    return columns


def matches(names: Sequence[str], chosen: Columns) -> Columns:
    """Return all the columns that could have each role."""
    taken = {plain(name) for each in chosen.values() for name in each}
    free = [(name, key) for name in names if (key := plain(name)) not in taken]
    found = {role: [name for name, key in free if key in usual] for role, usual in ROLES.items()}
    found |= {role: [n for c in each for n in _named(c, names)] for role, each in chosen.items()}
    if chosen.get("any_of"):
        del found["expected"]
    elif chosen.get("expected") or any(plain(n).startswith("expected") for n in found["expected"]):
        del found["any_of"]
    return {role: each for role, each in found.items() if each}


def refuse_parts_of_the_question(ignored: Sequence[str], inputs: Sequence[str], path: Path) -> None:
    """Make the user say whether a column such as `context` is sent to the agent."""
    if unclear := [name for name in ignored if plain(name) in _MAY_BE_INPUT]:
        alone, others = (" ".join(flag("input", n) for n in each) for each in (inputs, unclear))
        raise BadInput(
            f"{path}: {' and '.join(map(repr, unclear))} may be part of the question. To send "
            f"that too, pass {alone} {others}. To leave it out, pass {alone}"
        )


def flag(role: str, name: str) -> str:
    return f"--column {shlex.quote(f'{role}={name}')}"


def plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def _named(wanted: str, names: Sequence[str]) -> list[str]:
    key = plain(wanted)
    similar = [name for name in names if name and plain(name) == key]
    return [name for name in similar if name == wanted] or similar


def _require_one(found: list[str], role: str, named: str, names: Sequence[str], path: Path) -> None:
    if len(found) != 1:
        problem = f"{len(found)} columns" if found else "no column"
        raise BadInput(
            f"{path} has {problem}{named} for {role!r}. Its columns are: "
            f"{', '.join(repr(name[:60]) for name in names[:40] if name) or 'none'}. "
            f"Choose one with {flag(role, found[0] if found else 'NAME')}"
            + (", after giving each its own name" if len(set(found)) < len(found) else "")
        )
