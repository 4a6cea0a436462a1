"""Splits cases into training, validation and test, by a digest that near-copies share.

Each digest is a point between 0 and 1, and the shares cut that line into three. So a case's part
does not depend on any other case, except through the rules for small files and the caps.
"""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from .._core.errors import BadInput

Shares = tuple[float, float, float]

NO_SPLIT: Any = object()
"""As `load_project`'s `split`, this makes every case a validation case, as a comparison needs."""
DEFAULT_SHARES = (20.0, 20.0, 60.0)
SEEN_BY_THE_SEARCH = "in the test, but a copy or near-copy of a case that the search sees"
_PARTS = {"train": "train", "test": "test"} | dict.fromkeys(
    ("validation", "val", "dev"), "validation"
)
_CAPS = {"validation": 100, "test": 400}
_FEWEST_FOR_A_TEST = 15
_FEWEST_FOR_TWO_PARTS = 24


class Parts(NamedTuple):
    """The indexes of the cases in each part, with the cases left out by reason, and notes."""

    train: list[int]
    validation: list[int]
    test: list[int]
    left_out: dict[str, int]
    notes: list[str]


def parse_shares(split: str | Sequence[float]) -> Shares:
    """Parse "20/20/60" or three numbers, which add up to 100 or to 1."""
    with suppress(TypeError, ValueError):
        train, validation, test = map(float, split.split("/") if isinstance(split, str) else split)
        adds_up = any(math.isclose(train + validation + test, total) for total in (1, 100))
        if adds_up and min(train, validation, test) >= 0 and train + validation > 0:
            return train, validation, test
    raise BadInput(
        f"the split {split!r} must be the shares of training, validation and test, which add up to "
        "100 and are not all for the test: for example, --split 20/20/60"
    )


def part_named(where: str, cell: str) -> str:
    """Return the part that a cell of the split column names."""
    if part := _PARTS.get(cell.strip().lower()):
        return part
    raise BadInput(
        f"{where}: the split is {cell!r}; write train, validation or test, or leave it empty. "
        "To ignore the column, pass --column split="
    )


def split_cases(
    digests: Sequence[str],
    marks: Sequence[str | None],
    shares: Shares,
    *,
    capped: bool,
    needs_validation: bool = True,
) -> Parts:
    """Split cases, given each one's input digest and the part that its row names, if any."""
    notes, left_out = [], Counter[str]()
    if len(digests) < _FEWEST_FOR_A_TEST and shares[2]:
        notes.append(
            f"With fewer than {_FEWEST_FOR_A_TEST} cases, only rows marked as test are held out."
        )
    cuts = (*shares[:2], 0) if notes else shares
    parts: dict[str, list[int]] = {"train": [], "validation": [], "test": []}
    for index, mark in enumerate(marks if "validation" in marks else _halved(digests, marks)):
        parts[mark or _part_at(digests[index], cuts)].append(index)

    def keep(part: str, kept: list[int], reason: str) -> None:
        left_out[reason] += len(parts[part]) - len(kept)
        parts[part] = sorted(kept)

    outside = sorted(parts["train"] + parts["validation"])
    if not outside:
        raise BadInput("every case is a test case: mark some rows as train, or change --split")
    seen = {digests[index] for index in outside}
    keep("test", parts["test"] if shares[2] else [], "marked as test, when the file gives no test")
    unseen = [index for index in parts["test"] if digests[index] not in seen]
    keep("test", unseen, SEEN_BY_THE_SEARCH)
    if not needs_validation:
        parts["train"], parts["validation"] = outside, []
    elif len(outside) < _FEWEST_FOR_TWO_PARTS or not (parts["train"] and parts["validation"]):
        parts["train"] = parts["validation"] = outside
        notes.append(
            f"The same {len(outside)} cases serve for training and validation, so the validation "
            "scores will be too high."
        )
    for part, cap in _CAPS.items() if capped else ():
        lowest = sorted(parts[part], key=digests.__getitem__)[:cap]
        keep(part, lowest, f"beyond the {cap} {part} cases that are used without --split")
    return Parts(parts["train"], parts["validation"], parts["test"], dict(+left_out), notes)


def _part_at(digest: str, shares: Shares) -> str:
    point = int(digest[:8], 16) / 16**8 * sum(shares)
    return "train" if point < shares[0] else "validation" if point < sum(shares[:2]) else "test"


def _halved(digests: Sequence[str], marks: Sequence[str | None]) -> list[str | None]:
    """Mark half of the training rows' distinct inputs as validation."""
    rows = list(zip(digests, marks, strict=True))
    moved = set(sorted({digest for digest, mark in rows if mark == "train"})[1::2])
    return ["validation" if mark == "train" and d in moved else mark for d, mark in rows]
