"""Splits one file of cases into training, validation and test."""

from collections import Counter
from collections.abc import Mapping

from .._adk.evaluation.copies import CaseIndex
from .._core.candidates import digest
from .._core.errors import BadInput
from .._folder.setup import Split
from .eval_sets import CasesByPart, CaseSet, runnable, with_ids_apart_from
from .split import DEFAULT_SHARES, NO_SPLIT, Parts, Shares, part_named, split_cases


def _split_keys(own: CaseSet, index: CaseIndex) -> dict[str, str]:
    """A case's system messages decide its part only if they alone tell it from another case."""
    whole = index.split_keys()
    if not own.split_as:
        return whole
    bare = CaseIndex(own.split_as.get(case.eval_id, case) for case in own.cases).split_keys()
    of_whole = {whole[each]: bare[each] for each in reversed(whole)}  # Near-copies stay together.
    sharers = Counter(of_whole.values())
    return {
        each: of_whole[key] if sharers[of_whole[key]] == 1 else key for each, key in whole.items()
    }


class CaseFile:
    """A file of cases with its `split`. It can be split again, as a job's folder asks.

    `named` maps "validation" or "test" to a set that takes the place of that part. `shares` are
    those that the user gave, if any.
    """

    def __init__(self, own: CaseSet, named: Mapping[str, CaseSet], shares: Shares | None) -> None:
        self._own, self._named, self._shares = own, named, shares
        self.index = CaseIndex(runnable(own.cases, own.name))
        self._keys = _split_keys(own, self.index)
        self.parts = self._parts(self._keys, DEFAULT_SHARES)
        self.split = self._as_split(self.parts)

    def split_by(self, keys: dict[str, str], default: Shares) -> Split:
        """Place each case by its key, in the shares that the user gave or else the `default`."""
        return self._as_split(self._parts(keys, default))

    def cases_in(self, split: Split) -> CasesByPart:
        by_id = {case.eval_id: case for case in self._own.cases}
        names = ("train", "validation", "test")
        parts = {part: [by_id[each] for each in getattr(split, part)] for part in names}
        for part, other in self._named.items():
            taken = parts["train"] + parts["validation"]
            parts[part] = with_ids_apart_from(taken, runnable(other.cases, other.name), other.name)
        return parts

    def unless_asked_to_split(self) -> Split:
        """Return the split that the user asked for, or else one that validates on every case."""
        if self._shares is not None:
            return self.split
        ids = list(self.index.exact)
        return Split(self.split.source, ids, [] if "validation" in self._named else ids, [])

    def held_out(self) -> list[str]:
        """Return the cases that a search on this file would keep for its test."""
        try:
            parts = self._in_shares(self._keys, DEFAULT_SHARES, has_caps=False)
        except BadInput:  # No search can have run on this file as it is.
            return []
        return self._as_split(parts).test

    def _parts(self, keys: dict[str, str], default: Shares) -> Parts:
        if self._shares is NO_SPLIT:
            every = list(range(len(keys)))
            return Parts(every, [] if "validation" in self._named else every, [], {}, [])
        return self._in_shares(keys, self._shares or default, has_caps=self._shares is None)

    def _in_shares(self, keys: dict[str, str], shares: Shares, *, has_caps: bool) -> Parts:
        ids, cells = list(self.index.exact), self._own.split_cells
        return split_cases(
            [keys[each] for each in ids],
            [part_named(*cells[each]) if each in cells else None for each in ids],
            (*shares[:2], 0 if "test" in self._named else shares[2]),
            capped=has_caps and "split" not in self._own.columns,
            needs_validation="validation" not in self._named,
        )

    def _as_split(self, parts: Parts) -> Split:
        ids, shares = list(self.index.exact), "none" if self._shares is NO_SPLIT else self._shares
        marks = {case_id: cell for case_id, (_, cell) in self._own.split_cells.items()}
        source = digest([[*self.index.exact.items()], marks, shares, sorted(self._named)])
        return Split(source, *([ids[index] for index in each] for each in parts[:3]))
