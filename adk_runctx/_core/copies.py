"""Tells whether a proposal copies from a case: an email address, a long number or a run of words.

Each text is reduced to a set of *pieces*, so a check takes as long as the proposal does to read,
however many cases have been shown. A number's pieces are its digits without their separators,
each of its long groups, and each run of eight digits. A shorter run would take 500000 for a part
of 1500000.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

_DIGITS, _DIGITS_OF_A_PART, _WORDS = 6, 8, 8
_CHARACTERS = 14  # about eight words, in a script that has no spaces
_FEWEST_THAT_SHARE = 3  # Two runs of cases that agree say too little about the other cases.

_LETTER = r"a-z0-9\u00e0-\u024f\u0370-\u052f"
_EMAIL = re.compile(
    rf"(?<![{_LETTER}_.+-])[_.+-]*+([{_LETTER}_.+-]++@[{_LETTER}-]++(?:\.[{_LETTER}]+(?:-+[{_LETTER}]+)*)+)"
)
_NUMBER = re.compile(rf"\d(?:[ -]{{0,3}}\d){{{_DIGITS - 1},}}")
_MAY_BE_A_NUMBER = re.compile(rf"\d(?:[ ./-]{{0,3}}\d){{{_DIGITS - 1}}}")
_IN_GROUPS = re.compile(r"(?<!\d)\d++(?:[./]\d++){2,}")  # Two are a decimal or a fraction.
_YEAR, _MONTH, _DAY = r"(?:19|20)\d\d", r"(?:0?[1-9]|1[0-2])", r"(?:0?[1-9]|[12]\d|3[01])"
_DATE_FORMS = (
    rf"{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}",
    rf"(?:{_DAY}[-/.]{_MONTH}|{_MONTH}[-/.]{_DAY})[-/.](?:{_YEAR}|\d\d)",
    rf"(?<!\d )(?:{_YEAR} {_MONTH} {_DAY}|{_DAY} {_DAY} {_YEAR})(?! \d)",
    rf"{_YEAR}(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])",
    rf"{_YEAR} ?- ?(?:{_YEAR}|\d\d)|{_MONTH}[-/]{_YEAR}",
    rf"\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.? (?:{_DAY},? )?{_YEAR}",
    r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?",
)
# Digits that a hyphen or a dot joins to further ones are part of an identifier.
_DATE = re.compile(rf"(?<!\d)(?<!\d[-.])(?:{'|'.join(_DATE_FORMS)})(?![-.]?\d)")
_UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W_{_UNSPACED}]+")
_UNSPACED_CHARACTER = re.compile(f"[{_UNSPACED}]")
_SPELLINGS = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
    | dict.fromkeys("'\u2019\u02bc\\\u200b\u00ad", "")
    | {"\t": " "}
)


class CaseText(NamedTuple):
    """The texts of one case, or of one run of it."""

    inputs: Sequence[str] = ()
    others: Sequence[str] = ()
    """Its state, its expected answer and its tools' results. Their wording may be copied."""


