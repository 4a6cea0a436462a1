"""The unified diff from the seed's texts to the best candidate's."""

import difflib
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ..._core.candidates import Prompts

_CONTEXT = 3
# difflib's time grows with the square of the lines, or faster when they repeat.
_MOST_LINES_TO_COMPARE = 1000


class DiffLine(NamedTuple):
    kind: Literal["heading", "same", "removed", "added"]
    text: str


def diff_of(seed: Prompts, best: Prompts, *, is_a_comparison: bool = False) -> list[DiffLine]:
    old, new = ("baseline", "candidate") if is_a_comparison else ("seed", "best")
    pairs = {"prompt": (seed.prompt, best.prompt)}
    for name, text in best.agents.items():
        pairs[f"prompt of {name}"] = seed.agents.get(name, ""), text
    for name, text in best.skills.items():
        pairs[f"skill {name}"] = seed.skills.get(name, ""), text
    lines = []
    for name, (before, after) in pairs.items():
        if before != after:
            lines += [
                DiffLine("heading", f"--- {old} {name}"),
                DiffLine("heading", f"+++ {new} {name}"),
            ]
            lines += _hunks(before.split("\n"), after.split("\n"))
    return lines


def _hunks(before: list[str], after: list[str]) -> Iterator[DiffLine]:
    """Only the part from the first change to the last is compared."""
    same_start = _lines_in_common(before, after)
    same_end = _lines_in_common(before[same_start:][::-1], after[same_start:][::-1])
    start, end = max(same_start - _CONTEXT, 0), max(same_end - _CONTEXT, 0)
    old, new = before[start : len(before) - end], after[start : len(after) - end]
    if max(len(old), len(new)) > _MOST_LINES_TO_COMPARE:
        sizes = f"{len(old):,} lines became {len(new):,}, from line {start + 1:,}"
        yield DiffLine("heading", f"(too long to compare: {sizes})")
        return
    for hunk in difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT):
        (_, old_from, _, new_from, _), (_, _, old_to, _, new_to) = hunk[0], hunk[-1]
        old_range = f"{start + old_from + 1},{old_to - old_from}"
        new_range = f"{start + new_from + 1},{new_to - new_from}"
        yield DiffLine("heading", f"@@ -{old_range} +{new_range} @@")
        for change, old_from, old_to, new_from, new_to in hunk:
            if change == "equal":
                yield from (DiffLine("same", f" {line}") for line in old[old_from:old_to])
            else:
                yield from (DiffLine("removed", f"-{line}") for line in old[old_from:old_to])
                yield from (DiffLine("added", f"+{line}") for line in new[new_from:new_to])


def _lines_in_common(one: list[str], other: list[str]) -> int:
    differing = (at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(one), len(other)))
