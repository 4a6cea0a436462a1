"""Lets GEPA rewrite several agents in one search, as the components of its candidates.

ADK's own adapter still builds each agent's reflection request. This module chooses which agent to
rewrite next, and adds to the request what that agent received and did.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from google.adk.agents import LlmAgent

from ..seams.gepa import Candidate, GepaParts, Reflect

STEPS = "steps_by_agent"
"""The key in a case's data under which a job says what each target received and did."""
ROLE, OWN_STEPS = "agent_to_rewrite", "what_this_agent_received_and_did"
"""The headings that a reflection request gains."""

Dataset = Mapping[str, Sequence[Mapping[str, Any]]]


class NoProposal(Exception):
    """Skips a round that has no usable proposal. GEPA skips one only by swallowing an error."""


class TargetGroup(LlmAgent):
    """The agent that GEPA is given in place of a job's targets.

    It is never run. Each sub-agent carries one target's instruction and skills.
    """

    @property
    def members(self) -> dict[str, LlmAgent]:
        return {each.name: each for each in self.sub_agents if isinstance(each, LlmAgent)}


class TargetGroupParts:
    """The counterpart of `GepaParts` for a `TargetGroup`.

    An agent's instruction is the component `NAME`, and each of its skills is `NAME/` plus ADK's
    key.
    """

    def __init__(self, adk_parts: GepaParts, group: TargetGroup) -> None:
        self.adk_parts = adk_parts
        self.llm_class = adk_parts.llm_class
        self.generate_reflection = adk_parts.generate_reflection
        self.reflection_config = adk_parts.reflection_config
        self.components = {
            name if key == adk_parts.prompt_key else f"{name}/{key}": (name, key)
            for name, member in group.members.items()
            for key in adk_parts.seed(member)
        }
        """For each component: its agent's name, and its key in ADK's adapter."""

    def seed(self, group: Any) -> Candidate:
        texts = {name: self.adk_parts.seed(member) for name, member in group.members.items()}
        return {component: texts[name][key] for component, (name, key) in self.components.items()}

    def literal_components(self, group: Any) -> set[str]:
        keys = {name: self.adk_parts.literal_components(m) for name, m in group.members.items()}
        return {
            component for component, (name, key) in self.components.items() if key in keys[name]
        }

    def agent(self, group: Any, candidate: Candidate) -> LlmAgent:
        members = (
            self.adk_parts.agent(member, self.texts_of(name, candidate))
            for name, member in group.members.items()
        )
        return TargetGroup(name=group.name, sub_agents=[*members])

    def texts_of(self, name: str, candidate: Candidate) -> Candidate:
        """Return one agent's part of a candidate, keyed as ADK's adapter expects."""
        owned = self.components.items()
        return {key: candidate[component] for component, (owner, key) in owned if owner == name}

    def adapter(self, group: Any, blocking_sampler: object, reflect: Reflect) -> Any:
        return _TargetGroupAdapter(self, group, blocking_sampler, reflect)

    def next_component(
        self, state: Any, cases: list[Any], scores: list[float], parent: int, candidate: Candidate
    ) -> list[str]:
        """GEPA's `module_selector`: round robin, skipping agents that no imperfect case reached.

        If the cases do not say which agents took part, none is skipped.
        """
        imperfect_cases = [case for case, score in zip(cases, scores, strict=True) if score < 1]
        involved = {name for case in imperfect_cases for name in case.get(STEPS, ())}
        has_steps = any(STEPS in case for case in cases)
        order = state.list_of_named_predictors
        next_index = state.named_predictor_id_to_update_next_for_program_candidate
        for step in range(len(order)):
            index = (next_index[parent] + step) % len(order)
            if not has_steps or self.components[order[index]][0] in involved:
                next_index[parent] = (index + 1) % len(order)
                return [order[index]]
        return []


class _TargetGroupAdapter:
    """GEPA's adapter for a `TargetGroup`. It delegates each step to ADK's adapter."""

    def __init__(
        self, parts: TargetGroupParts, group: TargetGroup, sampler: object, reflect: Reflect
    ) -> None:
        self._parts = parts
        self._group = group
        adapter = parts.adk_parts.adapter
        self._adk_adapter_for = partial(adapter, blocking_sampler=sampler, reflect=reflect)
        self._adk_adapter = self._adk_adapter_for(group)
        # If ADK's adapter has `None` here, so must this one: GEPA then uses its own prompt.
        adk_proposer = self._adk_adapter.propose_new_texts
        self.propose_new_texts = adk_proposer and self._propose_with_adk_prompt

    def evaluate(self, batch: list[str], candidate: Candidate, capture_traces: bool = False) -> Any:
        """Score a candidate. Its texts are in the group's members, so the group's own is empty."""
        adapter = self._adk_adapter_for(self._parts.agent(self._group, candidate))
        return adapter.evaluate(batch, {self._parts.adk_parts.prompt_key: ""}, capture_traces)

    def make_reflective_dataset(
        self, candidate: Candidate, evaluation: Any, components: list[str]
    ) -> Dataset:
        """Build one agent's dataset, from the cases that it took part in and only its own steps."""
        if not components:
            raise NoProposal
        name, key = self._parts.components[components[0]]
        has_steps = any(STEPS in case for case in evaluation.trajectories)
        scores, cases = [], []
        for score, case in zip(evaluation.scores, evaluation.trajectories, strict=True):
            if not has_steps or name in case.get(STEPS, ()):
                steps = {OWN_STEPS: case[STEPS][name]} if has_steps else {}
                scores.append(score)
                cases.append({k: v for k, v in case.items() if k != STEPS} | steps)
        agent_evaluation = type(evaluation)(outputs=cases, scores=scores, trajectories=cases)
        texts = self._parts.texts_of(name, candidate)
        examples = self._adk_adapter.make_reflective_dataset(texts, agent_evaluation, [key])[key]
        if not examples:  # The component is a skill that none of these cases loaded.
            raise NoProposal
        role = {ROLE: f"{name}, one agent of a system. The score is the system's."}
        return {components[0]: [role | example for example in examples]}

    def _propose_with_adk_prompt(
        self, candidate: Candidate, dataset: Dataset, components: list[str]
    ) -> Candidate:
        (component,) = components
        name, key = self._parts.components[component]
        texts = self._parts.texts_of(name, candidate)
        proposed = self._adk_adapter.propose_new_texts(texts, {key: dataset[component]}, [key])
        return {component: proposed[key]}


def parts_for(adk_parts: GepaParts, agent: LlmAgent) -> GepaParts | TargetGroupParts:
    """Return the parts that suit `agent`: ADK's own, or a wrapper of them for a `TargetGroup`."""
    return TargetGroupParts(adk_parts, agent) if isinstance(agent, TargetGroup) else adk_parts