class CopyCheck:
    """Remembers the cases that a search has shown, and finds what a proposal copies from them.

    Args:
        allowed: Texts whose contents are no copy, such as the seed and the guidance.
        all_cases: Returns the job's cases as they are written, or a fair sample of them. It is
            called at most once, and only if a proposal looks like a copy.
    """

    def __init__(self, allowed: Sequence[str], all_cases: Callable[[], Iterable[CaseText]]) -> None:
        self._allowed = allowed
        self._all_cases = all_cases
        self._shown: set[Hashable] = set()
        self._from_runs: dict[str, set[Hashable]] = {}
        self._holders: Counter[Hashable] = Counter()  # of the pieces in `_from_runs`

    def add(self, case_id: str, written: CaseText, run: CaseText) -> None:
        """Remember a case. `run` is what running it gave, such as its tools' results."""
        known, found = _pieces_of(written), _pieces_of(run)
        self._shown |= known | found
        earlier = self._from_runs.setdefault(case_id, set())
        self._holders.update(new := found - known - earlier)
        earlier |= new

    def copied_in(self, proposal: str) -> list[str]:
        """Name the kinds of text that the proposal copies. The names quote nothing."""
        text = _folded(proposal)
        kinds = {"an email address": _emails_in(text), "a long number": _numbers_in(text)}
        found = [kind for kind, pieces in kinds.items() if any(map(self._is_a_copy, pieces))]
        if any(map(self._copies_a_run, _runs_in(text))):
            found.append("the wording of an input")
        return found

    def _is_a_copy(self, piece: Hashable) -> bool:
        return piece in self._shown and not self._is_free(piece)

    def _copies_a_run(self, runs: list[tuple[str, ...]]) -> bool:
        """A run that is mostly the end or the start of free text is no copy."""
        if not (copied := [start for start, run in enumerate(runs) if self._is_a_copy(run)]):
            return False
        size = len(runs[0])
        free = {i + n for i, run in enumerate(runs) if self._is_free(run) for n in range(size)}
        return any(len(free.intersection(range(i, i + size))) <= size // 2 for i in copied)

    def _is_free(self, piece: Hashable) -> bool:
        """Whether the piece is allowed, or more than half of the cases share it.

        What only a run gives is known just for the cases that were shown, so those have to tell.
        """
        if piece in self._allowed_pieces or piece in self._shared_pieces:
            return True
        holders = self._holders[piece]
        return holders >= _FEWEST_THAT_SHARE and holders * 2 > len(self._from_runs)

    @cached_property
    def _allowed_pieces(self) -> set[Hashable]:
        return _pieces_of(CaseText(self._allowed))

    @cached_property
    def _shared_pieces(self) -> set[Hashable]:
        cases = list(self._all_cases())
        holders = Counter(piece for case in cases for piece in _pieces_of(case))
        return {piece for piece, count in holders.items() if count > max(len(cases) / 2, 1)}


def has_personal_details(text: str) -> bool:
    """Whether the text holds an email address or a long number."""
    text = _folded(text)
    return any(_emails_in(text)) or any(_numbers_in(text))


def _pieces_of(case: CaseText) -> set[Hashable]:
    inputs = list(map(_folded, case.inputs))
    whole = "\n".join([*inputs, _folded("\n".join(case.others))])
    pieces: set[Hashable] = {*_emails_in(whole), *_numbers_in(whole)}
    return pieces.union(*(runs for text in inputs for runs in _runs_in(text)))


def _folded(text: str) -> str:
    """Return one spelling of the text. JSON's and Markdown's escapes are undone too."""
    text = re.sub(r"\\[nrt]", "\n", text)
    return unicodedata.normalize("NFKC", text).casefold().translate(_SPELLINGS)


def _emails_in(text: str) -> list[str]:
    return _EMAIL.findall(text) if "@" in text else []


def _numbers_in(text: str) -> Iterator[str]:
    if _MAY_BE_A_NUMBER.search(text):  # It is far quicker than the search for dates.
        text = _IN_GROUPS.sub(lambda found: re.sub("[./]", "-", found[0]), _DATE.sub("\n", text))
        for number in _NUMBER.findall(text):
            digits = number.replace(" ", "").replace("-", "")
            yield digits
            yield from (group for group in re.split("[ -]", number) if len(group) >= _DIGITS)
            yield from map("".join, _windows(digits, _DIGITS_OF_A_PART))


def _runs_in(text: str) -> Iterator[list[tuple[str, ...]]]:
    """Yield the runs of words in order, and then those of characters in scripts without spaces."""
    yield _windows(_WORD.findall(text), _WORDS)
    yield _windows(_UNSPACED_CHARACTER.findall(text), _CHARACTERS)


def _windows(items: Sequence[str], size: int) -> list[tuple[str, ...]]:
    return list(zip(*(items[start:] for start in range(size)), strict=False))
