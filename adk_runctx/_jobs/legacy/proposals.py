"""Upgrades the proposals that earlier releases saved."""

from typing import Any


def upgraded_proposal(value: dict[str, Any]) -> dict[str, Any]:
    """Return a stored `proposal:` value in today's form.

    Earlier releases saved a model's answer without their decision on it. A replay has to reach that
    decision again, so such an answer lists the checks that its release made, and gets no other.
    The first releases checked the braces of every text, even those of a skill.
    """
    if "pending_checks" in value:
        return value
    placeholders = ["placeholders"] if value.get("has_placeholders", True) else []
    checks = ["form", *placeholders, "users_rules"]
    return {"text": value["text"], "was_cut_off": value["was_cut_off"], "pending_checks": checks}
