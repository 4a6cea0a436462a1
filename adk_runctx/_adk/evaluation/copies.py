"""Finds the cases that repeat another, exactly or nearly.

A prompt that has memorized one case passes its copies too, so they are no further evidence. Two
cases are *copies* if the agent is given the same. They are *near-copies* if they are alike in
everything but their messages' letter case, white space, punctuation, or runs of four or more
digits. Where cases that differ only in such digits expect different things, the digits matter.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

from ..._core.candidates import digest
from ..metering.samplers import AnySampler, ids_in, local_eval_cases
from .fingerprint import expectation_digest, id_key, input_of
from .turns import text_of

_LONG_NUMBER = re.compile(r"\d{4,}")


class _SpacesAndPunctuation(dict[int, int | None]):
    """A table with which `str.translate` deletes them. It is filled as characters come up."""

    def __missing__(self, code: int) -> int | None:
        is_dropped = chr(code).isspace() or unicodedata.category(chr(code)).startswith("P")
        return self.setdefault(code, None if is_dropped else code)


_DROPPED = _SpacesAndPunctuation()


class CaseIndex:
    """The keys by which cases are compared, each by the case's id.

    `other_ids` are those of cases whose input is not known. They are told apart by their ids.
    """

    def __init__(self, cases: Iterable[Any], other_ids: Iterable[str] = ()) -> None:
        self._cases = {case.eval_id: case for case in cases}
        self.exact = {each: id_key(each) for each in other_ids}
        """Equal for copies. Stored records depend on it, so it must never change."""
        self.loose = dict(self.exact)
        """Equal for copies and near-copies, and for all others whose inputs are as alike."""
        self._with_digits: dict[str, str] = {}
        templates: defaultdict[str, list[str]] = defaultdict(list)
        for case_id, case in self._cases.items():
            given = input_of(case)
            self.exact[case_id] = digest(given)[:16]
            self.loose[case_id] = self._with_digits[case_id] = _loose_digest(given)
            if any(_LONG_NUMBER.search(p.get("text", "")) for turn in given[0] for p in turn):
                templates[_loose_digest(given, hides_numbers=True)].append(case_id)
        for template, ids in templates.items():
            expected = (expectation_digest(self._cases[each]) for each in ids)
            if len(ids) == 1 or all(one == other for one, other in pairwise(expected)):
                self.loose.update(dict.fromkeys(ids, template))

    @classmethod
    def of(cls, sampler: AnySampler, example_set: str) -> Self:
        ids = ids_in(sampler, example_set)
        return cls(local_eval_cases(sampler, example_set, ids), ids)

    def keys_of(self, case_id: str) -> set[str]:
        """Return keys of which a copy or a near-copy has at least one, in any other index too."""
        if (case := self._cases.get(case_id)) is None:
            return {self.exact[case_id]}
        expected = expectation_digest(case)
        inputs = self.loose[case_id], self._with_digits[case_id]
        return {self.exact[case_id], *(f"~{digest([each, expected])[:15]}" for each in inputs)}

    def split_keys(self) -> dict[str, str]:
        """Return for each case the `exact` key of the first one with its `loose` key."""
        firsts: dict[str, str] = {}
        return {each: firsts.setdefault(key, self.exact[each]) for each, key in self.loose.items()}

    @cached_property
    def messages(self) -> dict[str, str]:
        """The `loose_text` of each case of one turn, whatever its state and history."""
        turns = {each: case.conversation or [] for each, case in self._cases.items()}
        texts = {each: text_of(one[0].user_content) for each, one in turns.items() if len(one) == 1}
        return {each: loose_text(text) for each, text in texts.items()}

    @cached_property
    def all_keys(self) -> set[str]:
        return {key for case_id in self.exact for key in self.keys_of(case_id)}

    def duplicates(self, ids: Iterable[str]) -> dict[str, str]:
        """Map each of these cases that repeats an earlier one to the id of the first."""
        sizes, firsts = Counter(self.loose.values()), {}
        first_with: dict[str, str] = {}
        for each in (each for each in ids if sizes[self.loose[each]] > 1):
            keys = sorted(self.keys_of(each))
            firsts[each] = next((first_with[key] for key in keys if key in first_with), each)
            first_with.update(dict.fromkeys(keys, firsts[each]))
        return {each: first for each, first in firsts.items() if each != first}


def loose_text(text: str, *, hides_numbers: bool = False) -> str:
    """Return what is left of a message without its letter case, white space and punctuation."""
    text = unicodedata.normalize("NFKC", text).casefold()
    return (_LONG_NUMBER.sub("\0", text) if hides_numbers else text).translate(_DROPPED)


def _loose_digest(given: list[Any], *, hides_numbers: bool = False) -> str:
    def loose(part: dict[str, Any]) -> dict[str, Any]:
        return part | {"text": loose_text(part.get("text", ""), hides_numbers=hides_numbers)}

    turns, *rest = given
    return digest([[list(map(loose, turn)) for turn in turns], rest])[:16]
