"""Decides on a model's answer: it is accepted, with the seed's prohibitions put back, or not."""

import re
from collections.abc import Iterator
from enum import StrEnum

from msgspec import Struct

from ..._core.copies import CopyCheck
from ..._core.prohibitions import dropped_from, with_prohibitions
from ..._core.rewrite_rules import (
    RewriteRules,
    excerpt,
    max_chars_for,
    passages_in,
    prohibitions_to_keep,
)
from ..seams.optimizers import placeholders_in
from .host import TextToRewrite

_THINK_TAG = re.compile(r"</?think>", re.IGNORECASE)


class Check(StrEnum):
    """One group of checks. The values are a stored format."""

    FORM = "form"
    PLACEHOLDERS = "placeholders"
    USERS_RULES = "users_rules"
    DEFAULT_LENGTH = "default_length"
    PROHIBITIONS = "prohibitions"
    COPIES = "copies"


class RejectionReason(StrEnum):
    """Why a proposal cannot be used as a prompt. The values are keys in the receipt."""

    EMPTY = "empty"
    CUT_OFF = "cut_off"
    THINK_BLOCK = "think_block"
    MISSING_PLACEHOLDER = "missing_placeholder"
    NEW_PLACEHOLDER = "new_placeholder"
    TOO_LONG = "too_long"
    MISSING_PASSAGE = "missing_passage"
    COPIED_CASE = "copied_case"


class Rejection(Struct, frozen=True):
    """Why a proposal was rejected, and what to tell the model about it."""

    reason: RejectionReason
    feedback: str


class Proposal(Struct, frozen=True):
    """A model's answer and the decision on it, as they are saved.

    A replay goes by the saved decision, even if the checks have changed since. Any other decision
    would take the search down another path, and leave its paid work behind.
    """

    text: str
    """The whole answer, with any prohibitions put back."""
    was_cut_off: bool
    pending_checks: list[Check]
    """The checks that are still to be made. A decided proposal has none."""
    rejection: Rejection | None = None
    restored: list[str] = []
    """The prohibitions that were put back."""


def decided(
    proposal: Proposal, text: TextToRewrite, *, rules: RewriteRules, copies: CopyCheck
) -> Proposal:
    """Make the pending checks on a proposal that is to take the place of `text`."""
    if not (checks := proposal.pending_checks):
        return proposal
    # GEPA's two optimizers extract different texts from an answer with outer space.
    answer = proposal.text if rules.max_chars is None else proposal.text.strip()
    proposed, restored = text.extract(answer), []
    rejection = _check_form(proposal, proposed, text.seed) if Check.FORM in checks else None
    if rejection is None and Check.PROHIBITIONS in checks:
        restored = dropped_from(proposed, prohibitions_to_keep(text.seed, rules))
    if restored:  # The other checks follow this, since a prohibition may hold what they look for.
        proposed = with_prohibitions(proposed, restored)
        answer = text.embed(proposed)
    if rejection is None and Check.PLACEHOLDERS in checks:
        rejection = _check_placeholders(proposed, text)
    if rejection is None and (broken := list(_broken(checks, proposed, text, rules, copies))):
        rejection = Rejection(broken[0].reason, "; ".join(each.feedback for each in broken))
    return Proposal(answer, proposal.was_cut_off, [], rejection, restored)


def _check_form(proposal: Proposal, proposed: str, seed: str) -> Rejection | None:
    if proposal.was_cut_off:
        feedback = "it was cut off before its end. Write a shorter one"
        return Rejection(RejectionReason.CUT_OFF, feedback)
    if not proposed.strip():
        return Rejection(RejectionReason.EMPTY, "it was empty")
    if _THINK_TAG.search(proposed) and not _THINK_TAG.search(seed):
        feedback = "it held a <think> block. Leave your reasoning out"
        return Rejection(RejectionReason.THINK_BLOCK, feedback)
    return None


def _check_placeholders(proposed: str, text: TextToRewrite) -> Rejection | None:
    placeholders = placeholders_in(proposed)
    if missing := _required(placeholders_in(text.current)) - placeholders.keys():
        feedback = f"it left out {_in_braces(missing)}. Keep each placeholder exactly as it is"
        return Rejection(RejectionReason.MISSING_PLACEHOLDER, feedback)
    if added := _required(placeholders) - _required(placeholders_in(text.seed)):
        names = _in_braces(added)
        feedback = f"it added {names}, which nothing fills in. Put no new name in braces"
        return Rejection(RejectionReason.NEW_PLACEHOLDER, feedback)
    return None


def _broken(
    checks: list[Check], proposed: str, text: TextToRewrite, rules: RewriteRules, copies: CopyCheck
) -> Iterator[Rejection]:
    """Yield each rule that the text breaks, so that one more answer can put them all right."""
    length_check = Check.DEFAULT_LENGTH if rules.max_chars is None else Check.USERS_RULES
    limit = max_chars_for(text.seed, rules) - text.reserved
    if length_check in checks and len(proposed) > limit:
        feedback = f"it had {len(proposed)} characters, and the limit is {limit}"
        yield Rejection(RejectionReason.TOO_LONG, feedback)
    kept = passages_in(proposed, rules)
    missing = [excerpt(each) for each in passages_in(text.seed, rules) if each not in kept]
    if Check.USERS_RULES in checks and missing:
        feedback = f"it left out or changed the passage {' and '.join(missing)}"
        yield Rejection(RejectionReason.MISSING_PASSAGE, feedback)
    if Check.COPIES in checks and (copied := copies.copied_in(proposed)):
        feedback = (
            f"it copied {' and '.join(copied)} from a test case. Write general rules, and leave "
            "out the details of single cases, even those that the current text has"
        )
        yield Rejection(RejectionReason.COPIED_CASE, feedback)


def _required(placeholders: dict[str, bool]) -> set[str]:
    """Return the names of the placeholders that are not optional, as `{name?}` is."""
    return {name for name, is_required in placeholders.items() if is_required}


def _in_braces(names: set[str]) -> str:
    return ", ".join(f"{{{name}}}" for name in sorted(names))
