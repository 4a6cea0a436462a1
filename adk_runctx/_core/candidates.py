"""A candidate's texts, why a search evaluates one, and the keys of its saved cases."""

import hashlib
import json
from enum import StrEnum
from functools import cached_property
from typing import Literal

from msgspec import Struct

ExampleSet = Literal["train", "validation"]
OUTAGE = "*"
"""Among a case's failed tool calls, this stands for a failure that was not the prompt's fault."""

_NAMES_SHOWN = 50


class Purpose(StrEnum):
    """Why a batch of cases is evaluated."""

    VALIDATION = "validation"
    """To score a candidate on the validation cases."""
    CHECKPOINT = "checkpoint"
    """The same, but an earlier search ran the cases, and GEPA's checkpoint holds the scores."""
    TRIAL = "trial"
    """To try a new proposal on some training cases."""
    TRAINING = "training"
    """Any other use of training cases, such as finding the mistakes that a proposal should fix."""
    BASELINE = "baseline"
    """With `CANDIDATE`, the two sides of a comparison."""
    CANDIDATE = "candidate"


class Prompts(Struct, frozen=True, dict=True):
    """All the instructions and skills of an agent tree, exactly as they are written."""

    prompt: str
    """The root agent's instruction."""
    skills: dict[str, str] = {}
    """The root agent's by their names, and another agent's as `AGENT/SKILL`."""
    agents: dict[str, str] = {}
    """The other agents' instructions, by their names. A static one is `NAME.static_instruction`."""

    @cached_property
    def candidate(self) -> str:
        """A digest that is equal for texts that differ only in line ends or surrounding space."""
        named = [
            {k: normalized(v) for k, v in each.items() if v} for each in (self.skills, self.agents)
        ]
        return digest([normalized(self.prompt), named])

    @cached_property
    def exact_digest(self) -> str:
        """A digest that is equal only for exactly the same texts."""
        return digest([self.prompt, self.skills, self.agents])

    @property
    def texts(self) -> dict[str, str]:
        """Every text by a name of its own: "" for the root's instruction, and `skill NAME`."""
        return {"": self.prompt, **self.agents, **{f"skill {k}": v for k, v in self.skills.items()}}

    @property
    def length(self) -> int:
        return sum(map(len, self.texts.values()))

    def changes_from(self, seed: "Prompts") -> "Prompts":
        """Return the root agent's texts, and those of the others that differ from the seed's."""
        skills = dict.fromkeys(seed.skills, "") | self.skills  # One that is gone counts as empty.
        agents = dict.fromkeys(seed.agents, "") | self.agents
        skills = {k: v for k, v in skills.items() if "/" not in k or v != seed.skills.get(k)}
        agents = {k: v for k, v in agents.items() if v != seed.agents.get(k)}
        return Prompts(self.prompt, skills, agents)

    def on_top_of(self, seed: "Prompts") -> "Prompts":
        """Undo `changes_from`."""
        return Prompts(self.prompt, seed.skills | self.skills, seed.agents | self.agents)


def normalized(text: str) -> str:
    """Return the text with Unix line ends, and no white space around it."""
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def join_names(names: list[str]) -> str:
    """Join names for a message, leaving out the end of a long list."""
    more = f", and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def batch_key(changes: Prompts, example_set: str) -> str:
    """Return the part of a saved case's key that stands for its candidate and its set.

    `changes` are the candidate's from the seed. Stored folders depend on this exact digest.
    """
    texts = [changes.prompt, changes.skills, *([changes.agents] if changes.agents else [])]
    return digest([texts, example_set])[:32]


def case_key(batch: str, case_id: str, occurrence: int) -> str:
    """Return a saved case's key. `occurrence` counts how often the job has asked for the case."""
    return f"case:{batch}:{case_id!a}:{occurrence}"
