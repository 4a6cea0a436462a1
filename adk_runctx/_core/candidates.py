"""A candidate's texts, and why a search evaluates one."""

import hashlib
import json
from enum import StrEnum
from functools import cached_property
from typing import Literal

from msgspec import Struct

ExampleSet = Literal["train", "validation"]
_NAMES_SHOWN = 50


class Purpose(StrEnum):
    VALIDATION = "validation"
    """To score a candidate on the validation cases."""
    CHECKPOINT = "checkpoint"
    """The same, but an earlier search ran the cases, and GEPA's checkpoint holds the scores."""
    TRIAL = "trial"
    """To try a new proposal on some training cases."""
    TRAINING = "training"
    """Any other use of training cases, such as finding the mistakes that a proposal is to mend."""
    BASELINE = "baseline"
    """With `CANDIDATE`, the two sides of a comparison."""
    CANDIDATE = "candidate"


class Prompts(Struct, frozen=True, dict=True):
    """All the instructions and skills of an agent tree, exactly as they are written."""

    prompt: str
    """The root's instruction."""
    skills: dict[str, str] = {}
    """The root's by their names, and another agent's as `AGENT/SKILL`."""
    agents: dict[str, str] = {}
    """The other agents' instructions, by their names. A static one is `NAME.static_instruction`."""

    @cached_property
    def candidate(self) -> str:
        """A digest that is equal for texts that differ only in line ends or surrounding space."""
        named = [
            {k: _tidied(v) for k, v in each.items() if v} for each in (self.skills, self.agents)
        ]
        return digest([_tidied(self.prompt), named])

    def changes_from(self, seed: "Prompts") -> "Prompts":
        """Keep the root's texts, and of the other agents' only those that are not the seed's."""
        skills = dict.fromkeys(seed.skills, "") | self.skills  # One that is gone counts as empty.
        agents = dict.fromkeys(seed.agents, "") | self.agents
        skills = {k: v for k, v in skills.items() if "/" not in k or v != seed.skills.get(k)}
        agents = {k: v for k, v in agents.items() if v != seed.agents.get(k)}
        return Prompts(self.prompt, skills, agents)

    def on_top_of(self, seed: "Prompts") -> "Prompts":
        """Undo `changes_from`."""
        return Prompts(self.prompt, seed.skills | self.skills, seed.agents | self.agents)


def _tidied(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def join_names(names: list[str]) -> str:
    """Join agents' names, for a message."""
    more = f", and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def batch_key(changes: Prompts, example_set: ExampleSet) -> str:
    """`changes` are from the seed. Saved work is found by this, so it must never change."""
    texts = [changes.prompt, changes.skills, *([changes.agents] if changes.agents else [])]
    return digest([texts, example_set])[:32]


def case_key(batch: str, case_id: str) -> str:
    """The key of saved work goes on with how often the same case had come up."""
    return f"case:{batch}:{case_id!a}"
