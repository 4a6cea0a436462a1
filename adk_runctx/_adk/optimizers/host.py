"""The hooks through which a job takes part in a built-in optimizer's search.

A search tells its *host* why it evaluates each batch, and asks the host for random batches and for
proposals. The default `SearchHost` does each of these as ADK would. A job has a subclass, which
saves, checks and records them. So no search has to ask whether it is in a job.
"""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from google.adk.agents import LlmAgent
from google.adk.models.base_llm import BaseLlm
from google.adk.workflow import BaseNode

from ..._core.candidates import Purpose
from ..._runtime.inherited import inherited
from ..._runtime.run import Run
from ..metering.samplers import AnySampler
from .run_dir import logger

Ask = Callable[[BaseLlm], Awaitable[str]]
"""Sends ADK's proposal request to the given model, and returns the answer's text."""


class TextToRewrite(NamedTuple):
    """The instruction or skill for which a proposal is requested."""

    current: str
    seed: str
    """The text's first version."""
    extract: Callable[[str], str] = str
    """Takes the proposed text out of a model's answer, as the search will."""
    embed: Callable[[str], str] = str
    """The reverse: makes an answer from which the search will take exactly the given text."""
    has_placeholders: bool = True
    """Whether ADK fills in the names that this text has in braces."""
    reserved: int = 0
    """How many characters of its length limit go to a block of examples that follows it."""


class EvaluationReason(NamedTuple):
    """Why a candidate is evaluated."""

    purpose: Purpose
    parent: LlmAgent | None = None
    """The candidate from which this one was rewritten."""


class CheckpointEntry(NamedTuple):
    """A candidate in a GEPA checkpoint, with its validation scores by case id."""

    agent: LlmAgent
    parent: LlmAgent | None
    scores: dict[str, float]


class SearchHost:
    """The host of a search outside a job. Each hook does what ADK would, or nothing."""

    accepts_any_answer = False
    """Whether `propose` also gets answers that were truncated or arrived after a stop."""
    allows_checkpoint = True
    """Whether GEPA may write a checkpoint to its `run_dir`, and resume from it."""
    request_template: str | None = None
    """What GEPA is to ask for a proposal with, if not its own words."""
    is_shortening = False
    """Whether the seed is too long, so that `handicap` can be above 0."""

    def __init__(self, run: Run) -> None:
        self.run = run

    @property
    def should_end_search(self) -> bool:
        """Whether the search should finish early, as a success."""
        return False

    async def before_search(self, agent: LlmAgent, sampler: AnySampler) -> None:
        """Called first, with the seed and a sampler that the run governs."""

    def after_search(self) -> None:
        """Called when the search has finished. It may raise, to fail the run."""

    def handicap(self, agent: LlmAgent) -> float:
        """Return a trace to take off the agent's training scores, so that it loses any tie."""
        return 0

    def whole_tree(self, agent: LlmAgent) -> BaseNode:
        """Return the full agent tree that cases run on when the search evaluates `agent`."""
        return agent

    def warn_of_sub_agents(self, agent: LlmAgent) -> None:
        if agent.sub_agents:
            logger.warning("GEPA rewrites the root agent only; its sub-agents stay as they are")

    def warn_of_shared_ids(self, train: set[str], validation: set[str]) -> None:
        if train & validation:
            logger.warning("an id in both the train and validation sets must mean one example")

    def model_configuration(self, llm: BaseLlm, config: Any) -> Any:
        """Return the generation settings, from the optimizer's `config`, to send to `llm`."""
        return config.model_configuration

    def evaluating(self, reason: EvaluationReason) -> AbstractContextManager[object]:
        """Return a context manager that the search holds around one sampler call."""
        return nullcontext()

    async def draw(self, batch: list[str]) -> list[str]:
        """Return the case ids to use for a random batch. A resumed job returns its saved ones."""
        return batch

    async def propose(self, llm: BaseLlm, ask: Ask, text: TextToRewrite) -> str | None:
        """Get a proposal. Return the model's whole answer, or `None` to skip this round."""
        return await ask(llm)

    def resume_from(self, checkpoint: Iterable[CheckpointEntry]) -> None:
        """Called when the search starts from a checkpoint, with the candidates in it."""

    def keep(self, partial_result: object) -> None:
        """Called with the result that the search would give if it stopped now."""


def host_of(run: Run) -> SearchHost:
    """Return the job's host if `run` is the job's own run, or else a default host.

    A run that a job's sampler or agent starts inherits the job's host, and must not use it.
    """
    host = inherited().host
    return host if isinstance(host, SearchHost) and host.run is run else SearchHost(run)
