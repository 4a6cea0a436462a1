"""The unified diff from the seed's texts to the best candidate's."""

import difflib
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from .._core.candidates import Prompts
from .._record.record import TargetSpec

_CONTEXT = 3
# difflib's time grows with the square of the lines, or faster when they repeat.
_MOST_LINES_TO_COMPARE, _MOST_PAIRS_OF_EQUAL_LINES = 5000, 2_000_000
_FEWEST_WORDS_TO_MARK, _MOST_WORDS_TO_MARK = 3, 2000
_LONG_LINE = 100
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3000-\u9fff]|[^\s\u3000-\u9fff]+")

Spans = tuple[tuple[int, int], ...]


class DiffLine(NamedTuple):
    """One line of a diff, with its leading `+`, `-` or space."""

    kind: Literal["heading", "same", "removed", "added"]
    text: str
    changed: Spans = ()
    """Where `text` differs from the similar line that it replaces or is replaced by."""

    def pieces(self) -> Iterator[tuple[str, bool]]:
        """Yield the text bit by bit, each with whether it is changed."""
        edges = [0, *(edge for span in self.changed for edge in span), len(self.text)]
        for number, (start, end) in enumerate(itertools.pairwise(edges)):
            yield self.text[start:end], number % 2 == 1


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
    spans = [_changed_words(f"-{a}", f"+{b}") for a, b in zip(old, new, strict=False)]
    for number, line in enumerate(old):
        yield DiffLine("removed", f"-{line}", spans[number][0] if number < len(spans) else ())
    for number, line in enumerate(new):
        yield DiffLine("added", f"+{line}", spans[number][1] if number < len(spans) else ())


def _changed_words(old: str, new: str) -> tuple[Spans, Spans]:
    """Find the words that differ, unless the lines are short, very long or hardly alike."""
    words = [list(_WORD.finditer(line, 1)) for line in (old, new)]  # after the - or +
    if not all(_FEWEST_WORDS_TO_MARK <= len(each) <= _MOST_WORDS_TO_MARK for each in words):
        return (), ()
    before, after = ([word[0] for word in each] for each in words)
    matcher = difflib.SequenceMatcher(None, before, after)
    if matcher.ratio() < 0.5:
        return (), ()
    changes = [each for each in matcher.get_opcodes() if each[0] != "equal"]
    return (
        tuple((words[0][a].start(), words[0][b - 1].end()) for _, a, b, _, _ in changes if a < b),
        tuple((words[1][a].start(), words[1][b - 1].end()) for _, _, _, a, b in changes if a < b),
    )


def as_text(diff: dict[str, list[DiffLine]], old: str, new: str) -> Iterator[str]:
    """Lay the diff out for a terminal, where a long line is followed by its changed words."""
    for name, lines in diff.items():
        yield f"--- {old} {name}\n+++ {new} {name}" if lines else f"=== {name}: unchanged"
        for line in lines:
            yield line.text
            if line.changed and len(line.text) > _LONG_LINE:
                words = (piece for piece, is_changed in line.pieces() if is_changed)
                yield f"? {line.kind}: {' | '.join(words)}"


def _common_prefix_length(one: list[str], other: list[str]) -> int:
    differing = (at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(one), len(other)))
