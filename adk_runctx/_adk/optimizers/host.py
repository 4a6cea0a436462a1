"""What a built-in search asks of whoever runs it.

A search tells its host why it evaluates each batch, and has it draw batches and get proposals. The
plain `SearchHost` does each of these as ADK would. A job has a host of its own, which saves, checks
and records them. So no search has to ask whether it is in a job.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.workflow import BaseNode

from ..._core.candidates import Purpose
from ..._runtime.inherited import inherited
from ..._runtime.run import Run
from .run_dir import logger

Ask = Callable[[BaseLlm], Awaitable[str]]
"""Has ADK ask the given model for a proposal, and returns the answer's text."""


class EvaluationReason(NamedTuple):
    """Why a candidate is evaluated."""

    purpose: Purpose
    parent: LlmAgent | None = None
    """The candidate that it is a rewrite of."""


class CheckpointEntry(NamedTuple):
    agent: LlmAgent
    parent: LlmAgent | None
    scores: dict[str, float]


class SearchHost:
    accepts_any_answer = False
    """Whether `propose` is to get an answer that was cut off, or that came after a stop."""
    allows_a_checkpoint = True

    def __init__(self, run: Run) -> None:
        self.run = run

    @property
    def should_end_search(self) -> bool:
        return False

    def whole_tree(self, agent: LlmAgent) -> BaseNode:
        """Return what a case runs when the search evaluates this agent."""
        return agent

    def warn_of_sub_agents(self, agent: LlmAgent) -> None:
        if agent.sub_agents:
            logger.warning("GEPA rewrites the root agent only; its sub-agents stay as they are")

    def warn_of_shared_ids(self, train: set[str], validation: set[str]) -> None:
        if train & validation:
            logger.warning("an id in both the train and validation sets must mean one example")

    def evaluating(self, reason: EvaluationReason) -> AbstractContextManager[object]:
        """Enclose a call of the sampler."""
        return nullcontext()

    async def draw(self, batch: list[str]) -> list[str]:
        """Return the cases to use in place of these, which were drawn at random."""
        return batch

    async def propose(
        self, llm: BaseLlm, ask: Ask, *, current: str, seed: str, text_in: Callable[[str], str]
    ) -> str | None:
        """Return the model's whole answer, or `None` if the round is lost.

        `current` is the text to be rewritten, and `seed` its first version. `text_in` takes the
        proposed text out of an answer, as the search will.
        """
        return await ask(llm)

    def resume_from(self, checkpoint: Iterable[CheckpointEntry]) -> None:
        """The search begins with these candidates, which an earlier one validated."""

    def keep(self, partial_result: object) -> None:
        """This is the search's result if it stops from here on."""


def host_of(run: Run) -> SearchHost:
    """A run that a job's sampler or agent starts inherits the job's host, but is not the job."""
    host = inherited().host
    return host if isinstance(host, SearchHost) and host.run is run else SearchHost(run)
