"""Tells whether a proposed text can serve as a prompt at all."""

from __future__ import annotations

import re
from enum import StrEnum
from typing import NamedTuple

from ..seams.optimizers import placeholders_in

_THINK_TAG = re.compile(r"</?think>", re.IGNORECASE)


class RejectionReason(StrEnum):
    EMPTY = "empty"
    CUT_OFF = "cut_off"
    THINK_BLOCK = "think_block"
    MISSING_PLACEHOLDER = "missing_placeholder"
    NEW_PLACEHOLDER = "new_placeholder"


class Rejection(NamedTuple):
    reason: RejectionReason
    complaint: str
    """What the model is told when it is asked again."""


def check_proposal(
    proposed: str, *, was_cut_off: bool, current: str, seed: str
) -> Rejection | None:
    """`current` is the text that the proposal rewrites, and `seed` that text's first version."""
    if was_cut_off:
        return Rejection(
            RejectionReason.CUT_OFF, "it was cut off before its end. Write a shorter one"
        )
    if not proposed.strip():
        return Rejection(RejectionReason.EMPTY, "it was empty")
    if _THINK_TAG.search(proposed) and not _THINK_TAG.search(seed):
        return Rejection(
            RejectionReason.THINK_BLOCK, "it held a <think> block. Leave your reasoning out"
        )
    placeholders = placeholders_in(proposed)
    if missing := _required(placeholders_in(current)) - placeholders.keys():
        complaint = f"it left out {_listed(missing)}. Keep each placeholder exactly as it is"
        return Rejection(RejectionReason.MISSING_PLACEHOLDER, complaint)
    if added := _required(placeholders) - _required(placeholders_in(seed)):
        complaint = f"it added {_listed(added)}, which nothing fills in. Put no new name in braces"
        return Rejection(RejectionReason.NEW_PLACEHOLDER, complaint)
    return None


def _required(placeholders: dict[str, bool]) -> set[str]:
    return {name for name, is_required in placeholders.items() if is_required}


def _listed(names: set[str]) -> str:
    return ", ".join(f"{{{name}}}" for name in sorted(names))
