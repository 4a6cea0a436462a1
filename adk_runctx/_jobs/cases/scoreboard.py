"""Follows the batches that a job scores, and keeps its best candidate in the folder."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from google.adk.agents import LlmAgent

from ..._adk.evaluation.case import CaseResult
from ..._adk.seams.gepa import agent_with, skills_of
from ..spend import total
from ..storage import formats
from ..storage.folder import JobStorage
from ..storage.standing import Milestone, Scored, Standing, Texts


def texts_of(agent: LlmAgent) -> Texts:
    instruction = agent.instruction
    # A function's printed text holds its address, which changes with each process.
    prompt = instruction if isinstance(instruction, str) else getattr(instruction, "__name__", "")
    return Texts(prompt, skills_of(agent))


class Scoreboard:
    """A resumed run starts from the earlier standing, so a stop in its replay loses nothing."""

    def __init__(self, seed: LlmAgent, standing: Standing, storage: JobStorage) -> None:
        self.standing = standing
        self._seed = seed
        self._storage = storage
        self._validation_ids = set(standing.validation_ids)
        self._compared: list[tuple[Scored, LlmAgent]] = []

    async def note(
        self, candidate: LlmAgent, example_set: str, results: Mapping[str, CaseResult]
    ) -> None:
        standing, is_simple = self.standing, self.standing.score_basis == "training_batch"
        if is_simple and example_set == "validation":
            standing.final_validation = _scored(candidate, results)
        elif is_simple or results.keys() == self._validation_ids:
            if not self._compare(_scored(candidate, results), candidate):
                return
        else:
            return
        await self._storage.write(self.files())

    def best_agent(self, result: Any) -> LlmAgent:
        """Return the job's best agent, having made the standing agree with the optimizer's result.

        That result can know more than we saw, as when GEPA resumed from a checkpoint.
        """
        standing = self.standing
        candidates = list(getattr(result, "optimized_agents", ()))
        scored = [each for each in candidates if each.overall_score is not None]
        if scored and standing.score_basis != "training_batch":
            winner = max(scored, key=lambda each: each.overall_score)
            if getattr(result, "gepa_result", None):
                standing.seed = self._entry_for(candidates[0])
            is_from_this_run = any(standing.best == entry for entry, _ in self._compared)
            if not standing.best or is_from_this_run or winner.overall_score >= standing.best.score:
                standing.best = self._entry_for(winner)
                agent: LlmAgent = winner.optimized_agent
                return agent
        if standing.best is None:
            return candidates[0].optimized_agent if candidates else self._seed
        texts = standing.best.texts
        seen = (agent for entry, agent in self._compared if entry == standing.best)
        return next(seen, None) or agent_with(self._seed, texts.prompt, texts.skills)

    def files(self, best: LlmAgent | None = None) -> dict[str, bytes]:
        """Return the content of the files that hold the best candidate."""
        leader = self.standing.best
        texts = leader.texts if leader and not best else texts_of(best or self._seed)
        files = {formats.BEST_PROMPT: texts.prompt.encode(errors="backslashreplace")}
        if texts.skills:
            files[formats.BEST_SKILLS] = formats.as_json(texts.skills)
        return files | {formats.STANDING: formats.as_json(self.standing, indent=None)}

    def _compare(self, entry: Scored, agent: LlmAgent) -> bool:
        """Return whether the standing has changed. In a replay it has not."""
        standing, place = self.standing, len(self._compared)
        self._compared.append((entry, agent))
        is_seeds = entry.texts == texts_of(self._seed) and (place == 0 or standing.seed is None)
        before = standing.milestones[place : place + 1]
        if before and before[0].score == entry.score and (not is_seeds or entry == standing.seed):
            return False
        # New ground. Or cases were run again, and then what came after them is void.
        spent = total(self._storage.history.spend.rows())
        milestone = Milestone(entry.score, spent.started_calls, spent.charged_tokens)
        standing.milestones[place:] = [milestone]
        standing.best = max((each for each, _ in self._compared), key=lambda each: each.score)
        if is_seeds:
            standing.seed = entry
        return True

    def _entry_for(self, candidate: Any) -> Scored:
        bare = Scored(texts=texts_of(candidate.optimized_agent), score=candidate.overall_score or 0)
        for entry, _ in reversed(self._compared):
            if entry.texts == bare.texts and abs(entry.score - bare.score) < 1e-9:
                return entry
        return bare


def _scored(candidate: LlmAgent, results: Mapping[str, CaseResult]) -> Scored:
    return Scored(
        texts=texts_of(candidate),
        score=sum(result.score for result in results.values()) / len(results),
        cases={case_id: result.score for case_id, result in results.items()},
        errors={case_id: result.error for case_id, result in results.items() if result.error},
        lacking_a_verdict=sum(result.lacks_a_verdict for result in results.values()),
    )
