"""Has GEPA rewrite several agents in one search, as the components of its candidates.

Each agent keeps ADK's own adapter, which builds its reflection. What we add is whose turn it is,
and what that agent received and did.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from google.adk.agents import LlmAgent

from ..seams.gepa import Candidate, GepaParts, Reflect

STEPS = "steps_by_agent"
"""The key in a case's data under which a job says what each target received and did."""

Dataset = Mapping[str, Sequence[Mapping[str, Any]]]


class NoProposal(Exception):
    """Ends a round that has no fit proposal. GEPA skips a round only by swallowing an error."""


class TargetGroup(LlmAgent):
    """Never run. Its sub-agents carry the texts of a job's targets."""

    @property
    def members(self) -> dict[str, LlmAgent]:
        return {each.name: each for each in self.sub_agents if isinstance(each, LlmAgent)}


class TargetGroupParts:
    """Like `GepaParts`, for a `TargetGroup`. A component is `NAME`, or `NAME/` and ADK's key."""

    def __init__(self, adks: GepaParts, team: TargetGroup) -> None:
        self.adks = adks
        self.llm_class = adks.llm_class
        self.generate_reflection = adks.generate_reflection
        self.reflection_config = adks.reflection_config
        self.components = {
            name if key == adks.prompt_key else f"{name}/{key}": (name, key)
            for name, member in team.members.items()
            for key in adks.seed(member)
        }
        """Each with its agent's name, and its key for ADK's adapter."""

    def seed(self, team: Any) -> Candidate:
        texts = {name: self.adks.seed(member) for name, member in team.members.items()}
        return {component: texts[name][key] for component, (name, key) in self.components.items()}

    def agent(self, team: Any, candidate: Candidate) -> LlmAgent:
        members = [self.adks.agent(m, self.texts_of(n, candidate)) for n, m in team.members.items()]
        return TargetGroup(name=team.name, sub_agents=[*members])

    def texts_of(self, name: str, candidate: Candidate) -> Candidate:
        """Return one agent's share of a candidate, as ADK's adapter takes it."""
        return {key: candidate[c] for c, (owner, key) in self.components.items() if owner == name}

    def adapter(self, team: Any, blocking_sampler: object, reflect: Reflect) -> Any:
        return _TargetGroupAdapter(self, team, blocking_sampler, reflect)

    def next_component(
        self, state: Any, cases: list[Any], scores: list[float], parent: int, candidate: Candidate
    ) -> list[str]:
        """GEPA's own round robin, which passes over the agents that the imperfect cases missed."""
        imperfect = [case for case, score in zip(cases, scores, strict=True) if score < 1]
        took_part = {name for case in imperfect for name in case.get(STEPS, ())}
        is_shown = any(STEPS in case for case in cases)
        order = state.list_of_named_predictors
        turns = state.named_predictor_id_to_update_next_for_program_candidate
        for step in range(len(order)):
            place = (turns[parent] + step) % len(order)
            if not is_shown or self.components[order[place]][0] in took_part:
                turns[parent] = (place + 1) % len(order)
                return [order[place]]
        return []


class _TargetGroupAdapter:
    def __init__(
        self, parts: TargetGroupParts, team: TargetGroup, sampler: object, reflect: Reflect
    ) -> None:
        self._parts = parts
        self._team = team
        self._adks_for = partial(parts.adks.adapter, blocking_sampler=sampler, reflect=reflect)
        self._adks = self._adks_for(team)
        # Where ADK's adapter has none, GEPA uses its own prompt.
        self.propose_new_texts = self._adks.propose_new_texts and self._propose_as_adk_does

    def evaluate(self, batch: list[str], candidate: Candidate, capture_traces: bool = False) -> Any:
        adks = self._adks_for(self._parts.agent(self._team, candidate))
        return adks.evaluate(batch, {self._parts.adks.prompt_key: ""}, capture_traces)

    def make_reflective_dataset(
        self, candidate: Candidate, evaluation: Any, components: list[str]
    ) -> Dataset:
        """It has the cases that the agent took part in, and no other agent's steps."""
        if not components:
            raise NoProposal
        name, key = self._parts.components[components[0]]
        is_shown = any(STEPS in case for case in evaluation.trajectories)
        scores, cases = [], []
        for score, case in zip(evaluation.scores, evaluation.trajectories, strict=True):
            if not is_shown or name in case.get(STEPS, ()):
                steps = {"what_this_agent_received_and_did": case[STEPS][name]} if is_shown else {}
                scores.append(score)
                cases.append({k: v for k, v in case.items() if k != STEPS} | steps)
        its_share = type(evaluation)(outputs=cases, scores=scores, trajectories=cases)
        texts = self._parts.texts_of(name, candidate)
        examples = self._adks.make_reflective_dataset(texts, its_share, [key])[key]
        if not examples:  # a skill that none of them loaded
            raise NoProposal
        role = {"agent_to_rewrite": f"{name}, one agent of a system. The score is the system's."}
        return {components[0]: [role | example for example in examples]}

    def _propose_as_adk_does(
        self, candidate: Candidate, dataset: Dataset, components: list[str]
    ) -> Candidate:
        (component,) = components
        name, key = self._parts.components[component]
        texts = self._parts.texts_of(name, candidate)
        return {
            component: self._adks.propose_new_texts(texts, {key: dataset[component]}, [key])[key]
        }


def parts_for(adks: GepaParts, agent: LlmAgent) -> GepaParts | TargetGroupParts:
    return TargetGroupParts(adks, agent) if isinstance(agent, TargetGroup) else adks
