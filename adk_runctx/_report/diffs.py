"""The unified diff from the seed's texts to the best candidate's."""

import difflib
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from .._core.candidates import Prompts, join_names
from .._record.record import TargetSpec

_CONTEXT = 3
# difflib's time grows with the square of the lines, or faster when they repeat.
_MOST_LINES_TO_COMPARE, _MOST_PAIRS_OF_EQUAL_LINES = 5000, 2_000_000
_FEWEST_WORDS_TO_MARK, _MOST_WORDS_TO_MARK = 3, 2000
_LONG_LINE = 100
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"\s*+(?:[\u3000-\u9fff]|[^\s\u3000-\u9fff]+)|\s+")
_MARKS = {"same": "{}", "removed": "[-{}-]", "added": "{{+{}+}}"}

Piece = tuple[Literal["same", "removed", "added"], str]


class DiffLine(NamedTuple):
    """One line of a diff, with its leading `+`, `-` or space.

    A long line of which little has changed stands only once, after a `~`.
    """

    kind: Literal["heading", "same", "removed", "added", "changed"]
    text: str
    marked: tuple[Piece, ...] = ()
    """The line bit by bit, if it is known which of its words have changed."""


def diff_of(seed: Prompts, best: Prompts, spec: TargetSpec) -> dict[str, list[DiffLine]]:
    """Return the diff of each text that changed, by its name. An unchanged target's is empty."""
    root = "prompt" if spec.is_root_only else f"prompt of {spec.root}"
    pairs = {root: (seed.prompt, best.prompt)}
    for name, text in best.agents.items():
        pairs[f"prompt of {name}"] = seed.agents.get(name, ""), text
    for name, text in best.skills.items():
        pairs[f"skill {name}"] = seed.skills.get(name, ""), text
    diff: dict[str, list[DiffLine]] = {}
    if not spec.is_root_only:
        diff = {f"prompt of {name}": [] for name in spec.targets}
    for name, texts in pairs.items():
        before, after = (re.split(r"\r\n|\n", text.rstrip("\r\n")) for text in texts)
        if before != after:
            diff[name] = list(_hunks(before, after))
    return diff


def _hunks(before: list[str], after: list[str]) -> Iterator[DiffLine]:
    """Yield the diff of two texts. Only the part from the first change to the last is compared."""
    same_start = _common_prefix_length(before, after)
    same_end = _common_prefix_length(before[same_start:][::-1], after[same_start:][::-1])
    start, tail = max(same_start - _CONTEXT, 0), max(same_end - _CONTEXT, 0)
    old, new = before[start : len(before) - tail], after[start : len(after) - tail]
    equal_pairs = sum(map(Counter(old).__getitem__, new))
    if max(len(old), len(new)) > _MOST_LINES_TO_COMPARE or equal_pairs > _MOST_PAIRS_OF_EQUAL_LINES:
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
                yield from _replacement(old[old_from:old_to], new[new_from:new_to])


def _replacement(old: list[str], new: list[str]) -> Iterator[DiffLine]:
    removed, added = list[DiffLine](), list[DiffLine]()
    for before, after in itertools.zip_longest(old, new):
        pieces = () if None in (before, after) else _word_by_word(before, after)
        if pieces and len(before) > _LONG_LINE:
            text = "".join(_MARKS[kind].format(_elided(kind, piece)) for kind, piece in pieces)
            yield from (*removed, *added, DiffLine("changed", f"~{text}", (("same", "~"), *pieces)))
            removed, added = [], []
            continue
        if before is not None:
            removed.append(_one_side("removed", "-", before, pieces))
        if after is not None:
            added.append(_one_side("added", "+", after, pieces))
    yield from (*removed, *added)


def _elided(kind: str, piece: str) -> str:
    """Leave out the middle of a long stretch that has not changed."""
    if kind != "same" or len(piece) <= 2 * _LONG_LINE:
        return piece
    return f"{piece[: _LONG_LINE // 2]} [...] {piece[-_LONG_LINE // 2 :]}"


def _one_side(kind: Any, sign: str, line: str, pieces: tuple[Piece, ...]) -> DiffLine:
    own = tuple(each for each in pieces if each[0] in ("same", kind))
    return DiffLine(kind, sign + line, own and (("same", sign), *own))


def _word_by_word(old: str, new: str) -> tuple[Piece, ...]:
    """Merge two lines, unless they are short, very long or hardly alike."""
    before, after = _WORD.findall(old), _WORD.findall(new)
    if not all(
        _FEWEST_WORDS_TO_MARK <= len(each) <= _MOST_WORDS_TO_MARK for each in (before, after)
    ):
        return ()
    matcher = difflib.SequenceMatcher(None, before, after)
    if matcher.ratio() < 0.5:
        return ()
    pieces: list[Piece] = []
    for change, old_from, old_to, new_from, new_to in matcher.get_opcodes():
        gone, come = "".join(before[old_from:old_to]), "".join(after[new_from:new_to])
        # The space before a word is part of it, and is marked only if it changes.
        space = come.removesuffix(come.lstrip())
        same = gone if change == "equal" else space * gone.startswith(space)
        pieces += [("same", same), ("removed", gone[len(same) :]), ("added", come[len(same) :])]
    return tuple(each for each in pieces if each[1])


def as_text(diff: dict[str, list[DiffLine]], old: str, new: str) -> Iterator[str]:
    for name, lines in diff.items():
        if lines:
            yield f"--- {old} {name}\n+++ {new} {name}"
            yield from (line.text for line in lines)
    if unchanged := unchanged_in(diff):
        yield f"=== unchanged: {unchanged}"


def unchanged_in(diff: dict[str, list[DiffLine]]) -> str:
    return join_names([name.removeprefix("prompt of ") for name in diff if not diff[name]])


def _common_prefix_length(one: list[str], other: list[str]) -> int:
    differing = (at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(one), len(other)))
